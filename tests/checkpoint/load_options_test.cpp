// The options of load_parameters, on files that a model of another form has saved.
#include <lockstep/lockstep.hpp>

#include "checkpoint/fixtures.hpp"
#include "support/tensors.hpp"

namespace lockstep::test {
namespace {

/// Saves a model whose tensors are filled with `values`, one number each.
void save_model(const std::vector<Tensor>& tensors, const Numbers& values) {
  Replica model(world(), tensors);
  for (TensorId id = 0; id < model.size(); ++id)
    Tensors(world(), model).fill_values(id, values[id]);
  Optimizer optimizer(model, Adam{});
  Checkpoints checkpoints(world(), folder());
  checkpoints.track(model, optimizer);
  checkpoints.save(0);
}

BOOST_AUTO_TEST_SUITE(load_options)

BOOST_AUTO_TEST_CASE(a_prefix_is_stripped_and_a_head_of_another_shape_skipped) {
  save_model({parameter("net.body", f32, {4}), parameter("net.head", f32, {10, 4}),
              parameter("net.aux", f32, {2})},
             {1, 2, 3});
  Replica model(world(), {parameter("body", f32, {4}), parameter("head", f32, {3, 4})});
  CHECK_ERROR(load_parameters(world(), model, folder()), mismatch, "start with \"net.\"");
  CHECK_ERROR(load_parameters(world(), model, folder(), {.strip_prefix = "net."}), mismatch,
              "skip_mismatched");
  std::vector<std::string> missing;
  const std::string said = standard_error_of([&] {
    missing = load_parameters(world(), model, folder(),
                              {.strip_prefix = "net.", .skip_mismatched = true});
  });
  BOOST_TEST(missing == std::vector<std::string>{"head"});
  BOOST_TEST(all_are(Tensors(world(), model).values(0), 1));
  BOOST_TEST(all_are(Tensors(world(), model).values(1), 0));
  if (rank() == 0)
    BOOST_TEST(mentions(said, {"\"head\" was not loaded", "not loaded: /parameters/net.aux\n"}));
}

BOOST_AUTO_TEST_CASE(a_tied_model_takes_a_file_only_if_its_copies_agree) {
  const std::vector<Tensor> both = {parameter("embed", f32, {5, 2}),
                                    parameter("head", f64, {5, 2})};
  Replica tied(world(), {parameter("embed", f32, {5, 2}).uses(2)});
  const auto load = [&](const LoadOptions& options) {
    standard_error_of([&] { load_parameters(world(), tied, folder(), options); });
    return Tensors(world(), tied).values(0);
  };
  save_model(both, {1, 1});
  BOOST_TEST(all_are(load({}), 1));
  save_model(both, {2, 3});
  BOOST_TEST(refused(ErrorCode::mismatch, {"\"embed\" is tied", "/parameters/head", "allow_untied"},
                     [&] { load_parameters(world(), tied, folder(), {.strict = false}); }));
  BOOST_TEST(all_are(Tensors(world(), tied).values(0), 1));
  BOOST_TEST(all_are(load({.allow_untied = true}), 2));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
