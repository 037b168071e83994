// Ranks that disagree, drift apart or never arrive are named, on every rank.
#include <fmt/format.h>

#include <cmath>
#include <optional>

#include "support/checks.hpp"
#include "support/standard_error.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

std::string the_last_rank() { return fmt::format("rank {}", size() - 1); }

/// Whether all ranks are told that the last one listed `odd` where they listed `usual`.
Verdict lists_disagree(const std::vector<Tensor>& usual, const std::vector<Tensor>& odd,
                       std::vector<std::string> phrases) {
  phrases.push_back(the_last_rank());
  return refused(ErrorCode::mismatch, phrases,
                 [&] { const Replica model(world(), is_last_rank() ? odd : usual); });
}

const auto several_ranks = boost::unit_test::precondition(+[](boost::unit_test::test_unit_id) {
  return size() > 1 ? Verdict(true) : failure("needs 2 ranks");
});

BOOST_AUTO_TEST_SUITE(agreement)

BOOST_AUTO_TEST_CASE(different_tensors, *several_ranks) {
  const Tensor a = parameter("a", f32, {2});
  const Tensor b = parameter("b", f32, {2, 3});
  BOOST_TEST(lists_disagree({a, b}, {a, parameter("b", f32, {3, 2})},
                            {"tensor 1", "\"b\"", "f32[2,3]", "f32[3,2]"}));
  BOOST_TEST(lists_disagree({a, b}, {a, parameter("b", f64, {2, 3})}, {"\"b\"", "f64[2,3]"}));
  BOOST_TEST(lists_disagree({a, b}, {a, buffer("b", f32, {2, 3})}, {"\"b\"", "buffer"}));
  BOOST_TEST(lists_disagree({a, b}, {a, b.frozen()}, {"\"b\"", "frozen"}));
  BOOST_TEST(lists_disagree({a, b}, {b, a}, {"tensor 0", "\"a\"", "\"b\""}));
  BOOST_TEST(lists_disagree({a, b}, {a}, {"\"b\""}));
  BOOST_TEST(lists_disagree({table("t", f32, {9, 2}, 4)}, {table("t", f32, {9, 2}, 5)}, {"\"t\""}));
}

BOOST_AUTO_TEST_CASE(different_options, *several_ranks) {
  const std::vector<std::pair<std::string, ReplicaOptions>> cases = {
      {"grain", {.grain = Reduction::mean}},
      {"result", {.result = Reduction::sum}},
      {"compress", {.compress = Compression::bf16}},
      {"reproducible", {.reproducible = true}},
      {"bucket_bytes", {.bucket_bytes = 4096}},
      {"loss_scale", {.loss_scale = 8}},
      {"loss_scale_interval", {.loss_scale_interval = 8}},
      {"max_skipped", {.max_skipped = 8}},
      {"check_every", {.check_every = 8}}};
  for (const auto& odd : cases) {
    BOOST_TEST(refused(ErrorCode::mismatch, {odd.first, the_last_rank()}, [&] {
      const Replica model(world(), {parameter("w", f32, {2})},
                          is_last_rank() ? odd.second : ReplicaOptions{});
    }));
  }
}

BOOST_AUTO_TEST_CASE(one_ranks_bad_tensor_fails_the_set_up_on_all, *several_ranks) {
  BOOST_TEST(refused(ErrorCode::invalid_argument, {"\"w\"", "negative"}, [] {
    const Replica model(world(), {parameter("w", f32, {is_last_rank() ? -2 : 2})});
  }));
}

BOOST_AUTO_TEST_CASE(ranks_may_differ_in_the_values_that_they_adopt, *several_ranks) {
  const Array values(world(), f32, filled(50'000, 1));

  const Tensor own = parameter("w", f32, {50'000});
  Replica model(world(), {parameter("v", f32, {9}), is_last_rank() ? own.at(values.data()) : own});
  const Tensors tensors(world(), model);
  model.replicate(size() - 1);
  tensors.backward(rank() + 1);
  model.finish();
  BOOST_TEST(all_are(tensors.values(1), 1));
  BOOST_TEST(all_are(tensors.gradient(1), rank_total() / size(), 1e-5));
}

BOOST_AUTO_TEST_CASE(different_roots, *several_ranks) {
  Team team = split_world(0);
  Replica model(team, {parameter("w", f32, {2})});
  BOOST_TEST(refused(ErrorCode::mismatch, {"replicate", the_last_rank()}, [&] {
    model.replicate(is_last_rank() ? 1 : 0);
    team.wait();
  }));
}

BOOST_AUTO_TEST_CASE(one_flipped_bit_or_two_swapped_elements_are_drift, *several_ranks) {
  Replica model(world(), {parameter("w", f32, {70'001}), buffer("b", f32, {3}),
                          table("t", bf16, {5, 3}, 1), rank_state("own", i32, {1})});
  const Tensors tensors(world(), model);
  const auto drift = [&](TensorId id, const Numbers& usual, const Numbers& odd) {
    tensors.set_values(id, is_last_rank() ? odd : usual);
    Verdict verdict = refused(ErrorCode::drift, {'"' + model.tensor(id).name(), the_last_rank()},
                              [&] { model.check_identical(); });
    tensors.set_values(id, usual);
    return verdict;
  };
  for (const TensorId id : {1, 3}) tensors.fill_values(id, rank());
  BOOST_CHECK_NO_THROW(model.check_identical());

  const Numbers ramp = tabulate(70'001, std::identity{});
  Numbers odd = ramp;
  odd.back() = std::nextafter(70'000.F, 0.F);
  BOOST_TEST(drift(0, ramp, odd));
  odd = ramp;
  std::swap(odd[1], odd[16'385]);
  BOOST_TEST(drift(0, ramp, odd));
  BOOST_TEST(drift(2, filled(15, 0), filled(15, -0.0)));
  BOOST_CHECK_NO_THROW(model.check_identical());
}

BOOST_AUTO_TEST_CASE(a_deadline_names_the_late_rank_and_its_tensors, *several_ranks) {
  if (size() > 2) return skip("waits for a deadline");
  // Setting the team up, NCCL included, must fit the deadline too.
  Team team = split_world(0, {.abort_when_stuck = false, .timeout = on_gpu() ? 6.0 : 3.0});
  std::optional<Replica> model;
  {
    const Patience set_up(team, 60);
    model.emplace(team, std::vector{parameter("stuck", f32, {4}), parameter("done", f32, {4})});
  }
  Verdict verdict = false;
  const std::string warnings = standard_error_of([&] {
    model->begin();
    model->ready(1);
    // The last rank is stuck in its backward pass until the others have given up.
    if (is_last_rank()) MPI_Barrier(MPI_COMM_WORLD);
    verdict = refused(ErrorCode::timeout, {the_last_rank(), "replica"}, [&] {
      model->ready(0);
      model->finish();
      (void)model->loss();
      team.barrier();
    });
    if (!is_last_rank()) MPI_Barrier(MPI_COMM_WORLD);
  });
  BOOST_TEST(verdict);
  if (is_last_rank()) BOOST_TEST(mentions(warnings, {the_last_rank(), "Not ready: \"stuck\"."}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
