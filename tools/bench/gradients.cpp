// What gradients cost as training makes them: in bf16, as means, handed over, and in several
// grains.
#include <lockstep/optimizer.hpp>

#include <cstdlib>

#include "adamw_loop.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

using Form = AdamwLoop::Form;
constexpr Form as_sums{}, as_means{.grain = Reduction::mean},
    handed{.grain = Reduction::mean, .handed_over = true};

Form in_type(Form form, DType type) {
  form.type = type;
  return form;
}

/// Keeps the GPU busy while a timed step is queued, and its cache full of other data, as a
/// backward pass would. It is also the measure of the device's copy rate.
class Copy {
 public:
  Copy(Context& context, std::int64_t traffic)
      : context_(context),
        bytes_(traffic / 2),
        memory_(context.device().array<std::byte>(traffic + kib)) {}

  void operator()() const {
    context_.device().copy(memory_.get() + ((bytes_ + kib) / kib * kib), memory_.get(), bytes_);
  }
  [[nodiscard]] double time() const {
    (*this)();
    return context_.time(std::cref(*this));
  }

 private:
  Context& context_;
  std::int64_t bytes_;
  std::shared_ptr<std::byte> memory_;
};

void update_against_copy(Context& context, const std::string& name, Form form) {
  AdamwLoop loop(context, context.team(), gpt2_shapes(context), form);
  // The norm reads the gradient, and the update reads it again and clears it, unless it was handed
  // over. It reads and writes three f32 arrays, and writes any 16-bit values.
  const std::int64_t element = size_of(form.type);
  const std::int64_t traffic = ((form.handed_over ? 2 : 3) * element) + 24 + (element == 2 ? 2 : 0);
  const Copy copy(context, loop.count() * traffic);
  const auto ms = context.race(
      {[&] { return loop.time_update(std::cref(copy)); }, [&] { return copy.time(); }});
  loop.check();
  context.report({name,
                  loop.count() * element,
                  ms[0],
                  {{"device_copy", ms[1]}},
                  {{"bytes_a_parameter", loop.bytes_a_parameter()}}});
}

void update_against_sums(Context& context, const std::string& name, Form form) {
  AdamwLoop plain(context, context.team(), gpt2_shapes(context), in_type(as_sums, form.type));
  AdamwLoop loop(context, context.team(), gpt2_shapes(context), form);
  const auto ms =
      context.race({[&] { return loop.time_update(); }, [&] { return plain.time_update(); }});
  loop.check();
  context.report({name,
                  loop.count() * size_of(form.type),
                  ms[0],
                  {{"sums", ms[1]}},
                  {{"bytes_a_parameter", loop.bytes_a_parameter()}}});
}

void further_grain(Context& context, const std::string& name, Accumulation accumulation) {
  if (!context.wants(name)) return;
  AdamwLoop loop(
      context, context.team(), gpt2_shapes(context),
      {.type = bf16, .grain = Reduction::mean, .accumulation = accumulation, .grains = 3});
  Device& device = context.device();
  const auto total = device.array<float>(loop.count());
  const auto gradient = device.array<std::uint16_t>(loop.count());
  const Work pass = [&] { device.accumulate(total.get(), gradient.get(), loop.count()); };
  const auto ms = context.race({[&] { return loop.time_last_begin(pass); },
                                [&] {
                                  pass();
                                  return context.time(pass);
                                }});
  loop.check();
  context.report({name,
                  loop.count() * size_of(bf16),
                  ms[0],
                  {{"bare_pass", ms[1]}},
                  {{"bytes_a_parameter", loop.bytes_a_parameter()}}});
}

void reproducible_against_plain(Context& context, int grains) {
  const std::string name = "reproducible_" + std::to_string(grains);
  if (!context.wants(name)) return;
  Form form = handed;
  form.grains = grains;
  AdamwLoop plain(context, context.team(), gpt2_shapes(context), form);
  form.reproducible = true;
  AdamwLoop ordered(context, context.team(), gpt2_shapes(context), form);
  const auto ms =
      context.race({[&] { return ordered.time_step(); }, [&] { return plain.time_step(); }});
  ordered.check();
  plain.check();
  context.report({name, ordered.count() * float_bytes, ms[0], {{"ordinary", ms[1]}}});
}

void threads_against_one(Context& context) {
  if (!context.wants("threads")) return;
  AdamwLoop threaded(context, context.team(), gpt2_shapes(context), as_sums);
  setenv("LOCKSTEP_THREADS", "1", 1);
  Team team(MPI_COMM_WORLD, {.device = DeviceKind::cpu});
  AdamwLoop single(context, team, gpt2_shapes(context), as_sums);
  const auto ms =
      context.race({[&] { return threaded.time_update(); }, [&] { return single.time_update(); }});
  threaded.check();
  context.report({"threads",
                  threaded.count() * float_bytes,
                  ms[0],
                  {{"one_thread", ms[1]}},
                  {{"threads", context.team().threads()}}});
}

}  // namespace

void gradients_suite(Context& context) {
  for (const DType type : {bf16, f32}) {
    for (const auto& [label, form] :
         {std::pair{"_sums", as_sums}, {"_means", as_means}, {"_handed_over", handed}}) {
      const std::string name = name_of(type) + std::string(label);
      if (!context.wants(name)) continue;
      (context.on_gpu() ? update_against_copy : update_against_sums)(context, name,
                                                                     in_type(form, type));
    }
  }
  further_grain(context, "grain_exact", Accumulation::exact);
  further_grain(context, "grain_in_place", Accumulation::in_place);
  for (int grains = 1; grains <= 4; ++grains) reproducible_against_plain(context, grains);
  if (!context.on_gpu()) threads_against_one(context);
}

}  // namespace lockstep::bench
