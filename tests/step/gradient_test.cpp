// Gradients that are handed over, grains that add up in place, and passes on several threads.
#include <sys/resource.h>

#include <lockstep/optimizer.hpp>

#include <cmath>
#include <limits>

#include "support/checks.hpp"
#include "support/dice.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"
#include "team/cores.hpp"
#include "team/variable.hpp"

namespace lockstep::test {
namespace {

constexpr ReplicaOptions means_in_place{.grain = Reduction::mean,
                                        .accumulation = Accumulation::in_place};

Numbers noise(DType type, std::int64_t count, auto... keys) {
  Dice dice(keys...);
  return tabulate(count, [&](std::int64_t /*i*/) { return round_to(type, dice.uniform(-1, 1)); });
}

cpu_set_t cores(int first, int end) {
  cpu_set_t set{};
  for (int core = first; core < end; ++core) CPU_SET(core, &set);
  return set;
}

BOOST_AUTO_TEST_SUITE(hand_over)

BOOST_AUTO_TEST_CASE(finish_leaves_the_mean_in_the_gradient_and_the_next_step_starts_from_zero) {
  for (const DType type : {f32, bf16, f64}) {
    Replica model(world(), {parameter("w", type, {40'001})}, {.grain = Reduction::mean});
    const Tensors tensors(world(), model);
    const Array given(world(), type, filled(40'001, 1.5));
    model.begin({.weight = 3});
    model.hand_over(0, given.data());
    model.finish();
    BOOST_TEST(all_are(tensors.gradient(0), 1.5, 1e-6));
    BOOST_TEST(model.used(0));
    model.clear();
    tensors.backward(2);
    model.finish();
    BOOST_TEST(all_are(tensors.gradient(0), 2, 1e-6));
  }
}

BOOST_AUTO_TEST_CASE(a_gradient_from_another_stream_is_awaited) {
  Replica model(world(), {parameter("w", f32, {100'000})});
  const auto stream = make_stream(world());
  const Array given(world(), f32, filled(100'000, 0));
  model.begin();
  store(world(), given.data(), f32, filled(100'000, 4), stream.get());
  model.hand_over(0, given.data(), stream.get());
  model.finish();
  BOOST_TEST(all_are(Tensors(world(), model).gradient(0), 4, 1e-6));
}

BOOST_AUTO_TEST_CASE(mistakes_are_refused_and_change_nothing) {
  Replica model(world(),
                {parameter("w", f32, {4}), buffer("b", f32, {4}), table("t", f32, {4, 1}, 1)});
  const Array given(world(), f32, filled(5, 1));
  CHECK_ERROR(model.hand_over(0, given.data()), invalid_state, "hand_over came outside a grain");
  model.begin();
  CHECK_ERROR(model.hand_over(0, nullptr), invalid_argument, "hand_over");
  CHECK_ERROR(model.hand_over(0, static_cast<char*>(given.data()) + 1), invalid_argument,
              "aligned");
  CHECK_ERROR(model.hand_over(1, given.data()), invalid_argument, "not trained");
  CHECK_ERROR(model.hand_over(2, given.data()), invalid_argument, "add_rows");
  if (on_gpu()) {
    std::array<float, 4> on_host{};
    CHECK_ERROR(model.hand_over(0, on_host.data()), invalid_argument, "hand_over");
  }
  model.hand_over(0, given.data());
  const Array again(world(), f32, filled(4, 9));
  CHECK_ERROR(model.hand_over(0, again.data()), invalid_state, "made ready 2 times");
  model.finish();
  BOOST_TEST(all_are(Tensors(world(), model).gradient(0), 1, 1e-6));
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_AUTO_TEST_SUITE(accumulation)

BOOST_AUTO_TEST_CASE(in_place_loses_the_small_grains_that_exact_keeps) {
  const auto total = [](Accumulation accumulation) {
    Replica model(world(), {parameter("w", bf16, {1})},
                  {.result = Reduction::sum, .accumulation = accumulation});
    const Tensors tensors(world(), model);
    for (int grain = 0; grain <= 8 && rank() == 0; ++grain)
      tensors.backward(grain == 0 ? 256 : 1, {.last = grain == 8});
    model.finish();
    return tensors.gradient(0)[0];
  };
  BOOST_TEST(total(Accumulation::exact) == 264);
  BOOST_TEST(total(Accumulation::in_place) == 256);
}

/// One step of SGD from zero, on grains that each rank adds or hands over as the dice fall.
Verdict steps_by_the_weighted_mean(std::uint64_t seed) {
  Dice dice(seed);
  const std::int64_t count = dice.pick({3, 16'385, 70'001});
  const DType type = dice.pick({bf16, f16, f32});
  const ReplicaOptions options{.grain = dice.pick({Reduction::sum, Reduction::mean}),
                               .compress = dice.chance(0.3) ? Compression::bf16 : Compression::none,
                               .bucket_bytes = dice.pick({0, 40'000}),
                               .loss_scale = 1,
                               .accumulation = Accumulation::in_place};
  Replica model(world(), {parameter("w", type, {count}), parameter("b", f32, {5})}, options);
  Optimizer optimizer(model, SGD{.lr = 1}, {.shard = dice.pick({Sharding::off, Sharding::on})});
  const Tensors tensors(world(), model);
  const bool finishes = dice.chance(0.3);
  Numbers expected = filled(count, 0);
  for (int step = 0; step < 2; ++step) {
    Numbers sum = filled(count, 0);
    double total_weight = 0;
    std::vector<Array> lent;
    for (int owner = 0; owner < size(); ++owner) {
      const int grains = dice.between(owner == 0 ? 1 : 0, 3);
      for (int grain = 0; grain < grains; ++grain) {
        const double weight = dice.pick({1, 2, 3});
        const bool hands_over = dice.chance(0.5);
        const Numbers gradient = noise(type, count, seed, step, owner, grain);
        for (std::size_t i = 0; i < sum.size(); ++i)
          sum[i] += gradient[i] * (options.grain == Reduction::mean ? weight : 1);
        total_weight += weight;
        if (owner != rank()) continue;
        model.begin({.weight = weight, .last = grain + 1 == grains});
        tensors.supply(1, 1);
        if (hands_over) {
          model.hand_over(0, lent.emplace_back(world(), type, gradient).data());
        } else {
          tensors.add(0, gradient);
          model.ready(0);
        }
      }
    }
    if (finishes) model.finish();
    optimizer.step();
    std::ignore = model.loss();  // Waits, so that what was lent may go.
    for (std::size_t i = 0; i < sum.size(); ++i) expected[i] -= sum[i] / total_weight;
  }
  model.check_identical();
  const bool has_bf16 = type == bf16 || options.compress == Compression::bf16;
  return near(tensors.values(0), expected, 4 * epsilon_of(has_bf16 ? bf16 : type) + 1e-6);
}

BOOST_AUTO_TEST_CASE(random_steps_in_place_are_right_within_the_gradients_precision) {
  for (std::uint64_t seed = 0; seed < 24; ++seed) {
    BOOST_TEST_INFO("seed " << seed);
    BOOST_TEST(steps_by_the_weighted_mean(seed));
  }
}

BOOST_AUTO_TEST_CASE(means_in_place_refuse_weights_that_they_cannot_apply) {
  Replica model(world(), {parameter("w", bf16, {3})}, means_in_place);
  const Tensors tensors(world(), model);
  tensors.backward(std::numeric_limits<double>::quiet_NaN(), {.weight = 0, .last = false});
  model.begin({.weight = 7, .last = false});
  model.set_weight(1);
  tensors.supply(0, 8);
  CHECK_ERROR(model.begin({.weight = 0}), unsupported, "weight 0");
  model.begin({.weight = 1});
  CHECK_ERROR(model.set_weight(2), unsupported, "Give it to begin");
  tensors.supply(0, 4);
  model.finish();
  BOOST_TEST(all_are(tensors.gradient(0), 6, 0.05));
}

BOOST_AUTO_TEST_CASE(earlier_weights_that_cancel_still_fix_the_current_one) {
  Replica model(world(), {parameter("w", f32, {1})}, means_in_place);
  const Tensors tensors(world(), model);
  tensors.backward(5, {.weight = 1, .last = false});
  tensors.backward(1, {.weight = -1, .last = false});
  model.begin({.weight = 1});
  CHECK_ERROR(model.set_weight(4), unsupported, "Give it to begin");
  model.finish();
  BOOST_TEST(all_are(tensors.gradient(0), 4, 1e-6));
}

BOOST_AUTO_TEST_CASE(a_change_of_sharding_after_several_grains_keeps_shared_memory_in_use) {
  Replica model(world(), {parameter("w", bf16, {50'000})});
  const bool in_shared_memory = model.reduce_method() == ReduceMethod::shared_memory;
  const Tensors tensors(world(), model);
  for (int step = 1; const Sharding shard : {Sharding::off, Sharding::on, Sharding::off}) {
    Optimizer optimizer(model, SGD{.lr = 1}, {.shard = shard});
    tensors.backward(1, {.last = false});
    tensors.backward(3);
    optimizer.step();
    BOOST_TEST(all_are(tensors.values(0), -2.0 * step++));
    BOOST_TEST((model.reduce_method() == ReduceMethod::shared_memory) == in_shared_memory);
  }
}

BOOST_AUTO_TEST_CASE(partial_sums_that_do_not_fit_shared_memory_go_by_messages) {
  Replica model(world(), {parameter("w", f32, {500'000})}, {.grain = Reduction::mean});
  if (model.reduce_method() != ReduceMethod::shared_memory)
    return skip("needs ranks that share memory");
  Optimizer optimizer(model, SGD{.lr = 1});
  const Tensors tensors(world(), model);
  // A segment counts as a file.
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1 << 20, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  for (int step = 1; step <= 2; ++step) {
    tensors.backward(1, {.weight = 3, .last = false});
    tensors.backward(5);
    optimizer.step();
    BOOST_TEST(all_are(tensors.values(0), -2.0 * step, 1e-5));
  }
  setrlimit(RLIMIT_FSIZE, &usual);
  BOOST_CHECK(model.reduce_method() == ReduceMethod::partitioned);
}

BOOST_AUTO_TEST_CASE(reproducible_overrides_in_place) {
  ReplicaOptions options{.accumulation = Accumulation::in_place};
  options.result = Reduction::sum;
  options.reproducible = true;
  Replica model(world(), {parameter("w", bf16, {1})}, options);
  const Tensors tensors(world(), model);
  for (int grain = 0; grain <= 8 && rank() == 0; ++grain)
    tensors.backward(grain == 0 ? 256 : 1, {.index = grain, .last = grain == 8});
  model.finish();
  BOOST_TEST(tensors.gradient(0)[0] == 264);
}

BOOST_AUTO_TEST_CASE(an_optimizer_made_after_finish_updates_by_that_gradient) {
  Replica model(world(), {parameter("w", bf16, {50'000})});
  const Tensors tensors(world(), model);
  for (int step = 1; const Sharding shard : {Sharding::on, Sharding::off, Sharding::on}) {
    tensors.backward(2);
    model.finish();
    Optimizer(model, SGD{.lr = 1}, {.shard = shard}).step();
    BOOST_TEST(all_are(tensors.values(0), -2.0 * step++));
    BOOST_TEST(all_are(tensors.gradient(0), 0));
  }
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_AUTO_TEST_SUITE(host_threads)

BOOST_AUTO_TEST_CASE(cores_are_divided_among_the_ranks_that_are_bound_to_them) {
  const auto share = [](const std::vector<cpu_set_t>& node) {
    return detail::share_of_cores(node[0], node);
  };
  BOOST_TEST(share({cores(0, 8), cores(8, 16)}) == 8);
  BOOST_TEST(share({cores(0, 16), cores(0, 16), cores(0, 16)}) == 5);
  BOOST_TEST(share({cores(0, 6), cores(0, 6), cores(0, 6), cores(6, 12)}) == 2);
  BOOST_TEST(share({cores(0, 8), cores(4, 8)}) == 6);
  BOOST_TEST(share({cores(0, 1), cores(0, 1)}) == 1);
}

BOOST_AUTO_TEST_CASE(variables_set_the_number) {
  if (on_gpu()) return skip("is for CPU ranks");
  const ScopedVariable openmp("OMP_NUM_THREADS", "3,2");
  BOOST_TEST(Team(MPI_COMM_WORLD).threads() == 3);
  const ScopedVariable own("LOCKSTEP_THREADS", "2");
  BOOST_TEST(Team(MPI_COMM_WORLD).threads() == 2);
}

BOOST_AUTO_TEST_CASE(the_bits_are_the_same_on_any_number) {
  if (on_gpu()) return skip("is for CPU ranks");
  // Enough blocks for every rank to wake a helper.
  const std::int64_t count = std::int64_t{33} * 16'384 * size();
  const Array given(world(), bf16, noise(bf16, count, rank()));
  const auto train = [&](const char* threads) {
    const ScopedVariable variable("LOCKSTEP_THREADS", threads);
    Team team(MPI_COMM_WORLD);
    Replica model(team, {parameter("w", bf16, {count})}, {.grain = Reduction::mean});
    Optimizer optimizer(model, SGD{.lr = 1, .momentum = 0.9}, {.clip = 1});
    for (int grain = 0; grain < 2; ++grain) {
      model.begin({.weight = 3.0 + grain, .last = grain == 1});
      model.hand_over(0, given.data());
    }
    optimizer.step();
    Numbers result = Tensors(team, model).values(0);
    result.push_back(model.gradient_norm());
    return result;
  };
  const Numbers alone = train("1");
  BOOST_TEST(alone.back() > 1);
  BOOST_TEST(equal(train("3"), alone));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
