#include <numeric>

#include "device/device.hpp"
#include "device/host/vectorised.hpp"
#include "device/kernels.hpp"

namespace lockstep::detail {
namespace {

/// A crew of one thread, whose members are the lanes of its vectors.
struct HostCrew {
  template <class Rule, class... T>
  void map(std::int64_t count, Rule rule, T*... arrays) const {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) rule(arrays[i]...);
  }

  void each(std::int64_t count, auto action) const {
    for (std::int64_t i = 0; i < count; ++i) action(i);
  }

  void rows(std::int64_t count, auto action) const {
    for (std::int64_t i = 0; i < count; ++i) action(i, *this);
  }

  double sum(std::int64_t count, auto term, const auto* array) const {
    return reduce(count, 0.0, std::plus<>(), [&](std::int64_t i) { return term(array[i]); });
  }

  /// The lanes are explicit, so the order is the same for every width of vector.
  template <class T>
  T reduce(std::int64_t count, T zero, auto op, auto term) const {
    constexpr int lanes = 16;
    std::array<T, lanes> partial;
    partial.fill(zero);
    std::int64_t i = 0;
    for (; i + lanes <= count; i += lanes) {
#pragma GCC unroll 16
      for (int lane = 0; lane < lanes; ++lane) partial[lane] = op(partial[lane], term(i + lane));
    }
    T result = zero;
    for (; i < count; ++i) result = op(result, term(i));
    return std::accumulate(partial.begin(), partial.end(), result, op);
  }

  [[nodiscard]] bool leads() const { return true; }
};

/// A radix sort, whose time depends on the length of the list and hardly on the size of the table.
void sort_rows(RowList list, std::int64_t count, int bits) {
  constexpr int digit_bits = 8;
  constexpr std::int64_t digits = 1 << digit_bits;
  // The passes go back and forth between the two copies, and an odd number ends in the sorted one.
  const std::int64_t passes = divide_up(bits, digit_bits) | 1;
  for (int pass = 0; pass < passes; ++pass) {
    const auto digit = [&](std::int64_t i) {
      return (list.rows[i] >> (pass * digit_bits)) % digits;
    };
    std::array<std::int64_t, digits> next{};
    for (std::int64_t i = 0; i < count; ++i) ++next[digit(i)];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), std::int64_t{0});
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t to = next[digit(i)]++;
      list.sorted_rows[to] = list.rows[i];
      list.sorted_places[to] = list.places[i];
    }
    std::swap(list.rows, list.sorted_rows);
    std::swap(list.places, list.sorted_places);
  }
}

class HostKernels final : public Kernels {
 public:
  void launch(const Kernel& kernel, std::int64_t jobs, Stream /*stream*/) override {
    const auto run = [jobs](const auto& chosen) {
      run_vectorised([&] {
        for (std::int64_t job = 0; job < jobs; ++job) chosen(HostCrew(), job);
      });
    };
    std::visit(run, kernel);
  }

  std::int64_t grouping_workspace(std::int64_t /*count*/) override { return 0; }

  void group_rows(const RowList& list, std::int64_t count, int bits,
                  std::span<std::byte> /*workspace*/, Stream /*stream*/) override {
    sort_rows(list, count, bits);
    std::int64_t distinct = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      if (i > 0 && list.sorted_rows[i] == list.sorted_rows[i - 1]) continue;
      list.distinct_rows[distinct] = list.sorted_rows[i];
      list.starts[distinct++] = i;
    }
    *list.distinct = distinct;
  }
};

}  // namespace

Kernels& host_kernels() {
  static HostKernels kernels;
  return kernels;
}

}  // namespace lockstep::detail
