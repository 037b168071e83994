// Threads and streams that are not the library's. A wrong wait shows as a hang, never as a timing.
#include <algorithm>
#include <numeric>
#include <optional>
#include <span>

#include "stand_in/fixtures.hpp"

namespace lockstep::stand_in {
namespace {

void train_and_save(Learner& learner, int steps) {
  for (int step = 0; step < steps; ++step) learner.step();
  learner.checkpoints.save(learner.optimizer.steps());
  learner.checkpoints.wait();
}

/// Takes a snapshot into memory of the current GPU, and tells whether "large" is all `value`.
bool snapshot_holds(Snapshots& snapshots, const Replica& model, float value) {
  const auto stream = make_stream();
  const auto copy = allocate_floats(snapshots.bytes() / size_of(f32));
  snapshots.read(copy.get(), stream.get());
  const std::span large(copy.get() + (snapshots.offset(1) / size_of(f32)), model.tensor(1).count());
  bool holds = false;
  launch(stream.get(), [&] { holds = std::ranges::count(large, value) == std::ssize(large); });
  cudaStreamSynchronize(stream.get());
  return holds;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(threads, FreshMachine)

BOOST_AUTO_TEST_CASE(a_snapshot_stays_on_the_gpu_up_to_the_limit_and_is_pinned_by_the_writer) {
  Team team(MPI_COMM_WORLD);
  constexpr std::int64_t count = 300'001, bytes = 4 * count;
  Replica model(team, {rank_state("odd", u8, {3}), rank_state("state", f32, {count})});
  auto* const state = model.values<float>(1);
  for (const std::int64_t limit : {std::int64_t{0}, bytes / 3, 2 * bytes}) {
    Checkpoints checkpoints(team, test::scratch() / std::to_string(limit),
                            {.gpu_staging_bytes = limit});
    checkpoints.track(model);
    for (const int step : {1, 2}) {
      launch(nullptr, [=] { std::iota(state, state + count, static_cast<float>(step)); });
      const int pinned_before = pinned_by_this_thread();
      checkpoints.save(step);
      BOOST_TEST(pinned_by_this_thread() == pinned_before);
      launch(nullptr, [=] { std::fill_n(state, count, -1); });
      BOOST_TEST(checkpoints.restore());
      std::vector<float> restored(count), expected(count);
      std::iota(expected.begin(), expected.end(), static_cast<float>(step));
      team.copy(restored.data(), state, bytes);
      BOOST_CHECK(restored == expected);
    }
    const std::vector<MemoryUse> uses = team.memory();
    const auto staging = std::ranges::find(uses, "checkpoint staging", &MemoryUse::purpose);
    BOOST_TEST(staging->device_bytes <= limit + 16);
    BOOST_TEST(staging->device_bytes >= std::min(limit, bytes));
  }
}

BOOST_AUTO_TEST_CASE(a_distributed_array_on_the_gpu_is_saved_in_stream_order_under_any_cut) {
  Team team(MPI_COMM_WORLD);
  constexpr std::int64_t side = 120, halo = 2;
  const std::int64_t whole = side * team.size(), first = side * team.rank();
  // Both cuts give a rank as many elements, so they can take turns in one allocation.
  const std::int64_t count = (side + (2 * halo)) * (whole + (2 * halo));
  const auto memory = allocate_floats(count);
  const auto stream = make_stream();
  const auto contents = [&](const Shape& shape, const Shape& corner, float in_halos) {
    std::vector<float> values(count, in_halos);
    for (std::int64_t i = 0; i < shape[0] - (2 * halo); ++i) {
      std::iota(&values[((i + halo) * shape[1]) + halo],
                &values[((i + halo + 1) * shape[1]) - halo],
                static_cast<float>(((corner[0] + i) * whole) + corner[1]));
    }
    return values;
  };
  for (const std::int64_t limit : {std::int64_t{0}, mebibyte}) {
    Checkpoints checkpoints(team, test::scratch() / std::to_string(limit),
                            {.gpu_staging_bytes = limit});
    for (int step = 0; const int axis : {0, 1, 0}) {
      Shape shape(2, whole + (2 * halo)), corner(2);
      shape[axis] = side + (2 * halo);
      corner[axis] = first;
      checkpoints.track_distributed("field", memory.get(), f32, shape,
                                    {{whole, whole}, corner, {halo, halo}}, stream.get());
      if (checkpoints.restore()) {
        std::vector<float> restored(count);
        team.copy(restored.data(), memory.get(), count * 4);
        BOOST_CHECK(restored == contents(shape, corner, -1));
      }
      launch(stream.get(), [=, values = contents(shape, corner, -2)] {
        std::ranges::copy(values, memory.get());
      });
      checkpoints.save(++step);
      launch(stream.get(), [=] { std::fill_n(memory.get(), count, -1); });
      checkpoints.untrack("field");
    }
  }
  cudaStreamSynchronize(stream.get());
}

BOOST_AUTO_TEST_CASE(every_call_and_destructor_works_from_a_thread_with_no_gpu) {
  for (const TransportKind transport : std::set{best_transport(), TransportKind::mpi}) {
    std::optional<Team> team(std::in_place, MPI_COMM_WORLD, TeamOptions{.transport = transport});
    std::optional<Replica> model;
    std::optional<Optimizer> optimizer;
    std::optional<Checkpoints> checkpoints;
    std::optional<Snapshots> snapshots;
    float value = -1;
    const std::vector<std::function<void()>> calls = {
        [&] { model = Replica(*team, {parameter("weight", f32, {1 << 19})}); },
        [&] { optimizer.emplace(*model, AdamW{}); },
        [&] { checkpoints.emplace(*team, (test::scratch() / name_of(transport)).string()); },
        [&] { checkpoints->track(*model, *optimizer); },
        [&] { snapshots.emplace(*model); },
        [&] { model->replicate(); },
        [&] { model->begin(); },
        [&] { model->add_loss(2); },
        [&] { model->ready(0); },
        [&] { optimizer->step(); },
        [&] { optimizer->set_lr(0.5); },
        [&] { BOOST_TEST(model->loss() == 2); },
        [&] { snapshots->publish(1); },
        [&] { snapshots->read(std::vector<std::byte>(snapshots->bytes()).data()); },
        [&] { checkpoints->save(1); },
        [&] { checkpoints->wait(); },
        [&] { BOOST_TEST(checkpoints->restore()); },
        [&] { model->check_identical(); },
        [&] { team->allreduce(model->values<float>(0), 1); },
        [&] { team->copy(&value, model->values(0), sizeof value); },
        [&] { team->wait(); },
        [&] { BOOST_TEST(team->free_bytes() > 0); },
        [&] { BOOST_TEST(team->audit() == ""); },
        [&] { snapshots.reset(); },
        [&] { checkpoints.reset(); },
        [&] { optimizer.reset(); },
        [&] { model.reset(); },
        [&] { team.reset(); }};
    for (const auto& call : calls) {
      const int afterwards = on_new_thread([&] {
        call();
        return current_gpu();
      });
      BOOST_TEST(afterwards == -1, "call " << &call - calls.data() << " left a GPU current");
    }
    BOOST_TEST(value == 0);
    BOOST_TEST(leaves_clean({local_rank}));
  }
}

BOOST_AUTO_TEST_CASE(steps_and_a_save_finish_while_other_streams_are_busy) {
  for (const TransportKind transport : std::set{best_transport(), TransportKind::mpi}) {
    Team team(MPI_COMM_WORLD, {.transport = transport});
    Learner learner(team, name_of(transport));
    const auto actors_stream = make_stream();
    const LongKernel actor(actors_stream.get());
    const LongKernel on_the_default_stream(nullptr);
    learner.initialise();
    train_and_save(learner, 3);
    BOOST_TEST(learner.has_taken(3));
  }
}

BOOST_AUTO_TEST_CASE(two_teams_on_two_gpus_never_wait_for_each_other) {
  const std::array gpus = {local_rank, (local_rank + 4) % gpus_on_a_host};
  const std::array comms = {split(0), split(0)};
  std::array<std::promise<void>, 2> started;
  std::array<std::promise<void>, 2> finished;

  // In turn, each team has a step stuck behind a long kernel, and waits for that inside the
  // library, while the other trains and saves. The long kernel ends only when the other has
  // finished.
  const auto run = [&](int mine) {
    Team team(comms[mine], {.gpu = gpus[mine]});
    Learner learner(team, std::to_string(mine));
    learner.initialise();
    for (const int stuck : {0, 1}) {
      if (stuck == mine) {
        launch(learner.stream.get(), [end = finished[stuck].get_future().share()] { end.wait(); });
        started[stuck].set_value();
        learner.step();
        std::ignore = learner.model.loss();
      } else {
        started[stuck].get_future().wait();
        train_and_save(learner, 3);
        finished[stuck].set_value();
      }
    }
    return learner.has_taken(4);
  };
  std::future<bool> second = std::async(std::launch::async, run, 1);
  BOOST_TEST(run(0));
  BOOST_TEST(second.get());
  BOOST_TEST(leaves_clean({gpus[0], gpus[1]}));
}

BOOST_AUTO_TEST_CASE(an_actor_reads_snapshots_on_a_declared_gpu) {
  const int other = (local_rank + 1) % gpus_on_a_host;
  {
    Team team(MPI_COMM_WORLD);
    Learner learner(team, "run");
    Snapshots snapshots(learner.model);
    learner.initialise();
    learner.step();
    snapshots.publish(1);
    learner.step();
    const auto read_on = [&](int gpu) {
      return on_new_thread([&] {
        cudaSetDevice(gpu);
        return snapshot_holds(snapshots, learner.model, 63);
      });
    };
    BOOST_TEST(read_on(local_rank));
    CHECK_ERROR(read_on(other), invalid_argument, "declare_gpu");
    team.declare_gpu(other);
    BOOST_TEST(read_on(other));
    BOOST_TEST(team.audit() == "");
  }
  BOOST_TEST(leaves_clean({local_rank, other}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace lockstep::stand_in
