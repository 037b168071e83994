// Rows and bytes whose number differs by rank and changes.
#include <numeric>

#include "checkpoint/fixtures.hpp"
#include "support/dice.hpp"

namespace lockstep::test {
namespace {

/// Rows `first` onwards of a table with three columns, whose elements count up from `start`.
std::vector<std::int32_t> table_rows(int start, std::int64_t first, std::int64_t count) {
  std::vector<std::int32_t> values(3 * count);
  std::iota(values.begin(), values.end(), start + (3 * first));
  return values;
}

std::int64_t random_rows(int seed, int of_rank) {
  return Dice(seed, of_rank).pick<std::int64_t>({0, 1, 2, 300, 5'461, 5'462, 12'000});
}

std::int64_t rows_before(int seed, int of_rank) {
  std::int64_t sum = 0;
  for (int earlier = 0; earlier < of_rank; ++earlier) sum += random_rows(seed, earlier);
  return sum;
}

BOOST_AUTO_TEST_SUITE(ragged)

BOOST_AUTO_TEST_CASE(rows_return_to_their_rank_or_are_dealt_out_evenly) {
  constexpr int seeds = 5;
  std::vector<std::int32_t> values;
  {
    Checkpoints checkpoints(world(), folder(), {.keep = 1});
    checkpoints.track_rows("particles", values, {3});
    for (int seed = 1; seed <= seeds; ++seed) {
      const auto own = table_rows(seed, rows_before(seed, rank()), random_rows(seed, rank()));
      values = own;
      checkpoints.save(seed);
      values.assign(6, -1);
      BOOST_TEST(checkpoints.peek_rows("particles") == random_rows(seed, rank()));
      BOOST_TEST(checkpoints.restore());
      BOOST_CHECK(values == own);
    }
    BOOST_TEST(checkpoints.peek_rows("unknown") == 0);
  }
  for (int ranks = 1; ranks < size(); ++ranks) {
    on_first_ranks(ranks, [&](Team& team) {
      Checkpoints checkpoints(team, folder(), {.read_only = true});
      checkpoints.track_rows("particles", values, {3});
      BOOST_TEST(checkpoints.restore());
      const std::int64_t total = rows_before(seeds, size()), longer = total % ranks;
      const std::int64_t first = (total / ranks * rank()) + std::min<std::int64_t>(rank(), longer);
      BOOST_CHECK(values == table_rows(seeds, first, (total / ranks) + (rank() < longer ? 1 : 0)));
    });
  }
}

BOOST_AUTO_TEST_CASE(rows_in_fixed_memory_spread_over_more_ranks_if_they_fit) {
  constexpr std::int64_t row = 1000, each = 70;
  on_first_ranks(1, [&](Team& team) {
    std::int64_t count = each * size();
    const Blob all(team, (count + 5) * row);
    all.fill(1);
    Checkpoints checkpoints(team, folder());
    checkpoints.track_rows("samples", all.data(), u8, {count + 5, row}, count);
    checkpoints.save(1);
  });
  const Blob share(world(), each * row, Memory::device, rank() * each * row);
  share.fill(2);
  std::int64_t count = 3;
  Checkpoints checkpoints(world(), folder());
  checkpoints.track_rows("samples", share.data(), u8, {is_last_rank() ? each - 1 : each, row},
                         count);
  CHECK_ERROR(checkpoints.restore(), mismatch, "70 rows of \"samples\", but has room for 69");
  BOOST_TEST((count == 3 && share.holds(2)));

  checkpoints.untrack("samples");
  checkpoints.track_rows("samples", share.data(), u8, {checkpoints.peek_rows("samples"), row},
                         count);
  BOOST_TEST(checkpoints.restore());
  BOOST_TEST((count == each && share.holds(1)));
  for (const std::int64_t wrong : {std::int64_t{-1}, each + 1}) {
    if (is_last_rank()) count = wrong;
    CHECK_ERROR(checkpoints.save(2), invalid_argument, "room for 70 rows");
  }
}

BOOST_AUTO_TEST_CASE(rows_of_the_wrong_shape_are_refused) {
  std::vector<float> values(is_last_rank() ? 5 : 4);
  Checkpoints checkpoints(world(), folder());
  CHECK_ERROR(checkpoints.track_rows("x", values, {0}), invalid_argument, "no elements");
  CHECK_ERROR(checkpoints.untrack("x"), invalid_argument, "no array or string");
  checkpoints.track_rows("x", values, {2});
  CHECK_ERROR(checkpoints.save(1), invalid_argument, "not a whole number of rows of 2");
  values.resize(4);
  checkpoints.save(1);
  checkpoints.untrack("x");
  checkpoints.track_rows("x", values, {4});
  CHECK_ERROR(checkpoints.restore(), mismatch, "/arrays/x is f32[");
}

BOOST_AUTO_TEST_CASE(bytes_follow_the_rank_number_and_never_stop_the_rest) {
  const auto state_of = [](int step) {
    const Bytes bytes = noise(step + rank(), (rank() + step) % 3 * 40'000);
    return std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  const int fewer = std::max(size() - 1, 1);
  for (int step = 0, before = 0; const int ranks : {fewer, size(), size(), fewer}) {
    on_first_ranks(ranks, [&](Team& team) {
      std::string generator = "seeded", untracked_later = "x";
      int shared = 0;
      Checkpoints checkpoints(team, folder());
      checkpoints.track_rank_bytes("generator", generator);
      if (step == 0) checkpoints.track_rank_bytes("other", untracked_later);
      checkpoints.track_value("shared", shared);
      const std::string warnings = standard_error_of([&] { checkpoints.restore(); });
      BOOST_TEST(shared == step);
      BOOST_CHECK(generator == (rank() < before ? state_of(step) : "seeded"));
      BOOST_TEST((warnings.find("/rank_bytes/generator") != std::string::npos) ==
                 (rank() == 0 && step > 0 && before != ranks));
      generator = state_of(++shared);
      checkpoints.save(shared);
    });
    ++step;
    before = ranks;
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
