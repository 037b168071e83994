#include <lockstep/sampler.hpp>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <set>

#include "data/batch_sampler.hpp"
#include "data/permutation.hpp"
#include "support/dice.hpp"
#include "support/test.hpp"

TEST_LAUNCHES("cpu:1,3 two-hosts:4");

namespace lockstep::test {
namespace {

using detail::BatchSampler;
using detail::Permutation;
using Indices = std::vector<std::int64_t>;

/// A grain, with its samples copied out.
struct GrainCopy {
  std::int64_t index;
  std::uint64_t seed;
  Indices samples;

  bool operator==(const GrainCopy&) const = default;
};

/// The samplers of a whole team, in one process.
class SimulatedTeam {
 public:
  SimulatedTeam(const SamplerOptions& options, int ranks) {
    for (int r = 0; r < ranks; ++r)
      samplers_.push_back(std::make_unique<BatchSampler>(options, r, ranks));
  }

  BatchSampler& first() { return *samplers_.front(); }

  /// The next batch's grains in rank order, checked for what every batch promises.
  std::vector<GrainCopy> next() {
    std::vector<GrainCopy> all;
    std::set<std::size_t> loads;
    for (const auto& sampler : samplers_) {
      const std::vector<Grain>& grains = sampler->next();
      loads.insert(grains.size());
      for (const Grain& grain : grains) {
        BOOST_REQUIRE(grain.index == std::ssize(all));
        BOOST_REQUIRE(grain.count > 0 && grain.weight == static_cast<double>(grain.count));
        BOOST_REQUIRE(grain.last == (&grain == &grains.back()));
        all.push_back({grain.index, grain.seed, {grain.samples, grain.samples + grain.count}});
      }
    }
    BOOST_REQUIRE(*loads.rbegin() - *loads.begin() <= 1);
    return all;
  }

  Indices next_batch() {
    Indices batch;
    for (const GrainCopy& grain : next()) {
      batch.insert(batch.end(), grain.samples.begin(), grain.samples.end());
    }
    return batch;
  }

  Indices rest_of_epoch() {
    Indices order;
    for (const std::int64_t epoch = first().epoch(); first().epoch() == epoch;) {
      std::ranges::copy(next_batch(), std::back_inserter(order));
    }
    return order;
  }

  /// What a checkpoint does.
  void restore_from(BatchSampler& source) {
    const auto saved = source.arrays();
    for (const auto& sampler : samplers_) {
      const auto arrays = sampler->arrays();
      for (std::size_t i = 0; i < arrays.size(); ++i) {
        if (arrays[i].vet) arrays[i].vet(saved[i].extents[0].data);
      }
      for (std::size_t i = 0; i < arrays.size(); ++i) {
        std::memcpy(arrays[i].extents[0].data, saved[i].extents[0].data, size_of(saved[i].type));
      }
    }
  }

 private:
  std::vector<std::unique_ptr<BatchSampler>> samplers_;
};

SamplerOptions random_options(Dice& dice) {
  return {.samples = dice.between(1, dice.pick({4, 70, 600})),
          .batch = dice.between(1, dice.pick({3, 40, 700})),
          .grain = dice.chance(0.3) ? 0 : dice.between(1, dice.pick({2, 20, 800})),
          .shuffle = dice.chance(0.9),
          .seed = static_cast<std::uint64_t>(dice.between(0, 1 << 30))};
}

Indices counting(std::int64_t count) {
  Indices all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Indices sorted(Indices indices) {
  std::ranges::sort(indices);
  return indices;
}

/// Pearson's statistic for equally likely outcomes, in standard deviations above its mean.
template <class Outcome>
double unevenness(const std::map<Outcome, int>& counts, int outcomes, int draws) {
  BOOST_REQUIRE(std::ssize(counts) == outcomes);
  const double expected = static_cast<double>(draws) / outcomes;
  double statistic = 0;
  for (const auto& [outcome, count] : counts) statistic += std::pow(count - expected, 2) / expected;
  return (statistic - (outcomes - 1)) / std::sqrt(2.0 * (outcomes - 1));
}

BOOST_AUTO_TEST_SUITE(sampler)

BOOST_AUTO_TEST_CASE(drop_last_leaves_out_only_each_epochs_short_batch) {
  for (const std::int64_t samples : {4, 8, 11}) {
    SimulatedTeam dropping({.samples = samples, .batch = 4, .grain = 3, .drop_last = true}, 3);
    SimulatedTeam keeping({.samples = samples, .batch = 4, .grain = 3}, 3);
    BOOST_TEST(dropping.first().batches_per_epoch() == samples / 4);
    for (int epoch = 1; epoch <= 3; ++epoch) {
      for (int batch = 0; batch < samples / 4; ++batch)
        BOOST_TEST(dropping.next().front().samples == keeping.next().front().samples);
      if (samples % 4 != 0) keeping.next();
      BOOST_TEST(dropping.first().epoch() == epoch);
    }
  }
  CHECK_ERROR(SimulatedTeam({.samples = 3, .batch = 4, .drop_last = true}, 1), invalid_argument,
              "drop_last");
}

BOOST_AUTO_TEST_CASE(drop_last_ends_an_epoch_that_is_restored_at_its_short_batch) {
  BatchSampler sampler({.samples = 11, .batch = 4, .drop_last = true}, 0, 1);
  const std::vector<detail::SavedArray> arrays = sampler.arrays();
  const auto position = std::ranges::find(arrays, "position", &detail::SavedArray::name);
  *static_cast<std::int64_t*>(position->extents[0].data) = 8;
  sampler.restored();
  BOOST_TEST(sampler.epoch() == 1);
  BOOST_TEST(sampler.next().front().count == 4);
}

BOOST_AUTO_TEST_CASE(every_epoch_has_each_sample_once) {
  for (int trial = 0; trial < 150; ++trial) {
    Dice dice(trial, rank(), size());
    const SamplerOptions options = random_options(dice);
    SimulatedTeam team(options, dice.between(1, 9));
    for (int epoch = 1; epoch <= 2; ++epoch) {
      const Indices order = team.rest_of_epoch();
      BOOST_REQUIRE((options.shuffle ? sorted(order) : order) == counting(options.samples));
      BOOST_REQUIRE(team.first().batches() == epoch * team.first().batches_per_epoch());
    }
  }
}

BOOST_AUTO_TEST_CASE(batches_and_fixed_grains_are_the_same_on_any_number_of_ranks) {
  for (int trial = 0; trial < 150; ++trial) {
    Dice dice(trial, rank(), size());
    const SamplerOptions options = random_options(dice);
    SimulatedTeam alone(options, 1);
    SimulatedTeam many(options, dice.between(2, 40));
    for (std::int64_t step = 0, left = options.samples; step < 12; ++step) {
      if (options.grain > 0 && step % 2 == 0) {
        BOOST_REQUIRE(many.next() == alone.next());
      } else {
        const Indices batch = many.next_batch();
        BOOST_REQUIRE(batch == alone.next_batch());
        BOOST_REQUIRE(std::ssize(batch) == std::min(options.batch, left));
      }
      left = left > options.batch ? left - options.batch : options.samples;
    }
  }
}

BOOST_AUTO_TEST_CASE(grain_seeds_differ_by_step_grain_and_seed) {
  std::set<std::uint64_t> seeds;
  for (const std::uint64_t seed : {0, 1, 2}) {
    SimulatedTeam team({.samples = 64, .batch = 16, .grain = 2, .seed = seed}, 3);
    for (int step = 0; step < 50; ++step) {
      for (const GrainCopy& grain : team.next()) seeds.insert(grain.seed);
    }
  }
  BOOST_TEST(seeds.size() == 3 * 50 * 8U);
}

BOOST_AUTO_TEST_CASE(each_seed_and_epoch_has_its_own_order) {
  std::set<Indices> orders;
  for (const std::uint64_t seed : {0, 1, 2, 3}) {
    SimulatedTeam team({.samples = 30, .batch = 7, .seed = seed}, 1);
    for (int epoch = 0; epoch < 4; ++epoch) orders.insert(team.rest_of_epoch());
  }
  BOOST_TEST(orders.size() == 16U);
}

BOOST_AUTO_TEST_CASE(all_orders_of_a_few_samples_are_equally_likely) {
  constexpr int draws = 12'000;
  std::map<Indices, int> counts;
  for (int seed = 0; seed < draws; ++seed) {
    const Permutation order(5, seed);
    ++counts[{order(0), order(1), order(2), order(3), order(4)}];
  }
  BOOST_TEST(unevenness(counts, 120, draws) < 4);
}

BOOST_AUTO_TEST_CASE(ten_billion_samples_are_drawn_evenly_and_without_repeats) {
  constexpr std::int64_t samples = 10'000'000'000;
  constexpr int batch = 100'000;
  SimulatedTeam team({.samples = samples, .batch = batch, .grain = 4096, .seed = 5}, 3);
  BOOST_TEST(team.first().batches_per_epoch() == 100'000);
  const Indices drawn = team.next_batch();
  std::map<std::pair<std::int64_t, std::int64_t>, int> neighbours;
  for (int i = 0; i < batch; i += 2) {
    ++neighbours[{drawn[i] / (samples / 10), drawn[i + 1] / (samples / 10)}];
  }
  BOOST_TEST(unevenness(neighbours, 100, batch / 2) < 4);
  const Indices ascending = sorted(drawn);
  BOOST_TEST((std::ranges::adjacent_find(ascending) == ascending.end()));
  BOOST_TEST((ascending.front() >= 0 && ascending.back() < samples));
}

BOOST_AUTO_TEST_CASE(an_epoch_of_ten_billion_samples_ends_on_a_short_batch) {
  BatchSampler source({.samples = 10'000'000'000, .batch = 4, .shuffle = false}, 0, 1);
  for (const auto& array : source.arrays()) {
    if (array.name != "position") continue;
    *static_cast<std::int64_t*>(array.extents[0].data) = 9'999'999'994;
  }
  SimulatedTeam team({.samples = 10'000'000'000, .batch = 4}, 3);
  team.restore_from(source);
  BOOST_TEST(team.next_batch().size() == 4U);
  BOOST_TEST(team.next_batch() == (Indices{9'999'999'998, 9'999'999'999}));
  BOOST_TEST(team.first().epoch() == 1);
}

BOOST_AUTO_TEST_CASE(a_restored_sampler_goes_on_whatever_its_ranks_batch_and_seed) {
  for (int trial = 0; trial < 100; ++trial) {
    Dice dice(trial, rank(), size());
    const SamplerOptions before = random_options(dice);
    SamplerOptions after = random_options(dice);
    after.samples = before.samples;
    SimulatedTeam unbroken(before, dice.between(1, 5));
    for (int step = dice.between(0, 20); step > 0; --step) unbroken.next();
    SimulatedTeam resumed(after, dice.between(1, 5));
    resumed.restore_from(unbroken.first());
    BOOST_REQUIRE(resumed.first().batches() == unbroken.first().batches());
    BOOST_REQUIRE(resumed.rest_of_epoch() == unbroken.rest_of_epoch());
    BOOST_REQUIRE(resumed.rest_of_epoch() == unbroken.rest_of_epoch());
  }
}

BOOST_AUTO_TEST_CASE(a_checkpoint_of_other_data_is_refused_and_changes_nothing) {
  SimulatedTeam saved({.samples = 50, .batch = 8, .seed = 1}, 1);
  saved.next();
  SimulatedTeam refusing({.samples = 60, .batch = 8}, 1);
  CHECK_ERROR(refusing.restore_from(saved.first()), mismatch, "50 samples, and this one has 60");
  BOOST_TEST(refusing.rest_of_epoch() ==
             SimulatedTeam({.samples = 60, .batch = 8}, 1).rest_of_epoch());
}

BOOST_AUTO_TEST_CASE(a_team_shares_out_each_epoch) {
  Team team(MPI_COMM_WORLD);
  Sampler sampler(team, {.samples = 101, .batch = 10, .grain = 4, .seed = 3});
  Indices seen(101);
  while (sampler.epoch() < 2) {
    for (const Grain& grain : sampler.next()) {
      for (std::int64_t i = 0; i < grain.count; ++i) ++seen[grain.samples[i]];
    }
  }
  team.allreduce(seen.data(), std::ssize(seen));
  BOOST_TEST(seen == Indices(101, 2));
  BOOST_TEST(sampler.batches() == 22);
  BOOST_TEST(sampler.batches_per_epoch() == 11);
}

BOOST_AUTO_TEST_CASE(bad_options_on_one_rank_are_refused_on_all) {
  Team team(MPI_COMM_WORLD);
  const auto make = [&](const SamplerOptions& on_last_rank) {
    const SamplerOptions good{.samples = 10, .batch = 2};
    const Sampler sampler(team, rank() == size() - 1 ? on_last_rank : good);
  };
  CHECK_ERROR(make({.samples = 0, .batch = 2}), invalid_argument, "at least 1 sample");
  CHECK_ERROR(make({.samples = 10, .batch = 0}), invalid_argument, "batch must be at least 1");
  CHECK_ERROR(make({.samples = 10, .batch = 2, .grain = -1}), invalid_argument, "grain");
  CHECK_ERROR(make({.samples = INT64_MAX, .batch = 2}), limit, "2^60");
  if (size() > 1) CHECK_ERROR(make({.samples = 10, .batch = 2, .seed = 9}), mismatch, "seed=9");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
