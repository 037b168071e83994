#pragma once

#include <functional>
#include <lockstep/team.hpp>
#include <lockstep/tensor.hpp>

namespace lockstep {

/// How gradients and losses are combined over samples.
enum class Reduction : int { sum, mean };
/// The 16-bit type, if any, in which gradients travel between ranks.
enum class Compression : int { none, bf16, fp16 };

/// How a rank adds up its grains.
enum class Accumulation : int {
  exact,  ///< In f32, or in f64 for an f64 tensor. The sum over the ranks has that type too.
  /// In the gradient itself, whose type the ranks' sum then has too. That saves memory, time and
  /// traffic, but a 16-bit gradient is rounded at every addition. `reproducible` overrides it.
  in_place,
};

/// How the ranks' gradients are summed. The library chooses, from the options and the team.
enum class ReduceMethod : int {
  allreduce,      ///< The transport's own allreduce of each bucket.
  partitioned,    ///< Each slice of a bucket has an owner: for sharding, `compress` and
                  ///< `reproducible`.
  shared_memory,  ///< CPU ranks on one node add straight from each other's memory.
};
/// The value's name, for a log. Local; no wait; fails here: invalid_argument.
LOCKSTEP_API const char* name_of(ReduceMethod method);

/// What an observer of a replica is told. Later releases may add events.
enum class ReplicaEvent : int {
  access,  ///< The library is about to read or write the values, as in a step, a save or a restore.
  finish,  ///< It is about to end this rank's step, in `finish` or in the optimizer's `step`.
  update,  ///< It has written the values or queued such writes. A restore may have changed
           ///< `frozen`.
};

/// An option left at 0 is read from the variable named beside it.
struct ReplicaOptions {
  Stream stream = nullptr;                   ///< Orders all of the replica's work.
  Reduction grain = Reduction::sum;          ///< What the caller adds for a grain.
  Reduction result = Reduction::mean;        ///< What the global batch yields.
  Compression compress = Compression::none;  ///< The type in which gradients travel.
  bool error_feedback = false;    ///< Carries what compression rounds away into the next step.
  bool reproducible = false;      ///< The same bits on any number of ranks.
  bool overlap = true;            ///< Lets `ready` launch buckets; otherwise all leave in `finish`.
  std::int64_t bucket_bytes = 0;  ///< LOCKSTEP_BUCKET, or 25 MiB. The first is smaller.
  /// The first loss scale. By default 65,536 if any trained tensor is f16, and otherwise a fixed 1.
  double loss_scale = 0;
  std::int64_t loss_scale_interval = 2000;  ///< Good steps before the scale doubles. 0 fixes it.
  std::int64_t max_skipped = 100;           ///< More skipped steps in a row are an error.
  std::int64_t check_every = 0;  ///< Steps between calls of `check_identical`. LOCKSTEP_CHECK_EVERY
  Accumulation accumulation = Accumulation::exact;  ///< How a rank adds up its grains.
};

/// A table's reduced gradient, on the team's device, valid until `clear`.
struct Rows {
  std::int64_t count = 0;                 ///< The number of rows.
  const std::int64_t* indices = nullptr;  ///< Ascending, without duplicates.
  const void* values = nullptr;           ///< One row an index: f64 for an f64 table, else f32.
};

/// The outcome of one step, for a log.
struct StepResults {
  std::int64_t step = 0;     ///< Counted from 1, and across resumes. 0 if no step has results yet.
  double loss = 0;           ///< Of the global batch.
  double weight = 0;         ///< The total weight of the global batch.
  double gradient_norm = 0;  ///< The global L2 norm, before clipping.
  std::int64_t skipped_steps = 0;  ///< Up to and including this one.
};

/// This rank's copy of a model, and the reduction of its gradients.
///
/// A step is `begin`, additions to gradients and `ready` for each of this rank's grains, if it has
/// any; then `Optimizer::step`, or `finish` and `clear`. No address ever changes. `ready` and
/// `hand_over` may be called from any thread, the rest from one at a time.
class LOCKSTEP_API Replica : public Trackable {
 public:
  /// Every rank lists the same tensors, in the order that the forward pass uses them. Memory that
  /// the library allocates starts at zero.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, mismatch, limit, unsupported, out_of_memory.
  Replica(Team& team, const std::vector<Tensor>& tensors, const ReplicaOptions& options = {})
      : Replica(team, tensors, detail::sized(options)) {}

  /// The number of tensors. Local; no wait; no errors.
  [[nodiscard]] int size() const;
  /// The id of the tensor of this name. Local; no wait; fails here: invalid_argument.
  [[nodiscard]] TensorId find(const std::string& name) const;
  /// A tensor as it was described. Local; no wait; fails here: invalid_argument.
  [[nodiscard]] const Tensor& tensor(TensorId id) const;
  /// The stream that orders the replica's work. Local; no wait; no errors.
  [[nodiscard]] Stream stream() const;

  /// Memory on the team's device. Local; no wait; fails here: invalid_argument.
  [[nodiscard]] void* values(TensorId id) const;
  /// A parameter's gradient. Callers only add to it, between `begin` and the tensor's `ready`.
  /// After `finish` it holds the reduced gradient.
  /// Local; no wait; fails here: invalid_argument.
  [[nodiscard]] void* gradient(TensorId id) const;
  /// The same, checked against the tensor's type. Local; no wait; fails here: invalid_argument.
  template <class T>
  [[nodiscard]] T* values(TensorId id) const {
    return static_cast<T*>(values_as(id, dtype_of<T>()));
  }
  /// The same, checked against the gradient's type.
  /// Local; no wait; fails here: invalid_argument.
  template <class T>
  [[nodiscard]] T* gradient(TensorId id) const {
    return static_cast<T*>(gradient_as(id, dtype_of<T>()));
  }

  /// Copies the root's parameters, tables and buffers to every rank, in place.
  /// Collective, between steps; waits for the ranks, unless NCCL queues it;
  /// fails on all: invalid_argument.
  void replicate(int root = 0);
  /// Says that every rank has written the same new values, so that fp32 masters follow them.
  /// Local; no wait; no errors.
  void changed();
  /// Gives every rank the root's buffers.
  /// Collective, between steps; waits for the ranks, unless NCCL queues it;
  /// fails on all: invalid_argument.
  void broadcast_buffers(int root = 0);
  /// Averages floating-point buffers, and gives the others rank 0's values.
  /// Collective, between steps; waits for the ranks, unless NCCL queues it; fails on all: mismatch.
  void average_buffers();
  /// Throws, naming ranks and tensor, unless parameters and tables match bit for bit.
  /// Collective, between steps; waits for the ranks and the stream; fails on all: drift.
  void check_identical();
  /// A frozen tensor is neither awaited nor updated. Call it on every rank, between steps.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  void freeze(TensorId id, bool frozen = true);
  /// Whether a tensor is frozen now. Local; no wait; fails here: invalid_argument.
  [[nodiscard]] bool frozen(TensorId id) const;
  /// Sets the one function to call whenever the library has written the values, or has queued such
  /// writes on the replica's stream; as for a host that keeps a copy in another layout.
  /// Local; no wait; no errors.
  void on_update(std::function<void()> callback);
  /// For adapters to other frameworks, which leave `on_update` to the program. `observer` is called
  /// until the returned token is destroyed. What it throws reaches every rank.
  /// Local; no wait; fails here: invalid_argument.
  [[nodiscard]] std::shared_ptr<void> observe(std::function<void(ReplicaEvent)> observer);
  /// How steps are reduced. Ask between steps: it can change when an optimizer is made, and when
  /// shared memory runs out. Destroying an optimizer does not change it.
  /// Local; no wait; no errors.
  [[nodiscard]] ReduceMethod reduce_method() const;

  /// Opens a grain.
  /// Local; no wait;
  /// fails here: invalid_argument, invalid_state, unsupported, timeout, peer_failed.
  void begin(const Grain& grain = {});
  /// Whether this rank is between `begin` and `finish`. Any thread may ask.
  /// Local; no wait; no errors.
  [[nodiscard]] bool in_grain() const;
  /// Changes the weight of the current grain, before its first `ready`.
  /// Local; no wait; fails here: invalid_argument, invalid_state, unsupported.
  void set_weight(double weight);
  /// Adds to the current grain's loss, which is a sum or a mean as its gradient is, and unscaled.
  /// Local; no wait; fails here: invalid_state.
  void add_loss(double loss);
  /// The same for kernels: a number on the team's device, to add to on the replica's stream.
  /// Local; no wait; no errors.
  [[nodiscard]] double* loss_slot() const;
  /// The factor to apply to every gradient, on the team's device. It is 1 unless fp16 is in use.
  /// Local; no wait; no errors.
  [[nodiscard]] const float* loss_scale() const;
  /// Says that the current grain adds no more to this gradient. Never blocks. On the last grain it
  /// launches the buckets that are complete.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  void ready(TensorId id);
  /// The same, for a gradient written on another stream.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  void ready(TensorId id, Stream stream);
  /// Like `ready`, for a gradient that the grain has left in the caller's memory. The grain must
  /// not also add to `gradient(id)`, unless the tensor is tied. The memory is on the team's device,
  /// has the layout and the type of `gradient(id)`, and may be overwritten. It is the caller's
  /// again after the next `begin`, `clear` or optimizer's `step` or `skip`, in the order of the
  /// replica's stream, and not yet after `finish`.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  void hand_over(TensorId id, void* gradient);
  /// The same, for a gradient written on another stream.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  void hand_over(TensorId id, void* gradient, Stream stream);
  /// Adds rows to a table's gradient, in stream order. Both arrays are on the team's device, and
  /// `values` has the table's gradient type. Indices count from `first_row`, and may repeat.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  void add_rows(TensorId id, const std::int64_t* indices, const void* values, std::int64_t count,
                std::int64_t first_row = 0);

  /// Completes the reduction and leaves it, unscaled, in the gradients. A second call does nothing.
  /// Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
  /// fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
  void finish();
  /// Completes the reduction far enough for the results below, and sends nothing that the
  /// optimizer's `step` would not. The gradients cannot be read. The optimizer's `step` or `skip`
  /// follows, or `clear`. A second call does nothing.
  /// Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
  /// fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
  void assess();
  /// Discards a finished gradient, so that the next step can begin.
  /// Local; no wait; fails here: invalid_state.
  void clear();

  // Results of the last finished step, the same on every rank. Each waits for the replica's stream.

  /// The loss of the last finished step, which is the same on every rank.
  /// Local; waits for the stream; fails here: timeout, peer_failed.
  [[nodiscard]] double loss() const;
  /// The total weight of the global batch.
  /// Local; waits for the stream; fails here: timeout, peer_failed.
  [[nodiscard]] double weight() const;
  /// The global L2 norm, before clipping.
  /// Local; waits for the stream; fails here: timeout, peer_failed.
  [[nodiscard]] double gradient_norm() const;
  /// That of one parameter or table. Only between steps.
  /// Local; waits for the stream; fails here: invalid_argument, invalid_state.
  [[nodiscard]] double gradient_norm_of(TensorId id) const;
  /// Whether no rank had a grain of any weight. Ranks that run out of data step until it is true.
  /// Local; waits for the stream; fails here: timeout, peer_failed.
  [[nodiscard]] bool idle() const;
  /// The first tensor with a NaN or an infinity in its gradient, which skips the step; or -1.
  /// Local; waits for the stream; fails here: timeout, peer_failed.
  [[nodiscard]] TensorId nonfinite_tensor() const;
  /// How many steps have been skipped: for that reason, or by an optimizer's `skip` or
  /// `skip_above`.
  /// Local; waits for the stream; fails here: timeout, peer_failed.
  [[nodiscard]] std::int64_t skipped_steps() const;
  /// Whether any rank made the tensor ready, or added anything but zeros to its gradient.
  /// Local; waits for the stream; fails here: invalid_argument.
  [[nodiscard]] bool used(TensorId id) const;
  /// A table's reduced gradient. Only between `finish` and `clear`.
  /// Local; waits for the stream; fails here: invalid_argument, invalid_state.
  [[nodiscard]] Rows rows(TensorId id) const;

  /// The results of the newest step that the device has got through. It never waits, so on a GPU
  /// that may be an earlier step than the last, and another one on each rank.
  /// Local; no wait; fails here: timeout, peer_failed.
  [[nodiscard]] StepResults latest() const;

 protected:
  explicit Replica(std::shared_ptr<detail::Saveable> state) : Trackable(std::move(state)) {}

 private:
  Replica(Team& team, const std::vector<Tensor>& tensors, detail::Sized<ReplicaOptions> options);
  [[nodiscard]] void* values_as(TensorId id, DType type) const;
  [[nodiscard]] void* gradient_as(TensorId id, DType type) const;
};

namespace detail {
/// How often `gradient` has been called. By this an adapter tells whether the program adds to any.
LOCKSTEP_API std::int64_t gradient_requests(const Replica& replica);
}  // namespace detail

}  // namespace lockstep
