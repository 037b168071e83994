// What only a GPU can show: that steps wait for nothing, and can be captured.
#include <cmath>
#include <future>
#include <lockstep/lockstep.hpp>

#include "support/checks.hpp"
#include "support/gpu.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

TEST_LAUNCHES("cuda:1 nccl:1,2 staged:2");

namespace lockstep::test {
namespace {

/// Far longer than any case takes, since a case releases its kernel as it ends.
constexpr double spin_seconds = 20;

bool is_staged() { return world().transport() == TransportKind::mpi; }

/// Two dense tensors, whose gradients are written by a kernel on a stream of the model's own.
struct DenseModel {
  explicit DenseModel(ReplicaOptions options = {}) : model(make(options)) {}

  Replica make(ReplicaOptions options) {
    options.stream = stream.get();
    options.bucket_bytes = 100'000;
    return {world(),
            {parameter("a", f32, {40'000}), parameter("b", f16, {33}).gradient_as(f32)},
            options};
  }

  void backward(float gradient) {
    model.begin({.index = rank()});
    for (const TensorId id : {1, 0}) {
      gpu::add_scaled(model.gradient<float>(id), model.tensor(id).count(), gradient,
                      model.loss_scale(), stream.get());
      model.ready(id);
    }
  }

  gpu::OwnedStream stream = gpu::make_stream();
  Replica model;
  Tensors tensors{world(), model};
};

BOOST_AUTO_TEST_SUITE(streams)

BOOST_AUTO_TEST_CASE(steps_and_a_save_finish_while_another_threads_kernel_spins) {
  DenseModel dense;
  Optimizer optimizer(dense.model, SGD{.lr = 1}, {.shard = Sharding::on, .clip = 1e6});
  Replica sparse(world(), {table("items", f32, {10, 1}, 2)}, {.stream = dense.stream.get()});
  Optimizer lazy(sparse, Adagrad{.lr = 1});
  Snapshots snapshots(dense.model);
  Checkpoints checkpoints(world(), scratch());
  checkpoints.track(dense.model, optimizer);
  checkpoints.track_under("sparse", sparse, lazy);
  const Array indices(world(), i64, {7, 7});
  const Array values(world(), f32, {1, 2});

  // The default stream waits for this one, so any use of that would stall too.
  const gpu::OwnedStream actor = gpu::make_blocking_stream();
  const auto spinning = std::async(std::launch::async, [&] {
                          gpu::select(world().gpu());
                          return gpu::spin(actor.get(), spin_seconds);
                        }).get();
  const auto still_spins = [&] { return !gpu::is_idle(actor.get()); };

  dense.model.replicate();
  BOOST_TEST(still_spins());
  for (int step = 0; step < 100; ++step) {
    dense.backward(1);
    optimizer.step();
  }
  BOOST_TEST(all_are(dense.tensors.values(0), -100));
  BOOST_TEST(still_spins());

  sparse.begin();
  sparse.add_rows(0, static_cast<const std::int64_t*>(indices.data()), values.data(), 2);
  lazy.step();
  BOOST_TEST(all_are({Tensors(world(), sparse).values(0)[7]}, -1, 1e-6));
  BOOST_TEST(still_spins());

  BOOST_TEST(snapshots.publish(100));
  dense.model.check_identical();
  checkpoints.save(100);
  checkpoints.wait();
  BOOST_TEST(still_spins());
}

BOOST_AUTO_TEST_CASE(an_update_waits_for_a_save_to_copy_the_moments) {
  if (is_staged()) return skip("its steps are slower than any copy");
  // The copy takes many times as long as an update.
  constexpr std::int64_t count = 1 << 24;
  const gpu::OwnedStream stream = gpu::make_stream();
  Team alone(MPI_COMM_SELF);
  Replica model(alone, {parameter("w", f32, {count})}, {.stream = stream.get()});
  Optimizer optimizer(model, SGD{.lr = 1, .momentum = 0.5});
  const auto step = [&] {
    model.begin();
    gpu::add_scaled(model.gradient<float>(0), count, 1, model.loss_scale(), stream.get());
    model.ready(0);
    optimizer.step();
  };
  Checkpoints checkpoints(alone, scratch() / std::to_string(rank()));
  checkpoints.track(model, optimizer);
  step();
  checkpoints.save(1);  // Pins the memory, which would hold the next saves' copies back.

  // After n steps the momentum is 2 - 2^(1-n), and their sum is 2n less that.
  std::function<void()> replay;
  for (int steps = 1; steps <= 3; ++steps) {
    checkpoints.save(steps + 1);
    if (steps == 2) replay = gpu::capture(stream.get(), step);
    replay ? replay() : step();
    BOOST_TEST(checkpoints.restore());
    step();
    const double momentum = 2 - std::exp2(-steps);
    BOOST_TEST(all_are(Tensors(alone, model).values(0), momentum - (2 * (steps + 1))));
  }
}

BOOST_AUTO_TEST_CASE(the_host_gets_through_a_step_that_its_stream_has_not_begun) {
  if (is_staged()) return skip("staging waits for the stream");
  DenseModel dense;
  Optimizer optimizer(dense.model, SGD{}, {.clip = 1e6});
  {
    const auto spinning = gpu::spin(dense.stream.get(), spin_seconds);
    optimizer.set_lr(0.5);
    dense.backward(2);
    dense.model.add_loss(3);
    optimizer.step();
    optimizer.set_lr(100);
    BOOST_TEST(!gpu::is_idle(dense.stream.get()));
  }
  BOOST_TEST(all_are(dense.tensors.values(0), -1));
  BOOST_TEST(dense.model.loss() == 3);
}

BOOST_AUTO_TEST_CASE(a_bucket_waits_for_the_stream_that_ready_names) {
  if (is_staged()) return skip("staging waits for the stream");
  DenseModel dense({.loss_scale = 1});
  Optimizer optimizer(dense.model, SGD{.lr = 1});
  const gpu::OwnedStream late = gpu::make_stream();
  gpu::synchronize(dense.stream.get());
  const auto spinning = gpu::spin(late.get(), 0.2);
  dense.model.begin();
  gpu::add_scaled(dense.model.gradient<float>(0), 40'000, 2, dense.model.loss_scale(), late.get());
  dense.model.ready(0, late.get());
  optimizer.step();
  BOOST_TEST(all_are(dense.tensors.values(0), -2));
}

BOOST_AUTO_TEST_CASE(a_captured_step_replays_as_if_it_were_called) {
  if (is_staged()) return skip("staging waits for the stream");
  // The scale doubles at each good step, until this gradient overflows and is skipped.
  constexpr float gradient = 0x1p125F;
  const auto run = [](bool captured, Sharding shard, Compression compress) {
    DenseModel dense({.compress = compress, .loss_scale = 1, .loss_scale_interval = 1});
    Optimizer optimizer(dense.model, Adam{}, {.shard = shard, .clip = 1, .ema = 0.5});
    optimizer.set_schedule(Cosine{.warmup = 1, .total = 5});
    const std::function<void()> step = [&] {
      dense.backward(gradient);
      optimizer.step();
    };
    // Capture fails on any allocation or synchronisation.
    const std::function<void()> launch = captured ? gpu::capture(dense.stream.get(), step) : step;
    BOOST_TEST(optimizer.steps() == 0);
    Numbers history;
    for (int i = 1; i <= 6; ++i) {
      optimizer.set_lr(0.1 / i);
      launch();
      if (captured) optimizer.replayed();
      history.insert(history.end(), {dense.tensors.values(0).back(), dense.tensors.values(1).back(),
                                     dense.tensors.loss_scale()});
    }
    BOOST_TEST(all_are({history[0], history[3] / 1.5}, -0.1, 1e-3));
    BOOST_TEST(history[2] == 2);
    BOOST_TEST(optimizer.steps() == 6);
    BOOST_TEST(dense.model.skipped_steps() > 0);
    optimizer.use_average();
    history.push_back(dense.tensors.values(0).back());
    return history;
  };
  for (const auto& [shard, compress] : {std::pair{Sharding::off, Compression::none},
                                        {Sharding::on, Compression::none},
                                        {Sharding::on, Compression::bf16}}) {
    BOOST_TEST(equal(run(true, shard, compress), run(false, shard, compress)));
  }
}

BOOST_AUTO_TEST_CASE(one_captured_backward_pass_serves_every_grain) {
  DenseModel dense({.grain = Reduction::mean});
  Replica& model = dense.model;
  std::function<void()> replay;
  for (int step = 0; step < 2; ++step) {
    for (int i = 0; i < 3; ++i) {
      model.begin({.index = (3 * rank()) + i, .weight = i + 1.0, .last = i == 2 - (2 * step)});
      if (!replay) {
        replay = gpu::capture(dense.stream.get(), [&] {
          gpu::add_scaled(model.gradient<float>(0), 40'000, 5, model.loss_scale(),
                          dense.stream.get());
          model.ready(1);
          model.ready(0);
        });
      }
      replay();
      if (step == 1) break;
    }
    model.finish();
    BOOST_TEST(model.weight() == (step == 0 ? 6 : 1) * size());
    BOOST_TEST(all_are(Tensors(world(), model).gradient(0), 5, 1e-5));
    model.clear();
  }
}

BOOST_AUTO_TEST_CASE(begin_cannot_be_captured_without_the_end_of_its_step) {
  Team team(MPI_COMM_WORLD);
  const gpu::OwnedStream stream = gpu::make_stream();
  Replica model(team, {parameter("w", f32, {8})}, {.stream = stream.get()});
  gpu::capture(stream.get(), [&] {
    model.begin({.last = false});
    gpu::add_scaled(model.gradient<float>(0), 8, 1, model.loss_scale(), stream.get());
  })();
  team.barrier();
  CHECK_ERROR(model.begin(), invalid_state, "begin was captured in a CUDA graph");
}

BOOST_AUTO_TEST_CASE(a_save_between_replays_holds_the_step_at_which_it_was_made) {
  if (is_staged()) return skip("staging waits for the stream");
  DenseModel dense;
  Optimizer optimizer(dense.model, SGD{.lr = 1, .momentum = 0.5});
  Checkpoints checkpoints(world(), scratch());
  checkpoints.track(dense.model, optimizer);
  const std::function<void()> launch = gpu::capture(dense.stream.get(), [&] {
    dense.backward(1);
    optimizer.step();
  });
  const auto replay = [&] {
    launch();
    optimizer.replayed();
  };
  replay();
  checkpoints.save(1);
  for (int i = 0; i < 5; ++i) replay();
  checkpoints.wait();
  BOOST_TEST(checkpoints.restore());
  replay();
  BOOST_TEST(all_are(dense.tensors.values(0), -2.5));
  BOOST_TEST(all_are(dense.tensors.values(1), -2.5));
}

BOOST_AUTO_TEST_CASE(a_graph_keeps_what_was_frozen_when_it_was_captured) {
  if (is_staged()) return skip("staging waits for the stream");
  DenseModel dense;
  Optimizer optimizer(dense.model, SGD{.lr = 1});
  dense.model.freeze(0);
  const std::function<void()> launch = gpu::capture(dense.stream.get(), [&] {
    dense.backward(1);
    optimizer.step();
  });
  dense.model.freeze(0, false);
  launch();
  optimizer.replayed();
  BOOST_TEST(all_are(dense.tensors.values(0), 0));
  dense.backward(1);
  optimizer.step();
  BOOST_TEST(all_are(dense.tensors.values(0), -1));
  BOOST_TEST(all_are(dense.tensors.values(1), -2));
}

BOOST_AUTO_TEST_CASE(reading_a_snapshot_cannot_be_captured) {
  DenseModel dense;
  Snapshots snapshots(dense.model);
  const auto copy = gpu::allocate(snapshots.bytes());
  gpu::capture(dense.stream.get(), [&] {
    CHECK_ERROR(snapshots.read(copy.get(), dense.stream.get()), invalid_state, "captured");
  });
}

BOOST_AUTO_TEST_CASE(a_stalled_reader_keeps_its_snapshot_and_does_not_stall_the_learner) {
  DenseModel dense;
  Optimizer optimizer(dense.model, SGD{.lr = 1});
  Snapshots snapshots(dense.model, 3);
  const gpu::OwnedStream actor = gpu::make_stream();
  const auto copy = gpu::allocate(snapshots.bytes());
  dense.backward(1);
  optimizer.step();
  BOOST_TEST(snapshots.publish(1));
  gpu::synchronize(dense.stream.get());
  {
    const auto spinning = gpu::spin(actor.get(), spin_seconds);
    BOOST_TEST(snapshots.read(copy.get(), actor.get()) == 1);
    for (int step = 2; step <= 8; ++step) {
      dense.backward(1);
      optimizer.step();
      snapshots.publish(step);
    }
    BOOST_TEST(all_are(dense.tensors.values(0), -8));
    BOOST_TEST(!gpu::is_idle(actor.get()));
  }
  const void* first = static_cast<std::byte*>(copy.get()) + snapshots.offset(0);
  BOOST_TEST(all_are(load(world(), first, f32, 40'000, actor.get()), -1));
}

BOOST_AUTO_TEST_CASE(adopted_gradients_may_be_separate_allocations_that_touch) {
  for (const std::int64_t count : {128, 1 << 19}) {
    const std::array memory = {gpu::allocate(4 * count), gpu::allocate(4 * count)};
    Replica model(world(), {parameter("a", f32, {count}).gradient_at(memory[0].get()),
                            parameter("b", f32, {count}).gradient_at(memory[1].get())});
    const Tensors tensors(world(), model);
    tensors.backward(rank() + 1);
    model.finish();
    for (const TensorId id : {0, 1})
      BOOST_TEST(all_are(tensors.gradient(id), rank_total() / size()));
  }
}

BOOST_AUTO_TEST_CASE(host_memory_is_refused_by_name) {
  std::array<float, 4> host{};
  const Tensor tensor = parameter("w", f32, {4});
  CHECK_ERROR(Replica(world(), {tensor.at(host.data())}), invalid_argument, "\"w\"");
  CHECK_ERROR(Replica(world(), {tensor.gradient_at(host.data())}), invalid_argument, "\"w\"");
  Replica model(world(), {table("t", f32, {4, 1}, 1)});
  const std::int64_t row = 0;
  model.begin();
  CHECK_ERROR(model.add_rows(0, &row, host.data(), 1), invalid_argument, "add_rows");
  model.finish();
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
