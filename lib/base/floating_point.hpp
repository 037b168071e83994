#pragma once

#include <functional>

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace lockstep::detail::inline base {

/// Gives the calling thread IEEE's default arithmetic while it lives: rounding to nearest,
/// subnormal numbers, and no traps. The host program may have chosen otherwise, for this thread or
/// for all.
class DefaultArithmetic {
 public:
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;

#ifdef __x86_64__
  // fesetenv would also load the x87's state, which takes longer than a small kernel does.
  DefaultArithmetic() {
    if ((callers_ & ~_MM_EXCEPT_MASK) != _MM_MASK_MASK) _mm_setcsr(_MM_MASK_MASK);
  }
  ~DefaultArithmetic() {
    if (_mm_getcsr() != callers_) _mm_setcsr(callers_);
  }

 private:
  unsigned callers_ = _mm_getcsr();
#else
  DefaultArithmetic() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
#endif
};

/// `operation(a, b)` in that arithmetic. The volatile accesses keep it inside the scope.
template <class Operation>
double in_default_arithmetic(Operation operation, double a, double b) {
  const DefaultArithmetic scope;
  const volatile double first = a;
  const volatile double result = operation(double{first}, b);
  return result;
}

inline double add_by_default(double a, double b) {
  return in_default_arithmetic(std::plus<double>(), a, b);
}

}  // namespace lockstep::detail::inline base
