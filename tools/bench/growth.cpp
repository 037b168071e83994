// Ten times as many tiny tensors, or ten times the bytes in the same tensors, against ten times the
// first model's cost; and the cost of a `ready` that launches nothing.
#include <lockstep/checkpoints.hpp>
#include <lockstep/optimizer.hpp>

#include "model.hpp"
#include "scratch.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

constexpr int factor = 10;
/// So few that the work for each tensor outweighs that for its bytes.
constexpr std::int64_t tiny_elements = 16;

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
  model.initialise();
  model.replica().changed();
  model.time_reduction();
  cost.bytes = model.bytes();
  cost.step_ms = median_of([&] {
    model.replica().begin({.index = team.rank()});
    model.add_gradients();
    model.ready();
    optimizer.step();
  });
  cost.memory = held_bytes(team) - held_before;
  const Expected updated = after_adamw_steps(team.size(), optimizer.steps());
  context.check(model.values_match(updated), "the update");

  const Scratch scratch(context);
  Checkpoints checkpoints(team, scratch / "run", {.keep = 1});
  checkpoints.track(model.replica(), optimizer);
  cost.save_ms = median_of([&] {
    checkpoints.save(checkpoints.step() + 1);
    checkpoints.wait();
  });
  model.initialise();
  context.check(checkpoints.restore() && model.values_match(updated), "the checkpoint");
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

// The tiny tensors share a bucket with tensor 0, and it cannot leave without that. Tensor 0 is
// large because a small last bucket would never leave early anyway. With `in_flight`, one more
// tensor fills the bucket that leaves ahead of theirs.
void ready_cost(Context& context, const std::string& name, bool in_flight) {
  if (!context.wants(name)) return;
  constexpr int tiny_tensors = 1000;
  const Team& team = context.team();
  Shapes shapes(1, {8 * mib / float_bytes});
  shapes.insert(shapes.end(), tiny_tensors, {tiny_elements});
  if (in_flight) shapes.push_back({mib / float_bytes});
  Model model(context, shapes);
  Replica& replica = model.replica();
  const auto finish = [&] {
    replica.finish();
    replica.clear();
    context.device().wait();
  };
  // The first step makes the connections, and teaches the team which replica may launch early.
  replica.begin({.index = team.rank()});
  model.ready();
  finish();

  // The bucket stays in flight because the other ranks hold theirs back. NCCL may block a launch
  // until they join, and needs no polling, so there all go ahead.
  const bool timed = !in_flight || team.rank() == 0 || team.transport() == TransportKind::nccl;
  const auto ms = context.race({[&] {
    replica.begin({.index = team.rank()});
    const std::int64_t at_begin = team.counters().early_buckets;
    if (timed && in_flight) replica.ready(tiny_tensors + 1);
    const std::int64_t launched = team.counters().early_buckets;
    // The host's clock, since these calls queue nothing on a GPU.
    const double start = MPI_Wtime();
    for (TensorId id = tiny_tensors; timed && id > 0; --id) replica.ready(id);
    const double all_ms = largest(1e3 * (MPI_Wtime() - start));
    context.check((launched > at_begin) == (timed && in_flight), "the first bucket's launch");
    context.check(team.counters().early_buckets == launched, "the count of launches");
    timed ? replica.ready(0) : model.ready();
    finish();
    return all_ms / tiny_tensors;
  }});
  context.report({name, model.bytes(), ms[0], {}, {{"ns", ms[0] * 1e6}}});
}

}  // namespace

void growth_suite(Context& context) {
  ready_cost(context, "ready", /*in_flight=*/false);
  const bool buckets_leave_early =
      context.team().nodes() > 1 || context.team().transport() == TransportKind::nccl;
  if (buckets_leave_early) ready_cost(context, "ready_in_flight", /*in_flight=*/true);

  const std::int64_t tensors = context.shrunk(1000);
  if (context.wants("tensors")) {
    const Cost few = cost_of(context, tensors, tiny_elements);
    report_growth(context, "tensors", few, cost_of(context, factor * tensors, tiny_elements));
  }
  if (context.wants("bytes")) {
    // Even the smaller model, with its optimizer, is past the cache.
    constexpr std::int64_t elements = 10240;
    const Cost small = cost_of(context, tensors, elements);
    report_growth(context, "bytes", small, cost_of(context, tensors, factor * elements));
  }
}

}  // namespace lockstep::bench
