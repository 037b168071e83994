#pragma once

#include "reduce/pipeline.hpp"
#include "step/readiness.hpp"

namespace lockstep::detail::inline step {

/// The caller's side of a step: this rank's grains, and the rules on what may be called when.
class Grains {
 public:
  Grains(const Model& model, Accumulator& accumulator, Tables& tables, Pipeline& pipeline);
  ~Grains();
  Grains(const Grains&) = delete;
  Grains& operator=(const Grains&) = delete;

  /// Whether this rank is between `begin` and the end of its step. Any thread may ask.
  [[nodiscard]] bool open() const { return open_; }
  /// Refuses `call` inside a grain.
  void require_between_steps(std::string_view call) const;
  /// Refuses `call` outside a grain.
  void require_grain(std::string_view call) const;
  [[nodiscard]] const Grain& current() const { return grain_; }
  /// How many grains have begun, over all steps.
  [[nodiscard]] std::int64_t begun() const { return begun_; }

  void begin(const Grain& grain);
  // These five may come from any thread.
  void set_weight(double weight);
  void add_loss(double loss);
  void ready(TensorId id, Stream stream);
  void hand_over(TensorId id, void* gradient, Stream stream);
  void add_rows(TensorId id, const std::int64_t* indices, const void* values, std::int64_t count,
                std::int64_t first_row);

  /// Ends this rank's last grain, if it has any, and returns what it brings to the step.
  Contribution accumulate();

 private:
  void check_next_grain(const Grain& grain) const;
  /// Whether the gradient holds the means of earlier grains, if there are any, in units of the
  /// current grain's weight.
  [[nodiscard]] bool holds_means_in_place() const;
  /// `handed` is null unless the gradient is in the caller's memory.
  void mark_ready(TensorId id, void* handed, Stream stream, std::string_view call);
  [[noreturn]] void refuse_capture(std::string_view what) const;
  void note_capture(const char* call);
  void end_grain(std::span<const std::uint8_t> has_gradient);
  /// Up to the current grain.
  [[nodiscard]] Contribution so_far() const;

  const Model& model_;
  Accumulator& accumulator_;
  Tables& tables_;
  Pipeline& pipeline_;
  std::mutex mutex_;
  std::atomic<bool> open_ = false;
  Readiness readiness_;
  Run grains_;
  Grain grain_;
  std::int64_t begun_ = 0;
  /// The capture, if any, inside which the host has counted part of the current grain.
  struct {
    std::uint64_t id = 0;
    const char* call = "";
  } capture_;
  bool began_in_capture_ = false;  ///< Whether every grain of the step did.
  double earlier_weight_ = 0;
  bool any_earlier_weight_ = false;  ///< Even if the earlier grains' weights cancel.
  double loss_ = 0;
  bool weight_is_used_ = false;
  double began_ = 0;
};

}  // namespace lockstep::detail::inline step
