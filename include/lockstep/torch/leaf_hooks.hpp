// Listens to autograd's accumulation into one parameter.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <functional>
#include <memory>

namespace lockstep::detail {

/// What a replica is told about a backward pass that is crossing its parameters.
struct PassNotice {
  bool excluded = false;  ///< The pass is another replica's `backward` or `accumulate`.
  at::Tensor scale;       ///< Defined while the pass comes from any replica's `scaled`.
};

/// Both callbacks run on autograd's thread and stream, until this object is destroyed.
class LeafHooks {
 public:
  /// While `admit` returns false, gradients are dropped. `arrived` follows each addition to
  /// `grad()`.
  LeafHooks(const at::Tensor& leaf, std::shared_ptr<PassNotice> notice, std::function<bool()> admit,
            std::function<void()> arrived) {
    // A frozen leaf has no accumulator, but takes up a living one when it is thawed.
    const bool required = leaf.requires_grad();
    leaf.set_requires_grad(true);
    accumulator_ = torch::autograd::impl::grad_accumulator(leaf);
    leaf.set_requires_grad(required);

    auto before = std::make_unique<Before>(std::move(notice), std::move(admit));
    before_ = before.get();
    accumulator_->add_pre_hook(std::move(before));
    after_ = accumulator_->add_post_hook(std::make_unique<After>(std::move(arrived)));
  }

  ~LeafHooks() {
    auto& hooks = accumulator_->pre_hooks();
    const auto is_ours = [&](const auto& hook) { return hook.get() == before_; };
    hooks.erase(std::remove_if(hooks.begin(), hooks.end(), is_ours), hooks.end());
    accumulator_->del_post_hook(after_);
  }

  LeafHooks(const LeafHooks&) = delete;
  LeafHooks& operator=(const LeafHooks&) = delete;

  /// The notice of the replica whose parameter `node` accumulates into, or null.
  static std::shared_ptr<PassNotice> notice_at(torch::autograd::Node& node) {
    for (const auto& hook : node.pre_hooks()) {
      if (const auto* before = dynamic_cast<const Before*>(hook.get())) return before->notice();
    }
    return nullptr;
  }

 private:
  using Gradients = torch::autograd::variable_list;

  class Before : public torch::autograd::FunctionPreHook {
   public:
    Before(std::shared_ptr<PassNotice> notice, std::function<bool()> admit)
        : notice_(std::move(notice)), admit_(std::move(admit)) {}
    [[nodiscard]] const std::shared_ptr<PassNotice>& notice() const { return notice_; }
    Gradients operator()(const Gradients& gradients) override {
      return admit_() ? gradients : Gradients(gradients.size());
    }

   private:
    std::shared_ptr<PassNotice> notice_;
    std::function<bool()> admit_;
  };

  class After : public torch::autograd::FunctionPostHook {
   public:
    explicit After(std::function<void()> arrived) : arrived_(std::move(arrived)) {}
    Gradients operator()(const Gradients& outputs, const Gradients& /*inputs*/) override {
      arrived_();
      return outputs;
    }

   private:
    std::function<void()> arrived_;
  };

  /// A leaf holds its accumulator weakly: without this, each forward pass would make a new one.
  decltype(torch::autograd::impl::grad_accumulator(at::Tensor())) accumulator_;
  const Before* before_ = nullptr;
  std::uintptr_t after_ = 0;
};

}  // namespace lockstep::detail
