// Schedules, plateaus, and the settings that change between steps.
#include "optimizer/controls/toy.hpp"
#include "support/standard_error.hpp"

namespace lockstep::test {
namespace {

/// One number under SGD at rate 8, whose gradient is 1, so that each move shows the rate.
struct Descent {
  explicit Descent(Team& team = world(), const Rule& rule = SGD{.lr = 8})
      : model(team, {parameter("x", f64, {1})}), tensors(team, model), optimizer(model, rule) {}

  double move(double gradient = 1) {
    const double before = tensors.values(0)[0];
    tensors.backward(gradient);
    optimizer.step();
    return before - tensors.values(0)[0];
  }

  Replica model;
  Tensors tensors;
  Optimizer optimizer;
};

BOOST_AUTO_TEST_SUITE(schedule)

BOOST_AUTO_TEST_CASE(each_gives_its_rates_and_stands_still_in_a_skipped_step) {
  const std::vector<std::pair<Schedule, Numbers>> cases = {
      {Constant{.warmup = 4}, {2, 4, 6, 8, 8, 8, 8}},
      {Linear{.warmup = 1, .total = 5}, {8, 8, 6, 4, 2, 0, 0}},
      {Linear{.total = 2, .end = 0.5}, {8, 6, 4, 4, 4, 4, 4}},
      {Cosine{.warmup = 2, .total = 5}, {4, 8, 8, 6, 2, 0, 0}},
      {Cosine{.total = 3, .end = 0.5}, {8, 7, 5, 4, 4, 4, 4}},
      {StepDecay{.warmup = 2, .every = 2, .factor = 0.5}, {4, 8, 8, 8, 4, 4, 2}}};
  for (const auto& [schedule, rates] : cases) {
    Descent descent;
    descent.optimizer.set_schedule(schedule);
    Numbers announced, taken;
    for (std::size_t i = 0; i < rates.size(); ++i) {
      BOOST_TEST(descent.move(INFINITY) == 0);
      announced.push_back(descent.optimizer.scheduled_lr());
      taken.push_back(descent.move());
    }
    BOOST_TEST(near(taken, rates, 1e-13));
    BOOST_TEST(near(announced, rates, 1e-13));
    BOOST_TEST(descent.optimizer.lr() == 8);
    BOOST_TEST(descent.optimizer.updates() == 7);
  }
}

BOOST_AUTO_TEST_CASE(a_plateau_lowers_the_rate_across_a_resume) {
  const Numbers scores = {-5, -6, -6.01, NAN, -1, -1, -1, -1, -1, -1};
  Numbers rates;
  for (const double score : scores) {
    Descent descent;
    Checkpoints checkpoints(world(), scratch());
    checkpoints.track(descent.model, descent.optimizer);
    checkpoints.restore();
    const double before = descent.optimizer.lr();
    const bool reduced = descent.optimizer.reduce_on_plateau(
        score, {.factor = 0.5, .patience = 1, .threshold = 0.01, .cooldown = 1, .min_lr = 3});
    rates.push_back(descent.move());
    BOOST_TEST(reduced == (rates.back() < before));
    checkpoints.save(descent.optimizer.steps());
  }
  BOOST_TEST(equal(rates, {8, 8, 8, 4, 4, 4, 3, 3, 3, 3}));
}

BOOST_AUTO_TEST_CASE(settings_change_between_steps_and_come_back_in_a_restore) {
  for (const bool resumed : {false, true}) {
    Descent descent(world(), AdamW{.lr = 1, .eps = 0});
    Optimizer& optimizer = descent.optimizer;
    optimizer.set_schedule(Constant{});
    Checkpoints checkpoints(world(), scratch());
    checkpoints.track(descent.model, optimizer);
    BOOST_TEST(standard_error_of([&] { checkpoints.restore(); }).empty());
    if (!resumed) {
      descent.tensors.fill_values(0, 16);
      optimizer.set_weight_decay(0.5);
      optimizer.set_betas(0, 0.5, 0.75);
      optimizer.set_clip(3);
      optimizer.set_schedule(Constant{.warmup = 2});
      checkpoints.save(0);
    }
    BOOST_TEST(descent.move(6) == 0.5 * (8 + 1), boost::test_tools::tolerance(1e-12));
    double mean = 0, square = 0;
    optimizer.read_slot(0, "exp_avg", &mean, 1);
    optimizer.read_slot(0, "exp_avg_sq", &square, 1);
    BOOST_TEST(near({mean, square}, {3 * 0.5, 9 * 0.25}, 1e-5));
  }
}

BOOST_AUTO_TEST_CASE(a_restore_warns_of_each_setting_that_it_overrides) {
  Descent descent(world(), AdamW{});
  Checkpoints checkpoints(world(), scratch());
  checkpoints.track(descent.model, descent.optimizer);
  checkpoints.save(0);
  descent.optimizer.set_clip(3);
  descent.optimizer.set_weight_decay(0.5);
  const std::string warning = standard_error_of([&] { checkpoints.restore(); });
  for (const char* text : {"clip was set to 3,", "group 0 was set to"})
    BOOST_TEST((warning.find(text) != std::string::npos) == (rank() == 0));
}

BOOST_AUTO_TEST_CASE(momentum_changes_between_steps) {
  Descent descent(world(), SGD{.lr = 1, .momentum = 0.5});
  descent.move(4);
  descent.optimizer.set_momentum(0.25);
  BOOST_TEST(descent.move(0) == 1);
  CHECK_ERROR(Descent().optimizer.set_momentum(0.5), invalid_argument, "made with a momentum");
}

BOOST_AUTO_TEST_CASE(a_program_that_has_changed_its_schedule_keeps_it_with_a_warning) {
  for (const std::int64_t total : {4, 0, 16}) {
    Descent descent;
    if (total > 0) descent.optimizer.set_schedule(Linear{.total = total});
    Checkpoints checkpoints(world(), scratch());
    checkpoints.track(descent.model, descent.optimizer);
    const std::string warning = standard_error_of([&] { checkpoints.restore(); });
    BOOST_TEST(descent.move() == (total == 4 ? 8 : total == 0 ? 6 : 7));
    BOOST_TEST(warning.empty() == (total != 16 || rank() != 0));
    checkpoints.save(descent.optimizer.steps());
  }
}

BOOST_AUTO_TEST_CASE(bad_values_are_refused_and_change_nothing) {
  Descent descent;
  Optimizer& optimizer = descent.optimizer;
  CHECK_ERROR(optimizer.set_schedule(Constant{-1}), invalid_argument, "warmup");
  CHECK_ERROR(optimizer.set_schedule(Cosine{.warmup = 5}), invalid_argument, "total");
  CHECK_ERROR(optimizer.set_schedule(Linear{0, 5, NAN}), invalid_argument, "end");
  CHECK_ERROR(optimizer.set_schedule(StepDecay{}), invalid_argument, "every");
  CHECK_ERROR(optimizer.set_weight_decay(-1), invalid_argument, "weight_decay");
  CHECK_ERROR(optimizer.set_weight_decay(1, 0.1), invalid_argument, "no group 1");
  CHECK_ERROR(optimizer.set_betas(0.5, 0.5), invalid_argument, "only Adam");
  CHECK_ERROR(optimizer.set_clip(NAN), invalid_argument, "clip");
  CHECK_ERROR(optimizer.reduce_on_plateau(1, {.factor = is_last_rank() ? 1 : 0.5}),
              invalid_argument, "factor");
  if (size() > 1) CHECK_ERROR(optimizer.reduce_on_plateau(rank()), mismatch, "score");
  BOOST_TEST(descent.move() == 8);

  Replica sparse(world(), {table("rows", f32, {3, 1}, 1)});
  Optimizer lazy(sparse, Adam{});
  CHECK_ERROR(lazy.set_weight_decay(0.1), unsupported, "\"rows\"");
  CHECK_ERROR(lazy.set_betas(0.5, 1), invalid_argument, "beta2");
}

BOOST_AUTO_TEST_CASE(ranks_that_set_different_values_all_fail_in_the_next_step) {
  if (size() == 1) return skip("needs 2 ranks");
  const std::vector<std::pair<const char*, std::function<void(Optimizer&)>>> cases = {
      {"weight_decay 0.25", [](Optimizer& one) { one.set_weight_decay(0.25); }},
      {"betas 0.25", [](Optimizer& one) { one.set_betas(0.25, 0.5); }},
      {"clip 2", [](Optimizer& one) { one.set_clip(2); }},
      {"Cosine(warmup 1", [](Optimizer& one) { one.set_schedule(Cosine{1, 5}); }}};
  for (const auto& [phrase, set] : cases) {
    Team team = split_world(0);
    Descent descent(team, AdamW{});
    if (is_last_rank()) set(descent.optimizer);
    CHECK_ERROR((descent.move(), team.wait()), mismatch, phrase);
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
