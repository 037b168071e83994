#pragma once

#include <lockstep/replica.hpp>
#include <lockstep/torch/intake.hpp>
#include <lockstep/torch/module_tensors.hpp>

#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/autograd.h>

#include <memory>
#include <utility>
#include <vector>

namespace lockstep {

/// For `TorchReplica`.
struct TorchOptions {
  /// Whether the losses given to `backward` are means over a grain's samples, or sums.
  Reduction loss = Reduction::mean;
  /// Its `grain` is replaced by `loss`, and its `stream` by torch's current one.
  ReplicaOptions replica = {};
};

/// A replica of a module's parameters and buffers, under their names, which stay where they are.
///
/// A grain is `begin`, the forward pass and `backward`. A step ends with `Optimizer::step`; or with
/// `finish`, the `step` of one of torch's optimizers, and `clear`. A parameter's `grad()` holds its
/// gradient only between `finish` and `clear`, and `zero_grad` is not needed.
class TorchReplica : private detail::ModuleTensors, public Replica {
 public:
  /// Gives every rank the values of rank 0. The module is on `torch_device(team)`, and is trained
  /// on the stream that is current now.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, mismatch, limit, unsupported, out_of_memory.
  TorchReplica(Team& team, const torch::nn::Module& module, const TorchOptions& options = {})
      : ModuleTensors(team, module),
        Replica(team, descriptions(), replica_options(options, module_device())),
        stream_(detail::current_stream(module_device())),
        loss_slot_(
            detail::view_of(loss_slot(), {}, at::device(module_device()).dtype(at::kDouble))),
        intake_(*this, module_tensors(), module_device(), may_scale(options)) {
    for (TensorId id = 0; id < size(); ++id) {
      frozen_.push_back(module_tensors()[id].is_parameter() && frozen(id));
    }
    observation_ = observe([this](ReplicaEvent event) { respond_to(event); });
    Replica::replicate();
  }

  /// Takes its hooks off the module.
  /// Collective; waits for the ranks only if the team ends with it; fails on all: mismatch.
  ~TorchReplica() = default;
  TorchReplica(const TorchReplica&) = delete;
  TorchReplica& operator=(const TorchReplica&) = delete;

  /// For one of torch's optimizers. Unlike the module's list, it has tied weights once.
  /// Local; no wait; no errors.
  [[nodiscard]] std::vector<at::Tensor> parameters() const {
    std::vector<at::Tensor> all;
    for (const detail::ModuleTensor& tensor : module_tensors()) {
      if (tensor.is_parameter()) all.push_back(tensor.handles().front());
    }
    return all;
  }

  /// Opens a grain, and discards whatever backward passes outside one have left in `grad()`.
  /// Local; no wait;
  /// fails here: invalid_argument, invalid_state, unsupported, timeout, peer_failed.
  void begin(const Grain& grain = {}) {
    check_stream();
    follow_module();
    follow_freezing();
    check_frozen();
    if (in_grain()) intake_.close_grain();
    Replica::begin(grain);
    intake_.open_grain();
    has_begun_ = true;
  }

  /// The grain's last backward pass, during which gradients leave. It records `loss`, applies the
  /// loss scale, and differentiates with respect to this module's parameters alone.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  void backward(const at::Tensor& loss, bool retain_graph = false) {
    record(loss);
    intake_.run(detail::Intake::Pass::last, loss, retain_graph);
  }

  /// The same for the passes before the last, which only add up.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  void accumulate(const at::Tensor& loss, bool retain_graph = false) {
    record(loss);
    intake_.run(detail::Intake::Pass::earlier, loss, retain_graph);
  }

  /// Records `loss`, and returns it times the loss scale, for a backward pass of torch's own. Such
  /// a pass adds to every replica with an open grain, and its gradients leave only when the step
  /// ends.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  [[nodiscard]] at::Tensor scaled(const at::Tensor& loss) {
    record(loss);
    return intake_.scaled(loss);
  }

  /// A program that asks for the loss scale is trusted to apply it to its plain backward passes.
  /// Local; no wait; no errors.
  [[nodiscard]] const float* loss_scale() const {
    intake_.trust_plain_passes();
    return Replica::loss_scale();
  }

  /// Completes the reduction and puts it in `grad()`. It leaves that undefined for a parameter that
  /// no rank used, and for all if any is not finite, so torch's optimizers skip them.
  /// Collective; waits for the ranks and the stream;
  /// fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
  void finish() {
    Replica::finish();
    check_step_without_grain();
    intake_.lend();
  }

  /// Ends a step that one of torch's optimizers has made.
  /// Local; no wait; fails here: invalid_state.
  void clear() {
    Replica::clear();
    intake_.release_handed_over();
    intake_.close();
    follow_module();
    collect();
  }

  /// Copies the root's parameters and buffers to every rank.
  /// Collective, between steps; waits for the ranks, unless NCCL queues it;
  /// fails on all: invalid_argument.
  void replicate(int root = 0) {
    collect();
    Replica::replicate(root);
  }

  /// Call it after writing to parameters through `data()` or a pointer. Other writes are noticed.
  /// Local; no wait; no errors.
  void changed() {
    collect();
    Replica::changed();
  }

  /// Sets `requires_grad` too. Local; no wait; fails here: invalid_argument, invalid_state.
  void freeze(TensorId id, bool frozen = true) {
    Replica::freeze(id, frozen);
    set_requires_grad(id, !frozen);
  }

 private:
  static ReplicaOptions replica_options(const TorchOptions& options, at::Device device) {
    ReplicaOptions chosen = options.replica;
    chosen.grain = options.loss;
    chosen.stream = detail::native_stream(detail::current_stream(device));
    return chosen;
  }

  [[nodiscard]] bool may_scale(const TorchOptions& options) const {
    for (TensorId id = 0; id < size(); ++id) {
      if (module_tensors()[id].is_parameter() && tensor(id).type() == f16) return true;
    }
    return options.replica.loss_scale != 0;
  }

  void respond_to(ReplicaEvent event) {
    const c10::StreamGuard on_stream(stream_);
    if (event == ReplicaEvent::access) {
      follow_module();
      intake_.take_replacements();
    }
    if (event == ReplicaEvent::finish) end_step();
    if (event != ReplicaEvent::update || following_module_) return;
    for (detail::ModuleTensor& tensor : module_tensors()) tensor.publish();
    follow_freezing();
    if (!in_grain()) intake_.release_handed_over();
    intake_.stop_taking_replacements();
    check_step_without_grain();
  }

  void end_step() {
    if (intake_.is_lending()) return;
    if (in_grain()) {
      intake_.close_grain();
      if (intake_.missed_a_pass()) warn_of_missed_pass();
    }
    missed_whole_step_ = intake_.missed_a_pass() && !in_grain();
    intake_.forget_missed_pass();
    intake_.close();
  }

  /// A rank may rightly have no grain, and have run a pass for another purpose. So a missing
  /// `begin` is certain only once the step has shown that no rank had a grain.
  void check_step_without_grain() {
    if (!std::exchange(missed_whole_step_, false)) return;
    const bool no_rank_began = idle();
    if (no_rank_began && !has_begun_) {
      throw Error(ErrorCode::invalid_state,
                  "a backward pass reached the module, but the step had no grain, so nothing was "
                  "trained. Call begin() on the TorchReplica before each forward pass");
    }
    if (no_rank_began || !has_begun_) warn_of_missed_pass();
  }

  void warn_of_missed_pass() {
    detail::warn_once(warned_,
                      "a backward pass reached the module before begin() or after backward(loss), "
                      "so its gradients are not part of the step.");
  }

  void record(const at::Tensor& loss) {
    if (!intake_.is_open()) {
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

  void check_stream() const {
    if (detail::current_stream(module_device()) == stream_) return;
    throw Error(ErrorCode::invalid_state,
                "torch's current stream is not the one that the TorchReplica was made on. Make it "
                "under the stream guard that you train under");
  }

  void check_frozen() const {
    for (TensorId id = 0; id < size(); ++id) {
      if (!frozen_[id] || !module_tensors()[id].requires_grad()) continue;
      throw Error(
          ErrorCode::invalid_state,
          c10::str('"', tensor(id).name(),
                   "\" requires a gradient, but is frozen. Call freeze(id, false) on every rank"));
    }
  }

  /// Throws if a tensor has moved, and brings twins and f32 masters up to date with those written.
  void follow_module() {
    const c10::StreamGuard on_stream(stream_);
    for (const detail::ModuleTensor& tensor : module_tensors()) tensor.check_attached();
    bool masters_are_stale = false;
    for (detail::ModuleTensor& tensor : module_tensors()) {
      if (!tensor.was_written()) continue;
      tensor.collect();
      masters_are_stale = masters_are_stale || tensor.is_16_bit_parameter();
    }
    if (!masters_are_stale) return;
    // The module has these values already. Publishing them would make its graphs look stale.
    following_module_ = true;
    try {
      Replica::changed();
    } catch (...) {
      following_module_ = false;
      throw;
    }
    following_module_ = false;
  }

  /// A restore freezes and thaws tensors as the saved run did.
  void follow_freezing() {
    for (TensorId id = 0; id < size(); ++id) {
      if (module_tensors()[id].is_parameter() && frozen(id) != frozen_[id])
        set_requires_grad(id, !frozen(id));
    }
  }

  void set_requires_grad(TensorId id, bool required) {
    frozen_[id] = !required;
    for (const at::Tensor& handle : module_tensors()[id].handles())
      handle.set_requires_grad(required);
  }

  void collect() {
    const c10::StreamGuard on_stream(stream_);
    for (detail::ModuleTensor& tensor : module_tensors()) tensor.collect();
  }

  c10::Stream stream_;
  at::Tensor loss_slot_;
  detail::Intake intake_;
  std::vector<bool> frozen_;  ///< As the module was last told.
  bool has_begun_ = false;
  bool missed_whole_step_ = false;
  bool following_module_ = false;
  bool warned_ = false;
  std::shared_ptr<void> observation_;
};

}  // namespace lockstep
