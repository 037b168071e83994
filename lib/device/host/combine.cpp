#include "device/host/combine.hpp"

#include <array>
#include <cstring>

#include "device/host/vectorised.hpp"
#include "device/numbers.hpp"

namespace lockstep::detail::inline device {
namespace {

using Terms = std::span<const void* const>;

template <class Out, class Left, class Right, class Operation>
void combine_two(Out* out, const Left* left, const Right* right, std::int64_t count,
                 Operation operation) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) out[i] = Out(operation(widen(left[i]), widen(right[i])));
}

template <class T, class Operation>
void combine_all(void* result, Terms terms, std::int64_t count, Operation operation) {
  run_vectorised([&] {
    if (terms.size() == 2) {
      return combine_two(as<T>(result), as_const<T>(terms[0]), as_const<T>(terms[1]), count,
                         operation);
    }
    // Partial results stay in the first-level cache, so memory sees each term once.
    constexpr std::int64_t tile = 4096 / sizeof(Wide<T>);
    std::array<Wide<T>, tile> partial;
    for (std::int64_t first = 0; first < count; first += tile) {
      const std::int64_t length = std::min(tile, count - first);
      const auto term = [&](std::size_t index) { return as_const<T>(terms[index]) + first; };
      combine_two(partial.data(), term(0), term(1), length, operation);
      for (std::size_t index = 2; index + 1 < terms.size(); ++index) {
        combine_two(partial.data(), partial.data(), term(index), length, operation);
      }
      combine_two(as<T>(result) + first, partial.data(), term(terms.size() - 1), length, operation);
    }
  });
}

template <class T>
void sum_as(void* result, Terms terms, std::int64_t count) {
  combine_all<T>(result, terms, count, [](Wide<T> a, Wide<T> b) { return a + b; });
}

template <class T>
void combine_as(void* result, Terms terms, std::int64_t count, Op op) {
  using W = Wide<T>;
  if (op == Op::min) {
    combine_all<T>(result, terms, count, [](W a, W b) { return b < a || std::isnan(b) ? b : a; });
  } else if (op == Op::max) {
    combine_all<T>(result, terms, count, [](W a, W b) { return b > a || std::isnan(b) ? b : a; });
  } else if constexpr (std::is_integral_v<T>) {
    sum_as<std::make_unsigned_t<T>>(result, terms, count);
  } else {
    sum_as<T>(result, terms, count);
  }
}

}  // namespace

void combine(void* result, Terms terms, std::int64_t count, DType type, Op op) {
  if (terms.size() == 1) {
    if (result != terms[0] && count > 0) std::memcpy(result, terms[0], count * size_of(type));
    return;
  }
  // In the order of DType.
  static constexpr std::array by_type = {
      combine_as<Half>,          combine_as<BFloat>,        combine_as<float>,
      combine_as<double>,        combine_as<std::int8_t>,   combine_as<std::uint8_t>,
      combine_as<std::int16_t>,  combine_as<std::uint16_t>, combine_as<std::int32_t>,
      combine_as<std::uint32_t>, combine_as<std::int64_t>,  combine_as<std::uint64_t>};
  by_type[static_cast<std::size_t>(type)](result, terms, count, op);
}

}  // namespace lockstep::detail::inline device
