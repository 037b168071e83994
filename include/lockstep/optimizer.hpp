#pragma once

#include <lockstep/replica.hpp>

namespace lockstep {

namespace detail {
inline namespace optimizer {
struct Hyperparameters;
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

/// Any one of the rules above, from which it converts implicitly.
class LOCKSTEP_API Rule {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Rule(const SGD& rule) : Rule(detail::sized(rule)) {}
  Rule(const Adam& rule) : Rule(detail::sized(rule)) {}
  Rule(const AdamW& rule) : Rule(detail::sized(rule)) {}
  Rule(const Adagrad& rule) : Rule(detail::sized(rule)) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct detail::Access;
  explicit Rule(detail::Sized<SGD> rule);
  explicit Rule(detail::Sized<Adam> rule);
  explicit Rule(detail::Sized<AdamW> rule);
  explicit Rule(detail::Sized<Adagrad> rule);
  std::shared_ptr<const detail::Hyperparameters> state_;
};

/// Tensors that share a rule. One group may list none, and takes all that no other group lists.
struct Group {
  Rule rule;
  std::vector<TensorId> tensors = {};
};

/// Whether each rank keeps and updates only its share of the optimizer's state (ZeRO-1).
/// `automatic` does so where it is also the fastest way: on CPU ranks that share one node.
enum class Sharding : int { automatic, off, on };

struct OptimizerOptions {
  Sharding shard = Sharding::automatic;
  double clip = 0;  ///< The largest global gradient norm, or 0 for no clipping.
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
  /// Collective. Call it after each launch, on the replica's stream, of a CUDA graph that captured
  /// a step: it does the host's part, which is counting, checking and committing checkpoints.
  void replayed();
  /// Calls of `step` outside a capture, and of `replayed`. Skipped steps count.
  [[nodiscard]] std::int64_t steps() const;

  /// Sets the rate of every group, or of one, in stream order. Every rank sets the same.
  void set_lr(double lr);
  void set_lr(int group, double lr);
  [[nodiscard]] double lr(int group = 0) const;
  [[nodiscard]] bool sharded() const;

 private:
  Optimizer(Replica& model, const std::vector<Group>& groups,
            detail::Sized<OptimizerOptions> options);
};

}  // namespace lockstep
