#pragma once

#include <functional>
#include <list>
#include <memory>

namespace lockstep::detail::inline base {

/// Functions that run, in the order in which they were added, whenever their owner says so.
template <class... Arguments>
class Hooks {
 public:
  /// The hook stays until the returned token is destroyed, which may outlive this object.
  [[nodiscard]] std::shared_ptr<void> add(std::function<void(Arguments...)> hook) {
    const auto place = hooks_->insert(hooks_->end(), std::move(hook));
    return {&*place, [hooks = hooks_, place](void*) { hooks->erase(place); }};
  }

  void run(Arguments... arguments) const {
    // A hook may destroy its own token.
    for (auto next = hooks_->begin(); next != hooks_->end();) std::function (*next++)(arguments...);
  }

 private:
  using List = std::list<std::function<void(Arguments...)>>;
  std::shared_ptr<List> hooks_ = std::make_shared<List>();
};

}  // namespace lockstep::detail::inline base
