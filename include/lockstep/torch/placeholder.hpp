// Notices what a program does to a parameter's grad() while the gradient is in the replica.
#pragma once

#include <ATen/ATen.h>

#include <vector>

namespace lockstep::detail {

/// Stands in for `grad()` from a backward pass until the grain ends. An undefined `grad()` would
/// let `clip_grad_norm_` do nothing, in silence.
///
/// It is one number on the host, so reading it never waits for a GPU. Its value is compared, since
/// torch's utilities write through `data()`, which leaves no version behind; and the value is so
/// large that any clipping changes it. It has one axis more than the parameter, so torch refuses to
/// add it to that.
class Placeholder {
 public:
  enum class State {
    absent,   ///< No pass has reached the parameter.
    intact,   ///< The program has left it alone.
    cleared,  ///< By some form of `zero_grad`.
    edited,
  };

  explicit Placeholder(const at::Tensor& parameter)
      : parameter_(parameter),
        number_(at::empty(std::vector<std::int64_t>(parameter.dim() + 1, 1),
                          at::device(at::kCPU).dtype(at::kDouble))) {}

  void place() {
    *number_.data_ptr<double>() = untouched;
    parameter_.mutable_grad() = number_;
    placed_ = true;
  }

  /// Leaves `grad()` undefined.
  void remove() {
    parameter_.mutable_grad().reset();
    placed_ = false;
  }

  [[nodiscard]] bool placed() const { return placed_; }

  [[nodiscard]] State state() const {
    const at::Tensor& gradient = parameter_.grad();
    const State if_empty = placed_ ? State::cleared : State::absent;
    if (!gradient.defined()) return if_empty;
    if (!gradient.has_storage() || !gradient.is_alias_of(number_)) {
      return gradient.to_dense().count_nonzero().item<std::int64_t>() == 0 ? if_empty
                                                                           : State::edited;
    }
    const double value = *number_.data_ptr<double>();
    if (value == 0) return if_empty;
    return value == untouched ? State::intact : State::edited;
  }

 private:
  static constexpr double untouched = 1e30;

  at::Tensor parameter_;
  at::Tensor number_;
  bool placed_ = false;
};

}  // namespace lockstep::detail
