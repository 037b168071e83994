// Looking at a step before it is taken, skipping it, and its results.
#include "optimizer/controls/toy.hpp"

namespace lockstep::test {
namespace {

double norm_of_toy_gradient(std::int64_t step, std::int64_t count) {
  double squares = 0;
  for (std::int64_t i = 0; i < count; ++i) squares += std::pow(toy_gradient(step, i), 2);
  return std::sqrt(squares);
}

enum class Guard { none, assess_and_skip, skip_unseen, limit };

/// Takes three steps, and between them spikes that the guard must stop.
std::vector<Numbers> train_among_spikes(Guard guard, Sharding shard, ReplicaOptions options) {
  constexpr double limit = 1000;
  Toy toy(world(), options);
  Optimizer optimizer(
      toy.model, AdamW{.lr = 0.1},
      {.shard = shard, .clip = 50, .skip_above = guard == Guard::limit ? limit : 0});
  optimizer.set_schedule(Linear{.total = 4});
  for (int step = 0; step < 3; ++step) {
    for (const bool spikes : {true, false}) {
      if (spikes && guard == Guard::none) continue;
      toy.backward(step, spikes ? 1.1e6 : 1);
      if (guard == Guard::assess_and_skip) {
        toy.model.assess();
        toy.model.assess();
        toy.model.gradient_norm() > limit ? optimizer.skip() : optimizer.step();
      } else {
        spikes&& guard == Guard::skip_unseen ? optimizer.skip() : optimizer.step();
      }
    }
  }
  BOOST_TEST(optimizer.updates() == 3);
  BOOST_TEST(toy.model.skipped_steps() == optimizer.steps() - 3);
  return {toy.masters(optimizer, Toy::wide), toy.masters(optimizer, Toy::narrow),
          toy.read(optimizer, Toy::narrow, "exp_avg")};
}

BOOST_AUTO_TEST_SUITE(veto)

BOOST_AUTO_TEST_CASE(a_skipped_spike_leaves_no_trace) {
  const ReplicaOptions fed{.compress = Compression::bf16, .error_feedback = true};
  for (const auto& [shard, options] :
       {std::pair{Sharding::off, ReplicaOptions{}}, {Sharding::on, {}}, {Sharding::on, fed}}) {
    const std::vector<Numbers> unbroken = train_among_spikes(Guard::none, shard, options);
    for (const Guard guard : {Guard::assess_and_skip, Guard::skip_unseen, Guard::limit})
      BOOST_TEST((train_among_spikes(guard, shard, options) == unbroken));
  }
}

BOOST_AUTO_TEST_CASE(error_feedback_keeps_nothing_of_a_spike_that_is_cleared_or_then_frozen) {
  for (const bool clears : {true, false}) {
    Replica model(world(), {parameter("x", f32, {700})},
                  {.compress = Compression::bf16, .error_feedback = true});
    Tensors tensors(world(), model);
    Optimizer optimizer(model, SGD{.lr = 1});
    const auto backward = [&](double gradient) {
      model.begin({.index = rank()});
      tensors.add(0, filled(700, gradient));
    };
    backward(1.2345e20);
    model.assess();
    clears ? model.clear() : optimizer.skip();
    model.freeze(0);
    model.begin({.index = rank()});
    optimizer.step();
    model.freeze(0, false);
    backward(1);
    optimizer.step();
    BOOST_TEST(all_are(tensors.values(0), -1));
  }
}

BOOST_AUTO_TEST_CASE(assess_gives_the_loss_and_each_norm) {
  for (const Sharding shard : both_shardings) {
    Toy toy(world(), {.loss_scale = 4});
    Optimizer optimizer(toy.model, SGD{}, {.shard = shard});
    BOOST_TEST(toy.model.latest().step == 0);
    for (const int step : {3, 4}) {
      toy.backward(step, 1, Toy::tiny);
      CHECK_ERROR(std::ignore = toy.model.gradient_norm_of(0), invalid_state, "between begin");
      toy.model.assess();
      const double wide = norm_of_toy_gradient(step, 36'000);
      const double narrow = norm_of_toy_gradient(step, 17'000);
      BOOST_TEST(
          near({toy.model.gradient_norm_of(Toy::wide), toy.model.gradient_norm_of(Toy::narrow),
                toy.model.gradient_norm_of(Toy::tiny), toy.model.gradient_norm()},
               {wide, narrow, 0, std::hypot(wide, narrow)}, 1e-10));
      CHECK_ERROR(toy.model.finish(), invalid_state, "in place of assess");
      CHECK_ERROR(toy.model.begin(), invalid_state, "step or skip after assess");
      optimizer.skip();
      BOOST_TEST(toy.model.loss() == step);
      const StepResults results = toy.model.latest();
      BOOST_TEST(results.step == optimizer.steps());
      BOOST_TEST(results.skipped_steps == optimizer.steps());
      BOOST_TEST(equal({results.loss, results.weight, results.gradient_norm},
                       {1.0 * step, 1.0 * size(), toy.model.gradient_norm()}));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_limit_that_skips_every_step_is_an_error) {
  Team team = split_world(0);
  Toy toy(team, {.max_skipped = 2});
  Optimizer optimizer(toy.model, SGD{}, {.skip_above = 1});
  const auto train = [&] {
    for (int step = 0; step < 5; ++step) {
      toy.backward(step);
      optimizer.step();
      std::ignore = toy.model.loss();
    }
  };
  // Hosts run ahead of their GPUs, so one may hear of it from another before it notices.
  try {
    train();
    BOOST_ERROR("nothing was thrown");
  } catch (const Error& error) {
    BOOST_TEST(
        (error.code() == ErrorCode::limit || (on_gpu() && error.code() == ErrorCode::peer_failed)));
    BOOST_TEST(std::string(error.what()).find("Raise skip_above") != std::string::npos);
  }
}

BOOST_AUTO_TEST_CASE(ranks_that_decide_differently_all_fail) {
  if (size() == 1) return skip("needs 2 ranks");
  Team team = split_world(0, {.timeout = 30});
  Toy toy(team);
  Optimizer optimizer(toy.model, SGD{}, {.shard = Sharding::off});
  toy.backward(0);
  toy.model.assess();
  CHECK_ERROR((is_last_rank() ? optimizer.skip() : optimizer.step(), team.wait()), mismatch,
              "optimizer.skip");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
