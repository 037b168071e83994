// Ten times the tensors in the same bytes, or ten times the bytes in the same tensors, against ten
// times the first model's cost.
#include <lockstep/checkpoints.hpp>
#include <lockstep/optimizer.hpp>

#include "model.hpp"
#include "scratch.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

constexpr int factor = 10;

struct Cost {
  std::int64_t bytes = 0;
  double setup_ms = 0, step_ms = 0, save_ms = 0;
  double memory = 0;  ///< What the library says that it holds for the model.
};

double held_bytes(const Team& team) {
  std::int64_t bytes = 0;
  for (const MemoryUse& use : team.memory()) bytes += use.device_bytes + use.host_bytes;
  return static_cast<double>(bytes);
}

Cost cost_of(Context& context, std::int64_t tensors, std::int64_t elements) {
  Team& team = context.team();
  const Shapes shapes(tensors, {elements});
  const auto median_of = [&](const Work& work) {
    return context.race({[&] { return context.time(work); }})[0];
  };
  Cost cost;
  cost.setup_ms = median_of([&] {
    Replica replica(team, parameters_of(shapes), {.stream = context.device().stream()});
    const Optimizer optimizer(replica, AdamW{});
    replica.replicate();
  });

  const double held_before = held_bytes(team);
  Model model(context, shapes);
  Optimizer optimizer(model.replica(), AdamW{});
  model.time_reduction();
  cost.bytes = model.bytes();
  cost.step_ms = median_of([&] {
    model.replica().begin({.index = team.rank()});
    model.add_gradients();
    model.ready();
    optimizer.step();
  });
  cost.memory = held_bytes(team) - held_before;

  const Scratch scratch(context);
  Checkpoints checkpoints(team, scratch / "run", {.keep = 1});
  checkpoints.track(model.replica(), optimizer);
  cost.save_ms = median_of([&] {
    checkpoints.save(checkpoints.step() + 1);
    checkpoints.wait();
  });
  return cost;
}

void report_growth(Context& context, const std::string& name, const Cost& small,
                   const Cost& large) {
  context.report({name + "_setup",
                  large.bytes,
                  large.setup_ms,
                  {{"linear", factor * small.setup_ms}},
                  {{"memory_growth", large.memory / small.memory}}});
  context.report(
      {name + "_step", large.bytes, large.step_ms, {{"linear", factor * small.step_ms}}});
  context.report(
      {name + "_save", large.bytes, large.save_ms, {{"linear", factor * small.save_ms}}});
}

// All of these tensors fit the first bucket, which cannot leave while one of them is missing.
void ready_cost(Context& context) {
  constexpr int tensors = 1000;
  Model model(context, Shapes(tensors, {16}));
  Replica& replica = model.replica();
  const auto ms = context.race({[&] {
    replica.begin({.index = context.team().rank()});
    const std::int64_t launched = context.team().counters().buckets;
    const double all_ms = context.time([&] {
      for (TensorId id = tensors - 1; id > 0; --id) replica.ready(id);
    });
    context.check(context.team().counters().buckets == launched, "the count of launches");
    replica.ready(0);
    replica.finish();
    replica.clear();
    return all_ms / (tensors - 1);
  }});
  context.report({"ready", model.bytes(), ms[0], {}, {{"ns", ms[0] * 1e6}}});
}

}  // namespace

void growth_suite(Context& context) {
  // Even the smaller model, with its optimizer, is past the cache.
  const std::int64_t tensors = context.shrunk(1000), elements = 10240;
  if (context.wants("ready")) ready_cost(context);
  if (!context.wants("tensors") && !context.wants("bytes")) return;
  const Cost small = cost_of(context, tensors, elements);
  if (context.wants("tensors")) {
    report_growth(context, "tensors", small, cost_of(context, factor * tensors, elements / factor));
  }
  if (context.wants("bytes")) {
    report_growth(context, "bytes", small, cost_of(context, tensors, factor * elements));
  }
}

}  // namespace lockstep::bench
