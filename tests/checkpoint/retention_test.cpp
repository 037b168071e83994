// Which checkpoints stay: the best, every n-th, and those that a rewind or a fresh start sets
// aside.
#include <fmt/format.h>

#include <lockstep/optimizer.hpp>

#include <cerrno>
#include <cmath>
#include <limits>
#include <thread>

#include "checkpoint/file_calls.hpp"
#include "checkpoint/fixtures.hpp"
#include "support/standard_error.hpp"

namespace lockstep::test {
namespace {

using Steps = std::vector<std::int64_t>;

/// Collective. The steps of the checkpoints in a sub-folder of `folder()`, each of which is
/// verified.
Steps steps_in(const std::string& subfolder = "") {
  MPI_Barrier(MPI_COMM_WORLD);
  Steps steps;
  if (const std::string path = folder() + "/" + subfolder; std::filesystem::exists(path)) {
    for (const std::string& name : list_checkpoints(path)) {
      const CheckpointFile file(name);
      file.verify();
      steps.push_back(file.step());
    }
  }
  MPI_Barrier(MPI_COMM_WORLD);
  return steps;
}

/// Only rank 0's score counts, so the others give one that would always win.
void commit_scored(Run& run, int step, double score) {
  run.weights.fill(step);
  run.checkpoints.save(step, rank() == 0 ? score : -1e9 * step);
  run.checkpoints.wait();
}

BOOST_AUTO_TEST_SUITE(retention)

BOOST_AUTO_TEST_CASE(the_lowest_finite_score_is_kept_across_jobs) {
  {
    Run run(world(), {.keep = 1});
    commit_scored(run, 1, NAN);
    BOOST_CHECK(steps_in("best").empty());
    commit_scored(run, 2, 5);
    commit_scored(run, 3, -0.25);
    commit_scored(run, 4, -0.25);
    commit_scored(run, 5, -std::numeric_limits<double>::infinity());
    run.commit(6);
    BOOST_TEST(std::isnan(CheckpointFile(folder()).score()));
  }
  BOOST_CHECK(steps_in("best") == Steps{3});
  Run run(world(), {.keep = 1});
  BOOST_TEST(run.checkpoints.restore());
  commit_scored(run, 7, 0);
  BOOST_TEST(CheckpointFile(folder()).score() == 0);
  BOOST_TEST(CheckpointFile(folder() + "/best").score() == -0.25);
  commit_scored(run, 8, -1);
  // Saving the step again replaces its file in the run, but not the better one.
  run.weights.fill(0);
  run.checkpoints.save(8, 3);
  run.checkpoints.wait();
  BOOST_CHECK(steps_in() == Steps{8} && steps_in("best") == Steps{8});

  Checkpoints best(world(), folder() + "/best", {.read_only = true});
  best.track_array("weights", run.weights.data(), u8, {run.weights.bytes()});
  BOOST_TEST((best.restore() && run.weights.holds(8)));
}

BOOST_AUTO_TEST_CASE(the_best_is_copied_where_there_are_no_hard_links) {
  Run run(world());
  bool full = false;
  const Intercept disk([&](const FileCall& call) {
    if (call.name == "pwrite" && full && call.path.find("/best/") != std::string::npos)
      return ENOSPC;
    return call.name == "link" ? EPERM : 0;
  });
  commit_scored(run, 1, 2);
  commit_scored(run, 2, 1);
  BOOST_TEST(std::filesystem::hard_link_count(file_of(2)) == 1U);
  full = true;
  const std::string warning = standard_error_of([&] { commit_scored(run, 3, 0); });
  BOOST_TEST((rank() != 0 || warning.find("could not be kept as the best") != std::string::npos));
  BOOST_CHECK((steps_in().back() == 3 && steps_in("best") == Steps{2}));
}

BOOST_AUTO_TEST_CASE(what_another_run_has_saved_in_the_best_folder_is_not_deleted) {
  {
    Checkpoints other(world(), folder() + "/best");
    for (const int step : {7, 8}) other.save(step, step);
  }
  Run run(world());
  BOOST_CHECK((steps_in("best") == Steps{7, 8}));
  commit_scored(run, 1, 9);
  BOOST_CHECK(steps_in("best") == Steps{7} && steps_in("best/set-aside-1") == Steps{8});
}

BOOST_AUTO_TEST_CASE(a_damaged_best_gives_way_to_a_good_one) {
  Run run(world());
  commit_scored(run, 1, 2);
  commit_scored(run, 2, 1);
  damage_weights(2);
  BOOST_TEST(run.checkpoints.restore());
  BOOST_CHECK(steps_in("best") == Steps{1});
  commit_scored(run, 2, 1);
  BOOST_CHECK(steps_in("best") == Steps{2});
}

BOOST_AUTO_TEST_CASE(a_file_without_a_score_in_the_best_folder_is_not_deleted) {
  Checkpoints(world(), folder() + "/best").save(9);
  Run run(world());
  commit_scored(run, 1, 1);
  BOOST_CHECK(steps_in("best") == Steps{1} && steps_in("best/set-aside-1") == Steps{9});
}

BOOST_AUTO_TEST_CASE(every_nth_step_stays_even_if_a_later_job_does_not_ask) {
  {
    Run run(world(), {.keep = 1, .keep_every = 10});
    for (const int step : {0, 5, 10, 15, 23, 23, 27, 28}) run.commit(step);
  }
  BOOST_CHECK((steps_in() == Steps{0, 10, 23, 28}));
  Run run(world(), {.keep = 1});
  run.checkpoints.restore();
  for (const int step : {30, 31}) run.commit(step);
  BOOST_CHECK((steps_in() == Steps{0, 10, 23, 31}));
}

BOOST_AUTO_TEST_CASE(a_rewind_restores_and_sets_later_files_aside) {
  Run run(world(), {.keep = 0});
  commit_scored(run, 1, 3);
  commit_scored(run, 2, 4);
  commit_scored(run, 3, 1);
  run.save(4);
  run.checkpoints.rewind(2);
  BOOST_TEST((run.weights.holds(2) && run.checkpoints.step() == 2));
  BOOST_CHECK((steps_in() == Steps{1, 2} && steps_in("best") == Steps{1}));
  BOOST_CHECK((steps_in("set-aside-1") == Steps{3, 4} && steps_in("set-aside-1/best") == Steps{3}));

  run.checkpoints.rewind(2);
  commit_scored(run, 3, 2);
  BOOST_CHECK(steps_in("best") == Steps{3});
  run.checkpoints.rewind(1);
  BOOST_CHECK((steps_in("set-aside-1") == Steps{3, 4} && steps_in("set-aside-2") == Steps{2, 3}));
  BOOST_TEST(!listing().contains("set-aside-3"));
}

BOOST_AUTO_TEST_CASE(a_rewind_reaches_a_best_that_was_pruned) {
  Run run(world(), {.keep = 1});
  commit_scored(run, 1, 1);
  commit_scored(run, 2, 2);
  run.checkpoints.rewind(1);
  BOOST_TEST(run.weights.holds(1));
  BOOST_CHECK(steps_in() == Steps{1} && steps_in("best") == Steps{1});
}

BOOST_AUTO_TEST_CASE(a_refused_rewind_changes_nothing) {
  Run run(world());
  for (const int step : {1, 2, 3}) run.commit(step);
  damage_weights(1);
  const Names before = listing();
  CHECK_ERROR(run.checkpoints.rewind(7), invalid_argument, "steps are 1, 2, 3");
  CHECK_ERROR(run.checkpoints.rewind(-1), invalid_argument, "negative");
  CHECK_ERROR(run.checkpoints.rewind(1), corrupt, "is damaged");
  CHECK_ERROR(Run(world(), {.read_only = true}).checkpoints.rewind(2), invalid_state, "read_only");
  int extra = 0;
  run.checkpoints.track_value("extra", extra);
  CHECK_ERROR(run.checkpoints.rewind(2), mismatch, "extra");
  BOOST_TEST((run.weights.holds(3) && listing() == before));
}

BOOST_AUTO_TEST_CASE(a_rewind_that_fails_halfway_is_finished_before_the_next_save) {
  Run run(world());
  for (const int step : {1, 2, 3}) run.commit(step);
  {
    const Intercept disk([](const FileCall& call) {
      return call.name == "rename" && call.path == file_of(3) ? EIO : 0;
    });
    CHECK_ERROR(run.checkpoints.rewind(1), io, "Input/output error");
  }
  run.commit(2);
  BOOST_CHECK((steps_in() == Steps{1, 2} && steps_in("set-aside-1") == Steps{2, 3}));
}

BOOST_AUTO_TEST_CASE(a_fresh_start_sets_the_old_run_aside) {
  for (const int last : {6, 2}) {
    Run run(world(), {.fresh = true});
    BOOST_TEST(!run.checkpoints.restore());
    commit_scored(run, 1, 1.0 / last);
    run.commit(last);
  }
  BOOST_CHECK((steps_in() == Steps{1, 2} && steps_in("set-aside-1") == Steps{1, 6}));
  BOOST_TEST(CheckpointFile(folder() + "/best").score() == 0.5);
  BOOST_CHECK(steps_in("set-aside-1/best") == Steps{1});
  CHECK_ERROR(Run(world(), {.read_only = true, .fresh = true}), invalid_argument, "read_only");
  CHECK_ERROR(Run(world(), {.keep_every = -1}), invalid_argument, "keep_every");
  CHECK_ERROR(Run(world(), {.interval = NAN}), invalid_argument, "interval");
}

BOOST_AUTO_TEST_CASE(training_in_a_used_folder_without_a_restore_warns_at_the_first_step) {
  Replica model(world(), {parameter("w", f32, {2})});
  Optimizer optimizer(model, SGD{});
  const auto warns = [&] {
    const std::string said = standard_error_of([&] {
      model.begin({.index = rank()});
      optimizer.step();
    });
    return said.find("holds step 5, but this run has not restored") != std::string::npos;
  };
  {
    Run first(world());
    first.commit(5);
    BOOST_TEST(!warns());
  }
  for (const bool restores : {true, false}) {
    Run run(world());
    if (restores) run.checkpoints.restore();
    BOOST_TEST(warns() == (!restores && rank() == 0));
    BOOST_TEST(!warns());
  }
  const Run reader(world(), {.read_only = true});
  const Run fresh(world(), {.fresh = true});
  BOOST_TEST(!warns());
}

BOOST_AUTO_TEST_CASE(all_ranks_find_a_save_due_at_the_same_call) {
  CHECK_ERROR(Run(world()).checkpoints.due(), invalid_state, "interval");
  constexpr double interval = 0.05;
  double before = MPI_Wtime();
  Run run(world(), {.interval = interval});
  for (const int step : {1, 2}) {
    std::int64_t calls = 0;
    for (; !run.checkpoints.due(); ++calls)
      std::this_thread::sleep_for(std::chrono::milliseconds(rank()));
    if (rank() == 0) BOOST_TEST(MPI_Wtime() - before >= interval);
    std::int64_t most = calls;
    world().allreduce(&most, 1, Op::max);
    BOOST_TEST(calls == most);
    BOOST_TEST(run.checkpoints.due());
    before = MPI_Wtime();
    run.save(step);
  }
}

BOOST_AUTO_TEST_CASE(the_callback_hears_once_of_each_commit_and_of_no_failure) {
  Steps heard;
  {
    Run run(world());
    run.checkpoints.on_commit([&, caller = std::this_thread::get_id()](std::int64_t step) {
      BOOST_TEST((std::this_thread::get_id() == caller && std::filesystem::exists(file_of(step))));
      heard.push_back(step);
      if (step == 2 && is_last_rank()) throw std::runtime_error("the upload failed");
    });
    run.save(1);
    while (!run.checkpoints.poll()) std::this_thread::yield();
    BOOST_CHECK(heard == Steps{1});
    const std::string said = standard_error_of([&] { run.commit(2); });
    if (is_last_rank()) BOOST_TEST(mentions(said, {"on_commit", "step 2", "the upload failed"}));
    {
      const Intercept full([](const FileCall& call) {
        return call.on_temporary() && call.name == "pwrite" ? ENOSPC : 0;
      });
      CHECK_ERROR(run.commit(3), io, "not saved");
    }
    run.save(4);
  }
  BOOST_CHECK((heard == Steps{1, 2, 4}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
