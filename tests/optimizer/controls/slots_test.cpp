// Reading and writing an optimizer's state.
#include "optimizer/controls/toy.hpp"

namespace lockstep::test {
namespace {

BOOST_AUTO_TEST_SUITE(slots)

BOOST_AUTO_TEST_CASE(a_run_moves_to_another_optimizer_through_its_slots) {
  const auto make = [](Toy& toy, Sharding shard) {
    Optimizer optimizer(toy.model, Adam{.lr = 0.1, .amsgrad = true}, {.shard = shard, .ema = 0.5});
    optimizer.set_schedule(Cosine{.total = 5});
    return optimizer;
  };
  for (const Sharding shard : both_shardings) {
    Toy first, second;
    Optimizer from = make(first, shard);
    Optimizer to = make(second, shard == Sharding::on ? Sharding::off : Sharding::on);
    for (const int step : {0, 1}) first.backward(step), from.step();

    const std::vector<std::string> names = {"master",     "step",           "exp_avg",
                                            "exp_avg_sq", "max_exp_avg_sq", "ema"};
    BOOST_TEST(from.slots(Toy::narrow) == names);
    for (TensorId id = 0; id < Toy::count; ++id) {
      if (id != Toy::narrow) second.tensors.set_values(id, first.tensors.values(id));
      for (const std::string& slot : from.slots(id)) {
        if (slot != "step") second.write(to, id, slot.c_str(), first.read(from, id, slot.c_str()));
      }
      std::int64_t step = 0;
      from.read_slot(id, "step", &step, 1);
      to.write_slot(id, "step", &step, 1);
    }
    to.set_steps(from.steps());
    BOOST_TEST(equal(second.tensors.values(Toy::narrow), first.tensors.values(Toy::narrow)));

    first.backward(2), from.step();
    second.backward(2), to.step();
    for (TensorId id = 0; id < Toy::count; ++id) {
      BOOST_TEST(equal(second.masters(to, id), first.masters(from, id)));
      BOOST_TEST(equal(second.read(to, id, "ema"), first.read(from, id, "ema")));
    }
    std::ignore = second.model.loss();
    BOOST_TEST(second.model.latest().step == 3);
  }
}

BOOST_AUTO_TEST_CASE(a_large_slot_is_read_in_stretches_by_the_ranks_that_want_it) {
  constexpr std::int64_t count = (1 << 20) + 20'000;
  Replica model(world(), {parameter("w", f32, {count})});
  Optimizer optimizer(model, SGD{.momentum = 0.5}, {.shard = Sharding::on});
  std::vector<float> given(count), read(count);
  for (std::int64_t i = 0; i < count; ++i) given[i] = static_cast<float>(i - 1000);
  optimizer.write_slot(0, "momentum", given.data(), count);
  optimizer.read_slot(0, "momentum", is_last_rank() ? read.data() : nullptr, count);
  BOOST_TEST((read == given) == is_last_rank());
}

BOOST_AUTO_TEST_CASE(what_is_wrong_on_one_rank_is_refused_on_all_and_changes_nothing) {
  Toy toy;
  Optimizer optimizer(toy.model, Adam{}, {.shard = Sharding::on});
  const auto write = [&](const char* slot, const Numbers& wrong) {
    toy.write(optimizer, Toy::tiny, is_last_rank() ? slot : "exp_avg_sq",
              is_last_rank() ? wrong : Numbers{1, 2, 3});
  };
  CHECK_ERROR(write("momentum", {1, 2, 3}), invalid_argument, "It has step, exp_avg, exp_avg_sq.");
  CHECK_ERROR(write("exp_avg_sq", {1, 2}), invalid_argument, "is f32[3], but the array for it");
  CHECK_ERROR(write("exp_avg_sq", {1, 2, -3}), invalid_argument, "cannot hold -3");
  CHECK_ERROR(write("exp_avg_sq", {1, NAN, 3}), invalid_argument, "element 1");
  CHECK_ERROR(optimizer.write_slot(0, "step", static_cast<const std::int64_t*>(nullptr), 1),
              invalid_argument, "null");
  CHECK_ERROR(optimizer.set_steps(-1), invalid_argument, "negative");
  if (size() > 1) {
    CHECK_ERROR(write("exp_avg_sq", {1, 2, 4}), mismatch, "the same whole array");
    CHECK_ERROR(write("exp_avg", {1, 2, 3}), mismatch, "the same slot");
  }
  BOOST_TEST(all_are(toy.read(optimizer, Toy::tiny, "exp_avg_sq"), 0));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
