// When buckets leave, and that neither that nor the order of `ready` changes the result.
#include <fmt/format.h>

#include <future>

#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

constexpr int layers = 4;
constexpr std::int64_t layer_count = 1 << 15;

/// Each layer fills one bucket. The last to leave is small, and so waits for the statistics.
Replica layered_model(ReplicaOptions options = {}) {
  std::vector<Tensor> list;
  list.reserve(layers);
  for (int i = 0; i < layers; ++i) {
    list.push_back(parameter(fmt::format("layer{}", i), f32, {layer_count}));
  }
  options.bucket_bytes = 4 * layer_count;
  return {world(), list, options};
}

/// Counts from its own creation.
class Launches {
 public:
  [[nodiscard]] std::int64_t early() const {
    return world().counters().early_buckets - start_.early_buckets;
  }
  [[nodiscard]] std::int64_t all() const { return world().counters().buckets - start_.buckets; }

 private:
  Counters start_ = world().counters();
};

Verdict every_layer_is(Replica& model, double expected) {
  for (TensorId id = 0; id < layers; ++id) {
    Verdict verdict = all_are(Tensors(world(), model).gradient(id), expected, 1e-5);
    if (!verdict) return verdict;
  }
  return true;
}

const auto overlapping = boost::unit_test::precondition(+[](boost::unit_test::test_unit_id) {
  const bool in_one_memory = world().nodes() == 1 && world().transport() == TransportKind::shm;
  return size() > 1 && !in_one_memory ? Verdict(true) : failure("there is nothing to overlap");
});

BOOST_AUTO_TEST_SUITE(buckets)

BOOST_AUTO_TEST_CASE(each_leaves_as_soon_as_the_last_grain_completes_it, *overlapping) {
  Replica model = layered_model();
  const Tensors tensors(world(), model);
  const Launches launches;
  tensors.backward(1, {.index = 2 * rank(), .last = false});
  BOOST_TEST(launches.early() == 0);
  model.begin({.index = 2 * rank() + 1});
  for (int done = 1; done <= layers; ++done) {
    tensors.supply(layers - done, 3);
    BOOST_TEST(launches.early() == std::min(done, layers - 1));
  }
  model.finish();
  BOOST_TEST(launches.all() == layers);
  BOOST_TEST(every_layer_is(model, 2));
}

BOOST_AUTO_TEST_CASE(none_overtakes_the_one_before_it, *overlapping) {
  Replica model = layered_model();
  const Tensors tensors(world(), model);
  const Launches launches;
  model.begin();
  for (TensorId id = 0; id < layers; ++id) {
    BOOST_TEST(launches.early() == 0);
    tensors.supply(id, rank() + 1);
  }
  BOOST_TEST(launches.early() == layers - 1);
  model.finish();
  BOOST_TEST(every_layer_is(model, rank_total() / size()));
}

BOOST_AUTO_TEST_CASE(a_tied_tensor_waits_for_its_last_use_and_a_frozen_one_is_not_awaited,
                     *overlapping) {
  Replica model(
      world(),
      {parameter("tied", f32, {layer_count}).uses(2), parameter("head", f32, {8}).frozen()},
      {.bucket_bytes = 2 * layer_count + 32});
  const Tensors tensors(world(), model);
  const Launches launches;
  model.begin();
  tensors.supply(0, 1);
  const std::int64_t after_first_use = launches.early();
  tensors.supply(0, 2);
  BOOST_TEST(launches.early() > after_first_use);
  model.finish();
  BOOST_TEST(all_are(tensors.gradient(0), 3, 1e-6));
}

BOOST_AUTO_TEST_CASE(a_large_last_bucket_leaves_early_too, *overlapping) {
  Replica model(world(), {parameter("large", f32, {3 << 19})});
  const Launches launches;
  Tensors(world(), model).backward(2);
  BOOST_TEST(launches.early() == 2);
  model.finish();
  BOOST_TEST(launches.all() == 2);
}

BOOST_AUTO_TEST_CASE(loss_and_weight_keep_all_their_bits_beside_an_f32_bucket) {
  Replica model = layered_model({.result = Reduction::sum});
  constexpr double infinity = std::numeric_limits<double>::infinity();
  // Their multiples by small whole numbers, and the sums of those, are exact.
  for (const double unit : {1 + 0x1p-45, -0x1.00000000007p1000, 0x1p-1074, 0x1.8p-30, 0.0}) {
    for (const double loss : {-unit, infinity}) {
      model.begin({.weight = unit * (rank() + 1)});
      model.add_loss(loss * (rank() + 1));
      model.finish();
      BOOST_TEST(model.weight() == unit * rank_total());
      BOOST_TEST(model.loss() == loss * rank_total());
      model.clear();
    }
  }
}

BOOST_AUTO_TEST_CASE(without_overlap_all_leave_in_finish) {
  Replica model = layered_model({.overlap = false});
  const Launches launches;
  Tensors(world(), model).backward(2);
  model.finish();
  BOOST_TEST(launches.early() == 0);
  BOOST_TEST(every_layer_is(model, 2));
}

BOOST_AUTO_TEST_CASE(gradients_are_the_buckets_themselves) {
  const std::int64_t before = held(world()) - held(world(), "transport");
  Replica model = layered_model();
  Tensors(world(), model).backward(1);
  model.finish();
  const std::int64_t one_copy = 4 * layers * layer_count;
  BOOST_TEST((held(world()) - held(world(), "transport") - before) / one_copy == 2);
}

BOOST_AUTO_TEST_CASE(a_gradient_may_be_written_on_another_stream) {
  const auto own = make_stream(world());
  const auto other = make_stream(world());
  Replica model = layered_model({.stream = own.get()});
  BOOST_TEST(model.stream() == own.get());
  model.begin();
  for (TensorId id = 0; id < layers; ++id) {
    store(world(), model.gradient(id), f32, filled(layer_count, 5), other.get());
    model.ready(id, other.get());
  }
  model.finish();
  BOOST_TEST(every_layer_is(model, 5));
}

BOOST_AUTO_TEST_CASE(a_thread_that_may_not_call_mpi_can_make_ready_but_not_finish) {
  Replica model = layered_model();
  const Launches launches;
  model.begin();
  const auto backward_and_finish = [&] {
    for (TensorId id = layers - 1; id >= 0; --id) Tensors(world(), model).supply(id, 4);
    model.finish();
  };
  CHECK_ERROR(std::async(std::launch::async, backward_and_finish).get(), invalid_state, "thread");
  if (world().transport() != TransportKind::nccl) BOOST_TEST(launches.early() == 0);
  model.finish();
  BOOST_TEST(every_layer_is(model, 4));
}

BOOST_AUTO_TEST_CASE(gradients_may_be_parts_of_one_array_with_gaps_that_differ_by_rank) {
  // On the last rank, one element that is not the library's lies between "b" and "c".
  const std::int64_t gap = is_last_rank() ? 1 : 0;
  for (const Compression compress : {Compression::none, Compression::bf16}) {
    const Array flat(world(), f32, filled(40'020 + gap, 9));
    Replica model(
        world(),
        {parameter("a", f32, {40'001}).gradient_at(flat.data()),
         parameter("b", f32, {7}).gradient_at(flat.data(40'001)),
         parameter("c", f32, {5}).gradient_at(flat.data(40'008 + gap)), parameter("own", f32, {3}),
         parameter("d", f32, {7}).gradient_at(flat.data(40'013 + gap))},
        {.result = Reduction::sum, .compress = compress, .bucket_bytes = 100'000});
    Tensors(world(), model).backward(rank() + 1);
    model.finish();
    BOOST_TEST(equal(flat.numbers(), tabulate(flat.count(), [&](std::int64_t i) {
                       return gap == 1 && i == 40'008 ? 9 : rank_total();
                     })));
  }
}

BOOST_AUTO_TEST_CASE(two_replicas_on_one_team_take_turns) {
  Replica generator = layered_model();
  Replica critic = layered_model();
  for (int turn = 1; turn <= 4; ++turn) {
    Replica& model = turn % 2 == 0 ? generator : critic;
    Tensors(world(), model).backward(turn);
    model.finish();
    BOOST_TEST(every_layer_is(model, turn));
    model.clear();
  }
}

BOOST_AUTO_TEST_CASE(two_replicas_may_share_a_backward_pass_that_some_ranks_sit_out) {
  Replica encoder = layered_model();
  Replica decoder = layered_model();
  for (const bool decoder_first : {true, false}) {
    if (rank() % 3 != 1) {
      encoder.begin();
      decoder.begin();
      for (TensorId id = layers - 1; id >= 0; --id) Tensors(world(), decoder).supply(id, 7);
      for (TensorId id = layers - 1; id >= 0; --id) Tensors(world(), encoder).supply(id, 3);
    }
    (decoder_first ? decoder : encoder).finish();
    (decoder_first ? encoder : decoder).finish();
    BOOST_TEST(every_layer_is(encoder, 3));
    BOOST_TEST(every_layer_is(decoder, 7));
    encoder.clear();
    decoder.clear();
  }
}

BOOST_AUTO_TEST_CASE(a_rank_may_have_a_grain_for_only_the_later_of_two_replicas) {
  Replica first = layered_model({.result = Reduction::sum});
  Replica second = layered_model({.result = Reduction::sum});
  for (int round = 0; round < 3; ++round) {
    if (!is_last_rank()) first.begin();
    second.begin();
    for (TensorId id = layers - 1; id >= 0; --id) {
      Tensors(world(), second).supply(id, 7);
      if (!is_last_rank()) Tensors(world(), first).supply(id, 3);
    }
    first.finish();
    second.finish();
    BOOST_TEST(every_layer_is(first, 3 * (size() - 1)));
    BOOST_TEST(every_layer_is(second, 7 * size()));
    first.clear();
    second.clear();
  }
}

BOOST_AUTO_TEST_CASE(replicas_that_take_turns_start_early_once_their_order_is_known, *overlapping) {
  Replica generator = layered_model();
  Replica critic = layered_model();
  for (int turn = 0; turn < 6; ++turn) {
    Replica& model = turn % 2 == 0 ? generator : critic;
    const Launches launches;
    Tensors(world(), model).backward(1);
    BOOST_TEST(launches.early() == (turn < 3 ? 0 : layers - 1));
    model.finish();
    model.clear();
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
