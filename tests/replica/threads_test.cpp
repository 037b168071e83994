// Several threads on one replica, on its snapshots, and on teams of their own.
#include <atomic>
#include <lockstep/lockstep.hpp>
#include <thread>

#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

TEST_LAUNCHES("cpu:1 shm:3 mpi:2 cuda:1 nccl:2 staged:2 threads");

namespace lockstep::test {
namespace {

/// Runs `work(i)` on `count` threads at once. Boost.Test's checks must stay on the main thread.
template <class Work>
void on_threads(int count, Work work) {
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(count));
  for (int i = 0; i < count; ++i) threads.emplace_back(work, i);
}

/// Takes snapshots into memory of one kind, on a stream of its own.
class SnapshotReader {
 public:
  SnapshotReader(Snapshots& snapshots, Memory memory)
      : snapshots_(&snapshots), copy_(allocate(world(), snapshots.bytes(), memory)) {}

  std::int64_t read() { return snapshots_->read(copy_.get(), stream_.get()); }

  [[nodiscard]] Numbers values(const Replica& model, TensorId id) const {
    const Tensor& tensor = model.tensor(id);
    return load(world(), static_cast<std::byte*>(copy_.get()) + snapshots_->offset(id),
                tensor.type(), tensor.count(), stream_.get());
  }

 private:
  Snapshots* snapshots_;
  std::shared_ptr<void> copy_;
  std::shared_ptr<CUstream_st> stream_ = make_stream(world());
};

BOOST_AUTO_TEST_SUITE(threads)

BOOST_AUTO_TEST_CASE(tensors_may_be_made_ready_from_several_threads) {
  constexpr int count = 12;
  std::vector<Tensor> list = {parameter("tied", f32, {5}).uses(4)};
  for (int i = 1; i <= count; ++i) {
    list.push_back(parameter(std::to_string(i), i % 3 == 0 ? bf16 : f32, {5000}));
  }
  Replica model(world(), list, {.bucket_bytes = 65536});
  Optimizer optimizer(model, SGD{.lr = 1});
  const Tensors tensors(world(), model);
  for (int grain = 0; grain < 10; ++grain) {
    model.begin({.last = grain % 2 == 1});
    tensors.add(0, filled(5, 1));
    on_threads(4, [&](int thread) {
      for (TensorId id = 1 + thread; id <= count; id += 4) tensors.supply(id, id);
      model.ready(0);
    });
    if (grain % 2 == 1) optimizer.step();
  }
  for (TensorId id = 0; id <= count; ++id) {
    BOOST_TEST(all_are(tensors.values(id), -5 * std::max(id, 1), 1e-4));
  }
}

BOOST_AUTO_TEST_CASE(two_teams_train_in_two_threads) {
  if (on_gpu() && size() > 1) return skip("two NCCL communicators need one launch order");
  std::array teams = {split_world(0), split_world(0)};
  std::array<Numbers, 2> results;
  on_threads(2, [&](std::size_t thread) {
    Team& team = teams.at(thread);
    const auto stream = make_stream(team);
    Replica model(team, {parameter("w", f32, {40'000})}, {.stream = stream.get()});
    Optimizer optimizer(model, SGD{.lr = 1});
    const Tensors tensors(team, model);
    for (std::size_t step = 0; step < 20 + 10 * thread; ++step) {
      tensors.backward(1);
      optimizer.step();
    }
    results.at(thread) = tensors.values(0);
  });
  BOOST_TEST(all_are(results[0], -20, 1e-4));
  BOOST_TEST(all_are(results[1], -30, 1e-4));
}

BOOST_AUTO_TEST_CASE(a_snapshot_is_the_model_when_it_was_published) {
  Replica model(world(), {parameter("w", bf16, {3}), rank_state("own", u8, {1}),
                          table("t", f64, {4, 2}, 1), buffer("b", i32, {5})});
  const Tensors tensors(world(), model);
  CHECK_ERROR(Snapshots(model, 1), invalid_argument, "2");
  CHECK_ERROR(Snapshots(model, 1 << 30), invalid_argument, "1,024");
  Snapshots snapshots(model);
  CHECK_ERROR(snapshots.publish(-1), invalid_argument, "version");
  CHECK_ERROR((void)snapshots.offset(1), invalid_argument, "\"own\"");
  BOOST_TEST(SnapshotReader(snapshots, Memory::device).read() == -1);

  for (int version = 0; const Memory memory : memories_of(world())) {
    for (const TensorId id : {0, 2, 3}) tensors.fill_values(id, version + id);
    BOOST_TEST(snapshots.publish(version));
    for (const TensorId id : {0, 2, 3}) tensors.fill_values(id, 99);
    // Filling has waited for the stream, so the snapshot is complete.
    SnapshotReader reader(snapshots, memory);
    BOOST_TEST(reader.read() == version);
    for (const TensorId id : {0, 2, 3}) BOOST_TEST(all_are(reader.values(model, id), version + id));
    ++version;
  }
}

BOOST_AUTO_TEST_CASE(snapshots_are_never_torn_while_the_learner_steps) {
  constexpr int steps = 50;
  const auto stream = make_stream(world());
  Replica model(world(), {parameter("a", f64, {30'000}), parameter("b", f64, {30'000})},
                {.stream = stream.get(), .result = Reduction::sum});
  Optimizer optimizer(model, SGD{.lr = 1});
  const Tensors tensors(world(), model);
  Snapshots snapshots(model);
  std::array readers = {SnapshotReader(snapshots, Memory::device),
                        SnapshotReader(snapshots, Memory::pinned)};
  std::atomic<int> faults = 0;
  const auto act = [&](SnapshotReader& reader) {
    for (std::int64_t seen = -1; seen < steps; std::this_thread::yield()) {
      const std::int64_t version = reader.read();
      if (version < std::exchange(seen, version)) ++faults;
      for (TensorId id = 0; id < 2 && version >= 0; ++id) {
        if (!all_are(reader.values(model, id), static_cast<double>(version * size()))) ++faults;
      }
    }
  };
  {
    const std::jthread first(act, std::ref(readers[0]));
    const std::jthread second(act, std::ref(readers[1]));
    for (int step = 1; step <= steps; ++step) {
      tensors.backward(-1);
      optimizer.step();
      while (!snapshots.publish(step) && step == steps) std::this_thread::yield();
    }
  }
  BOOST_TEST(faults == 0);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
