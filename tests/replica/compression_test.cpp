// The range, the accuracy and the saving of 16 bits on the wire.
#include <cmath>

#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"
#include "team/variable.hpp"

namespace lockstep::test {
namespace {

constexpr std::array wires = {std::pair{Compression::bf16, bf16},
                              std::pair{Compression::fp16, f16}};

/// The sum over the ranks of one gradient.
Numbers compressed_sum(Compression compress, DType type, const Numbers& gradient,
                       Team& team = world()) {
  Replica model(team, {parameter("w", type, {std::ssize(gradient)})},
                {.result = Reduction::sum, .compress = compress});
  const Tensors tensors(team, model);
  model.begin();
  tensors.add(0, gradient);
  model.ready(0);
  model.finish();
  return tensors.gradient(0);
}

BOOST_AUTO_TEST_SUITE(compression)

BOOST_AUTO_TEST_CASE(large_gradients_do_not_overflow_nor_small_ones_vanish) {
  for (const auto& [compress, wire] : wires) {
    for (const double gradient : {60'000.0, 1e-7, -3e30, 1e-30}) {
      const double expected = gradient * size();
      BOOST_TEST(all_are(compressed_sum(compress, f32, filled(1000, gradient)), expected,
                         std::abs(expected) * epsilon_of(wire)));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_small_tensor_survives_beside_a_large_one) {
  for (const auto& [compress, wire] : wires) {
    Replica model(world(), {parameter("large", f32, {10}), parameter("small", f32, {10})},
                  {.compress = compress});
    const Tensors tensors(world(), model);
    model.begin();
    tensors.supply(0, 60'000);
    tensors.supply(1, 1e-7);
    model.finish();
    BOOST_TEST(all_are(tensors.gradient(0), 60'000, 60'000 * epsilon_of(wire)));
    BOOST_TEST(all_are(tensors.gradient(1), 1e-7, 0.5e-7));
  }
}

BOOST_AUTO_TEST_CASE(sums_are_in_fp32) {
  if (size() < 3) return skip("needs 3 terms");
  const ScopedVariable fan_in("LOCKSTEP_FAN_IN", "2");
  Team in_stages(MPI_COMM_WORLD);
  for (const auto& [compress, wire] : wires) {
    // Each 1 is lost if it is added to `large` in 16 bits.
    const double large = 2 / epsilon_of(wire);
    const Numbers gradient = tabulate(3000, [&](std::int64_t i) {
      return rank() >= 3 ? 0 : rank() == i % 3 ? large : 1;
    });
    BOOST_TEST(all_are(compressed_sum(compress, f32, gradient), large + 2));
    BOOST_TEST(all_are(compressed_sum(compress, f32, gradient, in_stages), large + 2));
  }
}

BOOST_AUTO_TEST_CASE(f64_gradients_are_left_alone) {
  const double gradient = 1 + 0x1p-40;
  BOOST_TEST(
      all_are(compressed_sum(Compression::bf16, f64, filled(9, gradient)), gradient * size()));
}

BOOST_AUTO_TEST_CASE(an_infinity_is_not_rounded_away) {
  for (const auto& [compress, wire] : wires) {
    Replica model(world(), {parameter("good", f32, {10}), parameter("bad", f32, {10})},
                  {.compress = compress, .error_feedback = true});
    const Tensors tensors(world(), model);
    model.begin();
    tensors.supply(0, 1);
    tensors.supply(1, is_last_rank() ? HUGE_VAL : 1);
    model.finish();
    BOOST_TEST(model.nonfinite_tensor() == 1);
    model.clear();

    tensors.backward(1);
    model.finish();
    BOOST_TEST(all_are(tensors.gradient(1), 1, epsilon_of(wire)));
  }
}

BOOST_AUTO_TEST_CASE(half_the_bytes_are_sent) {
  if (size() == 1) return skip("one rank sends nothing");
  const auto bytes_sent = [](Compression compress) {
    const std::int64_t before = world().counters().reduced_bytes;
    compressed_sum(compress, f32, filled(1 << 17, 1));
    return static_cast<double>(world().counters().reduced_bytes - before);
  };
  for (const auto& [compress, wire] : wires) {
    BOOST_TEST(all_are({bytes_sent(compress) / bytes_sent(Compression::none)}, 0.5, 0.05));
  }
}

BOOST_AUTO_TEST_CASE(error_feedback_delivers_what_rounding_drops) {
  if (size() == 1) return skip("one rank sends nothing");
  constexpr int steps = 16;
  for (const auto& [compress, wire] : wires) {
    const double dropped = epsilon_of(wire) / 4;
    for (const bool error_feedback : {false, true}) {
      Replica model(
          world(), {parameter("w", f32, {5})},
          {.result = Reduction::sum, .compress = compress, .error_feedback = error_feedback});
      const Tensors tensors(world(), model);
      double total = 0;
      for (int step = 0; step < steps; ++step) {
        tensors.backward(is_last_rank() ? 1 + dropped : 0);
        model.finish();
        total += tensors.gradient(0).back();
        model.clear();
      }
      BOOST_TEST(all_are({total / steps}, error_feedback ? 1 + dropped : 1, dropped / 4));
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
