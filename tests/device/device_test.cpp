// The device layer by itself, on the host and on a GPU: memory, conversions, sums and sorting.
#include "device/device.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "device/gpu.hpp"
#include "device/host/combine.hpp"
#include "device/host/copy_past_cache.hpp"
#include "device/launcher.hpp"
#include "optimizer/update_kernels.hpp"
#include "support/checks.hpp"
#include "support/dice.hpp"
#include "support/test.hpp"

TEST_LAUNCHES("serial cuda:1");

namespace lockstep::test {
namespace {

using detail::DeviceArray;

struct OpenDevice {
  template <class T>
  DeviceArray<T> upload(const std::vector<T>& items) {
    return {*device, items, "test"};
  }

  /// A copy to pageable memory waits for its stream.
  template <class T>
  std::vector<T> download(const DeviceArray<T>& array) {
    std::vector<T> items(static_cast<std::size_t>(array.size()));
    device->copy(items.data(), array.data(), array.bytes(), nullptr);
    return items;
  }

  /// From f32 to a 16-bit type, or back.
  Numbers convert(DType from, DType to, const Numbers& numbers) {
    using detail::Convert;
    const std::int64_t count = std::ssize(numbers);
    const DeviceArray<std::byte> in = upload(encode(from, numbers));
    const DeviceArray<std::byte> out(*device, count * size_of(to), "test");
    const Convert kernel{out.data(), in.data(), count, from == f32 ? to : from,
                         from == f32 ? Convert::from_wide : Convert::to_wide};
    device->kernels().launch(kernel, detail::jobs_for(count), nullptr);
    return decode(to, download(out));
  }

  std::unique_ptr<detail::Device> device = on_gpu() ? detail::open_gpu(0) : detail::open_host();
};

Numbers every_value_of(DType type) {
  Numbers values;
  values.reserve(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) {
    values.push_back(from_bits(type, static_cast<std::uint16_t>(bits)));
  }
  return values;
}

/// The terms combined into the place of the last.
Numbers combined(DType type, Op op, const std::vector<Numbers>& terms) {
  std::vector<std::vector<std::byte>> arrays(terms.size());
  std::vector<const void*> pointers(terms.size());
  for (std::size_t i = 0; i < terms.size(); ++i) {
    pointers[i] = (arrays[i] = encode(type, terms[i])).data();
  }
  detail::combine(arrays.back().data(), pointers, std::ssize(terms[0]), type, op);
  return decode(type, arrays.back());
}

BOOST_FIXTURE_TEST_SUITE(devices, OpenDevice)

BOOST_AUTO_TEST_CASE(memory_is_zeroed_aligned_and_accounted_for) {
  {
    const DeviceArray<std::int64_t> array(*device, 1002, "counts");
    const detail::Memory pinned = device->allocate_pinned(10, "staging");
    BOOST_TEST(std::ranges::count(download(array), 0) == 1002);
    BOOST_TEST(reinterpret_cast<std::uintptr_t>(array.data()) % 256 == 0);
    BOOST_TEST(device->gpu_of(array.data()) == device->gpu());
    BOOST_TEST(device->gpu_of(pinned.get()) == -1);
    const std::vector<MemoryUse> uses = device->tracker().uses();
    BOOST_TEST_REQUIRE(uses.size() == 2);
    BOOST_TEST(uses[0].purpose == "counts");
    BOOST_TEST((on_gpu() ? uses[0].device_bytes : uses[0].host_bytes) == 8016);
    BOOST_TEST(uses[1].host_bytes == 10);
  }
  CHECK_ERROR((void)device->allocate(1LL << 60, "dreams"), out_of_memory, "dreams");
  BOOST_TEST(device->tracker().uses().empty());
}

BOOST_AUTO_TEST_CASE(the_tests_own_rounding_has_the_known_bits) {
  BOOST_TEST(to_bits(f16, 1) == 0x3c00);
  BOOST_TEST(to_bits(f16, -65504) == 0xfbff);
  BOOST_TEST(to_bits(f16, 65520) == 0x7c00);
  BOOST_TEST(to_bits(f16, 0x1p-24) == 0x0001);
  BOOST_TEST(to_bits(bf16, 3.14159) == 0x4049);
  BOOST_TEST(round_to(bf16, 257) == 256);
  BOOST_TEST(round_to(bf16, 259) == 260);
}

BOOST_AUTO_TEST_CASE(every_16_bit_value_widens_exactly) {
  for (const DType type : {f16, bf16}) {
    BOOST_TEST(equal(convert(type, f32, every_value_of(type)), every_value_of(type)));
  }
}

BOOST_AUTO_TEST_CASE(narrowing_rounds_to_even_on_both_sides_of_every_tie) {
  for (const DType type : {f16, bf16}) {
    const Numbers values = every_value_of(type);
    Numbers inputs = {65'519, 65'520, 1e10, 0x1.ffp127, 0x1p-149};
    for (std::size_t i = 0; i + 1 < values.size(); ++i) {
      const auto tie = static_cast<float>((values[i] + values[i + 1]) / 2);
      inputs.insert(inputs.end(),
                    {values[i], std::nextafter(tie, 0.F), tie, std::nextafter(tie, 2 * tie)});
    }
    BOOST_TEST(equal(convert(f32, type, inputs), decode(type, encode(type, inputs))));
  }
}

BOOST_AUTO_TEST_CASE(writes_and_additions_may_be_longer_than_one_launch) {
  std::vector<int> ramp(detail::Write::capacity + 1);
  std::iota(ramp.begin(), ramp.end(), 0);
  const DeviceArray<int> written(*device, std::ssize(ramp), "test");
  device->kernels().write(written.data(), ramp.data(), written.bytes(), nullptr);
  BOOST_CHECK(download(written) == ramp);

  using detail::Addition;
  constexpr std::int64_t count = detail::block_elements + 3;
  const DeviceArray<float> ones = upload(std::vector<float>(count, 1));
  const DeviceArray<float> sum = upload(std::vector<float>(count, 1000));
  const DeviceArray<float> result = upload(std::vector<float>(count, 7));
  std::vector<Addition> additions(2 * detail::Add::capacity, {sum.data(), ones.data()});
  additions.push_back({result.data(), sum.data(), Addition::move});
  device->kernels().add(additions, count, f32, nullptr);
  BOOST_TEST(std::ranges::count(download(result), 1000 + 2 * detail::Add::capacity) == count);
  BOOST_TEST(std::ranges::count(download(ones), 1) == count);
  BOOST_TEST(std::ranges::count(download(sum), 0) == count);
}

BOOST_AUTO_TEST_CASE(nvcc_has_compiled_every_update_under_the_hosts_name_for_it) {
  if (detail::gpu_entry<detail::Write> == nullptr) return skip("needs a build with CUDA");
  detail::for_each_update([]<class K>() { BOOST_TEST(detail::gpu_entry<K> != nullptr); });
}

BOOST_AUTO_TEST_CASE(rows_are_grouped_as_a_stable_sort_would) {
  for (const auto& [count, bits] : {std::pair{1, 1}, {100, 3}, {999, 9}, {30'000, 16}, {500, 43}}) {
    Dice dice(count);
    std::vector<std::int64_t> rows(static_cast<std::size_t>(count));
    for (std::int64_t& row : rows)
      row = static_cast<std::int64_t>(std::ldexp(dice.uniform(), bits));
    std::vector<std::int64_t> places(rows.size());
    std::iota(places.begin(), places.end(), 0);
    std::array<DeviceArray<std::int64_t>, 7> arrays = {upload(rows), upload(places)};
    for (std::size_t i = 2; i < arrays.size(); ++i) arrays.at(i) = {*device, count, "test"};
    const DeviceArray<std::byte> workspace(*device, device->kernels().grouping_workspace(count),
                                           "test");
    const auto list =
        std::apply([](auto&... each) { return detail::KeyGroups{each.data()...}; }, arrays);
    device->kernels().group_by_key(list, count, bits, workspace.span(), nullptr);

    const auto row_at = [&](std::int64_t place) { return rows[static_cast<std::size_t>(place)]; };
    std::ranges::stable_sort(places, {}, row_at);
    std::vector<std::int64_t> distinct;
    std::vector<std::int64_t> starts;
    for (std::int64_t i = 0; const std::int64_t place : places) {
      if (distinct.empty() || distinct.back() != row_at(place)) {
        distinct.push_back(row_at(place));
        starts.push_back(i);
      }
      ++i;
    }
    BOOST_CHECK(download(arrays[3]) == places);
    BOOST_CHECK(std::equal(distinct.begin(), distinct.end(), download(arrays[4]).begin()));
    BOOST_CHECK(std::equal(starts.begin(), starts.end(), download(arrays[5]).begin()));
    BOOST_TEST(download(arrays[6]).front() == std::ssize(distinct));
  }
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_AUTO_TEST_SUITE(host)

BOOST_AUTO_TEST_CASE(combine_works_from_left_to_right_in_the_wide_type) {
  const Numbers ones(2500, 1);
  BOOST_TEST(all_are(combined(bf16, Op::sum, {Numbers(2500, 256), ones, ones}), 258));
  BOOST_TEST(all_are(combined(f32, Op::sum, {{0x1p24}, {1}, {1}, {-0x1p24}}), 0));
  BOOST_TEST(all_are(combined(f64, Op::sum, {ones}), 1));
  BOOST_TEST(equal(combined(i8, Op::sum, {{127, -3}, {1, 1}}), {-128, -2}));
  const double nan = std::nan("");
  const std::vector<Numbers> terms = {{nan, 1, 1, 2}, {1, nan, 1, -3}, {1, 1, nan, 0}};
  BOOST_TEST(equal(combined(f16, Op::min, terms), {nan, nan, nan, -3}));
  BOOST_TEST(equal(combined(f64, Op::max, terms), {nan, nan, nan, 2}));
}

BOOST_AUTO_TEST_CASE(a_copy_past_the_cache_takes_any_alignment_and_length) {
  std::array<char, 100> from{};
  std::iota(from.begin(), from.end(), 1);
  for (const int offset : {0, 1, 16}) {
    for (const int bytes : {0, 15, 16, 83}) {
      alignas(16) std::array<char, 100> actual{};
      std::array<char, 100> expected{};
      detail::copy_past_cache(actual.data() + offset, from.data() + 3, bytes);
      std::copy_n(from.data() + 3, bytes, expected.data() + offset);
      BOOST_CHECK(actual == expected);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
