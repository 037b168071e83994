// Steps in an unusual floating-point environment, and with very many tables or groups.
#include <cfenv>
#include <cmath>
#include <lockstep/optimizer.hpp>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "support/checks.hpp"
#include "support/dice.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

/// Gives `in_library` the arithmetic that `change` sets up, and leaves the test's own as it was.
void under(const std::function<void()>& change, const std::function<void()>& in_library) {
  std::fenv_t before;
  std::fegetenv(&before);
  change();
  in_library();
  std::fesetenv(&before);
}

void round_up_and_flush() {
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040U);  // Flush to zero, and take subnormal inputs as zero.
#endif
}

/// The values and the loss after a few steps, in which only the last rank has the changed
/// arithmetic.
Numbers train(const ReplicaOptions& options, const std::function<void()>& change) {
  Replica model(world(), {parameter("w", f32, {20'000}), parameter("tiny", f32, {100})}, options);
  Optimizer optimizer(model, {{Adam{.lr = 0.1}, {0}}, {SGD{.lr = 0.3}}});
  const Tensors tensors(world(), model);
  const auto in_library = [&](const std::function<void()>& calls) {
    is_last_rank() ? under(change, calls) : calls();
  };
  for (int step = 0; step < 3; ++step) {
    Dice dice(step, rank());
    for (int i = 0; i < 2; ++i) {
      const double weight = i == 0 ? 0.1 : 0.7;
      in_library(
          [&] { model.begin({.index = (2 * rank()) + i, .weight = weight, .last = i == 1}); });
      tensors.add(0, tabulate(20'000, [&](std::int64_t) { return dice.uniform(-1, 1); }));
      tensors.add(1, tabulate(100, [&](std::int64_t) { return dice.uniform(0, 1e-39); }));
      in_library([&] {
        for (const double loss : {0.1, 1e-3, 0.7}) model.add_loss(loss);
        model.ready(1);
        model.ready(0);
      });
    }
    in_library([&] { optimizer.step(); });
  }
  Numbers results = tensors.values(0);
  std::ranges::copy(tensors.values(1), std::back_inserter(results));
  results.push_back(model.loss());
  return results;
}

BOOST_AUTO_TEST_SUITE(limits)

BOOST_AUTO_TEST_CASE(the_callers_rounding_and_flushing_change_no_bit) {
  for (const ReplicaOptions& options :
       {ReplicaOptions{.grain = Reduction::mean, .bucket_bytes = 4096},
        ReplicaOptions{.compress = Compression::fp16}, ReplicaOptions{.reproducible = true}}) {
    const Numbers usual = train(options, [] {});
    if (options.compress == Compression::none)
      BOOST_TEST(std::fpclassify(static_cast<float>(usual[20'000])) == FP_SUBNORMAL);
    BOOST_TEST(equal(train(options, round_up_and_flush), usual));
  }
}

BOOST_AUTO_TEST_CASE(the_callers_rounding_does_not_change_an_average_of_buffers) {
  Replica model(world(), {buffer("mean", f64, {1})});
  Tensors(world(), model).fill_values(0, rank() == 0 ? 1 : 0);
  under(round_up_and_flush, [&] { model.average_buffers(); });
  BOOST_TEST(all_are(Tensors(world(), model).values(0), 1.0 / size()));
}

BOOST_AUTO_TEST_CASE(a_program_with_floating_point_traps_survives_skipped_and_idle_steps) {
  const auto trap = [] {
    std::feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
  };
  for (const Compression compress : {Compression::none, Compression::fp16}) {
    Replica model(world(), {parameter("w", f32, {64}), parameter("h", f16, {64})},
                  {.compress = compress});
    Optimizer optimizer(model, Adam{}, {.clip = 1});
    const Tensors tensors(world(), model);
    for (const double bad : {rank() % 2 == 0 ? HUGE_VAL : -HUGE_VAL, std::nan("")}) {
      model.begin();
      for (const TensorId id : {0, 1}) tensors.add(id, filled(64, bad));
      under(trap, [&] {
        model.add_loss(HUGE_VAL);
        model.add_loss(-HUGE_VAL);
        optimizer.step();
        optimizer.step();
        BOOST_TEST((fegetexcept() & FE_INVALID) != 0);
      });
    }
    BOOST_TEST(model.skipped_steps() == 2);
    BOOST_TEST(all_are(tensors.values(0), 0));
  }
}

BOOST_AUTO_TEST_CASE(tens_of_thousands_of_tables_each_with_a_rate_of_its_own) {
  if (on_gpu() || size() != 3 || world().nodes() > 1) return skip("one launch is enough");
  constexpr int tables = 22'500;
  std::vector<Tensor> list;
  std::vector<Group> groups;
  for (int id = 0; id < tables; ++id) {
    list.push_back(table(std::to_string(id), f32, {10, 4}, 2));
    groups.push_back({SGD{}, {id}});
  }
  Replica model(world(), list);
  Optimizer optimizer(model, groups);
  for (int group = 0; group < tables; ++group) optimizer.set_lr(group, group);
  const Tensors tensors(world(), model);
  model.begin();
  tensors.add_rows(tables - 1, {9}, filled(4, 1));
  optimizer.step();
  BOOST_TEST(tensors.values(tables - 1).back() == 1 - tables, boost::test_tools::tolerance(1e-6));
  BOOST_TEST(all_are(tensors.values(tables - 2), 0));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
