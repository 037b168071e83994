#pragma once

#include "replica/readiness.hpp"
#include "replica/reducer.hpp"

namespace lockstep::detail {

/// The caller's side of a step: its grains, and the rules on what may be called when.
class Step {
 public:
  enum class Phase {
    idle,      ///< The gradients are zero.
    grain,     ///< The caller is adding to them.
    finished,  ///< They hold the reduced gradient, for the caller.
  };

  Step(const Model& model, Reducer& reducer);
  ~Step();
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  [[nodiscard]] Phase phase() const { return phase_; }
  /// Refuses `call` inside a grain.
  void require_between_steps(std::string_view call) const;

  void begin(const Grain& grain);
  // These four may come from any thread.
  void set_weight(double weight);
  void add_loss(double loss);
  void ready(TensorId id, Stream stream);
  void add_rows(TensorId id, const std::int64_t* indices, const void* values, std::int64_t count,
                std::int64_t first_row);

  /// Collective. After any goal but `Goal::gradients`, the optimizer calls `consumed` next.
  void finish(Goal goal, std::string_view call);
  /// The optimizer has cleared the sums that it updated from.
  void consumed();
  void clear();

  /// The rows of a table.
  [[nodiscard]] TableSum& table(TensorId id) const;

 private:
  void check_next_grain(const Grain& grain) const;
  void require_grain(std::string_view call) const;
  void end_grain(bool last);
  void forget();

  const Model& model_;
  Reducer& reducer_;
  std::mutex mutex_;
  std::atomic<Phase> phase_ = Phase::idle;
  Readiness readiness_;
  Run grains_;
  Grain grain_;
  double loss_ = 0;
  bool weight_is_used_ = false;
  double began_ = 0;
};

}  // namespace lockstep::detail
