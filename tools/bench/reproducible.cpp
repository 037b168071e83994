// What `reproducible` adds to the reduction, for several ways to deal the grains.
#include <utility>

#include "model.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

struct Split {
  const char* name;
  int each;   ///< Grains on every rank,
  int extra;  ///< and as many more on rank 0.
};

// All of the library's time in a step, without the caller's additions.
double time_grains(Context& context, Model& model, const Split& split, bool check) {
  const int rank = context.team().rank(), ranks = context.team().size();
  const int grains = split.each + (rank == 0 ? split.extra : 0);
  const int first = rank * split.each + (rank == 0 ? 0 : split.extra);
  Device& device = context.device();
  double local_ms = 0;
  for (int i = 0; i < grains; ++i) {
    const Grain grain{.index = first + i, .last = i + 1 == grains};
    local_ms += device.time([&] { model.replica().begin(grain); });
    model.add_gradients();
    device.wait();
    if (!grain.last) local_ms += device.time([&] { model.ready(); });
  }
  const double reduction_ms = context.time([&] {
    model.ready();
    model.replica().finish();
  });
  if (check) {
    const auto mean = [&](std::int64_t i) {
      const double sum = Noise::mean(ranks, i) * ranks * split.each + Noise::at(0, i) * split.extra;
      return sum / (ranks * split.each + split.extra);
    };
    context.check(model.gradients_match(mean), "the reduced gradient");
  }
  model.replica().clear();
  return largest(local_ms) + reduction_ms;
}

}  // namespace

void reproducible_suite(Context& context) {
  const Shapes shapes = resnet50_shapes(context);
  Model ordered(context, shapes, {.reproducible = true});
  Model ordinary(context, shapes);
  for (const Split& split :
       {Split{"grains_1", 1, 0}, Split{"grains_2", 2, 0}, Split{"grains_3", 3, 0},
        Split{"grains_4", 4, 0}, Split{"uneven", 1, 1}}) {
    if (!context.wants(split.name)) continue;
    const auto contender = [&](Model& model) -> Contender {
      return [&, first = true]() mutable {
        return time_grains(context, model, split, std::exchange(first, false));
      };
    };
    const auto ms = context.race({contender(ordered), contender(ordinary)});
    context.report({split.name, ordered.bytes(), ms[0], {{"ordinary", ms[1]}}});
  }
}

}  // namespace lockstep::bench
