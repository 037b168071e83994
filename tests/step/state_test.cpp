// What replicate, load_parameters and restore keep, and what they bring back.
#include <lockstep/lockstep.hpp>

#include "support/checks.hpp"
#include "support/standard_error.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

constexpr std::int64_t count = 40'000;

/// A bf16 tensor of ones, whose steps are each too small to change it without a master.
struct SmallSteps {
  explicit SmallSteps(Sharding shard)
      : model(world(), {parameter("w", bf16, {count}).gradient_as(f32)}),
        optimizer(model, SGD{.lr = 0x1p-11}, {.shard = shard}),
        checkpoints(world(), scratch() / std::to_string(static_cast<int>(shard))) {
    checkpoints.track(model, optimizer);
    tensors.fill_values(0, 1);
    model.changed();
  }
  void step() {
    tensors.backward(1);
    optimizer.step();
  }

  Replica model;
  Optimizer optimizer;
  Checkpoints checkpoints;
  Tensors tensors{world(), model};
};

BOOST_AUTO_TEST_SUITE(state)

BOOST_AUTO_TEST_CASE(replicate_keeps_masters_before_and_after_a_restore) {
  for (const Sharding shard : {Sharding::off, Sharding::on}) {
    SmallSteps run(shard);
    for (int step = 1; step <= 16; ++step) {
      run.step();
      if (step == 3) {
        run.checkpoints.save(step);
        run.checkpoints.wait();
        BOOST_TEST(run.checkpoints.restore());
      }
      run.model.replicate(size() - 1);
    }
    BOOST_TEST(all_are(run.tensors.values(0), 1 - (16 * 0x1p-11)));
  }
}

BOOST_AUTO_TEST_CASE(replicate_leaves_the_same_masters_on_ranks_whose_values_differed) {
  SmallSteps run(Sharding::off);
  for (int step = 0; step < 3; ++step) run.step();
  if (rank() > 0) run.tensors.fill_values(0, 5);
  run.model.changed();
  run.model.replicate();
  for (int step = 0; step < 2; ++step) run.step();
  BOOST_TEST(all_are(run.tensors.values(0), 1 - 0x1p-8));
}

BOOST_AUTO_TEST_CASE(replicate_leaves_a_finished_gradient) {
  SmallSteps run(Sharding::on);
  run.tensors.backward(1024);
  run.model.finish();
  run.model.replicate();
  run.optimizer.step();
  BOOST_TEST(all_are(run.tensors.values(0), 0.5));
}

BOOST_AUTO_TEST_CASE(load_parameters_keeps_masters_of_unchanged_values_and_the_gradient) {
  const std::string ones = scratch() / "ones";
  {
    Replica model(world(), {parameter("w", bf16, {count})});
    Tensors(world(), model).fill_values(0, 1);
    Checkpoints checkpoints(world(), ones);
    checkpoints.track(model);
    checkpoints.save(0);
  }
  for (const Sharding shard : {Sharding::off, Sharding::on}) {
    SmallSteps run(shard);
    for (int step = 1; step <= 3; ++step) {
      run.step();
      if (step == 2) {
        run.checkpoints.save(step);
        run.checkpoints.wait();
        BOOST_TEST(run.checkpoints.restore());
      }
      load_parameters(world(), run.model, ones);
    }
    // Three steps and two more pass half of bf16's spacing. Two alone would not.
    for (int step = 0; step < 2; ++step) run.step();
    BOOST_TEST(all_are(run.tensors.values(0), 1 - 0x1p-8));

    run.tensors.backward(1024);
    run.model.finish();
    load_parameters(world(), run.model, ones);
    run.optimizer.step();
    BOOST_TEST(all_are(run.tensors.values(0), 0.5));
  }
}

/// One run of a program with the tensors "a", "b" and "c". It returns a letter for each that is
/// frozen after the restore, and the warnings. It then takes a step, calls `later`, and saves.
std::pair<std::string, std::string> resume(const std::vector<Tensor>& tensors,
                                           const std::function<void(Replica&)>& set_up,
                                           const std::function<void(Replica&)>& later = {}) {
  Replica model(world(), tensors);
  Optimizer optimizer(model, SGD{});
  Checkpoints checkpoints(world(), scratch());
  checkpoints.track(model, optimizer);
  if (set_up) set_up(model);
  const std::string warnings = standard_error_of([&] { checkpoints.restore(); });
  std::string frozen;
  for (const char* name : {"a", "b", "c"}) frozen += model.frozen(model.find(name)) ? name : "";
  if (later) {
    optimizer.step();
    later(model);
    checkpoints.save(optimizer.steps());
  }
  return {frozen, warnings};
}

BOOST_AUTO_TEST_CASE(a_restore_repeats_freeze_calls_unless_this_program_has_chosen_otherwise) {
  const Tensor a = parameter("a", f32, {1});
  const Tensor b = parameter("b", f32, {1});
  const Tensor c = parameter("c", f32, {1});
  const auto freeze = [](const char* name, bool frozen) {
    return [=](Replica& model) { model.freeze(model.find(name), frozen); };
  };
  resume({a.frozen(), b, c}, freeze("b", true), [](Replica& model) {
    model.freeze(0, false);
    model.freeze(1, false);
    model.freeze(2);
  });

  const auto [same, silence] = resume({c, b, a.frozen()}, freeze("b", true));
  BOOST_TEST(same == "c");
  BOOST_TEST(silence.empty());
  const auto [declared, of_declared] = resume({a.frozen(), b.frozen(), c}, {});
  BOOST_TEST(declared == "bc");
  const auto [set, of_set] = resume({a.frozen(), b, c}, freeze("c", false));
  BOOST_TEST(set.empty());
  if (rank() != 0) return;
  BOOST_TEST(mentions(of_declared, {"\"b\" was saved not frozen, but stays frozen"}));
  BOOST_TEST(mentions(of_set, {"\"c\" was saved frozen, but stays not frozen"}));
}

BOOST_AUTO_TEST_CASE(a_thaw_straight_after_a_restore_survives_the_next_one) {
  for (int run = 0; run < 3; ++run) {
    Replica model(world(), {parameter("w", f32, {1})});
    Optimizer optimizer(model, SGD{});
    Checkpoints checkpoints(world(), scratch());
    checkpoints.track(model, optimizer);
    model.freeze(0);
    checkpoints.restore();
    if (optimizer.steps() == 1) model.freeze(0, false);
    BOOST_TEST(model.frozen(0) == (run == 0));
    optimizer.step();
    checkpoints.save(optimizer.steps());
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
