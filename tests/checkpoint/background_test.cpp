// How a save gets to the disk: who writes what, when, and in which order.
#include <lockstep/lockstep.hpp>

#include <fstream>
#include <future>

#include "base/access.hpp"
#include "checkpoint/file_calls.hpp"
#include "checkpoint/fixtures.hpp"
#include "checkpoint/save/staging.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"
#include "team/team_state.hpp"

namespace lockstep::test {
namespace {

/// The calls that this rank makes on `folder()` and its files during `action`.
std::vector<FileCall> calls_during(const std::function<void()>& action) {
  std::vector<FileCall> calls;
  const Intercept recording([&, place = folder()](const FileCall& call) {
    if (call.path.starts_with(place)) calls.push_back(call);
    return 0;
  });
  action();
  return calls;
}

/// Takes empty steps until rank 0 sees the file.
void step_until_committed(int step) {
  for (int seen = 0; seen == 0; MPI_Bcast(&seen, 1, MPI_INT, 0, MPI_COMM_WORLD)) {
    detail::Access::state(world())->end_step();
    seen = std::filesystem::exists(file_of(step)) ? 1 : 0;
  }
}

BOOST_AUTO_TEST_SUITE(background)

BOOST_AUTO_TEST_CASE(save_returns_before_the_disk_is_touched_and_steps_commit_it) {
  Run run(world());
  std::promise<void> opened;
  const Intercept gate([open = opened.get_future().share()](const FileCall& call) {
    if (call.on_temporary() && call.name == "pwrite") open.wait();
    return 0;
  });
  run.save(1);
  run.weights.fill(2);
  detail::Access::state(world())->end_step();
  BOOST_TEST(!listing().contains("step-000000001.h5"));
  opened.set_value();
  step_until_committed(1);
  BOOST_TEST(run.checkpoints.restore());
  BOOST_TEST(run.weights.holds(1));
}

BOOST_AUTO_TEST_CASE(any_collective_call_commits_it_and_so_do_stop_and_poll) {
  Run run(world());
  Stop stop(world());
  double value = 0;
  const std::vector<std::function<void()>> calls = {
      [] { world().barrier(); }, [&] { world().allreduce(&value, 1); },
      [&] { std::ignore = stop.requested(); }, [&] { run.checkpoints.poll(); }};
  for (int step = 0; const auto& call : calls) {
    run.save(++step);
    for (int seen = 0; seen == 0; MPI_Bcast(&seen, 1, MPI_INT, 0, MPI_COMM_WORLD)) {
      call();
      seen = std::filesystem::exists(file_of(step)) ? 1 : 0;
    }
  }
  run.save(5);
  while (!run.checkpoints.poll()) std::this_thread::yield();
  BOOST_TEST(std::filesystem::exists(file_of(5)));
  BOOST_TEST(run.checkpoints.poll());
}

BOOST_AUTO_TEST_CASE(each_rank_writes_its_part_in_whole_pages) {
  const Blob large(world(), 60 * block);
  const Blob odd(world(), (20 * block) + 5);
  Checkpoints checkpoints(world(), folder());
  for (const Blob* blob : {&large, &odd}) {
    blob->fill(1);
    checkpoints.track_array(std::to_string(blob->bytes()), blob->data(), u8, {blob->bytes()});
  }
  std::int64_t written = 0;
  for (const FileCall& call : calls_during([&] { checkpoints.save(1), checkpoints.wait(); })) {
    if (call.name != "pwrite") break;  // What follows the first sync is rank 0's commit.
    written += call.bytes;
    BOOST_TEST(call.offset % 4096 == 0);
    BOOST_TEST((call.bytes % block == 0 || call.bytes % block == 5));
  }
  BOOST_TEST(std::abs(written - ((large.bytes() + odd.bytes()) / size())) <= block);
}

BOOST_AUTO_TEST_CASE(each_rank_reads_its_part) {
  Run run(world());
  run.commit(1);
  std::int64_t read = 0;
  for (const FileCall& call : calls_during([&] { run.checkpoints.restore(); })) read += call.bytes;
  // Once to verify and once to load.
  BOOST_TEST(std::abs((read / 2) - (run.weights.bytes() / size())) <= block + 4096);
}

BOOST_AUTO_TEST_CASE(the_old_checkpoint_goes_only_once_the_new_one_is_on_disk) {
  Run run(world(), {.keep = 1});
  run.commit(1);
  std::string story;
  for (const FileCall& call : calls_during([&] { run.commit(2); })) {
    const char* target = call.on_temporary() ? "new" : call.on_checkpoint() ? "old" : "folder";
    const std::string line = call.name + " " + target + ", ";
    if (!story.ends_with(line) && line != "unlink new, ") story += line;
  }
  BOOST_TEST(story == (rank() > 0 ? "pwrite new, fsync new, "
                                  : "pwrite new, fsync new, pwrite new, fsync new, rename new, "
                                    "fsync folder, unlink old, "));
}

BOOST_AUTO_TEST_CASE(staging_memory_has_a_cap_past_which_a_save_streams) {
  const Blob large(world(), 100 * block);
  large.fill(1);
  Checkpoints checkpoints(world(), folder(), {.staging_bytes = 4 * block, .gpu_staging_bytes = 0});
  checkpoints.track_array("large", large.data(), u8, {large.bytes()});
  checkpoints.save(1);
  large.fill(2);
  BOOST_TEST(held(world(), "checkpoint staging") == 4 * block);
  BOOST_TEST(checkpoints.restore());
  BOOST_TEST(large.holds(1));
}

BOOST_AUTO_TEST_CASE(staging_leaves_half_of_the_free_memory_however_often_it_saves) {
  const Bytes data(100 * block);
  const auto taken = [] { return held(world(), "checkpoint staging"); };
  detail::Staging staging(*detail::Access::state(world()), 1000 * block,
                          [&] { return world().local_size() * ((16 * block) - taken()); });
  for (int save = 0; save < 3; ++save) {
    std::int64_t staged = 0;
    staging.begin(std::ssize(data), 0, [&](const detail::StagedBatch& batch) {
      for (const detail::WriteItem& item : batch.items) staged += item.bytes;
      return detail::Worker::Result();
    });
    staging.add({.data = data.data(), .bytes = std::ssize(data)});
    staging.hand_over();
    BOOST_TEST(staged == std::ssize(data));
    BOOST_TEST(taken() == 8 * block);
  }
}

BOOST_AUTO_TEST_CASE(the_newest_are_kept_and_no_foreign_file_is_removed) {
  const Names foreign = {"step-1.h5", "step-000000000.h5.bak", "step-best.h5", "a.tmp",
                         ".lockstep-mine.tmp"};
  on_root([&] {
    std::filesystem::create_directories(folder());
    for (const std::string& name : foreign) std::ofstream(folder() + "/" + name) << "mine";
    std::ofstream(folder() + "/.lockstep-0123456789abcdef.tmp") << "left by a job that died";
  });
  Run run(world(), {.keep = 2});
  for (const int step : {8, 9, 999'999'999, 999'999'999, 1'000'000'000}) run.commit(step);
  Names expected = foreign;
  expected.insert({"step-999999999.h5", "step-1000000000.h5"});
  BOOST_TEST(listing() == expected);
  BOOST_TEST(CheckpointFile(folder()).step() == 1'000'000'000);
}

BOOST_AUTO_TEST_CASE(keep_zero_keeps_all_and_the_destructor_commits) {
  {
    Run run(world(), {.keep = 0});
    for (int step = 0; step < 5; ++step) run.save(step);
  }
  BOOST_TEST(listing().size() == 5U);
}

BOOST_AUTO_TEST_CASE(a_save_and_a_restore_wait_for_no_other_stream) {
  if (!on_gpu()) return skip("needs a GPU");
  const auto stream = gpu::make_stream();
  const auto other = gpu::make_stream();
  const Blob weights(world(), 30 * block);
  weights.fill(1);
  Checkpoints checkpoints(world(), folder());
  checkpoints.track_array("weights", weights.data(), u8, {weights.bytes()}, stream.get());
  world().broadcast(weights.data(), weights.bytes(), u8, 0, stream.get());
  world().wait();
  {
    const auto spinning = gpu::spin(other.get(), 20);
    checkpoints.save(1);
    BOOST_TEST(checkpoints.restore());
    BOOST_TEST(!gpu::is_idle(other.get()));
  }
  BOOST_TEST(weights.holds(1));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
