#include <lockstep/lockstep.hpp>

#include <cmath>
#include <set>

#include "support/array.hpp"
#include "support/dice.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

TEST_LAUNCHES("cpu:1 shm:3 mpi:2 two-hosts:4 nccl:2");

namespace lockstep::test {
namespace {

using Integers = std::vector<std::int64_t>;

/// A sample is a number, and three more that follow from it.
std::vector<SampleField> two_fields() { return {{"id", i64, {}}, {"more", f32, {3}}}; }

void offer(Team& team, Reservoir& reservoir, const Integers& ids, const std::int64_t* keys) {
  const auto count = std::ssize(ids);
  const Array more(team, f32,
                   tabulate(3 * count, [&](auto i) { return (ids[i / 3] * 3) + (i % 3); }));
  reservoir.add({{ids.data(), {count}}, {more.data(), f32, {count, 3}}}, keys);
}

/// Offers the numbers from `first` on, in the order of the ranks.
void offer_run(Team& team, Reservoir& reservoir, std::int64_t first, std::int64_t count) {
  Integers ids;
  for (auto i = count * team.rank() / team.size(); i < count * (team.rank() + 1) / team.size(); ++i)
    ids.push_back(first + i);
  offer(team, reservoir, ids, nullptr);
}

/// The numbers of the next global batch, in order, and then its grains' seeds.
Integers draw(Team& team, Reservoir& reservoir, const ReservoirOptions& options) {
  const std::int64_t size = std::min(options.batch, reservoir.size());
  Integers batch(size + ((size + options.grain - 1) / options.grain));
  for (const Grain& grain : reservoir.next()) {
    const auto* ids = static_cast<const std::int64_t*>(reservoir.samples(0, grain).data());
    const ArrayView more = reservoir.samples(1, grain);
    BOOST_TEST(more.shape() == Shape({grain.count, 3}));
    for (std::int64_t i = 0; i < 3 * grain.count; ++i)
      BOOST_TEST(static_cast<const float*>(more.data())[i] == (ids[i / 3] * 3) + (i % 3));
    std::copy_n(ids, grain.count, batch.begin() + (grain.index * options.grain));
    batch[size + grain.index] = static_cast<std::int64_t>(grain.seed);
  }
  team.allreduce(batch.data(), std::ssize(batch));
  return batch;
}

Team& this_rank_alone() {
  static Team team =
      split_world(rank(), {.device = DeviceKind::cpu, .transport = TransportKind::mpi});
  return team;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(reservoir)

BOOST_AUTO_TEST_CASE(batches_do_not_depend_on_the_decomposition) {
  for (int round = 0; round < 20; ++round) {
    Dice dice(round);
    const int capacity = dice.pick({1, 2, 17, 200});
    const ReservoirOptions options{.capacity = capacity,
                                   .batch = dice.between(1, capacity),
                                   .grain = dice.between(1, 9),
                                   .horizon = dice.pick({0, capacity, 3 * capacity}),
                                   .seed = 5};
    Reservoir shared(world(), two_fields(), options);
    Reservoir whole(this_rank_alone(), two_fields(), options);
    const std::int64_t spacing = dice.pick<std::int64_t>({1, 1000, std::int64_t{1} << 56});
    for (std::int64_t call = 0, first = 0; call < 5; ++call) {
      // Two calls running have the same keys, as a solver's do.
      Dice cut(round, call / 2);
      const int count = cut.pick({0, 1, 7, 120});
      Integers ids;
      for (int i = 0; i < count; ++i) {
        if (cut.between(0, size() - 1) == rank()) ids.insert(ids.begin(), first + i);
      }
      Integers keys;
      for (const std::int64_t id : ids) keys.push_back((id - first - 60) * spacing);
      offer(world(), shared, ids, keys.data());
      offer_run(this_rank_alone(), whole, first, count);
      first += count;
      BOOST_TEST(shared.seen() == first);
      BOOST_TEST(draw(world(), shared, options) == draw(this_rank_alone(), whole, options));
    }
  }
}

BOOST_AUTO_TEST_CASE(it_keeps_each_sample_alike_or_favours_those_within_its_horizon) {
  constexpr std::int64_t kept = 2000, offered = 40'000, tenth = offered / 10;
  for (const std::int64_t horizon : {std::int64_t{0}, tenth}) {
    const ReservoirOptions options{kept, kept, kept, horizon};
    Reservoir reservoir(world(), two_fields(), options);
    for (std::int64_t first = 0; first < offered; first += 8000)
      offer_run(world(), reservoir, first, 8000);
    Integers ids = draw(world(), reservoir, options);
    ids.resize(kept);
    BOOST_TEST(std::ssize(std::set(ids.begin(), ids.end())) == kept);
    for (int part = 0; part < 10; ++part) {
      const double share = horizon == 0 ? 0.1 : std::exp(part - 9) - std::exp(part - 10);
      const auto found = std::ranges::count_if(ids, [&](auto id) { return id / tenth == part; });
      BOOST_TEST(std::abs(static_cast<double>(found) - (kept * share)) <
                 4 * std::sqrt(kept * share) + 1);
    }
  }
}

BOOST_AUTO_TEST_CASE(it_restores_on_another_number_of_ranks) {
  const ReservoirOptions options{.capacity = 30'001, .batch = 50, .grain = 8, .seed = 9};
  Reservoir saved(world(), two_fields(), options);
  offer_run(world(), saved, 0, 45'000);
  const Integers first = draw(world(), saved, options);
  {
    Checkpoints checkpoints(world(), scratch());
    checkpoints.track(saved);
    checkpoints.save(1);
  }
  Reservoir restored(this_rank_alone(), two_fields(),
                     {.capacity = 30'001, .batch = 50, .grain = 8});
  Checkpoints checkpoints(this_rank_alone(), scratch(), {.read_only = true});
  checkpoints.track(restored);
  BOOST_TEST(checkpoints.restore());
  BOOST_TEST(restored.batches() == 1);
  offer_run(world(), saved, 45'000, 999);
  offer_run(this_rank_alone(), restored, 45'000, 999);
  const Integers second = draw(world(), saved, options);
  BOOST_TEST(second == draw(this_rank_alone(), restored, options));
  BOOST_TEST(second != first);

  Reservoir smaller(world(), two_fields(), {.capacity = 100, .batch = 50});
  Checkpoints others(world(), scratch(), {.read_only = true});
  others.track(smaller);
  CHECK_ERROR(others.restore(), mismatch, "/samples/id");
}

BOOST_AUTO_TEST_CASE(mistakes_are_refused_on_every_rank_and_change_nothing) {
  const auto make = [](const std::vector<SampleField>& fields, const ReservoirOptions& options) {
    Reservoir(world(), fields, options);
  };
  CHECK_ERROR(make(two_fields(), {0, 1}), invalid_argument, "capacity must be");
  CHECK_ERROR(make(two_fields(), {4, 5}), invalid_argument, "batch must be");
  CHECK_ERROR(make(two_fields(), {4, 4, 0, 3}), invalid_argument, "horizon must be");
  CHECK_ERROR(make({{"a"}, {"a"}}, {4, 4}), invalid_argument, "two fields");
  CHECK_ERROR(make({{"a", f32, {0}}}, {4, 4}), invalid_argument, "no elements");
  if (size() > 1) CHECK_ERROR(make(two_fields(), {9 + rank(), 4}), mismatch, "all ranks together");

  Reservoir reservoir(world(), {{"a", i64, {}}}, {.capacity = 99, .batch = 99});
  const Integers twins = {rank(), is_last_rank() ? 0 : -1 - rank()};
  const ArrayView two(twins.data(), {2});
  CHECK_ERROR(reservoir.add({two}, twins.data()), invalid_argument, "two samples with the key 0");
  CHECK_ERROR(reservoir.add({two, two}), invalid_argument, "was given 2 arrays");
  CHECK_ERROR(reservoir.add({is_last_rank() ? ArrayView(twins.data(), {1, 2}) : two}),
              invalid_argument, "is i64[1,2], and must be i64[1]");
  if (size() > 1)
    CHECK_ERROR(reservoir.add({two}, rank() == 0 ? twins.data() : nullptr), mismatch, "others did");
  BOOST_TEST(reservoir.seen() == 0);
  BOOST_TEST(reservoir.next().empty());

  reservoir.add({two});
  const Grain old = reservoir.next().at(0);
  CHECK_ERROR(std::ignore = reservoir.samples(1, old), invalid_argument, "no such field");
  reservoir.next();
  CHECK_ERROR(std::ignore = reservoir.samples(0, old), invalid_argument, "last `next`");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace lockstep::test
