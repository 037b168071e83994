// The collectives on arrays that are cut into a part for each rank.
#include <numeric>

#include "support/array.hpp"
#include "support/checks.hpp"
#include "support/dice.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

/// Seed 0 gives equal parts. The others give uneven ones: empty, short, and longer than a piece.
Counts draw_counts(int seed, int from = 0) {
  Dice dice(seed, from);
  Counts counts(size(), 300);
  for (std::int64_t& count : counts) {
    if (seed > 0) count = dice.pick({0, 1, dice.between(2, 500), seed == 1 ? 140'001 : 7});
  }
  return counts;
}

std::int64_t start_of(const Counts& counts, int part) {
  return std::reduce(counts.begin(), counts.begin() + part, std::int64_t{0});
}

double element(int holder, std::int64_t index) {
  return static_cast<double>(((index * 7) + (std::int64_t{holder} * 13)) % 31) - 15;
}

Numbers own_array(const Counts& counts) {
  return tabulate(start_of(counts, size()), [](std::int64_t i) { return element(rank(), i); });
}

/// Runs `check` with a few cuts, types and kinds of memory.
void for_each_case(const std::function<void(int, DType, Memory)>& check) {
  for (int seed = 0; seed < 6; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    check(seed, std::array{f32, f64, bf16, i32}[seed % 4],
          seed == 4 ? Memory::host : Memory::device);
  }
}

BOOST_AUTO_TEST_SUITE(parts)

BOOST_AUTO_TEST_CASE(reduce_scatter_reduces_this_ranks_part_and_leaves_the_rest) {
  for_each_case([](int seed, DType type, Memory memory) {
    const Counts counts = draw_counts(seed);
    const Op op = seed == 3 ? Op::max : Op::sum;
    Numbers expected = own_array(counts);
    const Array array(world(), type, expected, memory);
    world().reduce_scatter(array.data(), counts, type, op);
    for (auto i = start_of(counts, rank()); i < start_of(counts, rank() + 1); ++i) {
      for (int other = 0; other < size(); ++other) {
        if (other == rank()) continue;
        expected[i] = op == Op::sum ? expected[i] + element(other, i)
                                    : std::max(expected[i], element(other, i));
      }
    }
    BOOST_TEST(equal(array.numbers(), expected));
  });
}

BOOST_AUTO_TEST_CASE(allgatherv_takes_each_part_from_its_rank) {
  for_each_case([](int seed, DType type, Memory memory) {
    const Counts counts = draw_counts(seed);
    const Array array(world(), type, own_array(counts), memory);
    world().allgatherv(array.data(), counts, type);
    Numbers expected;
    for (int owner = 0; owner < size(); ++owner) {
      for (auto i = start_of(counts, owner); i < start_of(counts, owner + 1); ++i)
        expected.push_back(element(owner, i));
    }
    BOOST_TEST(equal(array.numbers(), expected));
  });
}

BOOST_AUTO_TEST_CASE(alltoall_gives_each_rank_its_part_of_every_array) {
  for_each_case([](int seed, DType type, Memory memory) {
    Counts receive_counts;
    Numbers expected;
    for (int from = 0; from < size(); ++from) {
      const Counts theirs = draw_counts(seed, from);
      receive_counts.push_back(theirs[rank()]);
      for (auto i = start_of(theirs, rank()); i < start_of(theirs, rank() + 1); ++i)
        expected.push_back(element(from, i));
    }
    const Counts send_counts = draw_counts(seed, rank());
    const Array sent(world(), type, own_array(send_counts), memory);
    const Array received(world(), type, filled(std::ssize(expected), 99), memory);
    world().alltoall(sent.data(), send_counts, received.data(), receive_counts, type);
    BOOST_TEST(equal(received.numbers(), expected));
    BOOST_TEST(equal(sent.numbers(), own_array(send_counts)));
  });
}

BOOST_AUTO_TEST_CASE(bad_counts_are_refused_on_every_rank_and_the_team_goes_on) {
  std::vector<float> sent(size() + 1, 1);
  std::vector<float> received(size() + 1);
  const Counts ones(size(), 1);
  CHECK_ERROR(world().allgatherv(sent.data(), Counts(size() + 1)), invalid_argument,
              "a count for each");
  CHECK_ERROR(world().reduce_scatter(sent.data(), Counts(size(), -1)), invalid_argument,
              "-1 elements");
  CHECK_ERROR(world().alltoall(sent.data(), ones, sent.data(), ones), invalid_argument, "overlap");
  Counts expected = ones;
  if (is_last_rank()) expected[0] = 2;
  CHECK_ERROR(
      world().alltoall(sent.data(), ones, received.data(), expected), mismatch,
      "rank 0 sends 1 elements to rank " + std::to_string(size() - 1) + ", which expects 2");
  world().reduce_scatter(sent.data(), ones);
  BOOST_TEST(sent[rank()] == size());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
