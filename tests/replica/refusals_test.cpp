// Wrong use and limits: each gets an error that says what is wrong, and leaves the team working.
#include <fmt/format.h>
#include <cmath>

#include <lockstep/optimizer.hpp>

#include "base/shape.hpp"
#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

using detail::max_dimensions, detail::max_name_bytes, detail::max_tensors;

using enum ErrorCode;

Verdict list_is_refused(ErrorCode code, const std::vector<std::string>& phrases,
                        const std::vector<Tensor>& list, const ReplicaOptions& options = {}) {
  return refused(code, phrases, [&] { const Replica model(world(), list, options); });
}

Verdict options_are_refused(ErrorCode code, const std::vector<std::string>& phrases,
                            const ReplicaOptions& options) {
  return list_is_refused(code, phrases, {parameter("w", f32, {1})}, options);
}

BOOST_AUTO_TEST_SUITE(refusals)

BOOST_AUTO_TEST_CASE(tensors_that_make_no_sense) {
  const Tensor good = parameter("w", f32, {4});
  const Array memory(world(), f32, filled(8, 0));
  for (const Tensor& bad : {
           parameter("bad", i32, {4}),
           parameter("bad", f32, {4, -1}),
           parameter("bad", f32, {4}).gradient_as(f16),
           parameter("bad", f32, {4}).uses(0),
           parameter("bad", f32, {4}).at(nullptr),
           parameter("bad", f32, {4}).at(static_cast<char*>(memory.data()) + 1),
           buffer("bad", f32, {4}).gradient_at(memory.data()),
           table("bad", f32, {}, 4),
           table("bad", f32, {4, 2}, -1),
           table("bad", f32, {4, 2}, 1).gradient_at(memory.data()),
       }) {
    BOOST_TEST(list_is_refused(invalid_argument, {"\"bad\""}, {good, bad}));
  }
  BOOST_TEST(list_is_refused(invalid_argument, {"\"w\""}, {good, good}));
  BOOST_TEST(list_is_refused(invalid_argument, {"empty"}, {parameter("", f32, {1})}));
  BOOST_TEST(list_is_refused(invalid_argument, {"UTF-8"}, {parameter("gr\xf6\xdf", f32, {1})}));
}

BOOST_AUTO_TEST_CASE(tied_weights_listed_twice) {
  const Array memory(world(), f32, filled(8, 0));
  BOOST_TEST(list_is_refused(invalid_argument, {"\"embed\"", "\"head\"", "overlap"},
                             {parameter("embed", f32, {6}).at(memory.data()),
                              parameter("head", f32, {3}).at(memory.data(5))}));
}

BOOST_AUTO_TEST_CASE(limits_hold_exactly) {
  const std::string longest(max_name_bytes, 'n');
  BOOST_TEST(Replica(world(), {parameter(longest, f32, Shape(max_dimensions, 1))}).size() == 1);
  BOOST_TEST(list_is_refused(limit, {"1024"}, {parameter(longest + "n", f32, {1})}));
  BOOST_TEST(list_is_refused(limit, {"16"}, {parameter("w", f32, Shape(max_dimensions + 1, 1))}));
  BOOST_TEST(list_is_refused(limit, {"\"w\""}, {parameter("w", f32, {1LL << 32, 1LL << 32})}));
  BOOST_TEST(
      list_is_refused(limit, {"100000"}, std::vector(max_tensors + 1, parameter("w", f32, {1}))));
}

BOOST_AUTO_TEST_CASE(the_most_tensors_can_be_reduced) {
  if (size() > 2) return skip("is slow on more than 2 ranks");
  std::vector<Tensor> list;
  list.reserve(max_tensors);
  for (int i = 0; i < max_tensors; ++i) list.push_back(parameter(fmt::format("p{}", i), f32, {1}));
  Replica model(world(), list);
  const Tensors tensors(world(), model);
  model.replicate();
  model.begin();
  tensors.add(max_tensors - 1, {3});
  for (TensorId id = max_tensors - 1; id >= 0; --id) model.ready(id);
  model.finish();
  BOOST_TEST(model.gradient_norm() == 3);
}

BOOST_AUTO_TEST_CASE(a_model_that_cannot_fit) {
  BOOST_TEST(list_is_refused(out_of_memory, {"values"}, {buffer("huge", f64, {1LL << 42})}));
}

BOOST_AUTO_TEST_CASE(options_that_make_no_sense) {
  BOOST_TEST(options_are_refused(unsupported, {"reproducible", "compress"},
                                 {.compress = Compression::bf16, .reproducible = true}));
  BOOST_TEST(options_are_refused(unsupported, {"error_feedback"}, {.error_feedback = true}));
  BOOST_TEST(options_are_refused(invalid_argument, {"bucket_bytes"}, {.bucket_bytes = -1}));
  BOOST_TEST(options_are_refused(invalid_argument, {"loss_scale"}, {.loss_scale = -1}));
  BOOST_TEST(options_are_refused(invalid_argument, {"loss_scale"}, {.loss_scale = std::nan("")}));
  BOOST_TEST(options_are_refused(invalid_argument, {"check_every"}, {.check_every = -1}));
}

BOOST_AUTO_TEST_CASE(arguments_that_name_nothing) {
  Replica model(world(),
                {parameter("w", f32, {4}), buffer("b", i32, {1}), table("t", f32, {4, 1}, 1)});
  CHECK_ERROR((void)model.find("v"), invalid_argument, "\"v\"");
  CHECK_ERROR((void)model.values(3), invalid_argument, "3");
  CHECK_ERROR((void)model.tensor(-1), invalid_argument, "-1");
  CHECK_ERROR((void)model.values<double>(0), invalid_argument, "f32");
  CHECK_ERROR((void)model.gradient<double>(0), invalid_argument, "f32");
  CHECK_ERROR((void)model.gradient(1), invalid_argument, "\"b\"");
  CHECK_ERROR((void)model.gradient(2), invalid_argument, "\"t\"");
  CHECK_ERROR(model.freeze(1), invalid_argument, "\"b\"");
  CHECK_ERROR(model.replicate(size()), invalid_argument, "root");
  CHECK_ERROR(model.begin({.weight = HUGE_VAL}), invalid_argument, "weight");
  model.begin();
  CHECK_ERROR(model.ready(1), invalid_argument, "\"b\"");
  CHECK_ERROR(Tensors(world(), model).add_rows(0, {0}, {1}), invalid_argument, "\"w\"");
  CHECK_ERROR(model.add_rows(2, nullptr, nullptr, -1), invalid_argument, "negative");
  CHECK_ERROR(model.add_rows(2, nullptr, nullptr, 1), invalid_argument, "null");
  model.finish();
}

BOOST_AUTO_TEST_CASE(calls_out_of_turn) {
  Replica model(world(), {parameter("w", f32, {4}), table("t", f32, {4, 1}, 1)});
  const Tensors tensors(world(), model);
  CHECK_ERROR(model.ready(0), invalid_state, "begin");
  CHECK_ERROR(model.add_loss(1), invalid_state, "begin");
  CHECK_ERROR((void)model.rows(1), invalid_state, "finish");
  tensors.backward(2);
  CHECK_ERROR(model.ready(0), invalid_state, "\"w\"");
  CHECK_ERROR(model.set_weight(2), invalid_state, "ready");
  CHECK_ERROR(model.begin(), invalid_state, "last");
  CHECK_ERROR(model.freeze(0), invalid_state, "step");
  CHECK_ERROR(model.clear(), invalid_state, "finish");
  CHECK_ERROR(model.replicate(), invalid_state, "finish");
  CHECK_ERROR(Optimizer(model, SGD{}), invalid_state, "finish");
  model.finish();
  CHECK_ERROR(model.begin(), invalid_state, "clear");
  CHECK_ERROR(model.freeze(0), invalid_state, "clear");
  BOOST_TEST(all_are(tensors.gradient(0), 2, 1e-6));
}

BOOST_AUTO_TEST_CASE(a_replica_that_was_moved_from) {
  Replica model(world(), {parameter("w", f32, {4})});
  const Replica heir = std::move(model);
  BOOST_TEST(heir.size() == 1);
  CHECK_ERROR(model.begin(), invalid_state, "moved");  // NOLINT(bugprone-use-after-move)
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
