// The C API on the memory of the team's device, in the order of a stream of the caller's.
#include <span>

#include "bindings/c_fixture.hpp"
#include "support/checks.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

TEST_LAUNCHES("cpu:1,3 nccl:1,2,3 staged:2");

namespace lockstep::test {
namespace {

/// What a C program would do with CUDA; on a CPU team, the same with host memory.
class DeviceProgram {
 public:
  lockstep_team* team = nullptr;
  lockstep_stream stream = nullptr;

  DeviceProgram() {
    OK(lockstep_team_create(MPI_COMM_WORLD, nullptr, &team));
    BOOST_TEST(lockstep_team_device(team) ==
               (on_gpu() ? LOCKSTEP_DEVICE_CUDA : LOCKSTEP_DEVICE_CPU));
    if (!on_gpu()) return;
    const char* asked = std::getenv("LOCKSTEP_TRANSPORT");
    BOOST_TEST(std::string(lockstep_transport_name(lockstep_team_transport(team))) ==
               (asked != nullptr ? asked : "nccl"));
    stream_ = gpu::make_stream();
    stream = stream_.get();
  }

  ~DeviceProgram() { lockstep_team_destroy(&team); }
  DeviceProgram(const DeviceProgram&) = delete;
  DeviceProgram& operator=(const DeviceProgram&) = delete;

  float* allocate(const std::vector<float>& numbers) {
    const auto bytes = std::ssize(numbers) * static_cast<std::int64_t>(sizeof(float));
    held_.push_back(on_gpu() ? gpu::allocate(bytes) : std::make_shared<float[]>(numbers.size()));
    OK(lockstep_team_copy(team, held_.back().get(), numbers.data(), bytes, stream));
    return static_cast<float*>(held_.back().get());
  }

  [[nodiscard]] Numbers fetch(const void* data, std::int64_t count) const {
    std::vector<float> numbers(count);
    OK(lockstep_team_copy(team, numbers.data(), data, count * 4, stream));
    return {numbers.begin(), numbers.end()};
  }

  /// Holds up the stream, so that a call that ignored it would miss the additions that follow.
  void delay() {
    if (on_gpu()) held_.push_back(gpu::spin(stream, 0.1));
  }

  void add(float* data, std::int64_t count, double amount, const float* scale) const {
    if (on_gpu()) return gpu::add_scaled(data, count, static_cast<float>(amount), scale, stream);
    for (std::int64_t i = 0; i < count; ++i) data[i] += static_cast<float>(amount) * *scale;
  }

 private:
  gpu::OwnedStream stream_;
  std::vector<std::shared_ptr<void>> held_;
};

constexpr std::int64_t samples = 10, batch = 7, width = 3;
constexpr double rate = 0.25, momentum = 0.5;

/// Element `i` of the model has the loss (value - target)^2 / 2 for each sample.
double target(std::int64_t sample, std::int64_t i) { return (sample * (i + 2)) % 7; }

/// The whole model after some steps of SGD from ones, on batches that are not shuffled.
Numbers reference_after(int steps) {
  Numbers values(2 * width, 1), velocities(2 * width, 0);
  for (int step = 0; step < steps; ++step) {
    const std::int64_t first = step % 2 == 0 ? 0 : batch, end = step % 2 == 0 ? batch : samples;
    for (std::int64_t i = 0; i < 2 * width; ++i) {
      double sum = 0;
      for (std::int64_t sample = first; sample < end; ++sample)
        sum += values[i] - target(sample, i);
      velocities[i] = momentum * velocities[i] + sum / (end - first);
      values[i] -= rate * velocities[i];
    }
  }
  return values;
}

/// One parameter in the library's memory and one in the program's, with all that trains them.
struct Training {
  DeviceProgram& program;
  float* adopted = program.allocate({0, 0, 0});
  float* adopted_gradient = program.allocate({9, 9, 9});
  float* steps_taken = program.allocate({0});
  lockstep_replica* model = nullptr;
  lockstep_optimizer* optimizer = nullptr;
  lockstep_sampler* sampler = nullptr;
  lockstep_checkpoints* checkpoints = nullptr;

  Training(DeviceProgram& host, lockstep_sharding shard) : program(host) {
    lockstep_tensor tensors[] = {lockstep_parameter("allocated", LOCKSTEP_F32, 1, &width),
                                 lockstep_parameter("adopted", LOCKSTEP_F32, 1, &width)};
    tensors[1].values = adopted;
    tensors[1].gradient = adopted_gradient;
    lockstep_replica_options on_stream = lockstep_replica_defaults();
    on_stream.stream = program.stream;
    OK(lockstep_replica_create(program.team, tensors, 2, &on_stream, &model));

    lockstep_group rule = lockstep_sgd(rate);
    rule.momentum = momentum;
    lockstep_optimizer_options options = lockstep_optimizer_defaults();
    options.shard = shard;
    OK(lockstep_optimizer_create(model, &rule, 1, &options, &optimizer));
    lockstep_sampler_options batches = lockstep_sampler_defaults(samples, batch);
    batches.grain = 2;
    batches.shuffle = false;
    OK(lockstep_sampler_create(program.team, &batches, &sampler));

    OK(lockstep_checkpoints_create(program.team, scratch().c_str(), nullptr, &checkpoints));
    OK(lockstep_checkpoints_track_replica(checkpoints, nullptr, model));
    OK(lockstep_checkpoints_track_optimizer(checkpoints, nullptr, optimizer));
    OK(lockstep_checkpoints_track_sampler(checkpoints, nullptr, sampler));
    OK(lockstep_checkpoints_track_array(checkpoints, "steps", steps_taken, LOCKSTEP_F32, 0, nullptr,
                                        program.stream));
  }

  ~Training() {
    lockstep_checkpoints_destroy(&checkpoints);
    lockstep_sampler_destroy(&sampler);
    lockstep_optimizer_destroy(&optimizer);
    lockstep_replica_destroy(&model);
  }
  Training(const Training&) = delete;
  Training& operator=(const Training&) = delete;

  [[nodiscard]] float* allocated() const {
    return static_cast<float*>(lockstep_replica_values(model, 0));
  }

  [[nodiscard]] Numbers values() const {
    Numbers all = program.fetch(allocated(), width);
    for (const double value : program.fetch(adopted, width)) all.push_back(value);
    return all;
  }

  void add(float* data, std::int64_t count, double amount) const {
    program.add(data, count, amount, lockstep_replica_loss_scale(model));
  }

  void start_from_ones() const {
    program.delay();
    add(allocated(), width, 1 + rank());
    add(adopted, width, 1 + rank());
    OK(lockstep_replica_replicate(model, 0));
  }

  void step() const {
    const Numbers now = values();
    const lockstep_grain* grains = nullptr;
    std::int64_t count = 0;
    OK(lockstep_sampler_next(sampler, &grains, &count));
    float* const gradients[] = {static_cast<float*>(lockstep_replica_gradient(model, 0)),
                                adopted_gradient};
    program.delay();
    for (const lockstep_grain& grain : std::span(grains, count)) {
      OK(lockstep_replica_begin(model, &grain));
      for (const std::int64_t sample : std::span(grain.samples, grain.count)) {
        for (std::int64_t i = 0; i < 2 * width; ++i) {
          add(gradients[i / width] + (i % width), 1, now[i] - target(sample, i));
        }
      }
      OK(lockstep_replica_ready(model, 1));
      OK(lockstep_replica_ready_on(model, 0, program.stream));
    }
    OK(lockstep_optimizer_step(optimizer));
    add(steps_taken, 1, 1);
  }
};

BOOST_FIXTURE_TEST_SUITE(c_device, DeviceProgram)

BOOST_AUTO_TEST_CASE(collectives_follow_the_stream) {
  const float* one = allocate({1});
  float* mine = allocate({0, 10});
  float* all = allocate(std::vector<float>(2 * size()));
  const double last = size() - 1;

  delay();
  add(mine, 2, rank(), one);
  OK(lockstep_team_allgather(team, mine, all, 2, LOCKSTEP_F32, stream));
  BOOST_CHECK(equal(fetch(all + (2 * (size() - 1)), 2), {last, last + 10}));
  delay();
  add(mine, 2, 1, one);
  OK(lockstep_team_allreduce(team, mine, 2, LOCKSTEP_F32, LOCKSTEP_OP_MAX, stream));
  BOOST_CHECK(equal(fetch(mine, 2), {last + 1, last + 11}));
  delay();
  add(mine, 2, rank(), one);
  OK(lockstep_team_broadcast(team, mine, 2, LOCKSTEP_F32, size() - 1, stream));
  BOOST_CHECK(equal(fetch(mine, 2), {2 * last + 1, 2 * last + 11}));
  delay();
  add(mine, 2, -2 * last, one);
  OK(lockstep_team_ordered_sum(team, mine, 2 * rank(), 2, all, 1, LOCKSTEP_F32, stream));
  BOOST_CHECK(equal(fetch(all, 1), {12.0 * size()}));
  OK(lockstep_team_wait(team));
}

BOOST_AUTO_TEST_CASE(training_resumes_from_a_checkpoint) {
  {
    const Training first(*this, LOCKSTEP_SHARD_ON);
    BOOST_TEST(lockstep_replica_stream(first.model) == stream);
    first.start_from_ones();
    for (int step = 0; step < 3; ++step) first.step();
    OK(lockstep_checkpoints_save(first.checkpoints, 3));
    first.step();
    OK(lockstep_checkpoints_wait(first.checkpoints));
    BOOST_CHECK(near(first.values(), reference_after(4), 1e-5));
  }
  const Training second(*this, LOCKSTEP_SHARD_OFF);
  bool restored = false;
  OK(lockstep_checkpoints_restore(second.checkpoints, &restored));
  BOOST_TEST(restored);
  BOOST_CHECK(equal(fetch(second.steps_taken, 1), {3}));
  BOOST_CHECK(near(second.values(), reference_after(3), 1e-5));
  for (int step = 3; step < 5; ++step) second.step();
  BOOST_CHECK(near(second.values(), reference_after(5), 1e-5));
  OK(lockstep_replica_check_identical(second.model));
}

BOOST_AUTO_TEST_CASE(a_snapshot_is_read_into_device_memory) {
  const Training training(*this, LOCKSTEP_SHARD_AUTO);
  lockstep_snapshots* snapshots = nullptr;
  OK(lockstep_snapshots_create(training.model, 2, &snapshots));
  float* copy = allocate(std::vector<float>(lockstep_snapshots_bytes(snapshots) / sizeof(float)));
  training.start_from_ones();
  bool published = false;
  OK(lockstep_snapshots_publish(snapshots, 6, &published));
  training.step();
  std::int64_t version = 0;
  OK(lockstep_snapshots_read(snapshots, copy, stream, &version));
  BOOST_TEST((published && version == 6));
  BOOST_CHECK(all_are(fetch(copy + (lockstep_snapshots_offset(snapshots, 1) / 4), width), 1));
  OK(lockstep_snapshots_destroy(&snapshots));
}

BOOST_AUTO_TEST_CASE(a_gpu_team_refuses_to_adopt_host_memory) {
  if (!on_gpu()) return skip("needs a GPU");
  float on_host[width] = {};
  lockstep_tensor tensor = lockstep_parameter("w", LOCKSTEP_F32, 1, &width);
  tensor.values = on_host;
  lockstep_replica* model = nullptr;
  FAILS(lockstep_replica_create(team, &tensor, 1, nullptr, &model), INVALID_ARGUMENT, "host");
  const lockstep_gpu_info* bound = lockstep_team_gpus(team);
  while (bound != nullptr && bound->index != lockstep_team_gpu(team)) bound = bound->next;
  BOOST_TEST((bound != nullptr && bound->has_context && bound->total_bytes > 0));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
