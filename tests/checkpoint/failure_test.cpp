// Every failure reaches every rank with its reason, and costs no committed checkpoint.
#include <pthread.h>
#include <sys/resource.h>

#include <lockstep/lockstep.h>

#include <cerrno>
#include <future>

#include "base/access.hpp"
#include "base/teardown.hpp"
#include "checkpoint/file_calls.hpp"
#include "checkpoint/fixtures.hpp"
#include "support/test.hpp"
#include "team/team_state.hpp"

TEST_LAUNCHES("cpu:3 threads timeout:300");

namespace lockstep::test {
namespace {

using enum ErrorCode;

const Names only_the_first = {"step-000000001.h5"};

/// Fails one rank's calls of one name on the file being written.
Intercept failing(int on_rank, const std::string& name, int code) {
  return Intercept([=](const FileCall& call) {
    return rank() == on_rank && call.name == name && call.on_temporary() ? code : 0;
  });
}

BOOST_AUTO_TEST_SUITE(failed_saves)

BOOST_AUTO_TEST_CASE(a_failure_in_the_background_comes_out_of_the_next_call) {
  struct Fault {
    int rank;
    std::string call;
    int code;
    std::string phrase;
  };
  const int last = size() - 1;
  Run run(world(), {.keep = 1});
  run.commit(1);
  for (const Fault& fault : {Fault{last, "pwrite", ENOSPC, "Free some space"},
                             Fault{last, "fsync", EDQUOT, "quota exceeded"},
                             Fault{0, "fsync", EIO, "Input/output error"},
                             Fault{0, "rename", EROFS, "Read-only file system"}}) {
    const Intercept broken = failing(fault.rank, fault.call, fault.code);
    const std::vector<std::string> phrases = {"step 2 was not saved", folder(), fault.phrase,
                                              fault.rank > 0 ? "rank " + std::to_string(last) : ""};
    run.save(2);
    BOOST_TEST(refused(io, phrases, [&] { run.checkpoints.wait(); }));
    run.save(2);
    BOOST_TEST(refused(io, phrases, [&] { run.save(3); }));
    BOOST_TEST(listing() == only_the_first);
  }
  BOOST_TEST(run.checkpoints.restore());
  BOOST_TEST(run.weights.holds(1));
  run.commit(4);
  BOOST_TEST(listing() == Names{"step-000000004.h5"});
}

BOOST_AUTO_TEST_CASE(a_step_only_warns_of_it_and_the_destructor_fails) {
  const Intercept full = failing(size() - 1, "pwrite", ENOSPC);
  std::optional<Run> run(std::in_place, world());
  run->save(1);
  for (int warned = 0; warned == 0; MPI_Bcast(&warned, 1, MPI_INT, 0, MPI_COMM_WORLD)) {
    const auto step = [] { detail::Access::state(world())->end_step(); };
    warned = mentions(standard_error_of(step), {"step 1 was not saved"}) ? 1 : 0;
  }
  detail::take_teardown_error();
  BOOST_TEST(mentions(standard_error_of([&] { run.reset(); }), {"No space left"}));
  BOOST_TEST(detail::take_teardown_error().has_value());
}

BOOST_AUTO_TEST_CASE(collective_calls_and_poll_keep_it_for_wait) {
  Run run(world());
  const Intercept full = failing(size() - 1, "pwrite", ENOSPC);
  run.save(1);
  standard_error_of([&] {
    for (int done = 0; done == 0; world().allreduce(&done, 1, Op::min))
      done = run.checkpoints.poll() ? 1 : 0;
  });
  CHECK_ERROR(run.checkpoints.wait(), io, "No space left");
}

BOOST_AUTO_TEST_CASE(the_c_api_returns_it_from_destroy) {
  lockstep_team* team = nullptr;
  lockstep_checkpoints* checkpoints = nullptr;
  lockstep_team_create(MPI_COMM_WORLD, nullptr, &team);
  lockstep_checkpoints_create(team, folder().c_str(), nullptr, &checkpoints);
  const Intercept broken = failing(0, "rename", EIO);
  lockstep_checkpoints_save(checkpoints, 1);
  standard_error_of([&] {
    for (bool done = false; !done;)
      BOOST_TEST(lockstep_checkpoints_poll(checkpoints, &done) == LOCKSTEP_OK);
    BOOST_TEST(lockstep_checkpoints_destroy(&checkpoints) == LOCKSTEP_ERROR_IO);
  });
  BOOST_TEST(mentions(lockstep_last_message(), {"step 1 was not saved"}));
  BOOST_TEST(checkpoints == nullptr);
  BOOST_TEST(lockstep_team_destroy(&team) == LOCKSTEP_OK);
}

BOOST_AUTO_TEST_CASE(a_thread_that_cannot_start_is_an_error_on_every_rank) {
  world();
  for (const int victim : {0, size() - 1}) {
    pthread_attr_t usual, impossible;
    pthread_getattr_default_np(&usual);
    pthread_attr_init(&impossible);
    pthread_attr_setstacksize(&impossible, std::size_t{1} << 60);
    if (rank() == victim) pthread_setattr_default_np(&impossible);
    BOOST_TEST(refused(limit, {"cannot start a thread"}, [] { const Run run(world()); }));
    pthread_setattr_default_np(&usual);
    pthread_attr_destroy(&usual);
    pthread_attr_destroy(&impossible);
  }
  Run(world()).commit(1);
}

BOOST_AUTO_TEST_CASE(a_limit_on_file_size_is_an_error_on_any_rank_and_at_any_time) {
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit none = {0, before.rlim_max};
  for (const int victim : {0, size() - 1}) {
    std::optional<Run> run(std::in_place, world());
    run->commit(1);
    if (rank() == victim) setrlimit(RLIMIT_FSIZE, &none);
    const Verdict later = refused(io, {"ulimit -f"}, [&] { run->commit(2); });
    setrlimit(RLIMIT_FSIZE, &before);
    run.reset();
    if (rank() == victim) setrlimit(RLIMIT_FSIZE, &none);
    const Verdict from_the_start = refused(io, {"ulimit -f"}, [] { Run(world()).commit(2); });
    setrlimit(RLIMIT_FSIZE, &before);
    BOOST_TEST(later);
    BOOST_TEST(from_the_start);
  }
}

BOOST_AUTO_TEST_CASE(a_limit_on_file_size_is_met_before_anything_is_written) {
  Run run(world());
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small = {block, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  const Verdict verdict = refused(io, {"ulimit -f"}, [&] { run.save(1); });
  setrlimit(RLIMIT_FSIZE, &before);
  BOOST_TEST(verdict);
  run.commit(1);
  BOOST_TEST(listing() == only_the_first);
}

BOOST_AUTO_TEST_CASE(a_team_that_failed_commits_nothing) {
  {
    Team team = split_world(0);
    Run run(team);
    run.commit(1);
    run.save(2);
    MPI_Barrier(MPI_COMM_WORLD);
    if (is_last_rank()) team.fail("the solver diverged");
    for (int step = 0; step < 1000; ++step) detail::Access::state(team)->end_step();
    BOOST_CHECK_THROW(run.checkpoints.wait(), Error);
  }
  BOOST_TEST(listing() == only_the_first);
}

BOOST_AUTO_TEST_CASE(an_exception_drops_the_save_in_flight_and_frees_the_folder) {
  Team team = split_world(0);
  const auto train = [&] {
    Run run(team);
    run.commit(1);
    run.save(2);
    throw std::logic_error("a bug");
  };
  const std::string said = standard_error_of([&] { BOOST_CHECK_THROW(train(), std::logic_error); });
  BOOST_TEST(mentions(said, {"drops the save of step 2"}));
  BOOST_TEST(listing() == only_the_first);
  Run(team).commit(2);
}

BOOST_AUTO_TEST_CASE(a_write_that_never_returns_holds_up_neither_wait_nor_the_destructor) {
  setenv("LOCKSTEP_GRACE", "0.5", 1);
  Team team = split_world(0, {.timeout = 2});
  unsetenv("LOCKSTEP_GRACE");
  const bool stuck_here = is_last_rank();
  std::promise<void> released;
  const Intercept stuck([&, until = released.get_future().share()](const FileCall& call) {
    if (stuck_here && call.name == "pwrite" && call.on_temporary()) until.wait();
    return 0;
  });
  Verdict verdict = false;
  const std::string said = standard_error_of([&] {
    Run run(team);
    run.save(1);
    verdict = refused(timeout, {"a checkpoint to reach the disk"}, [&] { run.checkpoints.wait(); });
  });
  released.set_value();
  BOOST_TEST(verdict);
  if (stuck_here) BOOST_TEST(mentions(said, {"has been in one write", "is left behind"}));
}

BOOST_AUTO_TEST_CASE(a_run_that_forgot_to_restore_cannot_bury_the_later_checkpoints) {
  Run(world()).commit(100);
  Run fresh(world(), {.keep = 1});
  BOOST_TEST(
      refused(invalid_state, {"step 1", "the later step 100", "Restore"}, [&] { fresh.save(1); }));
  BOOST_TEST(listing() == Names{"step-000000100.h5"});
}

BOOST_AUTO_TEST_SUITE_END()
BOOST_AUTO_TEST_SUITE(folders)

BOOST_AUTO_TEST_CASE(a_second_job_may_read_but_not_save) {
  Run first(world());
  first.commit(1);
  Team team = split_world(0, {.timeout = 4});
  BOOST_TEST(refused(io, {"another job is saving", folder(), "process ", "read_only"},
                     [&] { const Run second(team); }));
  Run reader(team, {.read_only = true});
  BOOST_TEST(reader.checkpoints.restore());
  BOOST_TEST(reader.weights.holds(1));
  BOOST_TEST(refused(invalid_state, {"read_only"}, [&] { reader.save(2); }));
  first.commit(2);
}

BOOST_AUTO_TEST_CASE(a_file_system_without_flock_works_with_a_warning) {
  const Intercept lockless([](const FileCall& call) { return call.name == "flock" ? ENOLCK : 0; });
  const std::string said = standard_error_of([] { Run(world()).commit(1); });
  BOOST_TEST(static_cast<bool>(mentions(said, {"has no flock"})) == (rank() == 0));
  Run run(world(), {.read_only = true});
  BOOST_TEST(run.checkpoints.restore());
  BOOST_TEST(run.weights.holds(1));
}

BOOST_AUTO_TEST_CASE(a_folder_that_only_some_ranks_see_is_refused_when_opened) {
  const std::string local = scratch() / "local";
  std::filesystem::create_directories(local);
  Team team = split_world(0, {.timeout = 8});
  BOOST_TEST(refused(io, {"rank " + std::to_string(size() - 1), "all nodes share"}, [&] {
    const Checkpoints checkpoints(team, is_last_rank() ? local : folder());
  }));
  BOOST_TEST(listing().empty());
}

BOOST_AUTO_TEST_CASE(a_folder_that_cannot_be_made_or_found) {
  Run(world()).commit(1);
  BOOST_TEST(refused(io, {"cannot create the folder", file_of(1)},
                     [] { const Checkpoints checkpoints(world(), file_of(1)); }));
  Checkpoints mistyped(world(), folder() + "x", {.read_only = true});
  BOOST_TEST(refused(io, {folder() + "x", "No such file"}, [&] { mistyped.restore(); }));
}

BOOST_AUTO_TEST_SUITE_END()
BOOST_AUTO_TEST_SUITE(misuse)

BOOST_AUTO_TEST_CASE(bad_arguments) {
  BOOST_TEST(
      refused(invalid_argument, {"keep is -1"}, [] { const Run run(world(), {.keep = -1}); }));
  BOOST_TEST(refused(invalid_argument, {"empty"}, [] { const Checkpoints none(world(), ""); }));
  Run run(world());
  Checkpoints& checkpoints = run.checkpoints;
  int value = 0;
  CHECK_ERROR(checkpoints.save(-1), invalid_argument, "negative");
  CHECK_ERROR(checkpoints.track_value("weights", value), invalid_argument, "tracked already");
  CHECK_ERROR(checkpoints.track_value("caf\xe9", value), invalid_argument, "UTF-8");
  CHECK_ERROR(checkpoints.track_value(std::string(1025, 'a'), value), limit, "1024");
  CHECK_ERROR(checkpoints.track_array("a", nullptr, f32, {2}), invalid_argument, "null");
  CHECK_ERROR(checkpoints.track_rank_array("a", &value, i32, Shape(16, 1)), limit, "dimension");
  run.commit(1);
}

BOOST_AUTO_TEST_CASE(two_models_need_prefixes) {
  Item generator(world()), critic(world());
  generator.add({"parameters", "w"});
  critic.add({"parameters", "w"});
  for (const std::string prefix : {"", "w"}) {
    Checkpoints checkpoints(world(), folder());
    checkpoints.track(generator);
    checkpoints.track_under(prefix, critic);
    const std::vector<std::string> phrases = {"/parameters/w", "track_under"};
    BOOST_TEST(refused(invalid_argument, phrases, [&] { checkpoints.restore(); }));
    BOOST_TEST(refused(invalid_argument, phrases, [&] { checkpoints.save(1); }));
  }
}

BOOST_AUTO_TEST_CASE(ranks_that_track_different_things_are_named) {
  const std::string on_last = " on rank " + std::to_string(size() - 1);
  Run run(world());
  std::string text(is_last_rank() ? 3 : 2, 'x');
  run.checkpoints.track_text("notes", text);
  BOOST_TEST(refused(mismatch, {"/text/notes u8[3]" + on_last}, [&] { run.save(1); }));
  text.clear();
  int value = 0;
  if (!is_last_rank()) run.checkpoints.track_value("epoch", value);
  BOOST_TEST(refused(mismatch, {"/arrays/epoch i32[]", "nothing" + on_last}, [&] { run.save(1); }));
}

BOOST_AUTO_TEST_CASE(ranks_that_save_different_steps_are_named) {
  Team team = split_world(0);
  Run run(team);
  BOOST_TEST(refused(mismatch, {"save(step 1)", "save(step 2)"},
                     [&] { run.save(is_last_rank() ? 2 : 1); }));
}

BOOST_AUTO_TEST_CASE(a_block_that_no_rank_holds_is_never_committed) {
  Item item(world());
  item.add({"optimizer", "w", "sum", u8, {9 * block}, detail::Distribution::sharded}).fill(1);
  if (rank() == 0) item.state().saved[0].extents.pop_back();
  Checkpoints checkpoints(world(), folder());
  checkpoints.track(item);
  checkpoints.save(1);
  BOOST_TEST(refused(internal, {"no rank holds 1 of the 9 blocks"}, [&] { checkpoints.wait(); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
