// Steps of clipped AdamW, on gradients of any type that come in any of the ways that a program has.
#pragma once

#include <lockstep/optimizer.hpp>

#include "model.hpp"

namespace lockstep::bench {

class AdamwLoop {
 public:
  struct Form {
    DType type = f32;  ///< Or bf16.
    Reduction grain = Reduction::sum;
    bool handed_over = false;
    Accumulation accumulation = Accumulation::exact;
    bool reproducible = false;
    int grains = 1;  ///< On each rank. Several need means or `handed_over`.
  };

  /// Collective.
  AdamwLoop(Context& context, Team& team, const Shapes& shapes, const Form& form);

  [[nodiscard]] std::int64_t count() const { return starts_.back(); }
  /// The memory that this rank has taken for it so far. No later replica may exist on the team.
  [[nodiscard]] double bytes_a_parameter() const;

  // Each takes a step. `backlog` queues the work that precedes what is timed.

  /// From the last grain's first `ready` to updated values and cleared gradients.
  double time_update(const Work& backlog = [] {});
  /// The `begin` of the last grain, which accumulates the one before it.
  double time_last_begin(const Work& backlog);
  /// All of it, for gradients that are handed over and so need no backward pass.
  double time_step();

  /// Collective. Compares the last norm, and some values, with what they should be.
  void check();

 private:
  void begin(int grain);
  /// Stands for a backward pass.
  void produce();
  void ready();
  void run_grains(int first, int end);
  [[nodiscard]] std::byte* source(TensorId id) const;
  [[nodiscard]] double gradient_at(std::int64_t index) const;

  Context& context_;
  Team& team_;
  Form form_;
  std::int64_t held_before_;
  Replica replica_;
  Optimizer optimizer_;
  std::vector<std::int64_t> starts_{0};
  std::shared_ptr<std::byte> source_;  ///< The gradient of every grain and rank.
};

}  // namespace lockstep::bench
