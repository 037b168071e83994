#include "data/moments.hpp"

#include <cmath>

namespace lockstep::detail::inline data {
namespace {

/// A term of a sum is held in two integers of so many bits, which leaves room for 2^32 terms.
constexpr int limb_bits = 31;
constexpr std::int64_t max_terms = std::int64_t{1} << 32;
/// Past this, a sum of squares could overflow.
constexpr double max_magnitude = 1e140;

/// Calls `action(feature, value)` for each element.
template <class Action>
void for_each_value(const FeatureArray& array, Action action) {
  const auto visit = [&](const auto* value) {
    for (std::int64_t sample = 0; sample < array.samples; ++sample) {
      for (std::int64_t feature = 0; feature < array.features; ++feature) {
        for (std::int64_t i = 0; i < array.inner; ++i) action(feature, double{*value++});
      }
    }
  };
  array.type == f32 ? visit(static_cast<const float*>(array.data))
                    : visit(static_cast<const double*>(array.data));
}

/// Collective. Each feature's sum of `term(feature, value)`, none of which is larger than the
/// feature's bound. The terms are added as fixed-point numbers, so their order does not matter.
template <class Term>
std::vector<double> fixed_point_sums(TeamState& team, const FeatureArray& array,
                                     const std::vector<double>& bounds, Term term) {
  constexpr int lowest_exponent = -900;  // Its scale is still finite.
  constexpr auto limb = static_cast<double>(std::int64_t{1} << limb_bits);
  std::vector<double> scales;
  for (const double bound : bounds) {
    int exponent = 0;
    std::frexp(bound, &exponent);
    scales.push_back(std::ldexp(1.0, limb_bits - std::max(exponent, lowest_exponent)));
  }
  std::vector<std::int64_t> limbs(2 * array.features);
  for_each_value(array, [&](std::int64_t feature, double value) {
    const double scaled = term(feature, value) * scales[feature];
    const auto high = static_cast<std::int64_t>(scaled);
    limbs[2 * feature] += high;
    limbs[(2 * feature) + 1] +=
        static_cast<std::int64_t>((scaled - static_cast<double>(high)) * limb);
  });
  allreduce_on_host<std::int64_t>(team, limbs, Op::sum);
  std::vector<double> sums(array.features);
  for (std::int64_t i = 0; i < array.features; ++i) {
    const double low = static_cast<double>(limbs[(2 * i) + 1]) / limb;
    sums[i] = (static_cast<double>(limbs[2 * i]) + low) / scales[i];
  }
  return sums;
}

/// Collective. Each feature's highest value, and then each one's lowest, negated.
std::vector<double> find_extremes(TeamState& team, const FeatureArray& array) {
  std::vector<double> extremes(2 * array.features, -max_magnitude);
  team.agreement().agree([&] {
    for_each_value(array, [&](std::int64_t feature, double value) {
      if (!(std::abs(value) < max_magnitude)) {
        fail(ErrorCode::not_finite, "Statistics were given {} for feature {}, counted from 0",
             value, feature);
      }
      // Adding 0 turns -0 into 0, so that it does not matter which of the two comes first.
      extremes[feature] = std::max(extremes[feature], value + 0);
      double& negated = extremes[array.features + feature];
      negated = std::max(negated, 0 - value);
    });
  });
  allreduce_on_host<double>(team, extremes, Op::max);
  return extremes;
}

}  // namespace

// The pairwise update of Chan, Golub and LeVeque.
void Moments::merge(const Moments& other) {
  if (other.count == 0) return;
  count += other.count;
  const double share = static_cast<double>(other.count) / static_cast<double>(count);
  for (std::size_t i = 0; i < mean.size(); ++i) {
    const double shift = other.mean[i] - mean[i];
    mean[i] += share * shift;
    variance[i] =
        ((1 - share) * (variance[i] + (share * shift * shift))) + (share * other.variance[i]);
  }
}

Moments moments_over_ranks(TeamState& team, const FeatureArray& array) {
  Moments moments(array.features);
  moments.count = team.agreement().allreduce(array.samples * array.inner, MPI_SUM);
  if (moments.count == 0) return moments;
  if (moments.count >= max_terms) {
    fail(ErrorCode::limit, "Statistics take under 2^32 values of a feature in one call, not {}",
         moments.count);
  }
  const auto count = static_cast<double>(moments.count);
  const std::vector<double> extremes = find_extremes(team, array);
  const double* const negated_lowest = &extremes[array.features];
  std::vector<double> bounds(array.features);
  for (std::int64_t i = 0; i < array.features; ++i) bounds[i] = extremes[i] + negated_lowest[i];

  // Counting from the lowest value keeps the digits of a feature with a large offset.
  moments.mean = fixed_point_sums(team, array, bounds, [&](std::int64_t feature, double value) {
    return value + negated_lowest[feature];
  });
  for (std::int64_t i = 0; i < array.features; ++i) {
    moments.mean[i] = std::min((moments.mean[i] / count) - negated_lowest[i], extremes[i]);
    bounds[i] *= bounds[i];
  }
  moments.variance = fixed_point_sums(team, array, bounds, [&](std::int64_t feature, double value) {
    return (value - moments.mean[feature]) * (value - moments.mean[feature]);
  });
  for (double& variance : moments.variance) variance /= count;
  return moments;
}

}  // namespace lockstep::detail::inline data
