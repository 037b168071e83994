#pragma once

#include <lockstep/custom_rule.hpp>
#include <lockstep/replica.hpp>
#include <lockstep/schedule.hpp>

namespace lockstep {

namespace detail {
inline namespace optimizer {
struct RuleState;
}
}  // namespace detail

// Formulas and defaults are PyTorch's. Tables take their lazy forms, which touch only the rows that
// have a gradient, and so allow neither momentum nor weight decay.

struct SGD {
  double lr = 1e-3;
  double momentum = 0;
  bool nesterov = false;
  double weight_decay = 0;
};

struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;  ///< Divides by the largest second moment so far.
};

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;  ///< Divides by the largest second moment so far.
};

struct Adagrad {
  double lr = 1e-2;
  double eps = 1e-10;
  double weight_decay = 0;
};

/// Any one of the rules above, or a `CustomRule`, from which it converts implicitly.
class LOCKSTEP_API Rule {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Rule(const SGD& rule) : Rule(detail::sized(rule)) {}
  Rule(const Adam& rule) : Rule(detail::sized(rule)) {}
  Rule(const AdamW& rule) : Rule(detail::sized(rule)) {}
  Rule(const Adagrad& rule) : Rule(detail::sized(rule)) {}
  Rule(const CustomRule& rule);
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct detail::Access;
  explicit Rule(detail::Sized<SGD> rule);
  explicit Rule(detail::Sized<Adam> rule);
  explicit Rule(detail::Sized<AdamW> rule);
  explicit Rule(detail::Sized<Adagrad> rule);
  std::shared_ptr<const detail::RuleState> state_;
};

/// Tensors that share a rule. One group may list none, and takes all that no other group lists.
struct Group {
  Rule rule;
  std::vector<TensorId> tensors = {};
};

/// Whether each rank keeps and updates only its share of the optimizer's state (ZeRO-1).
/// `automatic` does so where it is also the fastest way: on CPU ranks that share one node, and
/// with a custom rule.
enum class Sharding : int { automatic, off, on };

struct OptimizerOptions {
  Sharding shard = Sharding::automatic;
  double clip = 0;        ///< The largest global gradient norm, or 0 for no clipping.
  double ema = 0;         ///< The decay of a moving average of the parameters, or 0 to keep none.
  double skip_above = 0;  ///< A step with a larger global gradient norm is skipped. 0 skips none.
};

/// Updates a replica in one fused pass. 16-bit tensors get fp32 masters.
class LOCKSTEP_API Optimizer : public Trackable {
 public:
  /// Collective. A replica has at most one optimizer at a time.
  Optimizer(Replica& model, const Rule& rule, const OptimizerOptions& options = {})
      : Optimizer(model, {Group{rule}}, detail::sized(options)) {}
  /// Collective. Every parameter and table belongs to exactly one group.
  Optimizer(Replica& model, const std::vector<Group>& groups, const OptimizerOptions& options = {})
      : Optimizer(model, groups, detail::sized(options)) {}

  /// Collective. Finishes the reduction, updates and clears the gradients. Nothing is updated when
  /// a gradient is not finite, nor is a tensor that no rank made ready or added to.
  void step();
  /// Collective. Takes the place of `step`, usually after `Replica::assess`, and discards the
  /// gradients. It counts as a skipped step.
  void skip();
  /// Collective. Call it after each launch, on the replica's stream, of a CUDA graph that captured
  /// a step: it does the host's part, which is counting, checking and committing checkpoints.
  void replayed();
  /// Calls of `step` and `skip` outside a capture, and of `replayed`. Skipped steps count.
  [[nodiscard]] std::int64_t steps() const;
  /// The steps that were not skipped, which is what a schedule counts. Waits for the stream.
  [[nodiscard]] std::int64_t updates() const;
  [[nodiscard]] bool sharded() const;

  // These set something for every group that has it, or for one, in stream order. Every rank sets
  // the same, which the next step checks. A restore brings the settings back.

  void set_lr(double lr);
  void set_lr(int group, double lr);
  void set_weight_decay(double decay);
  void set_weight_decay(int group, double decay);
  void set_betas(double beta1, double beta2);
  void set_betas(int group, double beta1, double beta2);
  void set_momentum(double momentum);
  void set_momentum(int group, double momentum);
  void set_clip(double clip);
  void set_schedule(const Schedule& schedule);

  /// The rate that the schedule multiplies.
  [[nodiscard]] double lr(int group = 0) const;
  /// The rate of the next update. Waits for the replica's stream.
  [[nodiscard]] double scheduled_lr(int group = 0) const;
  /// Collective. Takes a score, such as a validation loss, of which lower is better. Once the
  /// scores have stopped improving, it lowers every group's `lr` and returns true.
  bool reduce_on_plateau(double score, const PlateauOptions& options = {}) {
    return reduce_on_plateau(score, detail::sized(options));
  }

  /// Collective. Puts the moving average into the replica's parameters, to evaluate or export it;
  /// `false` puts the trained ones back, bit for bit. Meanwhile, steps and saves are refused.
  void use_average(bool use = true);
  [[nodiscard]] bool using_average() const;

  /// The names of the state that is kept for a tensor: "master" if it has 16 bits, "step", its
  /// rule's slots, and "ema". "step" is one i64. The others have the tensor's shape, and are f64
  /// for an f64 tensor and otherwise f32.
  [[nodiscard]] std::vector<std::string> slots(TensorId id) const;
  /// Collective. Copies a whole slot to host or device memory. A rank that does not need it passes
  /// null. Waits for the replica's stream.
  void read_slot(TensorId id, const std::string& slot, void* to, std::int64_t count,
                 DType type) const;
  /// Collective. Overwrites a whole slot. Every rank passes the same elements. Waits likewise.
  void write_slot(TensorId id, const std::string& slot, const void* from, std::int64_t count,
                  DType type);
  template <class T>
  void read_slot(TensorId id, const std::string& slot, T* to, std::int64_t count) const {
    read_slot(id, slot, to, count, dtype_of<T>());
  }
  template <class T>
  void write_slot(TensorId id, const std::string& slot, const T* from, std::int64_t count) {
    write_slot(id, slot, from, count, dtype_of<T>());
  }
  /// Collective. Sets `steps` and `updates`, for a run that began elsewhere. Waits likewise.
  void set_steps(std::int64_t steps);

 private:
  Optimizer(Replica& model, const std::vector<Group>& groups,
            detail::Sized<OptimizerOptions> options);
  bool reduce_on_plateau(double score, detail::Sized<PlateauOptions> options);
};

}  // namespace lockstep
