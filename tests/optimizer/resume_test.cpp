// Every feature across a save and a restore.
#include <lockstep/checkpoints.hpp>

#include "optimizer/scenario/features.hpp"
#include "optimizer/scenario/reference.hpp"
#include "optimizer/scenario/trainer.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

Scenario with_sharding(Scenario scenario, Sharding shard) {
  scenario.optimizer.shard = shard;
  return scenario;
}

BOOST_AUTO_TEST_SUITE(resume)

BOOST_AUTO_TEST_CASE(each_feature_resumes_to_the_bits_of_an_unbroken_run) {
  if (world().transport() == TransportKind::nccl && size() > 2) {
    return skip("is slow on NCCL ranks that share a GPU, and runs on 2");
  }
  for (auto [name, scenario] : features()) {
    scenario.steps = 4;
    const std::string folder = scratch() / name;
    run_leg(world(), scenario, folder, 2);
    const Outcome resumed = run_leg(world(), scenario, folder, scenario.steps);
    BOOST_TEST_CONTEXT(name) {
      BOOST_TEST(resumed.steps.size() == 2);
      BOOST_TEST(identical(resumed, train(world(), scenario)));
    }
  }
}

BOOST_AUTO_TEST_CASE(sharded_and_unsharded_runs_read_each_others_checkpoints) {
  for (const std::uint64_t seed : seeds(8)) {
    const Scenario scenario = draw_scenario(seed);
    const std::string folder = scratch() / std::to_string(seed);
    run_leg(world(), with_sharding(scenario, Sharding::on), folder, 1);
    run_leg(world(), with_sharding(scenario, Sharding::off), folder, 2);
    const Outcome outcome =
        run_leg(world(), with_sharding(scenario, Sharding::on), folder, scenario.steps);
    BOOST_TEST(is_correct(world(), scenario, outcome));
  }
}

BOOST_AUTO_TEST_CASE(another_number_of_ranks_resumes_within_rounding) {
  if (size() == 1) return skip("needs 2 ranks");
  Team part = split_world(is_last_rank());
  for (const char* name : {"sharded bf16", "sharded error feedback", "lazy Adam", "untidy"}) {
    const Scenario scenario = features().at(name);
    const std::string folder = scratch() / name;
    run_leg(world(), scenario, folder, 1);
    if (!is_last_rank()) run_leg(part, scenario, folder, 2);
    world().barrier();
    BOOST_TEST(is_correct(world(), scenario, run_leg(world(), scenario, folder, scenario.steps)));
  }
}

BOOST_AUTO_TEST_CASE(the_rate_and_the_loss_scale_with_its_countdown_come_back) {
  for (const bool resumed : {false, true}) {
    Replica model(world(), {parameter("w", f16, {3})}, {.loss_scale = 4, .loss_scale_interval = 2});
    Optimizer optimizer(model, SGD{.lr = 1});
    const Tensors tensors(world(), model);
    Checkpoints checkpoints(world(), scratch());
    checkpoints.track(model, optimizer);
    BOOST_TEST(checkpoints.restore() == resumed);
    if (!resumed) optimizer.set_lr(0.25);
    while (optimizer.steps() < (resumed ? 4 : 3)) {
      tensors.backward(1);
      optimizer.step();
    }
    BOOST_TEST(optimizer.lr() == 0.25);
    BOOST_TEST(tensors.loss_scale() == (resumed ? 16 : 8));
    BOOST_TEST(all_are(tensors.values(0), resumed ? -1 : -0.75));
    checkpoints.save(optimizer.steps());
  }
}

BOOST_AUTO_TEST_CASE(steps_taken_while_a_save_is_written_do_not_reach_it) {
  Replica model(world(), {parameter("w", bf16, {300'000})});
  Optimizer optimizer(model, SGD{.lr = 1, .momentum = 0.5}, {.shard = Sharding::on});
  const Tensors tensors(world(), model);
  const auto step = [&] {
    tensors.backward(1);
    optimizer.step();
  };
  Checkpoints checkpoints(world(), scratch());
  checkpoints.track(model, optimizer);
  step();
  checkpoints.save(1);
  for (int i = 0; i < 3; ++i) step();
  checkpoints.wait();
  BOOST_TEST(checkpoints.restore());
  BOOST_TEST(optimizer.steps() == 1);
  step();
  BOOST_TEST(all_are(tensors.values(0), -2.5));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
