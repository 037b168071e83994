#pragma once

#include "base/floating_point.hpp"

namespace lockstep::detail::inline device {

#ifdef __x86_64__

template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] void run_with_avx2(const Loop& loop) {
  loop();
}

#endif

template <class Loop>
[[gnu::flatten, gnu::noinline]] void run_portably(const Loop& loop) {
  loop();
}

#ifdef __x86_64__

/// Runs `loop`, and all that it calls, as compiled for the widest vectors that this CPU has.
/// No instruction set fuses or reorders operations, so the bits are the same on each, and they
/// do not depend on the floating-point environment of the calling thread either.
template <class Loop>
void run_vectorised(const Loop& loop) {
  const DefaultArithmetic scope;
  __builtin_cpu_supports("avx2") ? run_with_avx2(loop) : run_portably(loop);
}

#else

template <class Loop>
void run_vectorised(const Loop& loop) {
  const DefaultArithmetic scope;
  run_portably(loop);
}

#endif

}  // namespace lockstep::detail::inline device
