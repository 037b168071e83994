#include "device/host/copy_past_cache.hpp"

#include <cstring>

#include "base/shape.hpp"

#ifdef __SSE2__

#include <emmintrin.h>

void lockstep::detail::copy_past_cache(void* to, const void* from, std::int64_t bytes) {
  constexpr std::int64_t width = sizeof(__m128i);
  const bool aligned = reinterpret_cast<std::uintptr_t>(to) % width == 0;
  const std::int64_t vectors = aligned ? bytes / width : 0;
  for (std::int64_t i = 0; i < vectors; ++i) {
    _mm_stream_si128(static_cast<__m128i*>(to) + i,
                     _mm_loadu_si128(static_cast<const __m128i*>(from) + i));
  }
  _mm_sfence();
  const std::int64_t done = vectors * width;
  std::memcpy(advance(to, done), advance(from, done), bytes - done);
}

#else

void lockstep::detail::copy_past_cache(void* to, const void* from, std::int64_t bytes) {
  std::memcpy(to, from, bytes);
}

#endif
