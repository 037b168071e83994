// Memory of any kind, reached through `Team::copy` so that one test serves CPU and GPU ranks.
#pragma once

#include <lockstep/team.hpp>

#include "support/rounding.hpp"

namespace lockstep::test {

/// `device` is the team's, and so host memory on a CPU team, which has no other kinds.
enum class Memory { device, host, pinned, managed };

/// The kinds of memory that a team's collectives must take.
std::vector<Memory> memories_of(const Team& team);
std::shared_ptr<void> allocate(const Team& team, std::int64_t bytes,
                               Memory memory = Memory::device);

/// A stream of the test's own. Null on a CPU team.
std::shared_ptr<CUstream_st> make_stream(const Team& team);

Numbers load(Team& team, const void* from, DType type, std::int64_t count, Stream stream = nullptr);
void store(Team& team, void* to, DType type, const Numbers& numbers, Stream stream = nullptr);

/// An array between two guard zones. It is aligned to its element type and no better.
class Array {
 public:
  Array(Team& team, DType type, const Numbers& numbers, Memory memory = Memory::device);

  /// The address of an element.
  [[nodiscard]] void* data(std::int64_t first = 0) const;
  [[nodiscard]] std::int64_t count() const { return count_; }
  /// Throws if anything wrote to a guard zone.
  [[nodiscard]] Numbers numbers(Stream stream = nullptr) const;

 private:
  Team* team_;
  DType type_;
  std::int64_t count_;
  std::shared_ptr<void> memory_;
};

/// `count` copies of `number`.
inline Numbers filled(std::int64_t count, double number) {
  Numbers numbers(static_cast<std::size_t>(count), number);
  return numbers;
}

/// `formula(i)` for each `i` below `count`.
template <class Formula>
Numbers tabulate(std::int64_t count, Formula formula) {
  Numbers numbers = filled(count, 0);
  for (std::int64_t i = 0; double& number : numbers) number = static_cast<double>(formula(i++));
  return numbers;
}

}  // namespace lockstep::test
