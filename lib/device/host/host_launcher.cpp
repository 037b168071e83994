#include "device/host/host_launcher.hpp"

#include <numeric>

#include "device/device.hpp"

namespace lockstep::detail::inline device {
namespace {

/// A radix sort, whose time depends on the length of the list and hardly on the range of its keys.
void sort_keys(KeyGroups list, std::int64_t count, int bits) {
  constexpr int digit_bits = 8;
  constexpr std::int64_t digits = 1 << digit_bits;
  // The passes go back and forth between the two copies, and an odd number ends in the sorted one.
  const std::int64_t passes = divide_up(bits, digit_bits) | 1;
  for (int pass = 0; pass < passes; ++pass) {
    const auto digit = [&](std::int64_t i) {
      return (list.keys[i] >> (pass * digit_bits)) % digits;
    };
    std::array<std::int64_t, digits> next{};
    for (std::int64_t i = 0; i < count; ++i) ++next[digit(i)];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), std::int64_t{0});
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t to = next[digit(i)]++;
      list.sorted_keys[to] = list.keys[i];
      list.sorted_places[to] = list.places[i];
    }
    std::swap(list.keys, list.sorted_keys);
    std::swap(list.places, list.sorted_places);
  }
}

}  // namespace

void HostLauncher::run(const Launch& launch, Stream /*stream*/) {
  if (launch.chunk == 0) return launch.on_host(launch.kernel, 0, launch.jobs);
  threads_.run(launch.jobs, launch.chunk, [&](std::int64_t first, std::int64_t end) {
    launch.on_host(launch.kernel, first, end);
  });
}

void HostLauncher::group_by_key(const KeyGroups& list, std::int64_t count, int bits,
                                std::span<std::byte> /*workspace*/, Stream /*stream*/) {
  sort_keys(list, count, bits);
  std::int64_t distinct = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    if (i > 0 && list.sorted_keys[i] == list.sorted_keys[i - 1]) continue;
    list.distinct_keys[distinct] = list.sorted_keys[i];
    list.starts[distinct++] = i;
  }
  *list.distinct = distinct;
}

Launcher& host_kernels() {
  // It is never destroyed, since the destructors of static objects may still launch kernels.
  static HostLauncher& kernels = *new HostLauncher;
  return kernels;
}

}  // namespace lockstep::detail::inline device
