// The dense reduction as a caller without an optimizer sees it, against sums worked out by hand.
#include <cmath>

#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

BOOST_AUTO_TEST_SUITE(reduction)

BOOST_AUTO_TEST_CASE(weights_gradients_and_losses_by_samples) {
  using enum Reduction;
  // Rank r has r grains, so rank 0 has none unless it is alone. Grain g has g + 1 samples, each
  // with a gradient and a loss of g + 2.
  const int first = rank() * (rank() - 1) / 2;
  const int mine = size() == 1 ? 3 : rank();
  const int grains = size() == 1 ? 3 : size() * (size() - 1) / 2;
  double samples = 0;
  double total = 0;
  for (int g = 0; g < grains; ++g) {
    samples += g + 1;
    total += (g + 1) * (g + 2);
  }

  for (const auto& [grain, result] :
       {std::pair{sum, mean}, {mean, mean}, {sum, sum}, {mean, sum}}) {
    Replica model(world(), {parameter("a", f32, {100}), parameter("b", f64, {3, 7})},
                  {.grain = grain, .result = result});
    const Tensors tensors(world(), model);
    for (int g = first; g < first + mine; ++g) {
      const double supplied = grain == sum ? (g + 1) * (g + 2) : g + 2;
      tensors.backward(supplied, {.index = g, .weight = g + 1.0, .last = g + 1 == first + mine});
      model.add_loss(supplied);
    }
    model.finish();
    const double expected = result == mean ? total / samples : total;
    BOOST_TEST(all_are(tensors.gradient(0), expected, 1e-6 * expected));
    BOOST_TEST(all_are(tensors.gradient(1), expected, 1e-14 * expected));
    BOOST_TEST(all_are({model.loss()}, expected, 1e-14 * expected));
    BOOST_TEST(all_are({model.gradient_norm()}, 11 * expected, 1e-5 * expected));
    BOOST_TEST(model.weight() == samples);
  }
}

BOOST_AUTO_TEST_CASE(a_weight_may_come_late_and_be_any_real_number) {
  Replica model(world(), {parameter("w", f64, {5})}, {.grain = Reduction::mean});
  const Tensors tensors(world(), model);
  for (int g = 0; const double weight : {-0.5, 0.0, 2.5}) {
    model.begin({.index = 3 * rank() + g, .weight = 99, .last = g == 2});
    tensors.add(0, filled(5, ++g));
    model.set_weight(weight);
    model.ready(0);
  }
  model.finish();
  BOOST_TEST(all_are(tensors.gradient(0), (-0.5 * 1 + 2.5 * 3) / 2, 1e-14));
  BOOST_TEST(model.weight() == 2 * size());
}

BOOST_AUTO_TEST_CASE(a_batch_without_weight_has_a_zero_gradient) {
  Replica model(world(), {parameter("w", f32, {5})});
  const Tensors tensors(world(), model);
  tensors.backward(0, {.index = rank(), .weight = 0});
  model.finish();
  BOOST_TEST(all_are(tensors.gradient(0), 0));
  BOOST_TEST(model.loss() == 0);
  BOOST_TEST(model.nonfinite_tensor() == -1);
  BOOST_TEST(model.idle());
}

BOOST_AUTO_TEST_CASE(kernels_add_their_loss_to_the_slot) {
  Replica model(world(), {parameter("w", f32, {1})}, {.grain = Reduction::mean});
  double* const slot = model.loss_slot();
  for (const int g : {0, 1}) {
    model.begin({.index = 2 * rank() + g, .weight = 1.0 + 2 * g, .last = g == 1});
    store(world(), slot, f64, {load(world(), slot, f64, 1).front() + 4 + 4 * g});
    model.add_loss(0.5);
    model.ready(0);
  }
  model.finish();
  BOOST_TEST(all_are({model.loss()}, (1 * 4.5 + 3 * 8.5) / 4, 1e-14));
}

BOOST_AUTO_TEST_CASE(finish_is_idempotent_and_clear_starts_afresh_at_the_same_addresses) {
  const Array adopted(world(), f32, filled(77, 5));
  Replica model(world(), {parameter("own", f32, {40'000}),
                          parameter("adopted", f32, {77}).gradient_at(adopted.data())});
  const Tensors tensors(world(), model);
  const void* own = model.gradient(0);
  BOOST_TEST(all_are(adopted.numbers(), 0));
  for (int step = 1; step <= 3; ++step) {
    BOOST_TEST(!model.in_grain());
    tensors.backward(step * (rank() + 1));
    BOOST_TEST(model.in_grain());
    model.finish();
    model.finish();
    const double expected = step * rank_total() / size();
    BOOST_TEST(all_are(tensors.gradient(0), expected, 1e-5));
    BOOST_TEST(all_are(adopted.numbers(), expected, 1e-5));
    model.clear();
    BOOST_TEST(all_are(tensors.gradient(0), 0));
    BOOST_TEST(all_are(adopted.numbers(), 0));
  }
  BOOST_TEST(model.gradient(0) == own);
  BOOST_TEST(model.gradient(1) == adopted.data());
}

BOOST_AUTO_TEST_CASE(half_precision_gradients_are_summed_in_fp32) {
  // In bf16, 256 + 1 is 256.
  Replica model(world(), {parameter("grains", bf16, {19}), parameter("ranks", bf16, {19})},
                {.result = Reduction::sum});
  const Tensors tensors(world(), model);
  for (int g = 0; g < 5; ++g) {
    model.begin({.index = 5 * rank() + g, .last = g == 4});
    if (rank() == 0) tensors.supply(0, g == 0 ? 256 : 1);
    if (g == 4) tensors.supply(1, rank() == 0 ? 256 : 1);
  }
  model.finish();
  BOOST_TEST(all_are(tensors.gradient(0), 260));
  BOOST_TEST(all_are(tensors.gradient(1), round_to(bf16, 255 + size())));
}

BOOST_AUTO_TEST_CASE(the_finished_gradient_is_unscaled) {
  Replica model(world(), {parameter("w", f16, {9}).gradient_as(f32), parameter("b", f32, {9})});
  const Tensors tensors(world(), model);
  BOOST_TEST(tensors.loss_scale() == 65536);
  tensors.backward(3e-9);
  model.finish();
  for (const TensorId id : {0, 1}) BOOST_TEST(all_are(tensors.gradient(id), 3e-9, 1e-14));
}

BOOST_AUTO_TEST_CASE(the_norm_neither_overflows_nor_vanishes_in_fp32) {
  Replica model(world(), {parameter("w", f32, {100})});
  for (const double gradient : {1e30, 1e-30}) {
    Tensors(world(), model).backward(gradient);
    model.finish();
    BOOST_TEST(model.nonfinite_tensor() == -1);
    BOOST_TEST(all_are({model.gradient_norm() / gradient}, 10, 1e-4));
    model.clear();
  }
}

BOOST_AUTO_TEST_CASE(a_tensor_is_used_if_any_rank_readied_it_or_added_to_it) {
  Replica model(world(), {parameter("readied", f32, {4}), parameter("added", f32, {4}),
                          parameter("unused", f32, {4})});
  const Tensors tensors(world(), model);
  model.begin();
  if (is_last_rank()) model.ready(0);
  if (rank() == 0) tensors.add(1, filled(4, size()));
  model.finish();
  BOOST_TEST(model.used(0));
  BOOST_TEST(model.used(1));
  BOOST_TEST(!model.used(2));
  BOOST_TEST(all_are(tensors.gradient(1), 1, 1e-6));
}

BOOST_AUTO_TEST_CASE(ranks_that_run_out_of_data_join_until_all_are_done) {
  Replica model(world(), {parameter("w", f32, {3})});
  const Tensors tensors(world(), model);
  for (int step = 0; step <= size(); ++step) {
    if (step <= rank()) tensors.backward(rank() + 1);
    model.finish();
    BOOST_TEST(model.idle() == (step == size()));
    BOOST_TEST(model.weight() == size() - step);
    BOOST_TEST(all_are(tensors.gradient(0), step == size() ? 0 : (step + 1 + size()) / 2.0, 1e-5));
    model.clear();
  }
}

BOOST_AUTO_TEST_CASE(a_model_may_have_nothing_to_reduce) {
  Replica model(world(), {parameter("empty", f32, {0}), buffer("b", i32, {2})});
  Tensors(world(), model).backward(1);
  model.add_loss(2);
  model.finish();
  BOOST_TEST(all_are({model.loss()}, 2, 1e-14));
  BOOST_TEST(model.gradient_norm() == 0);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
