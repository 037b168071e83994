// A global array that the ranks hold in blocks is saved whole, and comes back under any other cut.
#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "checkpoint/file_calls.hpp"
#include "checkpoint/fixtures.hpp"
#include "support/dice.hpp"

namespace lockstep::test {
namespace {

std::int64_t product_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

/// Splits a random block along a random one of the first `axes` axes, until each rank has one. Some
/// come out empty, and they seldom form a grid.
Subdomain random_block(const Shape& global, int axes, const Team& team, Dice dice) {
  std::vector<Subdomain> blocks = {
      {.global = global, .first = Shape(global.size()), .count = global}};
  while (std::ssize(blocks) < team.size()) {
    Subdomain& low = blocks[dice.between(0, static_cast<int>(blocks.size()) - 1)];
    Subdomain high = low;
    const int axis = dice.between(0, axes - 1);
    low.count[axis] = dice.chance(0.1) ? 0 : dice.between(0, static_cast<int>(low.count[axis]));
    high.first[axis] += low.count[axis];
    high.count[axis] -= low.count[axis];
    blocks.push_back(high);
  }
  dice.shuffle(blocks);
  return blocks[team.rank()];
}

/// A rank's block of the array whose bytes are `noise(seed)`, with random halos and spare room.
class Field {
 public:
  Field(Team& team, DType type, Subdomain place, Dice dice, Memory memory = Memory::device)
      : team_(team), type_(type), place_(std::move(place)) {
    const bool is_exact = dice.chance(0.5);
    for (const std::int64_t count : place_.count) {
      place_.halo.push_back(dice.pick({0, 0, 1, 2}));
      shape_.push_back(count + (2 * place_.halo.back()) + (is_exact ? 0 : dice.between(0, 2)));
    }
    tracked_ = place_;
    if (is_exact) tracked_.count.clear();
    memory_ = allocate(team, bytes() + 1, memory);
  }

  void track(Checkpoints& checkpoints) const {
    checkpoints.track_distributed("field", memory_.get(), type_, shape_, tracked_);
  }
  void fill(int seed, int around) const {
    if (bytes() > 0) team_.copy(memory_.get(), contents(seed, around).data(), bytes());
  }
  [[nodiscard]] bool holds(int seed, int around) const {
    Bytes found(bytes());
    if (bytes() > 0) team_.copy(found.data(), memory_.get(), bytes());
    return found == contents(seed, around);
  }

 private:
  [[nodiscard]] std::int64_t bytes() const { return product_of(shape_) * size_of(type_); }

  /// Every byte outside the interior is `around`.
  [[nodiscard]] Bytes contents(int seed, int around) const {
    Bytes result(bytes(), static_cast<std::byte>(around));
    const std::int64_t width = size_of(type_), row = place_.count.back();
    for (std::int64_t element = 0; element < product_of(place_.count); element += row) {
      std::int64_t local = 0, global = 0, inner = product_of(place_.count);
      for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
        inner /= place_.count[axis];
        const std::int64_t index = element / inner % place_.count[axis];
        local = (local * shape_[axis]) + place_.halo[axis] + index;
        global = (global * place_.global[axis]) + place_.first[axis] + index;
      }
      std::memcpy(&result[local * width], noise(seed, row * width, global * width).data(),
                  row * width);
    }
    return result;
  }

  Team& team_;
  DType type_;
  Subdomain place_;
  Subdomain tracked_;
  Shape shape_;
  std::shared_ptr<void> memory_;
};

/// The even cut of `global` along one axis.
Subdomain slice_along(int axis, const Shape& global) {
  Subdomain place = {.global = global, .first = Shape(global.size()), .count = global};
  place.first[axis] = global[axis] * rank() / size();
  place.count[axis] = (global[axis] * (rank() + 1) / size()) - place.first[axis];
  return place;
}

/// Restores what the step before has saved, under a new cut, and saves the next step.
void restore_and_save_under_a_random_cut(Team& team, int seed, int step) {
  Dice dice(seed);
  const DType type = dice.pick({u8, i16, u32, i64});
  const auto global = dice.pick<Shape>({{1},
                                        {3, 0},
                                        {7, 5},
                                        {40'001},
                                        {2, 9'001},
                                        {1'500, 11},
                                        {16, 32, 64},
                                        {4, 67, 101},
                                        {9, 1, 3, 701},
                                        {5, 6, 7, 8, 3}});
  dice = Dice(seed, step);
  const int axes = dice.chance(0.3) ? 1 : static_cast<int>(global.size());
  const std::vector<Memory> memories = memories_of(team);
  const Field field(team, type, random_block(global, axes, team, Dice(seed, step, -1)),
                    Dice(seed, step, team.rank()),
                    memories[(seed + team.rank()) % memories.size()]);
  const std::string place = scratch() / std::to_string(seed);
  Checkpoints checkpoints(team, place,
                          {.staging_bytes = dice.pick<std::int64_t>({0, 1, 16 * block}),
                           .gpu_staging_bytes = dice.pick<std::int64_t>({-1, 0, block})});
  field.track(checkpoints);
  field.fill(-1, 0xAA);
  BOOST_TEST(checkpoints.restore() == (step > 0));
  if (step > 0) BOOST_TEST(field.holds(step, 0xAA));

  field.fill(step + 1, 0xBB);
  checkpoints.save(step + 1);
  field.fill(-2, 0xCC);
  checkpoints.wait();
  if (team.rank() != 0) return;
  const CheckpointFile file(place);
  BOOST_CHECK(file.find("/arrays/field")->shape == global);
  Bytes stored(product_of(global) * size_of(type));
  file.read("/arrays/field", stored.data(), 0, product_of(global));
  BOOST_CHECK(stored == noise(step + 1, std::ssize(stored)));
}

BOOST_AUTO_TEST_SUITE(distributed)

BOOST_AUTO_TEST_CASE(any_cut_restores_what_any_other_saved) {
  const char* const rounds = std::getenv("TEST_ROUNDS");
  const int seeds = 12 * (rounds != nullptr ? std::stoi(rounds) : 1);
  for (int step = 0; const int ranks : {size(), std::max(size() - 1, 1), size()}) {
    on_first_ranks(ranks, [&](Team& team) {
      for (int seed = 100 * size(); seed < (100 * size()) + seeds; ++seed) {
        BOOST_TEST_CONTEXT("seed " << seed << ", step " << step) {
          restore_and_save_under_a_random_cut(team, seed, step);
        }
      }
    });
    ++step;
  }
}

BOOST_AUTO_TEST_CASE(memory_stays_within_the_limit_and_each_rank_writes_its_share) {
  constexpr std::int64_t limit = 8 * block;
  // Under the cut along the middle axis, one rank holds all of a round's windows.
  const Shape global = {size(), 12, block};
  for (const int axis : {0, 1, 2}) {
    const Field field(world(), u8, slice_along(axis, global), Dice(axis));
    Checkpoints checkpoints(world(), scratch() / std::to_string(axis),
                            {.staging_bytes = limit, .gpu_staging_bytes = 0});
    field.track(checkpoints);
    field.fill(1, 0);
    std::atomic<std::int64_t> written = 0, read = 0;
    const Intercept counter([&](const FileCall& call) {
      if (call.name == "pwrite" && call.on_temporary()) written += call.bytes;
      if (call.name == "pread" && call.on_checkpoint()) read += call.bytes;
      return 0;
    });
    checkpoints.save(1);
    field.fill(2, 0);
    BOOST_TEST(checkpoints.restore());
    BOOST_TEST(field.holds(1, 0));
    BOOST_TEST(held(world(), "checkpoint staging") <= limit);
    BOOST_TEST(written / block == 12);
    BOOST_TEST(read / block == 2 * 12);  // A restore verifies everything before it overwrites.
  }
}

BOOST_AUTO_TEST_CASE(overlaps_and_holes_are_refused_with_the_ranks) {
  std::vector<float> values(100);
  Checkpoints checkpoints(world(), folder());
  // Each rank has four columns, but for what the last one is given.
  const auto track = [&](std::int64_t first, std::int64_t count) {
    if (!is_last_rank()) first = 4 * rank(), count = 4;
    checkpoints.track_distributed("u", values.data(), f32, {3, count},
                                  {.global = {3, 4 * size()}, .first = {0, first}});
  };
  const std::int64_t start = 4 * (size() - 1);
  const std::string last = std::to_string(size() - 1), before = std::to_string(size() - 2);
  BOOST_CHECK(refused(ErrorCode::invalid_argument,
                      {"\"u\" has a hole", "no rank holds 3 of",
                       "[0," + std::to_string(start + 3) + "], nearest to rank " + last},
                      [&] { track(start, 3); }));
  CHECK_ERROR(track(start + 1, 4), invalid_argument, "not within the global shape");
  CHECK_ERROR(track(-1, 4), invalid_argument, "not within the global shape");
  if (size() > 1) {
    // The blocks have as many elements as the array, so their sum alone would not tell.
    BOOST_CHECK(refused(ErrorCode::invalid_argument,
                        {"\"u\" has an overlap", "rank " + before, "rank " + last,
                         "both have [0:3," + std::to_string(start - 1)},
                        [&] { track(start - 1, 4); }));
  }
  track(start, 4);
  CHECK_ERROR(track(start, 4), invalid_argument, "tracked already");
  checkpoints.save(1);
}

BOOST_AUTO_TEST_CASE(a_bad_block_on_one_rank_is_refused_on_all) {
  float value = 0;
  Checkpoints checkpoints(world(), folder());
  const auto track = [&](void* data, const Shape& shape, const Subdomain& place) {
    if (is_last_rank()) return checkpoints.track_distributed("u", data, f32, shape, place);
    checkpoints.track_distributed("u", nullptr, f32, {0},
                                  {.global = {1}, .first = {-7}, .halo = {2}});
  };
  CHECK_ERROR(track(nullptr, {1}, {{1}, {0}}), invalid_argument, "null pointer");
  CHECK_ERROR(track(&value, {}, {{}, {}}), invalid_argument, "scalar");
  CHECK_ERROR(track(&value, {1}, {{1}, {0, 0}}), invalid_argument, "`first` has 2");
  CHECK_ERROR(track(&value, {1}, {{1}, {0}, {-1}}), invalid_argument, "negative");
  CHECK_ERROR(track(&value, {1}, {{1}, {0}, {1}}), invalid_argument, "too small for halos");
  CHECK_ERROR(track(&value, {3}, {{1}, {0}, {1}, {2}}), invalid_argument, "too small for a count");
  CHECK_ERROR(track(&value, {0}, {{1}, {0}}), invalid_argument, "every rank's block is empty");
  if (size() > 1) CHECK_ERROR(track(&value, {1}, {{2}, {0}}), mismatch, "f32[2] on rank");
  track(&value, {1}, {{1}, {0}});
  checkpoints.save(1);
}

BOOST_AUTO_TEST_CASE(a_failed_write_or_a_damaged_file_leaves_the_step_before) {
  const Shape global = {6, block};
  const Field field(world(), u8, slice_along(1, global), Dice());
  Checkpoints checkpoints(world(), folder(), {.staging_bytes = 1});
  field.track(checkpoints);
  for (const int step : {1, 2}) {
    field.fill(step, 0);
    checkpoints.save(step);
    checkpoints.wait();
  }
  {
    const Intercept full([](const FileCall& call) {
      return is_last_rank() && call.name == "pwrite" && call.on_temporary() ? ENOSPC : 0;
    });
    checkpoints.save(3);
    CHECK_ERROR(checkpoints.wait(), io, "step 3 was not saved");
  }
  for (const int step : {2, 1}) {
    on_root([&] { flip_bit(file_of(step), 5 * block); });
    field.fill(9, 0);
    if (step == 2) BOOST_TEST((checkpoints.restore() && field.holds(1, 0)));
  }
  CHECK_ERROR(checkpoints.restore(), corrupt, "/arrays/field");
  BOOST_TEST(field.holds(9, 0));
}

BOOST_AUTO_TEST_CASE(a_read_that_fails_amid_the_exchange_leaves_no_rank_waiting) {
  if (size() == 1) return skip("needs 2 ranks");
  Team team = split_world(0);
  const Field field(team, u8, slice_along(1, {2 * size(), block}), Dice());
  Checkpoints checkpoints(team, folder(), {.staging_bytes = 1});
  field.track(checkpoints);
  field.fill(1, 0);
  checkpoints.save(1);
  checkpoints.wait();
  // The last rank reads its two blocks to verify them, and then again, one in each round.
  const Intercept disk([bytes = std::int64_t{0}](const FileCall& call) mutable {
    if (!is_last_rank() || call.name != "pread" || !call.on_checkpoint()) return 0;
    return (bytes += call.bytes) > 3 * block ? EIO : 0;
  });
  BOOST_CHECK_EXCEPTION(checkpoints.restore(), Error, [](const Error& error) {
    return bool(mentions(error.what(), {"stopped halfway", "Input/output error"}));
  });
}

BOOST_AUTO_TEST_CASE(another_global_shape_is_a_mismatch) {
  for (const std::int64_t length : {10, 11}) {
    const Field field(world(), u8, slice_along(0, {length}), Dice());
    Checkpoints checkpoints(world(), folder());
    field.track(checkpoints);
    if (length == 10) checkpoints.save(1);
    if (length == 11)
      CHECK_ERROR(checkpoints.restore(), mismatch, "u8[10] in the file, and u8[11]");
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
