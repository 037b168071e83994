#include <lockstep/lockstep.hpp>

#include <cmath>

#include "support/array.hpp"
#include "support/checks.hpp"
#include "support/dice.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

/// Each is a centre and a spread. The last has no spread at all.
constexpr std::array<std::array<double, 2>, 4> feature_ranges = {
    {{0, 1}, {1e6, 1}, {-3e-20, 1e-20}, {0.1, 0}}};
constexpr std::int64_t feature_count = std::ssize(feature_ranges), grid_points = 3;

Numbers random_sample(Dice& dice, DType type) {
  return tabulate(feature_count * grid_points, [&](std::int64_t i) {
    const auto [centre, spread] = feature_ranges[i / grid_points];
    const double value = centre + (spread * std::pow(dice.uniform(-1, 2), 3));
    return type == f32 ? static_cast<float>(value) : value;
  });
}

Shape shape_for(const Numbers& samples) {
  return {std::ssize(samples) / (feature_count * grid_points), feature_count, grid_points};
}

void add_numbers(Team& team, Statistics& statistics, const Numbers& samples, DType type) {
  const Array array(team, type, samples);
  statistics.add({array.data(), type, shape_for(samples)});
}

/// The mean and the variance, in two passes and in long doubles.
std::array<double, 2> plain_moments(const Numbers& samples, std::int64_t feature) {
  const auto mean_of = [&](auto term) {
    long double sum = 0;
    for (std::int64_t i = 0; i < std::ssize(samples); ++i)
      sum += i / grid_points % feature_count == feature ? term(samples[i]) : 0;
    return sum * feature_count / samples.size();
  };
  const long double mean = mean_of([](long double value) { return value; });
  const auto square = [&](long double value) { return (value - mean) * (value - mean); };
  return {static_cast<double>(mean), static_cast<double>(mean_of(square))};
}

}  // namespace

BOOST_AUTO_TEST_SUITE(statistics)

BOOST_AUTO_TEST_CASE(they_are_right_and_have_the_bits_of_one_rank) {
  Team alone = split_world(rank(), {.device = DeviceKind::cpu, .transport = TransportKind::mpi});
  for (int round = 0; round < 10; ++round) {
    Dice dice(round);
    const DType type = dice.pick({f32, f64});
    Statistics shared(world(), feature_count);
    Statistics whole(alone, feature_count);
    Numbers so_far;
    for (const int samples : {0, 1, dice.between(2, 300), 0, dice.between(1, 9)}) {
      Numbers all;
      Numbers mine;
      for (int i = 0; i < samples; ++i) {
        const Numbers sample = random_sample(dice, type);
        all.insert(all.end(), sample.begin(), sample.end());
        if (dice.between(0, size() - 1) == rank())
          mine.insert(mine.begin(), sample.begin(), sample.end());
      }
      add_numbers(world(), shared, mine, type);
      add_numbers(alone, whole, all, type);
      so_far.insert(so_far.end(), all.begin(), all.end());
    }
    BOOST_TEST(shared.count() * feature_count == std::ssize(so_far));
    BOOST_TEST(shared.mean() == whole.mean());
    BOOST_TEST(shared.variance() == whole.variance());
    for (std::int64_t feature = 0; feature < feature_count; ++feature) {
      const auto [mean, variance] = plain_moments(so_far, feature);
      const auto [centre, spread] = feature_ranges[feature];
      BOOST_TEST(std::abs(shared.mean()[feature] - mean) <= 1e-15 * (std::abs(centre) + spread));
      BOOST_TEST(std::abs(shared.variance()[feature] - variance) <=
                 (1e-9 * variance) + (spread > 0 ? 0 : 1e-30));
    }
    BOOST_TEST(shared.variance().back() == 0);
  }
}

BOOST_AUTO_TEST_CASE(restored_ones_normalise_any_memory) {
  const Numbers samples = {1, 5, 3, 5};
  {
    Statistics saved(world(), 2);
    saved.add({samples.data(), {2, 2}});
    Checkpoints checkpoints(world(), scratch());
    checkpoints.track_under("input", saved);
    checkpoints.save(1);
  }
  Statistics statistics(world(), 2);
  Checkpoints checkpoints(world(), scratch());
  checkpoints.track_under("input", statistics);
  BOOST_TEST(checkpoints.restore());
  BOOST_TEST(statistics.count() == 2 * size());
  for (const Memory memory : memories_of(world())) {
    for (const DType type : {f32, f64}) {
      const Array array(world(), type, {0, 4, 6, 5}, memory);
      statistics.normalise({array.data(), type, {1, 2, 2}});
      BOOST_TEST(equal(array.numbers(), {-2, 2, 1, 0}));
      statistics.denormalise({array.data(), type, {2, 2}});
      BOOST_TEST(equal(array.numbers(), {0, 7, 3, 5}));
    }
  }
}

BOOST_AUTO_TEST_CASE(mistakes_are_refused_on_every_rank_and_change_nothing) {
  CHECK_ERROR(Statistics(world(), 0), invalid_argument, "features");
  Statistics statistics(world(), 2);
  const Numbers values = {1, 2, 3, is_last_rank() ? NAN : 4};
  CHECK_ERROR(statistics.add({values.data(), {2, 2}}), not_finite, "nan for feature 1");
  CHECK_ERROR(statistics.add({values.data(), {1, is_last_rank() ? 3 : 2}}), invalid_argument,
              "is f64[1,3], and must be");
  CHECK_ERROR(statistics.add({values.data(), i64, {1, 2}}), invalid_argument, "f32 or f64");
  CHECK_ERROR(statistics.normalise({values.data(), {1, 2}}), invalid_state, "no samples yet");
}

BOOST_AUTO_TEST_CASE(a_team_takes_a_weighted_mean) {
  BOOST_TEST(world().mean(rank()) == (size() - 1) / 2.0);
  const double mean = world().mean(rank() == 0 ? NAN : rank(), rank());
  BOOST_TEST((size() == 1 ? std::isnan(mean) : std::abs(mean - ((2 * size()) - 1) / 3.0) < 1e-15));
  CHECK_ERROR(world().mean(1, -1), invalid_argument, "weight");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace lockstep::test
