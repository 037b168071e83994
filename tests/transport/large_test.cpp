// More elements than an int can count, through each transport.
#include <algorithm>

#include "support/array.hpp"
#include "support/test.hpp"

TEST_LAUNCHES("large timeout:600 shm:2 mpi:2 two-hosts:3 nccl:2 staged:2");

namespace lockstep::test {

BOOST_AUTO_TEST_CASE(collectives_take_more_than_two_billion_elements) {
  constexpr std::int64_t count = (std::int64_t{1} << 31) + 12'345;
  // A block is whole periods of the pattern, and no power of two, so a misplaced piece shows.
  constexpr std::int64_t period = 61, block = period << 18;
  Team team(MPI_COMM_WORLD);
  const auto memory = allocate(team, count);
  auto* const data = static_cast<std::uint8_t*>(memory.get());

  const auto pattern = [](int scale, int shift) {
    std::vector<std::uint8_t> bytes(block);
    for (std::int64_t i = 0; i < block; ++i) bytes[i] = (scale * (i % period)) + shift;
    return bytes;
  };
  const auto fill = [&](const std::vector<std::uint8_t>& bytes) {
    for (std::int64_t at = 0; at < count; at += block) {
      team.copy(data + at, bytes.data(), std::min(block, count - at));
    }
  };
  const auto wrong_blocks = [&](const std::vector<std::uint8_t>& expected) {
    int wrong = 0;
    for (std::int64_t at = 0; at < count; at += block) {
      std::vector<std::uint8_t> seen(std::min(block, count - at));
      team.copy(seen.data(), data + at, std::ssize(seen));
      wrong += std::equal(seen.begin(), seen.end(), expected.begin()) ? 0 : 1;
    }
    return wrong;
  };

  fill(pattern(1, rank()));
  team.allreduce(data, count);
  BOOST_TEST(wrong_blocks(pattern(size(), size() * (size() - 1) / 2)) == 0);

  fill(pattern(1, rank()));
  team.broadcast(data, count, 1);
  BOOST_TEST(wrong_blocks(pattern(1, 1)) == 0);
}

}  // namespace lockstep::test
