#include "step/grains.hpp"

#include <cmath>

#include "base/clock.hpp"

namespace lockstep::detail::inline step {
namespace {

void check_weight(double weight) {
  require(std::isfinite(weight), "a grain's weight must be finite, not {}", weight);
}

}  // namespace

Grains::Grains(const Model& model, Accumulator& accumulator, Tables& tables, Pipeline& pipeline)
    : model_(model),
      accumulator_(accumulator),
      tables_(tables),
      pipeline_(pipeline),
      readiness_(model) {}

Grains::~Grains() {
  if (open_) model_.team.monitor().watchdog().set_open_step({});
}

void Grains::require_between_steps(std::string_view call) const {
  if (!open_) return;
  fail(ErrorCode::invalid_state,
       "{} came between begin and finish. Call it after finish, or after the optimizer's step.",
       call);
}

void Grains::require_grain(std::string_view call) const {
  if (!open_) {
    fail(ErrorCode::invalid_state, "{} came outside a grain. Call begin first.", call);
  }
}

bool Grains::holds_means_in_place() const {
  return model_.options.grain == Reduction::mean && accumulates_in_place(model_.options);
}

void Grains::check_next_grain(const Grain& grain) const {
  check_weight(grain.weight);
  if (open_ && grain_.last) {
    fail(ErrorCode::invalid_state,
         "begin came after this rank's last grain. Finish the step first, or give every grain but "
         "the last `last = false`.");
  }
  if (open_ && grain.weight == 0 && grain_.weight != 0 && holds_means_in_place()) {
    fail(ErrorCode::unsupported,
         "a grain of weight 0 came after others, but means that accumulate in place cannot be told "
         "apart again. Leave that grain out, or accumulate exactly.");
  }
  if (!model_.options.reproducible) return;
  require(grain.index >= 0 && grain.index < Run::max_index, "{} is not a valid index for a grain",
          grain.index);
  require(!open_ || grain.index == grain_.index + 1,
          "grain {} follows grain {}, but a reproducible step needs each rank's grains to be "
          "consecutive",
          grain.index, grain_.index);
}

void Grains::refuse_capture(std::string_view what) const {
  const Error error(
      ErrorCode::invalid_state,
      fmt::format("{} in a CUDA graph without the rest of its step, so replays would lose "
                  "part of it. Capture the whole step, or only its kernels and ready.",
                  what));
  model_.team.monitor().give_up(error);
  throw Error(error);
}

// The host counts grains, weights and rows, and a graph's replay does not repeat that. So a call
// that counts may be captured only if the end of its grain is captured too.
void Grains::note_capture(const char* call) {
  if (const std::uint64_t id = model_.device().capture_id(model_.stream())) capture_ = {id, call};
}

Contribution Grains::so_far() const {
  return {grains_, grain_.weight, add_by_default(earlier_weight_, grain_.weight),
          began_in_capture_};
}

void Grains::begin(const Grain& grain) {
  Monitor& monitor = model_.team.monitor();
  monitor.check();
  {
    const std::scoped_lock lock(mutex_);
    const std::uint64_t capture = model_.device().capture_id(model_.stream());
    if (open_ && capture_.id != 0 && capture_.id != capture) refuse_capture(capture_.call);
    check_next_grain(grain);
    if (open_) {
      accumulator_.reserve(grains_);
      end_grain({});
      accumulator_.add_gradients(so_far(), grain.weight);
      earlier_weight_ = so_far().weight;
      any_earlier_weight_ = any_earlier_weight_ || grain_.weight != 0;
    } else {
      readiness_.start_step();
      pipeline_.open();
      grains_ = {grain.index, 0};
      earlier_weight_ = 0;
      any_earlier_weight_ = false;
      began_in_capture_ = true;
      began_ = now();
    }
    ++grains_.count;
    ++begun_;
    grain_ = grain;
    capture_ = {capture, "begin was captured"};
    began_in_capture_ = began_in_capture_ && capture != 0;
    weight_is_used_ = false;
    readiness_.start_grain();
    open_ = true;
  }
  if (model_.team.size() == 1) return;
  monitor.watchdog().set_open_step([this] {
    const std::scoped_lock lock(mutex_);
    return readiness_.describe_missing();
  });
}

void Grains::end_grain(std::span<const std::uint8_t> has_gradient) {
  pipeline_.other_streams().hold(model_.stream());
  pipeline_.other_streams().forget();
  accumulator_.add_statistics(grain_.weight, std::exchange(loss_, 0), has_gradient);
}

void Grains::set_weight(double weight) {
  const std::scoped_lock lock(mutex_);
  require_grain("set_weight");
  check_weight(weight);
  if (weight_is_used_) {
    fail(ErrorCode::invalid_state, "set_weight came after the grain's first ready or add_rows");
  }
  if (weight != grain_.weight && any_earlier_weight_ && holds_means_in_place()) {
    fail(ErrorCode::unsupported,
         "set_weight came in a grain after the first, but means that accumulate in place need each "
         "weight before the grain adds anything. Give it to begin, or accumulate exactly.");
  }
  note_capture("set_weight was captured");
  grain_.weight = weight;
}

void Grains::add_loss(double loss) {
  const std::scoped_lock lock(mutex_);
  require_grain("add_loss");
  note_capture("add_loss was captured");
  loss_ = add_by_default(loss_, loss);
}

void Grains::ready(TensorId id, Stream stream) {
  const TensorSpec& spec = *model_.at(id).spec;
  require(spec.trained(), "\"{}\" is not trained, so it cannot be made ready", spec.name);
  mark_ready(id, nullptr, stream, "ready");
}

void Grains::hand_over(TensorId id, void* gradient, Stream stream) {
  const Stored& tensor = model_.at(id);
  const TensorSpec& spec = *tensor.spec;
  require(spec.dense(), "\"{}\" has no dense gradient to hand over: {}", spec.name,
          spec.trained() ? "a table takes add_rows" : "it is not trained");
  if (tensor.count == 0 || gradient == tensor.gradient)
    return mark_ready(id, nullptr, stream, "hand_over");
  model_.device().require_own(gradient, "the gradient given to hand_over");
  require(reinterpret_cast<std::uintptr_t>(gradient) % size_of(spec.gradient_type) == 0,
          "the gradient of \"{}\" that was given to hand_over is not aligned for {}", spec.name,
          name_of(spec.gradient_type));
  mark_ready(id, model_.frozen[id] ? nullptr : gradient, stream, "hand_over");
}

void Grains::mark_ready(TensorId id, void* handed, Stream stream, std::string_view call) {
  {
    const std::scoped_lock lock(mutex_);
    require_grain(call);
    readiness_.mark_ready(id);
    // A graph that holds only the backward pass has joined its streams by the time that it ends.
    // Its replays will not call `hand_over` again, so it must add the gradient itself.
    const bool in_partial_graph = !began_in_capture_ &&
                                  (handed != nullptr || stream != model_.stream()) &&
                                  model_.device().capturing(stream);
    if (handed != nullptr) {
      HandedOver& handed_over = accumulator_.handed_over();
      in_partial_graph ? handed_over.add_now(id, handed, stream) : handed_over.note(id, handed);
    }
    if (stream != model_.stream() && !in_partial_graph) pipeline_.other_streams().note(stream);
    weight_is_used_ = true;
    if (!grain_.last || !pipeline_.overlaps()) return;
    if (!pipeline_.release(readiness_.complete_buckets(), so_far())) return;
  }
  pipeline_.nudge();
}

void Grains::add_rows(TensorId id, const std::int64_t* indices, const void* values,
                      std::int64_t count, std::int64_t first_row) {
  TableSum& rows = tables_.at(id);
  require(count >= 0, "add_rows was given a negative count, {}", count);
  const std::scoped_lock lock(mutex_);
  require_grain("add_rows");
  if (count == 0) return;
  note_capture("add_rows was captured");
  model_.device().require_own(indices, "the list of indices of add_rows");
  model_.device().require_own(values, "the array of values of add_rows");
  weight_is_used_ = true;
  const double factor = model_.options.grain == Reduction::mean ? grain_.weight : 1;
  if (model_.frozen[id] || factor == 0) return;
  rows.add(indices, values, count, first_row, factor);
  readiness_.note_gradient(id);
}

Contribution Grains::accumulate() {
  if (!open_) return {};
  model_.team.monitor().watchdog().set_open_step({});
  model_.team.counters().compute_seconds += now() - began_;
  const std::scoped_lock lock(mutex_);
  if (!model_.device().capturing(model_.stream())) {
    if (capture_.id != 0) refuse_capture(capture_.call);
  } else if (!began_in_capture_ && (grains_.count > 1 || pipeline_.launched())) {
    refuse_capture("finish was captured");
  }
  end_grain(readiness_.has_gradient());
  open_ = false;
  return so_far();
}

}  // namespace lockstep::detail::inline step
