#include "optimizer/controls/toy.hpp"
#include "support/standard_error.hpp"

TEST_LAUNCHES("cpu:1 shm:3 mpi:2 two-hosts:3 cuda:1 nccl:2,3 staged:2");

namespace lockstep::test {
namespace {

constexpr double decay = 0.75;

/// The average of a tensor that starts at 1, after SGD at rate 1 on the given steps' gradients. It
/// begins to average at the step `first`.
Numbers average_after(std::int64_t count, const std::vector<int>& steps, int first = 0) {
  return tabulate(count, [&](std::int64_t i) {
    double value = 1, average = 1;
    for (const int step : steps) {
      if (step == first) average = value;
      value -= step < 0 ? 0 : toy_gradient(step, i);
      average = (decay * average) + ((1 - decay) * value);
    }
    return average;
  });
}

BOOST_AUTO_TEST_SUITE(average)

BOOST_AUTO_TEST_CASE(it_starts_just_before_the_first_update_and_ignores_skipped_steps) {
  for (const Sharding shard : both_shardings) {
    Toy toy;
    toy.tensors.fill_values(Toy::wide, 5);
    Optimizer optimizer(toy.model, SGD{.lr = 1}, {.shard = shard, .ema = decay});
    BOOST_TEST(all_are(toy.read(optimizer, Toy::wide, "ema"), 5));
    toy.backward(0, NAN);
    optimizer.step();
    toy.tensors.fill_values(Toy::wide, 1);
    toy.model.changed();
    for (const int step : {0, 1, 2}) {
      toy.backward(step, 1, step == 1 ? Toy::tiny : Toy::count);
      optimizer.step();
      toy.backward(9);
      optimizer.skip();
    }
    for (const TensorId id : {Toy::wide, Toy::narrow})
      BOOST_TEST(equal(toy.read(optimizer, id, "ema"), average_after(toy.size_of(id), {0, 1, 2})));
    BOOST_TEST(equal(toy.read(optimizer, Toy::tiny, "ema"), average_after(3, {0, -1, 2})));
  }
}

BOOST_AUTO_TEST_CASE(it_covers_tables_and_leaves_a_frozen_tensor_exact) {
  Replica model(world(), {table("rows", f32, {3, 1}, 1), parameter("still", f32, {1})});
  const Tensors tensors(world(), model);
  tensors.fill_values(1, 0.1);
  model.freeze(1);
  Optimizer optimizer(model, SGD{.lr = 1}, {.ema = 0.5});
  for (const double row : {0, 2}) {
    model.begin();
    tensors.add_rows(0, {row}, {-8});
    optimizer.step();
  }
  optimizer.use_average();
  BOOST_TEST(equal(tensors.values(0), {6, 0, 4}));
  BOOST_TEST(equal(tensors.values(1), {0.1F}));
}

BOOST_AUTO_TEST_CASE(it_is_swapped_in_on_every_rank_and_out_again_without_a_trace) {
  for (const Sharding shard : both_shardings) {
    Toy toy;
    Optimizer optimizer(toy.model, Adam{.lr = 0.1}, {.shard = shard, .ema = decay});
    Checkpoints checkpoints(world(), scratch());
    checkpoints.track(toy.model, optimizer);
    for (const int step : {0, 1}) toy.backward(step), optimizer.step();
    const Numbers trained = toy.masters(optimizer, Toy::narrow);
    const Numbers rounded = toy.tensors.values(Toy::narrow);
    const Numbers wide = toy.read(optimizer, Toy::wide, "ema");
    const Numbers narrow = toy.read(optimizer, Toy::narrow, "ema");

    optimizer.use_average();
    optimizer.use_average();
    BOOST_TEST(optimizer.using_average());
    BOOST_TEST(equal(toy.tensors.values(Toy::wide), wide));
    BOOST_TEST(near(toy.tensors.values(Toy::narrow), narrow, 0x1p-8));
    CHECK_ERROR(optimizer.step(), invalid_state, "use_average(false)");
    CHECK_ERROR(checkpoints.save(1), invalid_state, "use_average(false)");
    CHECK_ERROR(checkpoints.restore(), invalid_state, "use_average(false)");
    CHECK_ERROR(load_parameters(world(), toy.model, scratch()), invalid_state,
                "use_average(false)");
    CHECK_ERROR(std::ignore = toy.read(optimizer, 0, "ema"), invalid_state, "use_average(false)");

    optimizer.use_average(false);
    BOOST_TEST(equal(toy.masters(optimizer, Toy::narrow), trained));
    BOOST_TEST(equal(toy.tensors.values(Toy::narrow), rounded));
    BOOST_TEST(equal(toy.read(optimizer, Toy::narrow, "ema"), narrow));
  }
}

BOOST_AUTO_TEST_CASE(it_resumes_on_other_ranks_and_starts_after_a_file_that_lacks_it) {
  const auto leg = [](Team& team, int step, double ema, Sharding shard) {
    Toy toy(team);
    Optimizer optimizer(toy.model, SGD{.lr = 1}, {.shard = shard, .ema = ema});
    Checkpoints checkpoints(team, scratch());
    checkpoints.track(toy.model, optimizer);
    toy.backward(9);
    optimizer.step();  // The restore must undo the start of the average too.
    if (!checkpoints.restore()) {
      for (TensorId id = 0; id < Toy::count; ++id) toy.tensors.fill_values(id, 1);
      toy.model.changed();
    }
    toy.backward(step);
    optimizer.step();
    checkpoints.save(step);
    return ema > 0 ? toy.read(optimizer, Toy::narrow, "ema") : Numbers();
  };
  Team alone(MPI_COMM_SELF);
  leg(world(), 0, 0, Sharding::on);
  leg(world(), 1, decay, Sharding::on);
  if (rank() == 0) leg(alone, 2, decay, Sharding::off);
  world().barrier();
  BOOST_TEST(equal(leg(world(), 3, decay, Sharding::on), average_after(17'000, {0, 1, 2, 3}, 1)));
  const std::string warning = standard_error_of([&] { leg(world(), 4, 0, Sharding::on); });
  if (rank() == 0) BOOST_TEST(mentions(warning, {"ema was saved as 0.75, and goes on as 0"}));
}

BOOST_AUTO_TEST_CASE(it_takes_only_its_own_bytes) {
  Replica model(world(), {parameter("w", bf16, {std::int64_t{16'384} * 6})});
  std::vector<std::int64_t> bytes;
  for (const double ema : {0.0, decay}) {
    const Optimizer optimizer(model, AdamW{}, {.shard = Sharding::on, .ema = ema});
    bytes.push_back(held(world(), "optimizer state"));
  }
  BOOST_TEST(bytes[1] - bytes[0] == 4 * model.tensor(0).count() / size());
}

BOOST_AUTO_TEST_CASE(bad_decays_are_refused_on_every_rank) {
  Toy toy;
  for (const double ema : {-0.1, 1.0, double{NAN}}) {
    CHECK_ERROR(Optimizer(toy.model, SGD{}, {.ema = is_last_rank() ? ema : 0.5}), invalid_argument,
                "ema must be in [0, 1)");
  }
  if (size() > 1)
    CHECK_ERROR(Optimizer(toy.model, SGD{}, {.ema = rank() / 8.0}), mismatch, "option ema");
  CHECK_ERROR(Optimizer(toy.model, SGD{}).use_average(), invalid_state, "keeps no average");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
