#pragma once

#include <lockstep/replica.hpp>
#include <lockstep/torch/leaf_hooks.hpp>
#include <lockstep/torch/module_tensors.hpp>

#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/autograd.h>

#include <deque>

namespace lockstep {

struct TorchOptions {
  /// Whether the losses given to `backward` are means over a grain's samples, or sums.
  Reduction loss = Reduction::mean;
  /// Its `grain` is replaced by `loss`, and its `stream` by torch's current one.
  ReplicaOptions replica = {};
};

/// A replica of a module's parameters and buffers, under their names, which stay where they are.
///
/// A grain is `begin`, the forward pass and `backward`. A step ends with `Optimizer::step`; or with
/// `finish`, the `step` of one of torch's optimizers, and `clear`. A parameter has a `grad()` only
/// between those last two, so `zero_grad` is not needed, and does no harm.
class TorchReplica : private detail::ModuleTensors, public Replica {
 public:
  /// Collective. Gives every rank the values of rank 0. The module is on `torch_device(team)`, and
  /// is trained on the stream that is current now.
  TorchReplica(Team& team, const torch::nn::Module& module, const TorchOptions& options = {})
      : ModuleTensors(team, module),
        Replica(team, descriptions(), replica_options(options, module_device())),
        stream_(detail::current_stream(module_device())),
        loss_slot_(scalar_at(loss_slot(), at::kDouble)),
        loss_scale_(scalar_at(const_cast<float*>(loss_scale()), at::kFloat)),
        progress_(module_tensors().size()) {
    for (TensorId id = 0; id < size(); ++id) {
      if (module_tensors()[id].is_parameter()) listen_to(id);
    }
    Replica::replicate();
    publish();
    on_update([this] { publish(); });
  }

  ~TorchReplica() {
    on_update(nullptr);
    withdraw_gradients();
  }
  TorchReplica(const TorchReplica&) = delete;
  TorchReplica& operator=(const TorchReplica&) = delete;

  /// For one of torch's optimizers. Unlike the module's list, it has tied weights once.
  [[nodiscard]] std::vector<at::Tensor> parameters() const {
    std::vector<at::Tensor> all;
    for (const detail::ModuleTensor& tensor : module_tensors()) {
      if (tensor.is_parameter()) all.push_back(tensor.handles().front());
    }
    return all;
  }

  /// Opens a grain, and discards whatever backward passes outside one have left in `grad()`.
  void begin(const Grain& grain = {}) {
    check_module();
    Replica::begin(grain);
    withdraw_gradients();
    for (Progress& progress : progress_) progress.has_gradient = false;
    phase_ = Phase::open;
  }

  /// The grain's last backward pass, during which gradients leave. It records `loss`, applies the
  /// loss scale, and differentiates with respect to this module's parameters alone.
  void backward(const at::Tensor& loss, bool retain_graph = false) {
    record(loss);
    phase_ = Phase::last_pass;
    differentiate(loss, retain_graph);
    phase_ = Phase::closed;
    for (TensorId id = 0; id < size(); ++id) {
      if (progress_[id].has_gradient) ready(id);
    }
  }

  /// The same for the passes before the last, which only add up.
  void accumulate(const at::Tensor& loss, bool retain_graph = false) {
    record(loss);
    differentiate(loss, retain_graph);
  }

  /// Records `loss`, and returns it times the loss scale, for a backward pass of torch's own. Such
  /// a pass adds to every replica with an open grain, and its gradients leave only when the step
  /// ends.
  [[nodiscard]] at::Tensor scaled(const at::Tensor& loss) {
    record(loss);
    return loss * loss_scale_;
  }

  /// Collective. Completes the reduction and puts it in `grad()`. It leaves that undefined for a
  /// parameter that no rank used, and for all if any is not finite, so torch's optimizers skip
  /// them.
  void finish() {
    Replica::finish();
    withdraw_gradients();
    phase_ = Phase::finished;
    if (nonfinite_tensor() >= 0) return;
    for (Leaf& leaf : leaves_) {
      if (leaf.is_first && used(leaf.id)) leaf.tensor.mutable_grad() = leaf.gradient;
    }
  }

  /// Ends a step that one of torch's optimizers has made.
  void clear() {
    Replica::clear();
    withdraw_gradients();
    collect();
    phase_ = Phase::closed;
  }

  /// Collective.
  void replicate(int root = 0) {
    collect();
    Replica::replicate(root);
  }

  /// Call it after writing to parameters, as in weight clipping.
  void changed() {
    collect();
    Replica::changed();
  }

  /// Sets `requires_grad` too.
  void freeze(TensorId id, bool frozen = true) {
    Replica::freeze(id, frozen);
    progress_[id].frozen = frozen;
    for (const at::Tensor& handle : module_tensors()[id].handles())
      handle.set_requires_grad(!frozen);
  }

 private:
  enum class Phase { closed, open, last_pass, finished };

  struct Leaf {
    TensorId id;
    bool is_first;  ///< Of those that are tied.
    at::Tensor tensor;
    at::Tensor gradient;
  };

  struct Progress {
    bool frozen = false;
    bool has_gradient = false;  ///< From this grain, and not yet made ready.
    int awaited = 0;            ///< Leaves that the current pass may yet reach.
  };

  static ReplicaOptions replica_options(const TorchOptions& options, at::Device device) {
    ReplicaOptions chosen = options.replica;
    chosen.grain = options.loss;
    chosen.stream = detail::native_stream(detail::current_stream(device));
    return chosen;
  }

  [[nodiscard]] at::Tensor scalar_at(void* data, at::ScalarType type) const {
    return detail::view_of(data, {}, at::device(module_device()).dtype(type));
  }

  void listen_to(TensorId id) {
    const detail::ModuleTensor& tensor = module_tensors()[id];
    progress_[id].frozen = !tensor.requires_grad();
    for (const at::Tensor& handle : tensor.handles()) {
      const bool is_first = handle.is_same(tensor.handles().front());
      leaves_.push_back({id, is_first, handle, tensor.gradient_view(gradient(id), handle)});
      hooks_.emplace_back(
          handle, [this] { return phase_ != Phase::finished; },
          [this, place = leaves_.size() - 1] { take_gradient(leaves_[place]); });
    }
  }

  /// Autograd hands a leaf with no `grad()` its new gradient without a copy, so moving it on from
  /// there costs one addition, and the replica's memory is never within reach of `zero_grad`.
  void take_gradient(Leaf& leaf) {
    const bool collecting = phase_ == Phase::open || phase_ == Phase::last_pass;
    if (!collecting || !in_grain() || !leaf.tensor.grad().defined()) return;
    Progress& progress = progress_[leaf.id];
    if (phase_ == Phase::last_pass && --progress.awaited < 0) {
      throw Error(ErrorCode::invalid_state,
                  c10::str('"', module_tensors()[leaf.id].name(),
                           "\" got a gradient twice in one backward(), as from a nested pass. Use "
                           "scaled(loss).backward()"));
    }
    const at::NoGradGuard no_grad;
    leaf.gradient.add_(std::exchange(leaf.tensor.mutable_grad(), at::Tensor()));
    progress.has_gradient = phase_ == Phase::open || progress.awaited > 0;
    if (!progress.has_gradient) {
      ready(leaf.id, detail::native_stream(detail::current_stream(module_device())));
    }
  }

  void record(const at::Tensor& loss) {
    if (phase_ != Phase::open || !in_grain()) {
      throw Error(ErrorCode::invalid_state,
                  "a backward pass needs an open grain. Call begin() first, accumulate() for every "
                  "pass of the grain but the last, and backward() once");
    }
    if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
      throw Error(ErrorCode::invalid_argument,
                  "a loss must be one number that requires a gradient");
    }
    check_stream();
    loss_slot_.add_(loss.detach().squeeze());
  }

  void differentiate(const at::Tensor& loss, bool retain_graph) {
    std::vector<at::Tensor> inputs;
    for (Progress& progress : progress_) progress.awaited = 0;
    for (const Leaf& leaf : leaves_) {
      if (!leaf.tensor.requires_grad()) continue;
      inputs.push_back(leaf.tensor);
      ++progress_[leaf.id].awaited;
    }
    if (inputs.empty()) return;  // To autograd that would mean every leaf.
    const at::Tensor seed = loss_scale_.to(loss.options()).view(loss.sizes());
    torch::autograd::backward({loss}, {seed}, retain_graph, false, inputs);
  }

  void check_stream() const {
    if (detail::current_stream(module_device()) == stream_) return;
    throw Error(ErrorCode::invalid_state,
                "torch's current stream is not the one that the TorchReplica was made on. Make it "
                "under the stream guard that you train under");
  }

  void check_module() const {
    check_stream();
    for (TensorId id = 0; id < size(); ++id) {
      const detail::ModuleTensor& tensor = module_tensors()[id];
      tensor.check_attached();
      if (progress_[id].frozen && tensor.requires_grad()) {
        throw Error(
            ErrorCode::invalid_state,
            c10::str(
                '"', tensor.name(),
                "\" requires a gradient, but is frozen. Call freeze(id, false) on every rank"));
      }
    }
  }

  void withdraw_gradients() {
    for (Leaf& leaf : leaves_) leaf.tensor.mutable_grad().reset();
  }

  void collect() {
    const c10::StreamGuard on_stream(stream_);
    for (detail::ModuleTensor& tensor : module_tensors()) tensor.collect();
  }

  void publish() {
    const c10::StreamGuard on_stream(stream_);
    for (detail::ModuleTensor& tensor : module_tensors()) tensor.publish();
  }

  c10::Stream stream_;
  at::Tensor loss_slot_;
  at::Tensor loss_scale_;
  Phase phase_ = Phase::closed;
  std::vector<Progress> progress_;
  std::vector<Leaf> leaves_;
  std::deque<detail::LeafHooks> hooks_;
};

}  // namespace lockstep
