#include "support/array.hpp"

#include <algorithm>
#include <stdexcept>

#include "support/gpu.hpp"

namespace lockstep::test {
namespace {

/// Odd, which spoils the alignment of what follows.
constexpr std::int64_t guard_count = 17;
constexpr double guard_value = 90;

}  // namespace

std::vector<Memory> memories_of(const Team& team) {
  using enum Memory;
  if (team.device() == DeviceKind::cpu) return {host};
  return {device, host, pinned, managed};
}

std::shared_ptr<void> allocate(const Team& team, std::int64_t bytes, Memory memory) {
  if (team.device() == DeviceKind::cpu || memory == Memory::host) {
    return {::operator new(static_cast<std::size_t>(bytes)),
            [](void* block) { ::operator delete(block); }};
  }
  if (memory == Memory::pinned) return gpu::allocate_pinned(bytes);
  return memory == Memory::managed ? gpu::allocate_managed(bytes) : gpu::allocate(bytes);
}

std::shared_ptr<CUstream_st> make_stream(const Team& team) {
  return team.device() == DeviceKind::cuda ? gpu::make_stream() : nullptr;
}

Numbers load(Team& team, const void* from, DType type, std::int64_t count, Stream stream) {
  std::vector<std::byte> bytes(static_cast<std::size_t>(count * size_of(type)));
  team.copy(bytes.data(), from, std::ssize(bytes), stream);
  return decode(type, bytes);
}

void store(Team& team, void* to, DType type, const Numbers& numbers, Stream stream) {
  const std::vector<std::byte> bytes = encode(type, numbers);
  team.copy(to, bytes.data(), std::ssize(bytes), stream);
}

Array::Array(Team& team, DType type, const Numbers& numbers, Memory memory)
    : team_(&team),
      type_(type),
      count_(std::ssize(numbers)),
      memory_(allocate(team, (count_ + 2 * guard_count) * size_of(type), memory)) {
  Numbers guarded = filled(count_ + 2 * guard_count, guard_value);
  std::ranges::copy(numbers, guarded.begin() + guard_count);
  store(team, memory_.get(), type, guarded);
}

void* Array::data(std::int64_t first) const {
  return static_cast<std::byte*>(memory_.get()) + (guard_count + first) * size_of(type_);
}

Numbers Array::numbers(Stream stream) const {
  const Numbers guarded = load(*team_, memory_.get(), type_, count_ + 2 * guard_count, stream);
  const auto begin = guarded.begin() + guard_count;
  const auto end = begin + count_;
  if (std::count(guarded.begin(), begin, guard_value) != guard_count ||
      std::count(end, guarded.end(), guard_value) != guard_count) {
    throw std::logic_error("memory beside an array was overwritten");
  }
  return {begin, end};
}

}  // namespace lockstep::test
