// The pass from which every sum of gradients is made: weigh, widen, add, and clear what was read.
#pragma once

#include "device/kernel.hpp"

namespace lockstep::detail::inline device {

/// An array that counts `factor` times in a sum.
struct Addend {
  void* data;
  DType type;
  double factor = 1;
  bool clears = false;  ///< Whether whoever adds it up leaves it zero.
};

/// Multiplies an element by an addend's factor, in the wide type W.
template <class W>
class Weight {
 public:
  LOCKSTEP_HOST_DEVICE explicit Weight(double factor) : factor_(static_cast<W>(factor)) {}

  /// A factor of 0 wins against a NaN, which the mean of no samples may well be. Adding 0 turns -0
  /// into +0, as a sum with other ranks' zeros would.
  LOCKSTEP_HOST_DEVICE W operator()(const auto& element) const {
    const W product = factor_ * widen(element);
    return W(0) + (factor_ == 0 ? W(0) : product);
  }

 private:
  W factor_;
};

/// Sets `sum`, an array of the wide type, to one addend. It may be that addend's own array.
LOCKSTEP_HOST_DEVICE void add_up(const auto& threads, std::int64_t count, void* sum,
                                 const Addend& only) {
  with_float_type(only.type, [&]<class T>() {
    using W = Wide<T>;
    const auto rule = [weight = Weight<W>(only.factor)](const T& in, W& out) { out = weight(in); };
    consume(threads, count, rule, as<T>(only.data), only.clears && only.data != sum,
            write_only<W>(sum));
  });
}

/// Sets `sum` by `rule` from an addend of type T and a wide one, and clears those that ask for it.
template <class T>
LOCKSTEP_HOST_DEVICE void combine(const auto& threads, std::int64_t count, void* sum,
                                  const Addend& any, const Addend& wide, const auto& rule) {
  using W = Wide<T>;
  consume(threads, count, rule, as<T>(any.data), any.clears && any.data != sum,
          as_const<W>(wide.data), write_only<W>(sum));
  if (wide.clears && wide.data != sum) set_to_zero(threads, count, as<W>(wide.data));
}

/// Sets `sum` to the sum of two addends, of which the second has the wide type. It may be the array
/// of either.
LOCKSTEP_HOST_DEVICE void add_up(const auto& threads, std::int64_t count, void* sum,
                                 const Addend& any, const Addend& wide) {
  with_float_type(any.type, [&]<class T>() {
    using W = Wide<T>;
    const auto rule = [first = Weight<W>(any.factor), second = Weight<W>(wide.factor)](
                          const T& a, const W& b, W& out) { out = first(a) + second(b); };
    combine<T>(threads, count, sum, any, wide, rule);
  });
}

/// Rounds an array of the wide type to `type`.
LOCKSTEP_HOST_DEVICE void round_to(const auto& threads, std::int64_t count, void* to, DType type,
                                   const void* wide) {
  with_float_type(type, [&]<class T>() {
    threads.map(
        count, [](T& out, const Wide<T>& in) { out = T(in); }, write_only<T>(to),
        as_const<Wide<T>>(wide));
  });
}

}  // namespace lockstep::detail::inline device
