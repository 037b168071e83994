// A folder that other jobs use too, on file systems that cache, or lock only within a node.
#include <unistd.h>

#include <lockstep/lockstep.hpp>

#include <cerrno>
#include <fstream>
#include <optional>

#include "checkpoint/file_calls.hpp"
#include "checkpoint/fixtures.hpp"

namespace lockstep::test {
namespace {

void write_lock_file(const std::string& text) {
  on_root([&] {
    std::filesystem::create_directories(folder());
    std::ofstream(folder() + "/.lockstep-lock") << text;
  });
}

/// A folder with step 1, and a step 2 that waits outside it for `commit_and_prune`.
struct RunningJob {
  RunningJob() {
    Run run(world());
    run.checkpoints.track(model);
    for (const int step : {1, 2}) run.commit(step);
    on_root([&] { std::filesystem::rename(file_of(2), next); });
  }

  /// It runs inside an `Intercept`, so it avoids the calls that one would see.
  void commit_and_prune() {
    if (std::exchange(done, true)) return;
    linkat(-1, next.c_str(), -1, file_of(2).c_str(), 0);
    unlinkat(-1, file_of(1).c_str(), 0);
  }

  Replica model{world(), {parameter("w", f32, {3})}};
  std::string next = scratch() / "next";
  bool done = false;
};

BOOST_AUTO_TEST_SUITE(readers)

BOOST_AUTO_TEST_CASE(a_file_that_is_pruned_before_a_rank_opens_it_gives_way_to_the_next) {
  for (const std::string call : {"restore", "peek", "load_parameters"}) {
    for (const int victim : {0, size() - 1}) {
      on_root([] {
        std::filesystem::remove_all(folder()), std::filesystem::remove(scratch() / "next");
      });
      RunningJob job;
      Run reader(world(), {.read_only = true});
      const InterceptOpen pruning([&](const std::string& path) {
        if (rank() == victim && path == file_of(1)) job.commit_and_prune();
        return 0;
      });
      if (call == "restore") BOOST_TEST((reader.checkpoints.restore() && reader.weights.holds(2)));
      if (call == "peek") BOOST_TEST(!reader.checkpoints.peek().empty());
      if (call == "load_parameters")
        BOOST_TEST(load_parameters(world(), job.model, folder()).empty());
      BOOST_TEST(job.done == (rank() == victim));
    }
  }
}

BOOST_AUTO_TEST_CASE(so_does_one_that_is_pruned_before_its_metadata_is_read) {
  RunningJob job;
  on_root([&] {
    const Intercept pruning([&](const FileCall& call) {
      if (call.name == "pread" && call.on_checkpoint()) job.commit_and_prune();
      return 0;
    });
    BOOST_TEST(CheckpointFile(folder()).step() == 2);
  });
}

BOOST_AUTO_TEST_CASE(a_cached_no_such_file_is_waited_out) {
  std::map<std::string, int> lookups;
  const InterceptOpen caching([&, place = folder()](const std::string& path) {
    return rank() == size() - 1 && path.starts_with(place) && ++lookups[path] <= 3 ? ENOENT : 0;
  });
  Run run(world());
  run.commit(1);
  run.weights.fill(0);
  BOOST_TEST((run.checkpoints.restore() && run.weights.holds(1)));
}

BOOST_AUTO_TEST_SUITE_END()
BOOST_AUTO_TEST_SUITE(sites)

BOOST_AUTO_TEST_CASE(the_lease_alone_keeps_a_second_job_out) {
  const Intercept lockless([](const FileCall& call) { return call.name == "flock" ? ENOSYS : 0; });
  Team team = split_world(0, {.timeout = 4});
  standard_error_of([&] {
    std::optional<Run> first(std::in_place, world());
    first->save(1);
    BOOST_TEST(refused(ErrorCode::io, {"another job is saving", "process "},
                       [&] { const Run second(team); }));
    first.reset();
    Run(team).commit(2);
  });
  BOOST_TEST(listing() == (Names{"step-000000001.h5", "step-000000002.h5"}));
}

BOOST_AUTO_TEST_CASE(the_lease_of_a_job_that_died_on_another_node_runs_out) {
  write_lock_file("process 1 on far\nlease 0.2 1 another-machine token 7\n");
  Run(world()).commit(1);
  BOOST_TEST(listing() == Names{"step-000000001.h5"});
}

BOOST_AUTO_TEST_CASE(a_job_whose_lease_was_taken_over_commits_nothing) {
  Run run(world());
  run.save(1);
  // Twice, in case a renewal that had already read the file overwrites the first.
  for (int i = 0; i < 2; ++i)
    write_lock_file("process 1 on far\nlease 10 1 another-machine token 7\n");
  const std::vector<std::string> phrases = {"process 1 on far", "taken over"};
  BOOST_TEST(refused(ErrorCode::io, phrases, [&] { run.checkpoints.wait(); }));
  BOOST_TEST(refused(ErrorCode::io, phrases, [&] { run.save(2); }));
  BOOST_TEST(listing().empty());
}

BOOST_AUTO_TEST_CASE(a_mount_that_loses_one_ranks_part_of_a_file_is_refused_when_opened) {
  const Intercept losing([](const FileCall& call) {
    if (rank() == 1 && call.name == "fsync" && call.path.ends_with(".probe")) {
      std::fstream(call.path, std::ios::in | std::ios::out).seekp(sysconf(_SC_PAGESIZE)).put(0);
    }
    return 0;
  });
  BOOST_TEST(refused(ErrorCode::io, {folder(), "from rank 1", "uploads whole files"},
                     [] { const Run run(world()); }));
  BOOST_TEST(listing().empty());
}

BOOST_AUTO_TEST_CASE(a_full_disk_does_not_stop_a_restore) {
  Run(world()).commit(1);
  const Intercept full([](const FileCall& call) { return call.name == "pwrite" ? ENOSPC : 0; });
  Run run(world());
  BOOST_TEST((run.checkpoints.restore() && run.weights.holds(1)));
}

BOOST_AUTO_TEST_CASE(a_folder_that_a_node_lacks_is_refused_and_not_created_there) {
  const std::string local = scratch() / "local/run";
  BOOST_TEST(refused(ErrorCode::io, {"all nodes share"}, [&] {
    const Checkpoints checkpoints(world(), is_last_rank() ? local : folder());
  }));
  BOOST_TEST(!std::filesystem::exists(scratch() / "local"));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
