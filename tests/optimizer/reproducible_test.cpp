// The same bits on any number of ranks. Each rank compares with a run that it makes alone.
#include <cmath>

#include "optimizer/scenario/reference.hpp"
#include "optimizer/scenario/trainer.hpp"
#include "support/dice.hpp"
#include "support/test.hpp"
#include "support/world.hpp"
#include "team/variable.hpp"

namespace lockstep::test {
namespace {

Scenario draw_hard_scenario(std::uint64_t seed) {
  Scenario scenario = draw_scenario(seed);
  scenario.replica.reproducible = true;
  scenario.replica.compress = Compression::none;
  scenario.replica.error_feedback = false;
  scenario.cancelling = true;
  scenario.most_grains = Dice(seed, 0).pick({2, 5, 8, 19});
  return scenario;
}

/// Draws anew all that the bits must not depend on.
Scenario rearranged(Scenario scenario, int ranks) {
  Dice dice(scenario.seed, ranks, 1);
  scenario.replica.bucket_bytes = dice.pick({0, 64, 4096, 100'000});
  scenario.replica.overlap = dice.chance(0.5);
  scenario.optimizer.shard = dice.pick({Sharding::automatic, Sharding::off, Sharding::on});
  scenario.shuffled = dice.chance(0.5);
  for (TensorCase& tensor : scenario.tensors) tensor.adopted = dice.chance(0.3);
  return scenario;
}

/// The sum of `terms` arrays that cancel badly, dealt out at random.
Numbers ordered_sum_of(Team& team, std::uint64_t seed, Memory memory) {
  Dice dice(seed);
  const DType type = dice.pick({f32, f64});
  const int terms = dice.between(0, 40);
  const int count = dice.pick({0, 1, 3, 1000, 16'385});
  std::vector<int> cuts = {0, terms};
  while (std::ssize(cuts) <= team.size()) cuts.push_back(dice.between(0, terms));
  std::ranges::sort(cuts);
  const auto run = cuts.begin() + team.rank();

  const Array data(team, type,
                   tabulate((run[1] - run[0]) * count,
                            [&](std::int64_t i) {
                              Dice element(seed, run[0] * count + i);
                              const double fraction = element.uniform(-1, 1);
                              return std::ldexp(fraction, element.between(-20, 20));
                            }),
                   memory);
  const Array sum(team, type, filled(count, 1), memory);
  team.ordered_sum(data.data(), run[0], run[1] - run[0], sum.data(), count, type);
  return sum.numbers();
}

BOOST_AUTO_TEST_SUITE(reproducible)

BOOST_AUTO_TEST_CASE(random_scenarios_have_the_same_bits_on_teams_of_every_size) {
  Team alone(MPI_COMM_SELF);
  std::vector<Team> parts;
  for (int cut = 1; size() > 2 && cut <= size() / 2; ++cut)
    parts.push_back(split_world(rank() < cut));
  for (const std::uint64_t seed : seeds(20)) {
    const Scenario scenario = draw_hard_scenario(seed);
    const Outcome expected = train(alone, scenario);
    const auto compare_on = [&](Team& team) {
      const Scenario variant = rearranged(scenario, team.size());
      BOOST_TEST_INFO(team.size() << " ranks, " << describe(variant));
      BOOST_TEST(identical(train(team, variant), expected));
    };
    compare_on(world());
    for (Team& part : parts) compare_on(part);
  }
}

BOOST_AUTO_TEST_CASE(the_bits_do_not_depend_on_the_fan_in) {
  if (size() < 3) return skip("needs 3 ranks");
  const ScopedVariable fan_in("LOCKSTEP_FAN_IN", "2");
  Team staged(MPI_COMM_WORLD);
  Team alone(MPI_COMM_SELF);
  for (const std::uint64_t seed : seeds(10)) {
    const Scenario scenario = draw_hard_scenario(seed);
    BOOST_TEST_INFO(describe(scenario));
    BOOST_TEST(identical(train(staged, rearranged(scenario, size())), train(alone, scenario)));
    for (const Memory memory : memories_of(staged)) {
      BOOST_TEST(equal(ordered_sum_of(staged, seed, memory), ordered_sum_of(alone, seed, memory)));
    }
  }
}

BOOST_AUTO_TEST_CASE(without_the_option_the_bits_differ) {
  if (size() == 1) return skip("needs 2 ranks");
  Team alone(MPI_COMM_SELF);
  Scenario scenario{
      .tensors = {{.shape = {500}}}, .fewest_grains = 9, .most_grains = 9, .cancelling = true};
  for (const bool option : {false, true}) {
    scenario.replica.reproducible = option;
    BOOST_TEST(static_cast<bool>(identical(train(world(), scenario), train(alone, scenario))) ==
               option);
  }
}

BOOST_AUTO_TEST_CASE(a_run_that_moves_between_teams_has_the_bits_of_an_unbroken_one) {
  Team alone(MPI_COMM_SELF);
  for (const std::uint64_t seed : seeds(4)) {
    const Scenario scenario = draw_hard_scenario(seed);
    const std::string folder = scratch() / std::to_string(seed);
    run_leg(world(), rearranged(scenario, 0), folder, 1);
    if (is_last_rank()) run_leg(alone, rearranged(scenario, 1), folder, 2);
    world().barrier();
    BOOST_TEST_INFO(describe(scenario));
    BOOST_TEST(identical(run_leg(world(), rearranged(scenario, 2), folder, scenario.steps),
                         train(alone, scenario)));
  }
}

BOOST_AUTO_TEST_CASE(extra_memory_is_logarithmic_in_the_grains) {
  constexpr std::int64_t count = 1 << 17;
  const auto gradients_held = [](int grains) {
    Replica model(world(), {parameter("w", f32, {count})}, {.reproducible = true});
    for (int g = 0; g < grains; ++g) {
      model.begin({.index = std::int64_t{grains} * rank() + g, .last = g + 1 == grains});
      model.ready(0);
    }
    model.finish();
    return static_cast<double>(held(world()) - held(world(), "transport")) / (4 * count);
  };
  // A run of 2^k grains is at most 2k subtrees, each of which is sent as well as kept.
  BOOST_TEST(gradients_held(255) - gradients_held(1) <= 4 * 8);
}

BOOST_AUTO_TEST_CASE(grains_must_be_consecutive_on_a_rank_and_not_shared) {
  Replica model(world(), {parameter("w", f32, {4})}, {.reproducible = true});
  model.begin({.index = 2 * rank(), .last = false});
  CHECK_ERROR(model.begin({.index = 2 * rank() + 2}), invalid_argument, "consecutive");
  model.begin({.index = 2 * rank() + 1});
  model.finish();
  model.clear();
  if (size() == 1) return;
  model.begin({.index = 0});
  Tensors(world(), model).supply(0, 100);
  CHECK_ERROR(model.finish(), mismatch, "grain 0");
  Tensors(world(), model).backward(1, {.index = rank()});
  model.finish();
  BOOST_TEST(all_are({model.weight() / size(), model.gradient_norm() / 2}, 1, 1e-6));
}

BOOST_AUTO_TEST_CASE(an_ordered_sum_does_not_depend_on_who_holds_its_terms) {
  Team alone(MPI_COMM_SELF, {.device = DeviceKind::cpu, .transport = TransportKind::mpi});
  for (const std::uint64_t seed : seeds(20)) {
    const Numbers expected = ordered_sum_of(alone, seed, Memory::host);
    for (const Memory memory : memories_of(world())) {
      BOOST_TEST_INFO("seed " << seed);
      BOOST_TEST(equal(ordered_sum_of(world(), seed, memory), expected));
    }
  }
}

BOOST_AUTO_TEST_CASE(an_ordered_sum_has_every_term_once) {
  // Rank r has r + 1 terms; term t is {2^t, t}.
  const int first = rank() * (rank() + 1) / 2;
  const Array data(world(), f64, tabulate(2 * (rank() + 1), [&](std::int64_t i) {
                     const std::int64_t term = first + i / 2;
                     return i % 2 == 0 ? 1 << term : term;
                   }));
  const Array sum(world(), f64, {5, 5});
  world().ordered_sum(data.data(), first, rank() + 1, sum.data(), 2, f64);
  const double terms = rank_total();
  BOOST_TEST(equal(sum.numbers(), {std::exp2(terms) - 1, terms * (terms - 1) / 2}));
  CHECK_ERROR(world().ordered_sum(data.data(), first, 1, sum.data(), 2, i64), invalid_argument,
              "i64");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
