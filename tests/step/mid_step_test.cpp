// What a program may do between `begin` and `finish`, and how it learns the way that steps reduce.
#include <fstream>
#include <lockstep/optimizer.hpp>
#include <optional>

#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

TEST_LAUNCHES("cpu:1 shm:3 mpi:2 two-hosts:3 nccl:2,3 staged:2");

namespace lockstep::test {
namespace {

constexpr int layers = 4;
constexpr std::int64_t layer_count = 1 << 15;

/// Each layer fills one bucket.
Replica layered_model(Team& team, ReplicaOptions options = {}) {
  std::vector<Tensor> list;
  list.reserve(layers);
  for (int i = 0; i < layers; ++i) list.push_back(parameter(std::to_string(i), f32, {layer_count}));
  options.bucket_bytes = 4 * layer_count;
  return {team, list, options};
}

bool sums_in_shared_memory() {
  return size() > 1 && world().nodes() == 1 && world().device() == DeviceKind::cpu &&
         world().transport() == TransportKind::shm;
}

/// The sum of `rank + 1` over the ranks, as a global loss or a batch statistic would be taken.
double sum_in_mid_step(Team& team, Memory memory = Memory::device) {
  const Array array(team, f32, filled(5, rank() + 1), memory);
  team.allreduce(array.data(), 5, f32);
  return array.numbers().back();
}

BOOST_AUTO_TEST_SUITE(mid_step)

BOOST_AUTO_TEST_CASE(collectives_may_come_between_any_two_gradients_in_every_mode) {
  const std::vector<std::pair<ReplicaOptions, Sharding>> modes = {
      {{}, Sharding::off},
      {{}, Sharding::on},
      {{.compress = Compression::bf16}, Sharding::off},
      {{.reproducible = true}, Sharding::off}};
  for (const auto& [options, shard] : modes) {
    Replica model = layered_model(world(), options);
    Optimizer optimizer(model, SGD{.lr = 1}, {.shard = shard});
    const Tensors tensors(world(), model);
    for (int step = 0; step < 2; ++step) {
      model.begin({.index = rank()});
      for (TensorId id = layers - 1; id >= 0; --id) {
        BOOST_TEST(sum_in_mid_step(world(), id == 1 ? Memory::host : Memory::device) ==
                   rank_total());
        tensors.supply(id, (2 * rank()) - size() + 2 + id);  // The mean is 1 + id.
      }
      world().barrier();
      optimizer.step();
    }
    for (TensorId id = 0; id < layers; ++id)
      BOOST_TEST(all_are(tensors.values(id), -2 * (1 + id), 1e-5));
  }
}

BOOST_AUTO_TEST_CASE(ranks_that_released_different_buckets_are_told_to_turn_overlap_off) {
  if (size() == 1) return skip("needs 2 ranks");
  // The last rank has released no bucket, fewer than the others, or makes no call at all.
  const bool is_last = is_last_rank();
  for (const int released : {0, 1, -1}) {
    Team team(MPI_COMM_WORLD);
    Replica model = layered_model(team, {.compress = Compression::bf16});
    model.begin();
    for (int i = 0; i < (is_last ? released : 2); ++i) model.ready(layers - 1 - i);
    BOOST_TEST(refused(ErrorCode::mismatch, {"overlap off"}, [&] {
      if (!is_last || released >= 0) sum_in_mid_step(team);
      model.finish();
      team.barrier();
    }));
  }
}

BOOST_AUTO_TEST_CASE(a_refusal_on_one_rank_in_mid_step_tells_every_rank_its_reason) {
  if (size() == 1) return skip("needs 2 ranks");
  Team team(MPI_COMM_WORLD);
  Replica model = layered_model(team, {.compress = Compression::bf16});
  const auto token = model.observe([](ReplicaEvent /*event*/) {
    if (is_last_rank()) throw Error(ErrorCode::invalid_state, "a tensor has moved");
  });
  model.begin();
  model.ready(layers - 1);
  BOOST_TEST(refused(ErrorCode::mismatch, {"a tensor has moved"}, [&] {
    model.finish();
    team.barrier();
  }));
}

BOOST_AUTO_TEST_CASE(with_overlap_off_it_works_whatever_each_rank_has_done) {
  Replica model = layered_model(world(), {.result = Reduction::sum, .overlap = false});
  const Tensors tensors(world(), model);
  const bool has_grain = rank() != 1;
  const int early = has_grain ? layers - 1 - (rank() % layers) : 0;
  if (has_grain) model.begin();
  for (int i = 0; i < early; ++i) tensors.supply(layers - 1 - i, 1);
  BOOST_TEST(sum_in_mid_step(world()) == rank_total());
  for (int i = early; has_grain && i < layers; ++i) tensors.supply(layers - 1 - i, 1);
  model.finish();
  for (TensorId id = 0; id < layers; ++id)
    BOOST_TEST(all_are(tensors.gradient(id), std::max(size() - 1, 1)));
}

BOOST_AUTO_TEST_CASE(a_sharded_optimizer_may_be_destroyed_at_any_point_of_a_step) {
  for (const Compression compress : {Compression::none, Compression::bf16}) {
    Replica model = layered_model(world(), {.result = Reduction::sum, .compress = compress});
    std::optional<Optimizer> optimizer(std::in_place, model, SGD{},
                                       OptimizerOptions{.shard = Sharding::on});
    const Tensors tensors(world(), model);
    model.begin();
    for (TensorId id = layers - 1; id >= 0; --id) {
      tensors.supply(id, rank() + 1);
      if (id == rank() % layers) optimizer.reset();
    }
    model.finish();
    for (TensorId id = 0; id < layers; ++id)
      BOOST_TEST(all_are(tensors.gradient(id), rank_total()));
  }
}

BOOST_AUTO_TEST_CASE(an_optimizer_that_is_made_after_finish_takes_that_gradient) {
  Replica model = layered_model(world(), {.result = Reduction::sum});
  const Tensors tensors(world(), model);
  tensors.backward(rank() + 1);
  model.finish();
  Optimizer optimizer(model, SGD{.lr = 1}, {.shard = Sharding::on});
  optimizer.step();
  tensors.backward(rank() + 1);
  optimizer.step();
  for (TensorId id = 0; id < layers; ++id)
    BOOST_TEST(all_are(tensors.values(id), -2 * rank_total()));
}

BOOST_AUTO_TEST_CASE(the_way_to_reduce_follows_the_options_and_the_team) {
  using enum ReduceMethod;
  const auto name = [](ReduceMethod method) { return std::string(name_of(method)); };
  const auto unless_shared = [&](ReduceMethod method) {
    return name(sums_in_shared_memory() ? shared_memory : method);
  };
  Replica plain = layered_model(world());
  BOOST_TEST(name(plain.reduce_method()) == unless_shared(allreduce));
  const Optimizer sharded(plain, SGD{}, {.shard = Sharding::on});
  BOOST_TEST(name(plain.reduce_method()) == unless_shared(partitioned));
  const Replica compressed = layered_model(world(), {.compress = Compression::bf16});
  BOOST_TEST(name(compressed.reduce_method()) == name(size() > 1 ? partitioned : allreduce));

  Replica reproducible = layered_model(world(), {.reproducible = true});
  BOOST_TEST(name(reproducible.reduce_method()) == unless_shared(partitioned));
  for (int i = 0; i < 3; ++i)
    Tensors(world(), reproducible).backward(1, {.index = (3 * rank()) + i, .last = i == 2});
  reproducible.finish();
  BOOST_TEST(name(reproducible.reduce_method()) == unless_shared(partitioned));
}

BOOST_AUTO_TEST_CASE(the_trace_names_the_way_to_reduce) {
  const std::string path = scratch() / "trace.json";
  std::string wanted;
  {
    Team team(MPI_COMM_WORLD, {.trace = path.c_str()});
    Replica model = layered_model(team);
    model.finish();
    wanted = std::string("\"reduce: ") + name_of(model.reduce_method()) + '"';
  }
  if (rank() != 0) return;
  std::ifstream file(path);
  BOOST_TEST(mentions({std::istreambuf_iterator<char>(file), {}}, {wanted}));
}

BOOST_AUTO_TEST_CASE(observers_leave_on_update_to_the_program_and_can_refuse_a_step) {
  Replica model = layered_model(world());
  Optimizer optimizer(model, SGD{});
  std::string seen;
  bool refuses = false;
  model.on_update([&] { seen += 'U'; });
  auto token = model.observe([&](ReplicaEvent event) {
    if (refuses) throw Error(ErrorCode::invalid_state, "a tensor has moved");
    seen += "afu"[static_cast<int>(event)];
  });
  optimizer.step();
  model.replicate();
  BOOST_TEST(seen == "fauUauU");
  refuses = true;
  CHECK_ERROR(optimizer.step(), invalid_state, "a tensor has moved");
  token.reset();
  optimizer.step();
  BOOST_TEST(seen == "fauUauUU");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
