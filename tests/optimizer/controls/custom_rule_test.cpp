#include <numeric>

#include "optimizer/controls/toy.hpp"

namespace lockstep::test {
namespace {

/// A rule that needs the whole tensor: it moves along the momentum, reversed and divided by the
/// number of the step.
void reverse(Numbers& values, Numbers& momentum, const Numbers& gradient, double lr, double step) {
  for (std::size_t i = 0; i < values.size(); ++i) momentum[i] = (momentum[i] / 2) + gradient[i];
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] -= lr / step * momentum[values.size() - 1 - i];
}

/// `calls` counts this rank's updates of each tensor.
CustomRule reversing_rule(Toy& toy, Numbers& calls) {
  const auto update = [&](const std::vector<OwnedTensor>& tensors) {
    for (const OwnedTensor& tensor : tensors) {
      const auto read = [&](void* array) {
        return load(toy.team, array, tensor.type, toy.size_of(tensor.id));
      };
      Numbers values = read(tensor.values), momentum = read(tensor.slots[1]);
      reverse(values, momentum, read(tensor.gradient), tensor.lr, static_cast<double>(tensor.step));
      store(toy.team, tensor.values, tensor.type, values);
      store(toy.team, tensor.slots[1], tensor.type, momentum);
      ++calls[tensor.id];
    }
  };
  return {.update = update, .slots = {"spare", "momentum"}, .lr = 0.5};
}

/// The values and their average after three steps, the first at half the rate.
std::pair<Numbers, Numbers> expected_after_three_steps(std::int64_t count) {
  Numbers values = filled(count, 1), momentum = filled(count, 0), average = values;
  for (int step = 0; step < 3; ++step) {
    const Numbers gradient = tabulate(count, [&](auto i) { return toy_gradient(step, i); });
    reverse(values, momentum, gradient, step == 0 ? 0.25 : 0.5, step + 1);
    average = tabulate(count, [&](auto i) { return (average[i] + values[i]) / 2; });
  }
  return {values, average};
}

BOOST_AUTO_TEST_SUITE(custom_rule)

BOOST_AUTO_TEST_CASE(it_gets_whole_tensors_and_resumes_on_other_ranks) {
  const auto leg = [](Team& team, Sharding shard, int step, const std::string& folder) {
    Toy toy(team, {.loss_scale = 8});
    Numbers calls = filled(Toy::count, 0);
    Optimizer optimizer(toy.model, {{reversing_rule(toy, calls)}, {SGD{.lr = 1}, {Toy::tiny}}},
                        {.shard = shard, .ema = 0.5});
    optimizer.set_schedule(Constant{.warmup = 2});
    Checkpoints checkpoints(team, folder);
    checkpoints.track(toy.model, optimizer);
    checkpoints.restore();
    toy.backward(step, NAN);
    optimizer.step();
    toy.backward(step);
    optimizer.step();
    checkpoints.save(step);
    toy.model.check_identical();
    team.allreduce(calls.data(), Toy::count);
    const double updaters = optimizer.sharded() ? 1 : team.size();
    BOOST_TEST(equal(calls, {updaters, updaters, 0}));
    if (step < 2) return;

    BOOST_TEST(toy.tensors.values(Toy::tiny)[0] == 1 + 0.5 + 0.375 - 0.25);
    for (const TensorId id : {Toy::wide, Toy::narrow}) {
      const auto [values, average] = expected_after_three_steps(toy.size_of(id));
      BOOST_TEST(near(toy.masters(optimizer, id), values, tolerance_of(id)));
      BOOST_TEST(near(toy.tensors.values(id), values, 0x1p-7));
      optimizer.use_average();
      BOOST_TEST(near(toy.tensors.values(id), average, id == Toy::wide ? 1e-13 : 0x1p-7));
      optimizer.use_average(false);
    }
  };
  Team alone(MPI_COMM_SELF);
  for (const Sharding shard : {Sharding::off, Sharding::automatic}) {
    const std::string folder = scratch() / std::to_string(static_cast<int>(shard));
    leg(world(), shard, 0, folder);
    if (rank() == 0) leg(alone, shard, 1, folder);
    world().barrier();
    leg(world(), shard, 2, folder);
  }
}

BOOST_AUTO_TEST_CASE(it_gets_clipped_gradients_of_the_tensors_that_have_one) {
  Replica model(world(), {parameter("used", f32, {4}), parameter("unused", f32, {4})});
  const Tensors tensors(world(), model);
  const auto copy_gradient = [&](const std::vector<OwnedTensor>& owned) {
    for (const OwnedTensor& tensor : owned) {
      BOOST_TEST(tensor.id == 0);
      BOOST_TEST(tensor.weight_decay == 0.25);
      world().copy(tensor.values, tensor.gradient, 16);
    }
  };
  Optimizer optimizer(model, CustomRule{copy_gradient}, {.clip = 1});
  optimizer.set_weight_decay(0.25);
  for (const bool finishes : {false, true}) {
    model.begin();
    tensors.supply(0, finishes ? -3 : 3);
    if (finishes) model.finish();
    optimizer.step();
    BOOST_TEST(all_are(tensors.values(0), finishes ? -0.5 : 0.5, 1e-6));
    BOOST_TEST(all_are(tensors.gradient(0), 0));
  }
}

BOOST_AUTO_TEST_CASE(the_ranks_are_balanced_by_its_costs) {
  // One dear tensor for each rank but one, and as much again in cheap ones.
  std::vector<Tensor> listed;
  listed.reserve(size() + 3);
  for (int i = 0; i < size() + 3; ++i) listed.push_back(parameter(std::to_string(i), f32, {1 + i}));
  Replica model(world(), listed);
  const auto cost = [](TensorId id) { return id < size() - 1 ? 4.0 : 1.0; };
  double work = 0;
  const auto tally = [&](const std::vector<OwnedTensor>& owned) {
    for (const OwnedTensor& tensor : owned) work += cost(tensor.id);
  };
  Optimizer optimizer(model, CustomRule{.update = tally, .cost = cost});
  Tensors(world(), model).backward(1);
  optimizer.step();
  BOOST_TEST(work == 4);
}

BOOST_AUTO_TEST_CASE(what_it_throws_on_one_rank_reaches_all) {
  Team team = split_world(0, {.timeout = 30});
  Toy toy(team);
  const auto update = [](const std::vector<OwnedTensor>& owned) {
    if (owned.front().id == Toy::wide) throw Error(ErrorCode::io, "no luck");
  };
  Optimizer optimizer(toy.model, CustomRule{update});
  toy.backward(0);
  BOOST_CHECK_EXCEPTION((optimizer.step(), team.wait()), Error, [](const Error& error) {
    return bool(mentions(error.what(), {"no luck"}));
  });
}

BOOST_AUTO_TEST_CASE(bad_rules_are_refused_on_every_rank) {
  Toy toy;
  const auto make = [&](const CustomRule& wrong) {
    const auto nothing = [](const std::vector<OwnedTensor>& /*owned*/) {};
    CustomRule rule = is_last_rank() ? wrong : CustomRule{};
    rule.update = nothing;
    const Optimizer optimizer(toy.model, rule, {.shard = Sharding::on});
  };
  CHECK_ERROR(Optimizer(toy.model, CustomRule{}), invalid_argument, "update function");
  CHECK_ERROR(make({.slots = {"a/b"}}), invalid_argument, "letters, digits");
  CHECK_ERROR(make({.slots = {"ema"}}), invalid_argument, "another name");
  CHECK_ERROR(make({.slots = {"m", "m"}}), invalid_argument, "twice");
  CHECK_ERROR(make({.cost = [](TensorId) { return -1.0; }}), invalid_argument, "cost of \"wide\"");
  if (size() > 1) {
    CHECK_ERROR(make({.slots = {"m"}}), mismatch, "with the slots m");
    CHECK_ERROR(make({.cost = [](TensorId) { return 1.0; }}), mismatch, "cost of \"wide\"");
  }
  Replica sparse(world(), {table("rows", f32, {3, 1}, 1)});
  CHECK_ERROR(Optimizer(sparse, CustomRule{[](const auto&) {}}), unsupported, "\"rows\"");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
