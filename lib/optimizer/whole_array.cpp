#include "optimizer/whole_array.hpp"

#include "base/access.hpp"
#include "base/hash.hpp"

namespace lockstep::detail::inline optimizer {
namespace {

/// Arrays pass through the host in stretches of this many elements.
constexpr std::int64_t host_stretch = std::int64_t{1} << 20;

void copy_now(const Model& model, void* to, const void* from, std::int64_t bytes) {
  model.team.streams().copy_and_wait(to, from, bytes, model.stream());
}

double element_of(const std::vector<std::byte>& array, DType type, std::int64_t index) {
  if (type == f32) return as_const<float>(array.data())[index];
  if (type == f64) return as_const<double>(array.data())[index];
  return static_cast<double>(as_const<std::int64_t>(array.data())[index]);
}

}  // namespace

void require_fit(const CallersArray& given, const SavedArray& kept, std::string_view what) {
  require_known(given.type, u64, "data type");
  require(given.type == kept.type && given.count == element_count(kept.shape),
          "{} is {}, but the array for it is {}", what, describe(kept.type, kept.shape),
          describe(given.type, {given.count}));
}

void gather_whole(const Model& model, const SavedArray& kept, void* to) {
  const std::int64_t count = element_count(kept.shape);
  const std::int64_t size = size_of(kept.type);
  if (kept.distribution == Distribution::replicated) {
    if (to != nullptr && count > 0) copy_now(model, to, kept.extents.front().data, count * size);
    return;
  }
  for (std::int64_t job = 0; job < jobs_for(count, host_stretch); ++job) {
    const Stretch part(job, count, host_stretch);
    std::vector<std::byte> buffer(part.count * size);
    for (const Extent& extent : kept.extents) {
      const std::int64_t first = std::max(part.first, extent.first);
      const std::int64_t end = std::min(part.first + part.count, extent.first + extent.count);
      if (first >= end) continue;
      copy_now(model, advance(buffer.data(), (first - part.first) * size),
               advance(extent.data, (first - extent.first) * size), (end - first) * size);
    }
    // One rank has each element and the others have zeros, so a sum of integers keeps every bit.
    const Range range = {buffer.data(), std::ssize(buffer)};
    model.team.monitor().run(
        model.team.transport(Space::host).allreduce(Ranges(&range, 1), i32, Op::sum, nullptr));
    if (to != nullptr) copy_now(model, advance(to, part.first * size), range.data, range.bytes);
  }
}

void keep_part(const Model& model, const SavedArray& kept, const void* from) {
  const std::int64_t size = size_of(kept.type);
  for (const Extent& extent : kept.extents) {
    if (extent.count > 0)
      copy_now(model, extent.data, advance(from, extent.first * size), extent.count * size);
  }
}

std::uint64_t check_everywhere(const Model& model, std::span<const CallersArray> arrays,
                               std::string_view what, const ElementCheck& check) {
  std::uint64_t hash = 0;
  model.team.agreement().agree([&] {
    const std::int64_t count = arrays.front().count;
    std::vector<std::vector<std::byte>> copies(arrays.size());
    std::vector<double> elements(arrays.size());
    for (std::int64_t job = 0; job < jobs_for(count, host_stretch); ++job) {
      const Stretch part(job, count, host_stretch);
      for (std::size_t i = 0; i < arrays.size(); ++i) {
        require(arrays[i].data != nullptr, "the array for {} is a null pointer", what);
        std::ignore = model.device().space_of(arrays[i].data, what);
        const std::int64_t size = size_of(arrays[i].type);
        copies[i].resize(part.count * size);
        copy_now(model, copies[i].data(), advance(arrays[i].data, part.first * size),
                 part.count * size);
        hash = hash_bytes(copies[i].data(), part.count * size, hash);
      }
      for (std::int64_t index = 0; index < part.count; ++index) {
        for (std::size_t i = 0; i < arrays.size(); ++i)
          elements[i] = element_of(copies[i], arrays[i].type, index);
        check(part.first + index, elements);
      }
    }
  });
  model.team.agreement().require_same(what, fmt::format("elements hashed to {:x}", hash),
                                      "Every rank must pass the same whole array.");
  return hash;
}

}  // namespace lockstep::detail::inline optimizer
