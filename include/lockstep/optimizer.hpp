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

/// Stochastic gradient descent, with PyTorch's formulas and defaults.
struct SGD {
  double lr = 1e-3;         ///< The learning rate.
  double momentum = 0;      ///< 0 keeps no momentum.
  bool nesterov = false;    ///< Uses Nesterov's momentum.
  double weight_decay = 0;  ///< An L2 penalty, whose gradient is added to the loss's.
};

/// Adam, with PyTorch's formulas and defaults.
struct Adam {
  double lr = 1e-3;         ///< The learning rate.
  double beta1 = 0.9;       ///< The decay of the first moment.
  double beta2 = 0.999;     ///< The decay of the second moment.
  double eps = 1e-8;        ///< Is added to the denominator.
  double weight_decay = 0;  ///< An L2 penalty, whose gradient is added to the loss's.
  bool amsgrad = false;     ///< Divides by the largest second moment so far.
};

/// Adam with decoupled weight decay.
struct AdamW {
  double lr = 1e-3;            ///< The learning rate.
  double beta1 = 0.9;          ///< The decay of the first moment.
  double beta2 = 0.999;        ///< The decay of the second moment.
  double eps = 1e-8;           ///< Is added to the denominator.
  double weight_decay = 1e-2;  ///< Shrinks the values directly.
  bool amsgrad = false;        ///< Divides by the largest second moment so far.
};

/// Adagrad, with PyTorch's formulas and defaults.
struct Adagrad {
  double lr = 1e-2;         ///< The learning rate.
  double eps = 1e-10;       ///< Is added to the denominator.
  double weight_decay = 0;  ///< An L2 penalty, whose gradient is added to the loss's.
};

/// Any one of the rules above, or a `CustomRule`, from which it converts implicitly.
class LOCKSTEP_API Rule {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  /// Copies the rule. Local; no wait; no errors.
  Rule(const SGD& rule) : Rule(detail::sized(rule)) {}
  /// Copies the rule. Local; no wait; no errors.
  Rule(const Adam& rule) : Rule(detail::sized(rule)) {}
  /// Copies the rule. Local; no wait; no errors.
  Rule(const AdamW& rule) : Rule(detail::sized(rule)) {}
  /// Copies the rule. Local; no wait; no errors.
  Rule(const Adagrad& rule) : Rule(detail::sized(rule)) {}
  /// Copies the rule. Local; no wait; no errors.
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
  Rule rule;                           ///< How the tensors are updated.
  std::vector<TensorId> tensors = {};  ///< Their ids.
};

/// Whether each rank keeps and updates only its share of the optimizer's state (ZeRO-1).
/// `automatic` does so where it is also the fastest way: on CPU ranks that share one node, and
/// with a custom rule.
enum class Sharding : int { automatic, off, on };

/// For `Optimizer`.
struct OptimizerOptions {
  Sharding shard = Sharding::automatic;  ///< Whether the ranks divide the state.
  double clip = 0;        ///< The largest global gradient norm, or 0 for no clipping.
  double ema = 0;         ///< The decay of a moving average of the parameters, or 0 to keep none.
  double skip_above = 0;  ///< A step with a larger global gradient norm is skipped. 0 skips none.
};

/// Updates a replica in one fused pass. 16-bit tensors get fp32 masters.
class LOCKSTEP_API Optimizer : public Trackable {
 public:
  /// A replica has at most one optimizer at a time.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, invalid_state, mismatch, unsupported, out_of_memory.
  Optimizer(Replica& model, const Rule& rule, const OptimizerOptions& options = {})
      : Optimizer(model, {Group{rule}}, detail::sized(options)) {}
  /// Every parameter and table belongs to exactly one group.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, invalid_state, mismatch, unsupported, out_of_memory.
  Optimizer(Replica& model, const std::vector<Group>& groups, const OptimizerOptions& options = {})
      : Optimizer(model, groups, detail::sized(options)) {}

  /// Finishes the reduction, updates and clears the gradients. Nothing is updated when a gradient
  /// is not finite, nor is a tensor that no rank made ready or added to.
  /// Collective;
  /// waits for the ranks, unless NCCL queues it, and the stream with tables or a custom rule;
  /// fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
  void step();
  /// Takes the place of `step`, usually after `Replica::assess`, and discards the gradients. It
  /// counts as a skipped step.
  /// Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
  /// fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
  void skip();
  /// Call it after each launch, on the replica's stream, of a CUDA graph that captured a step: it
  /// does the host's part, which is counting, checking and committing checkpoints.
  /// Collective, between steps; waits for the ranks, unless NCCL queues it;
  /// fails on all: not_finite, limit; fails here: invalid_state.
  void replayed();
  /// Calls of `step` and `skip` outside a capture, and of `replayed`. Skipped steps count.
  /// Local; no wait; no errors.
  [[nodiscard]] std::int64_t steps() const;
  /// The steps that were not skipped, which is what a schedule counts.
  /// Local; waits for the stream; fails here: timeout, peer_failed.
  [[nodiscard]] std::int64_t updates() const;
  /// Whether each rank keeps only its share of the state. Local; no wait; no errors.
  [[nodiscard]] bool sharded() const;

  // These set something for every group that has it, or for one, in stream order. Every rank sets
  // the same, which the next step checks. A restore brings the settings back.

  /// Sets the rate of every group. Every rank sets the same.
  /// Local; no wait; fails here: invalid_argument.
  void set_lr(double lr);
  /// Sets the rate of one group. Local; no wait; fails here: invalid_argument.
  void set_lr(int group, double lr);
  /// Sets the weight decay of every group. Local; no wait; fails here: invalid_argument.
  void set_weight_decay(double decay);
  /// Sets the weight decay of one group. Local; no wait; fails here: invalid_argument.
  void set_weight_decay(int group, double decay);
  /// Sets the betas of every group that has them. Local; no wait; fails here: invalid_argument.
  void set_betas(double beta1, double beta2);
  /// Sets the betas of one group. Local; no wait; fails here: invalid_argument.
  void set_betas(int group, double beta1, double beta2);
  /// Sets the momentum of every group that has one.
  /// Local; no wait; fails here: invalid_argument.
  void set_momentum(double momentum);
  /// Sets the momentum of one group. Local; no wait; fails here: invalid_argument.
  void set_momentum(int group, double momentum);
  /// Sets the largest norm of the gradient, or 0 for none.
  /// Local; no wait; fails here: invalid_argument.
  void set_clip(double clip);
  /// Has the schedule multiply every group's rate from now on.
  /// Local; no wait; fails here: invalid_argument.
  void set_schedule(const Schedule& schedule);

  /// The rate that the schedule multiplies. Local; no wait; fails here: invalid_argument.
  [[nodiscard]] double lr(int group = 0) const;
  /// The rate of the next update.
  /// Local; waits for the stream; fails here: invalid_argument.
  [[nodiscard]] double scheduled_lr(int group = 0) const;
  /// Takes a score, such as a validation loss, of which lower is better. Once the scores have
  /// stopped improving, it lowers every group's `lr` and returns true.
  /// Collective, between steps; waits for the ranks; fails on all: invalid_argument, mismatch.
  bool reduce_on_plateau(double score, const PlateauOptions& options = {}) {
    return reduce_on_plateau(score, detail::sized(options));
  }

  /// Puts the moving average into the replica's parameters, to evaluate or export it; `false` puts
  /// the trained ones back, bit for bit. Meanwhile, steps and saves are refused.
  /// Collective, between steps; waits for the ranks; fails on all: invalid_state.
  void use_average(bool use = true);
  /// Whether the parameters hold the moving average. Local; no wait; no errors.
  [[nodiscard]] bool using_average() const;

  /// The names of the state that is kept for a tensor: "master" if it has 16 bits, "step", its
  /// rule's slots, and "ema". "step" is one i64. The others have the tensor's shape, and are f64
  /// for an f64 tensor and otherwise f32.
  /// Local; no wait; fails here: invalid_argument.
  [[nodiscard]] std::vector<std::string> slots(TensorId id) const;
  /// Copies a whole slot to host or device memory. A rank that does not need it passes null.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, mismatch.
  void read_slot(TensorId id, const std::string& slot, void* to, std::int64_t count,
                 DType type) const;
  /// Overwrites a whole slot. Every rank passes the same elements.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, mismatch.
  void write_slot(TensorId id, const std::string& slot, const void* from, std::int64_t count,
                  DType type);
  /// `read_slot` for elements of type `T`.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, mismatch.
  template <class T>
  void read_slot(TensorId id, const std::string& slot, T* to, std::int64_t count) const {
    read_slot(id, slot, to, count, dtype_of<T>());
  }
  /// `write_slot` for elements of type `T`.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, mismatch.
  template <class T>
  void write_slot(TensorId id, const std::string& slot, const T* from, std::int64_t count) {
    write_slot(id, slot, from, count, dtype_of<T>());
  }
  /// Sets `steps` and `updates`, for a run that began elsewhere.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, mismatch.
  void set_steps(std::int64_t steps);

 private:
  Optimizer(Replica& model, const std::vector<Group>& groups,
            detail::Sized<OptimizerOptions> options);
  bool reduce_on_plateau(double score, detail::Sized<PlateauOptions> options);
};

}  // namespace lockstep
