#include <lockstep/lockstep.hpp>

#include <functional>
#include <optional>
#include <string>
#include <thread>

#include "base/teardown.hpp"
#include "support/standard_error.hpp"
#include "support/test.hpp"

namespace lockstep::test {
namespace {

constexpr SamplerOptions ten_batches{.samples = 100, .batch = 10, .grain = 5};

struct Training {
  Team team{MPI_COMM_WORLD, {.timeout = 30}};
  Replica model{team, {parameter("w", f32, {1})}};
  Optimizer optimizer{model, SGD{}};

  void step(Sampler& sampler) {
    for (const Grain& grain : sampler.next()) model.begin(grain);
    optimizer.step();
  }

  /// Takes four steps with `between` before each, and counts the warnings on rank 0.
  int warnings_in_steps(Sampler& sampler, const std::function<void()>& between) {
    const std::string said = standard_error_of([&] {
      for (int i = 0; i < 4; ++i) {
        between();
        step(sampler);
      }
    });
    int count = 0;
    for (auto at = said.find("out of step"); at != std::string::npos;
         at = said.find("out of step", at + 1))
      ++count;
    team.allreduce(&count, 1);
    return count;
  }
};

void draw(Sampler& sampler, int batches) {
  for (int i = 0; i < batches; ++i) sampler.next();
}

BOOST_AUTO_TEST_SUITE(sampler_check)

BOOST_AUTO_TEST_CASE(an_extra_batch_on_one_rank_fails_the_next_step_on_all) {
  if (size() == 1) return skip("needs 2 ranks");
  Training run;
  Sampler sampler(run.team, ten_batches);
  run.step(sampler);
  if (rank() == 1) sampler.next();
  run.step(sampler);
  CHECK_ERROR(run.step(sampler), mismatch, "and 3 on rank 1 (");
  run.team.barrier();
}

BOOST_AUTO_TEST_CASE(one_of_two_training_samplers_is_named) {
  if (size() == 1) return skip("needs 2 ranks");
  Training run;
  Sampler first(run.team, ten_batches);
  Sampler second(run.team, ten_batches);
  // A whole epoch apart, a shuffle gives other samples.
  if (rank() == 0) draw(second, 10);
  CHECK_ERROR(
      for (int i = 0; i < 3; ++i) {
        second.next();
        run.step(first);
      },
      mismatch, "sampler 2 is out of step");
}

BOOST_AUTO_TEST_CASE(a_mistake_in_the_last_step_is_found_when_the_team_ends) {
  if (size() == 1) return skip("needs 2 ranks");
  {
    Training run;
    Sampler sampler(run.team, ten_batches);
    if (rank() == 0) sampler.next();
    run.step(sampler);
  }
  const auto error = detail::take_teardown_error();
  detail::forgive_teardown_errors();
  BOOST_TEST((error && error->code() == ErrorCode::mismatch));
}

BOOST_AUTO_TEST_CASE(samplers_in_step_draw_no_warning_however_they_come_and_go) {
  Training run;
  Sampler sampler(run.team, ten_batches);
  std::optional<Sampler> other;
  BOOST_TEST(
      run.warnings_in_steps(sampler, [&] { draw(other.emplace(run.team, ten_batches), 3); }) == 0);
}

BOOST_AUTO_TEST_CASE(evaluation_on_one_rank_or_uneven_draws_only_one_warning) {
  if (size() == 1) return skip("needs 2 ranks");
  for (const int on_the_others : {0, 1}) {
    Training run;
    Sampler sampler(run.team, ten_batches);
    Sampler evaluation(run.team, ten_batches);
    BOOST_TEST(run.warnings_in_steps(
                   sampler, [&] { draw(evaluation, rank() == 1 ? 3 : on_the_others); }) == 1);
  }
}

BOOST_AUTO_TEST_CASE(whole_epochs_without_a_shuffle_and_loader_threads_are_no_error) {
  if (size() == 1) return skip("needs 2 ranks");
  Training run;
  Sampler ordered(run.team, {.samples = 100, .batch = 10, .shuffle = false});
  Sampler prefetched(run.team, ten_batches);
  if (rank() == 0) draw(ordered, 10);
  if (rank() == 1) draw(prefetched, 2);
  BOOST_TEST(
      run.warnings_in_steps(ordered, [&] { std::thread([&] { prefetched.next(); }).join(); }) == 2);
}

BOOST_AUTO_TEST_CASE(ranks_that_do_not_use_a_sampler_may_destroy_it) {
  Training run;
  std::optional<Sampler> evaluation(std::in_place, run.team, ten_batches);
  if (rank() != 0) evaluation.reset();
  for (int i = 0; i < 4; ++i) {
    if (evaluation) evaluation->next();
    run.model.begin({.index = rank()});
    run.optimizer.step();
  }
  BOOST_TEST(run.optimizer.steps() == 4);
}

BOOST_AUTO_TEST_CASE(a_save_refuses_samplers_that_differ_and_a_restore_mends_them) {
  if (size() == 1) return skip("needs 2 ranks");
  Training run;
  Sampler sampler(run.team, ten_batches);
  Checkpoints checkpoints(run.team, scratch());
  checkpoints.track(run.model, sampler);
  checkpoints.save(0);
  if (rank() == 0) sampler.next();
  CHECK_ERROR(checkpoints.save(1), mismatch, "10 on rank 0");
  BOOST_TEST(checkpoints.restore());
  BOOST_TEST(checkpoints.step() == 0);
  BOOST_TEST(run.warnings_in_steps(sampler, [] {}) == 0);

  if (rank() == 1) draw(sampler, 10);
  const std::string said = standard_error_of([&] { checkpoints.save(4); });
  BOOST_TEST((said.find("whole epochs apart") != std::string::npos) == (rank() == 0));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
