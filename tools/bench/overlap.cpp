// How much of the reduction a backward pass hides. It is meant for CPU ranks on several nodes.
#include <chrono>
#include <cmath>
#include <thread>

#include "model.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

/// Stands for a layer's backward pass of about so many milliseconds.
using Layer = std::function<void(double ms)>;

void compute(std::int64_t iterations) {
  volatile double value = 1;
  for (std::int64_t i = 0; i < iterations; ++i) value = std::sqrt(value + 1);
}

// A fixed amount of arithmetic, not of time: what a progress thread takes from it then shows.
Layer busy_layer(Context& context) {
  constexpr std::int64_t trial = 1'000'000;
  const double per_ms = trial / context.time([] { compute(trial); });
  return [per_ms](double ms) { compute(static_cast<std::int64_t>(ms * per_ms)); };
}

// Leaves its core free, as when the layer runs on an accelerator.
void idle_layer(double ms) {
  std::this_thread::sleep_for(std::chrono::duration<double, std::milli>(ms));
}

void race_overlap(Context& context, const std::string& name, const Layer& layer, Model& early,
                  Model& late, double backward_ms) {
  const Replica& shapes = early.replica();
  const double ms_per_element = backward_ms / static_cast<double>(early.count());
  const auto backward = [&](const std::function<void(TensorId)>& ready) {
    for (TensorId id = shapes.size(); id-- > 0;) {
      layer(static_cast<double>(shapes.tensor(id).count()) * ms_per_element);
      ready(id);
    }
  };
  const auto time_step = [&](Model& model) {
    Replica& replica = model.replica();
    replica.begin({.index = context.team().rank()});
    model.add_gradients();
    const double ms = context.time([&] {
      backward([&](TensorId id) { replica.ready(id); });
      replica.finish();
    });
    const auto mean = [&](std::int64_t i) { return Noise::mean(context.team().size(), i); };
    context.check(model.gradients_match(mean), "the reduced gradient");
    replica.clear();
    return ms;
  };
  const auto ms = context.race({[&] { return time_step(early); }, [&] { return time_step(late); },
                                [&] { return context.time([&] { backward([](TensorId) {}); }); }});
  context.report({name + (context.options().thread_multiple ? "_multiple" : "_funneled"),
                  early.bytes(),
                  ms[0],
                  {{"no_overlap", ms[1]}, {"backward_alone", ms[2]}},
                  {{"hidden", (ms[1] - ms[0]) / (ms[1] - ms[2])}}});
}

}  // namespace

void overlap_suite(Context& context) {
  if (context.on_gpu()) return context.skip("overlap", "its layers run on the CPU: --device cpu");
  Model early(context, resnet50_shapes(context));
  Model late(context, resnet50_shapes(context), {.overlap = false});
  late.time_reduction();
  const double backward_ms = 2 * late.time_reduction();
  if (context.wants("busy")) {
    race_overlap(context, "busy", busy_layer(context), early, late, backward_ms);
  }
  if (context.wants("idle")) race_overlap(context, "idle", idle_layer, early, late, backward_ms);
}

}  // namespace lockstep::bench
