// Moves what autograd computes for a module's parameters into a replica's gradients.
#pragma once

#include <lockstep/replica.hpp>
#include <lockstep/torch/module_tensors.hpp>
#include <lockstep/torch/passes.hpp>
#include <lockstep/torch/placeholder.hpp>

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Autograd hands a leaf with no `grad()` its new gradient without a copy, so the replica's
/// memory is never within reach of `zero_grad`.
///
/// A gradient of `backward` is handed over to the replica if it is the tensor's only one in the
/// grain. Other gradients of `backward`, `accumulate` and `scaled` are added at once. A plain pass
/// may be meant only for an input's gradient, and be followed by `zero_grad`, so its gradients are
/// held back until the grain's last pass or its end.
class Intake {
 public:
  enum class Pass { earlier, last };

  /// `may_scale` is false where the loss scale is certain to stay 1.
  Intake(Replica& replica, const std::vector<ModuleTensor>& tensors, at::Device device,
         bool may_scale)
      : replica_(replica),
        device_(device),
        stream_(current_stream(device)),
        loss_scale_(view_of(const_cast<float*>(replica.loss_scale()), {},
                            at::device(device).dtype(at::kFloat))),
        may_scale_(may_scale),
        progress_(tensors.size()) {
    for (TensorId id = 0; id < replica.size(); ++id) {
      if (tensors[id].is_parameter()) listen_to(id, tensors[id]);
    }
    own_gradient_requests_ = gradient_requests(replica);
  }
  ~Intake() { withdraw(); }
  Intake(const Intake&) = delete;
  Intake& operator=(const Intake&) = delete;

  [[nodiscard]] bool is_open() const { return phase_ == Phase::open && replica_.in_grain(); }
  [[nodiscard]] bool is_lending() const { return phase_ == Phase::lending; }
  /// Whether the latest pass to reach a parameter came outside a grain, or after its last pass.
  [[nodiscard]] bool missed_a_pass() const { return missed_a_pass_; }
  void forget_missed_pass() { missed_a_pass_ = false; }
  /// Says that the program multiplies its losses by the loss scale itself.
  void trust_plain_passes() const { scaled_by_hand_ = true; }
  /// Frees what was handed over. The replica has queued its last use of that.
  void release_handed_over() {
    for (Leaf& leaf : leaves_) leaf.handed_over.reset();
  }

  void open_grain() {
    release_handed_over();
    withdraw();
    for (Progress& progress : progress_) progress.has_gradient = false;
    notice_->scale.reset();
    phase_ = Phase::open;
  }

  /// Adds what is still held back. Throws if the program has edited a `grad()` in the grain.
  void close_grain() {
    const auto is = [](Placeholder::State state) {
      return [state](const Leaf& leaf) { return leaf.placeholder.state() == state; };
    };
    // A zero_grad that no pass follows is usually the top of the loop over grains.
    if (phase_ == Phase::open &&
        std::none_of(leaves_.begin(), leaves_.end(), is(Placeholder::State::intact))) {
      for (Leaf& leaf : leaves_) {
        if (!leaf.held.defined() || !is(Placeholder::State::cleared)(leaf)) continue;
        warn_once(warned_,
                  "zero_grad() came after a grain's last backward pass, and was ignored: the "
                  "gradients still count.");
        leaf.placeholder.place();
      }
    }
    for (Leaf& leaf : leaves_) heed_program(leaf);
    add_held();
  }

  void run(Pass pass, const at::Tensor& loss, bool retain_graph) {
    for (Leaf& leaf : leaves_) {
      if (leaf.placeholder.placed()) heed_program(leaf);
    }
    if (pass == Pass::last) add_held();
    std::vector<at::Tensor> trained;
    for (Progress& progress : progress_) progress.awaited = 0;
    for (const Leaf& leaf : leaves_) {
      if (!leaf.tensor.requires_grad()) continue;
      trained.push_back(leaf.tensor);
      ++progress_[leaf.id].awaited;
    }
    const at::Tensor seed = loss_scale_.to(loss.options()).view(loss.sizes());
    phase_ = pass == Pass::last ? Phase::last_pass : Phase::earlier_pass;
    try {
      differentiate(loss, seed, trained, notice_, retain_graph);
    } catch (...) {
      phase_ = pass == Pass::last ? Phase::closed : Phase::open;
      throw;
    }
    phase_ = pass == Pass::last ? Phase::closed : Phase::open;
    for (TensorId id = 0; pass == Pass::last && id < replica_.size(); ++id) {
      if (progress_[id].has_gradient) replica_.ready(id);
    }
  }

  [[nodiscard]] at::Tensor scaled(const at::Tensor& loss) const {
    return announce_scaled(loss, loss_scale_, notice_);
  }

  /// Makes the reduced gradients the parameters' `grad()`, until `close`.
  void lend() {
    withdraw();
    phase_ = Phase::lending;
    takes_replacements_ = true;
    if (replica_.nonfinite_tensor() >= 0) return;
    for (Leaf& leaf : leaves_) {
      if (leaf.is_first && replica_.used(leaf.id)) leaf.tensor.mutable_grad() = leaf.gradient;
    }
  }

  /// Takes each lent `grad()` that the program has replaced, rather than changed in place.
  void take_replacements() {
    if (!is_lending() || !takes_replacements_) return;
    const at::NoGradGuard no_grad;
    for (Leaf& leaf : leaves_) {
      at::Tensor& given = leaf.tensor.mutable_grad();
      if (!leaf.is_first || !given.defined() || given.is_same(leaf.gradient)) continue;
      leaf.gradient.copy_(std::exchange(given, leaf.gradient).to_dense());
    }
  }

  /// After an update, the replica's gradients may already be those of the next step.
  void stop_taking_replacements() { takes_replacements_ = false; }

  void close() {
    withdraw();
    phase_ = Phase::closed;
  }

 private:
  enum class Phase { closed, open, earlier_pass, last_pass, lending };

  struct Leaf {
    TensorId id;
    bool is_first;  ///< Of those that are tied.
    at::Tensor tensor;
    at::Tensor gradient;  ///< A view of the replica's.
    Placeholder placeholder;
    at::Tensor held = {};  ///< The sum of the grain's plain passes.
    at::Tensor handed_over = {};
  };

  struct Progress {
    bool has_gradient = false;  ///< From this grain, and not yet made ready.
    int awaited = 0;            ///< Leaves that the current pass may yet reach.
  };

  void listen_to(TensorId id, const ModuleTensor& tensor) {
    for (const at::Tensor& handle : tensor.handles()) {
      const bool is_first = handle.is_same(tensor.handles().front());
      leaves_.push_back({id, is_first, handle, tensor.gradient_view(replica_.gradient(id), handle),
                         Placeholder(handle)});
      const std::size_t place = leaves_.size() - 1;
      hooks_.emplace_back(
          handle, notice_, [this, place] { return admit(leaves_[place]); },
          [this, place] { take(leaves_[place]); });
    }
  }

  [[nodiscard]] bool is_collecting() const {
    return phase_ != Phase::closed && phase_ != Phase::lending && !notice_->excluded &&
           replica_.in_grain();
  }

  /// Between steps the module is an ordinary one, whose passes add up in `grad()`.
  bool admit(Leaf& leaf) {
    if (notice_->excluded || phase_ == Phase::lending) return false;
    missed_a_pass_ = !is_collecting();
    if (missed_a_pass_) return !replica_.in_grain();
    if (leaf.placeholder.placed()) {
      heed_program(leaf);
      leaf.placeholder.remove();
    }
    return true;
  }

  void take(Leaf& leaf) {
    if (!is_collecting()) return;
    const at::NoGradGuard no_grad;
    const at::Tensor gradient = leaf.tensor.grad();
    leaf.placeholder.place();
    if (!gradient.defined()) return;
    Progress& progress = progress_[leaf.id];
    if (phase_ == Phase::last_pass && --progress.awaited < 0) {
      throw Error(ErrorCode::invalid_state,
                  c10::str('"', name_of(leaf),
                           "\" got a gradient twice in one backward(), as from a nested pass. Use "
                           "scaled(loss).backward()"));
    }
    const at::Tensor& scale = notice_->scale;
    if (phase_ == Phase::open && !scale.defined()) {
      leaf.held = leaf.held.defined() ? leaf.held.to_dense().add_(gradient) : gradient;
      return;
    }
    if (phase_ == Phase::last_pass && !progress.has_gradient && progress.awaited == 0 &&
        may_hand_over(gradient, leaf.gradient)) {
      return hand_over(leaf, gradient);
    }
    if (phase_ == Phase::open && !scale.is_same(loss_scale_)) {
      // The pass carries another replica's loss scale. The ratio of the two may not fit in f16.
      const at::ScalarType wide = c10::promoteTypes(gradient.scalar_type(), at::kFloat);
      leaf.gradient.add_((gradient.to(wide) * (loss_scale_ / scale)).to(gradient.scalar_type()));
    } else {
      leaf.gradient.add_(gradient);
    }
    progress.has_gradient = phase_ != Phase::last_pass || progress.awaited > 0;
    if (!progress.has_gradient) replica_.ready(leaf.id, native_stream(current_stream(device_)));
  }

  [[nodiscard]] bool may_hand_over(const at::Tensor& given, const at::Tensor& own) const {
    // A program that has asked for a gradient's address may add to it, and handing over would lose
    // that.
    if (gradient_requests(replica_) != own_gradient_requests_) return false;
    if (given.layout() != at::kStrided || given.scalar_type() != own.scalar_type() ||
        given.sizes() != own.sizes() || given.is_conj() || given.is_neg() || given.numel() == 0) {
      return false;
    }
    // A scalar's gradient can be a view of the loss scale, which changes before the update.
    if (given.is_alias_of(loss_scale_)) return false;
    return given.strides() == own.strides() || (given.is_contiguous() && own.is_contiguous());
  }

  void hand_over(Leaf& leaf, const at::Tensor& gradient) {
    const c10::Stream made_on = current_stream(device_);
    if (made_on != stream_) gradient.record_stream(stream_);
    replica_.hand_over(leaf.id, gradient.data_ptr(), native_stream(made_on));
    leaf.handed_over = gradient;
  }

  void heed_program(Leaf& leaf) {
    const Placeholder::State state = leaf.placeholder.state();
    if (state == Placeholder::State::cleared) leaf.held.reset();
    if (state != Placeholder::State::edited) return;
    throw Error(ErrorCode::invalid_state,
                c10::str("the grad() of \"", name_of(leaf),
                         "\" was changed, as by clip_grad_norm_, before the gradients were "
                         "reduced. Call finish() "
                         "on the TorchReplica first, or clip with OptimizerOptions::clip"));
  }

  void add_held() {
    const at::NoGradGuard no_grad;
    const auto holds = [](const Leaf& leaf) { return leaf.held.defined(); };
    if (std::none_of(leaves_.begin(), leaves_.end(), holds)) return;
    if (may_scale_ && !scaled_by_hand_ && loss_scale_.item<float>() != 1) {
      throw Error(ErrorCode::invalid_state,
                  "a plain backward() left out the loss scale, by which the step divides. Call "
                  "backward(loss) or scaled(loss).backward() on the TorchReplica");
    }
    for (Leaf& leaf : leaves_) {
      if (!holds(leaf)) continue;
      // It may have been made on a side stream, which must not reuse it before this one is done.
      if (device_.is_cuda() && leaf.held.has_storage())
        leaf.held.record_stream(current_stream(device_));
      leaf.gradient.add_(std::exchange(leaf.held, at::Tensor()));
      progress_[leaf.id].has_gradient = true;
    }
  }

  void withdraw() {
    for (Leaf& leaf : leaves_) {
      leaf.placeholder.remove();
      leaf.held.reset();
    }
  }

  [[nodiscard]] const std::string& name_of(const Leaf& leaf) const {
    return replica_.tensor(leaf.id).name();
  }

  Replica& replica_;
  at::Device device_;
  c10::Stream stream_;  ///< The replica's.
  at::Tensor loss_scale_;
  bool may_scale_;
  mutable bool scaled_by_hand_ = false;
  std::int64_t own_gradient_requests_ = 0;
  Phase phase_ = Phase::closed;
  bool missed_a_pass_ = false;
  bool takes_replacements_ = false;
  bool warned_ = false;
  std::shared_ptr<PassNotice> notice_ = std::make_shared<PassNotice>();
  std::vector<Progress> progress_;
  std::vector<Leaf> leaves_;
  std::deque<LeafHooks> hooks_;
};

}  // namespace lockstep::detail
