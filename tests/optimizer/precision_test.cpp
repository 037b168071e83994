// Masters, the loss scale, and steps with a NaN or an infinity.
#include <cmath>
#include <lockstep/optimizer.hpp>

#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

BOOST_AUTO_TEST_SUITE(precision)

BOOST_AUTO_TEST_CASE(masters_gather_updates_too_small_for_16_bits) {
  for (const DType type : {f16, bf16}) {
    Replica model(world(), {parameter("w", type, {21})}, {.loss_scale = 1});
    Optimizer optimizer(model, SGD{.lr = epsilon_of(type) / 8});
    const Tensors tensors(world(), model);
    tensors.fill_values(0, 1);
    model.replicate();
    for (int step = 1; step <= 8; ++step) {
      tensors.backward(-1);
      optimizer.step();
      if (step == 3) BOOST_TEST(all_are(tensors.values(0), 1));
    }
    BOOST_TEST(all_are(tensors.values(0), 1 + epsilon_of(type)));
  }
}

BOOST_AUTO_TEST_CASE(masters_start_from_the_values_and_follow_a_change) {
  for (const Sharding shard : {Sharding::off, Sharding::on}) {
    Replica model(world(), {parameter("w", bf16, {40'000})});
    const Tensors tensors(world(), model);
    tensors.fill_values(0, 10);
    Optimizer optimizer(model, SGD{.lr = 1}, {.shard = shard});
    tensors.backward(1);
    optimizer.step();
    BOOST_TEST(all_are(tensors.values(0), 9));

    tensors.fill_values(0, 20);
    model.changed();
    tensors.backward(1);
    optimizer.step();
    BOOST_TEST(all_are(tensors.values(0), 19));
  }
}

BOOST_AUTO_TEST_CASE(the_loss_scale_halves_on_overflow_and_doubles_after_good_steps) {
  Replica model(world(), {parameter("w", f16, {5})}, {.loss_scale_interval = 2});
  Optimizer optimizer(model, SGD{.lr = 1});
  const Tensors tensors(world(), model);
  const float* const address = model.loss_scale();
  // Times 32,768, a gradient of 2 is past the largest f16.
  for (const double scale : {65536, 32768, 16384, 16384, 32768, 16384}) {
    BOOST_TEST(tensors.loss_scale() == scale);
    tensors.backward(is_last_rank() ? 2 : 0);
    optimizer.step();
    BOOST_TEST(model.nonfinite_tensor() == (scale > 16384 ? 0 : -1));
  }
  BOOST_TEST(model.skipped_steps() == 3);
  BOOST_TEST(optimizer.steps() == 6);
  BOOST_TEST(all_are(tensors.values(0), -6.0 / size(), 0.01));
  BOOST_TEST(model.loss_scale() == address);
}

BOOST_AUTO_TEST_CASE(a_nan_on_one_rank_leaves_no_trace_on_any) {
  const auto run = [](bool poisoned, Sharding shard) {
    Replica model(world(), {parameter("a", f32, {50'000}), parameter("b", bf16, {9})});
    Optimizer optimizer(model, AdamW{.lr = 0.1}, {.shard = shard});
    const Tensors tensors(world(), model);
    for (const double gradient : {1, -3}) {
      if (poisoned) {
        model.begin();
        tensors.supply(1, is_last_rank() ? std::nan("") : 1);
        tensors.supply(0, 1);
        optimizer.step();
        BOOST_TEST(model.nonfinite_tensor() == 1);
        BOOST_TEST(tensors.loss_scale() == 1);
      }
      tensors.backward(gradient);
      optimizer.step();
    }
    return std::pair(tensors.values(0), tensors.values(1));
  };
  for (const Sharding shard : {Sharding::off, Sharding::on}) {
    BOOST_CHECK(run(true, shard) == run(false, shard));
  }
}

BOOST_AUTO_TEST_CASE(steps_skipped_without_end_become_an_error) {
  Team team = split_world(0);  // On GPUs the error ends the team.
  Replica model(team, {parameter("good", f32, {2}), parameter("bad", f32, {2})},
                {.max_skipped = 3});
  Optimizer optimizer(model, SGD{});
  const Tensors tensors(team, model);
  const auto take_steps = [&](int steps, double gradient) {
    for (int step = 0; step < steps; ++step) {
      model.begin();
      tensors.supply(1, is_last_rank() ? gradient : 1);
      optimizer.step();
    }
  };
  for (int round = 0; round < 2; ++round) {
    take_steps(3, HUGE_VAL);
    take_steps(1, 1);
  }
  // A GPU's host learns of it up to two steps late.
  BOOST_TEST(
      refused(ErrorCode::not_finite, {"\"bad\""}, [&] { take_steps(on_gpu() ? 6 : 4, HUGE_VAL); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
