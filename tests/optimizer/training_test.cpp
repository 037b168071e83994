// Whole runs against the fp64 reference: each feature alone, then random mixtures.

#include "optimizer/scenario/features.hpp"
#include "optimizer/scenario/reference.hpp"
#include "optimizer/scenario/trainer.hpp"
#include "support/test.hpp"
#include "support/world.hpp"
#include "team/variable.hpp"

TEST_LAUNCHES("cpu:1 shm:2,3,4,5 mpi:3 two-hosts:4 cuda:1 nccl:1,2,4 staged:3");

namespace lockstep::test {
namespace {

BOOST_AUTO_TEST_SUITE(training)

BOOST_AUTO_TEST_CASE(each_feature_matches_the_reference) {
  for (const auto& [name, scenario] : features()) {
    BOOST_TEST_INFO(name);
    BOOST_TEST(trains_correctly(world(), scenario));
  }
}

BOOST_AUTO_TEST_CASE(random_scenarios_match_the_reference) {
  for (const std::uint64_t seed : seeds(60)) {
    BOOST_TEST(trains_correctly(world(), draw_scenario(seed)));
  }
}

BOOST_AUTO_TEST_CASE(slices_that_travel_in_stages_match_the_reference) {
  if (size() < 3) return skip("needs 3 ranks");
  const ScopedVariable fan_in("LOCKSTEP_FAN_IN", "2");
  Team team(MPI_COMM_WORLD);
  for (const auto& [name, scenario] : features()) {
    BOOST_TEST_INFO(name);
    BOOST_TEST(trains_correctly(team, scenario));
  }
  for (const std::uint64_t seed : seeds(15))
    BOOST_TEST(trains_correctly(team, draw_scenario(seed)));
}

BOOST_AUTO_TEST_CASE(two_runs_on_the_same_ranks_give_the_same_bits) {
  for (const std::uint64_t seed : seeds(6)) {
    Scenario scenario = draw_scenario(seed);
    scenario.replica.reproducible = false;
    scenario.cancelling = true;
    BOOST_TEST_INFO(describe(scenario));
    BOOST_TEST(identical(train(world(), scenario), train(world(), scenario)));
  }
}

BOOST_AUTO_TEST_CASE(the_reference_rejects_a_slightly_wrong_run) {
  Scenario scenario = features().at("Adagrad");
  const Outcome outcome = train(world(), scenario);
  BOOST_TEST(matches_reference(scenario, outcome));
  std::get<Adagrad>(scenario.rules[0]).lr *= 1.001;
  BOOST_TEST(!matches_reference(scenario, outcome));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
