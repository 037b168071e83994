#include "device/host/copy_past_cache.hpp"

#include <algorithm>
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

void lockstep::detail::copy_rows_past_cache(const RowCopy& rows, std::int64_t first,
                                            std::int64_t end) {
  constexpr std::int64_t line = 64, page = 4096;
  // The CPU's own prefetching stops at the end of each page, so fetch about a page ahead.
  const std::int64_t ahead = rows.row_bytes > page ? page : page / rows.row_bytes * rows.from_pitch;
  for (std::int64_t row = first; row < end; ++row) {
    std::byte* const to = advance(rows.to, row * rows.to_pitch);
    const std::byte* const from = advance(rows.from, row * rows.from_pitch);
    // Only whole cache lines can be written without reading them.
    const auto to_next_line =
        static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(to) % line);
    std::int64_t at = std::min(to_next_line, rows.row_bytes);
    std::memcpy(to, from, at);
    for (; at + line <= rows.row_bytes; at += line) {
      __builtin_prefetch(
          reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(from + at) + ahead));
      auto* const out = reinterpret_cast<__m128i*>(to + at);
      const auto* const in = reinterpret_cast<const __m128i*>(from + at);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) _mm_stream_si128(out + i, _mm_loadu_si128(in + i));
    }
    std::memcpy(to + at, from + at, rows.row_bytes - at);
  }
  _mm_sfence();
}

#else

void lockstep::detail::copy_rows_past_cache(const RowCopy& rows, std::int64_t first,
                                            std::int64_t end) {
  for (std::int64_t row = first; row < end; ++row) {
    std::memcpy(advance(rows.to, row * rows.to_pitch), advance(rows.from, row * rows.from_pitch),
                rows.row_bytes);
  }
}

void lockstep::detail::copy_past_cache(void* to, const void* from, std::int64_t bytes) {
  std::memcpy(to, from, bytes);
}

#endif
