#include "replica/step.hpp"

#include <cmath>

#include "base/clock.hpp"

namespace lockstep::detail {
namespace {

void check_weight(double weight) {
  require(std::isfinite(weight), "a grain's weight must be finite, not {}", weight);
}

}  // namespace

Step::Step(const Model& model, Reducer& reducer)
    : model_(model), reducer_(reducer), readiness_(model) {}

Step::~Step() {
  if (phase_ == Phase::grain) model_.team.monitor().watchdog().set_open_step({});
}

void Step::require_between_steps(std::string_view call) const {
  if (phase_ != Phase::grain) return;
  fail(ErrorCode::invalid_state,
       "{} came between begin and finish. Call it after finish, or after the optimizer's step.",
       call);
}

void Step::require_grain(std::string_view call) const {
  if (phase_ != Phase::grain) {
    fail(ErrorCode::invalid_state, "{} came outside a grain. Call begin first.", call);
  }
}

void Step::check_next_grain(const Grain& grain) const {
  check_weight(grain.weight);
  if (phase_ == Phase::finished) {
    fail(ErrorCode::invalid_state,
         "begin came while the last step's gradient was still there. Call clear after finish.");
  }
  if (phase_ == Phase::grain && grain_.last) {
    fail(ErrorCode::invalid_state,
         "begin came after this rank's last grain. Finish the step first, or give every grain but "
         "the last `last = false`.");
  }
  if (!model_.options.reproducible) return;
  require(grain.index >= 0 && grain.index < Run::max_index, "{} is not a valid index for a grain",
          grain.index);
  require(phase_ == Phase::idle || grain.index == grain_.index + 1,
          "grain {} follows grain {}, but a reproducible step needs each rank's grains to be "
          "consecutive",
          grain.index, grain_.index);
}

void Step::begin(const Grain& grain) {
  Monitor& monitor = model_.team.monitor();
  monitor.check();
  {
    const std::scoped_lock lock(mutex_);
    check_next_grain(grain);
    if (phase_ == Phase::grain) {
      end_grain(false);
      reducer_.dense().stow(grains_, grain_.weight);
    } else {
      readiness_.start_step();
      reducer_.open();
      grains_.first = grain.index;
      began_ = now();
    }
    ++grains_.count;
    grain_ = grain;
    weight_is_used_ = false;
    readiness_.start_grain();
    phase_ = Phase::grain;
  }
  if (model_.team.size() == 1) return;
  monitor.watchdog().set_open_step([this] {
    const std::scoped_lock lock(mutex_);
    return readiness_.describe_missing();
  });
}

void Step::end_grain(bool last) {
  reducer_.other_streams().hold(model_.stream());
  reducer_.other_streams().forget();
  reducer_.accounts().tally(grain_.weight, std::exchange(loss_, 0),
                            last ? readiness_.claimed() : std::span<const std::uint8_t>());
}

void Step::set_weight(double weight) {
  const std::scoped_lock lock(mutex_);
  require_grain("set_weight");
  check_weight(weight);
  if (weight_is_used_) {
    fail(ErrorCode::invalid_state, "set_weight came after the grain's first ready or add_rows");
  }
  grain_.weight = weight;
}

void Step::add_loss(double loss) {
  const std::scoped_lock lock(mutex_);
  require_grain("add_loss");
  loss_ += loss;
}

void Step::ready(TensorId id, Stream stream) {
  const TensorSpec& spec = *model_.at(id).spec;
  require(spec.trained(), "\"{}\" is not trained, so it cannot be made ready", spec.name);
  {
    const std::scoped_lock lock(mutex_);
    require_grain("ready");
    if (stream != model_.stream()) reducer_.other_streams().note(stream);
    readiness_.mark_ready(id);
    weight_is_used_ = true;
    if (!grain_.last || !reducer_.overlaps()) return;
    if (!reducer_.release(readiness_.complete_buckets(), grains_, grain_.weight)) return;
  }
  reducer_.nudge();
}

TableSum& Step::table(TensorId id) const {
  const TensorSpec& spec = *model_.at(id).spec;
  require(spec.kind == TensorKind::table, "\"{}\" is not a table", spec.name);
  return *std::ranges::lower_bound(reducer_.tables(), id, {}, &TableSum::id);
}

void Step::add_rows(TensorId id, const std::int64_t* indices, const void* values,
                    std::int64_t count, std::int64_t first_row) {
  TableSum& rows = table(id);
  require(count >= 0, "add_rows was given a negative count, {}", count);
  const std::scoped_lock lock(mutex_);
  require_grain("add_rows");
  if (count == 0) return;
  model_.device().require_own(indices, "the list of indices of add_rows");
  model_.device().require_own(values, "the array of values of add_rows");
  weight_is_used_ = true;
  const double factor = model_.options.grain == Reduction::mean ? grain_.weight : 1;
  if (model_.frozen[id] || factor == 0) return;
  rows.add(indices, values, count, first_row, factor);
  readiness_.claim(id);
}

void Step::finish(Goal goal, std::string_view call) {
  TeamState& team = model_.team;
  reducer_.require_finishable(call);
  const Tracer::Span span(team.tracer(), "finish");
  const double start = now();
  if (phase_ == Phase::grain) {
    team.monitor().watchdog().set_open_step({});
    team.counters().compute_seconds += start - began_;
    const std::scoped_lock lock(mutex_);
    end_grain(true);
  }
  phase_ = Phase::idle;
  try {
    reducer_.finish(goal, call, std::exchange(grains_, {}), grain_.weight);
  } catch (const Error&) {
    if (!team.monitor().failed()) {
      reducer_.accounts().discard();
      clear();
    }
    throw;
  }
  team.counters().exposed_seconds += now() - start;
  if (goal != Goal::gradients) return;
  if (model_.has_staged_gradients) {
    model_.launch_on_blocks(Expose{model_.blocks.data()}, model_.stream());
  }
  phase_ = Phase::finished;
}

void Step::consumed() {
  const DenseSum& dense = reducer_.dense();
  if (dense.sharded() && !dense.cleared_others()) {
    model_.launch_on_blocks(Clear{model_.blocks.data(), model_.team.rank()}, model_.stream());
  }
  forget();
}

void Step::clear() {
  require_between_steps("clear");
  model_.launch_on_blocks(Clear{model_.blocks.data()}, model_.stream());
  forget();
}

void Step::forget() {
  for (TableSum& table : reducer_.tables()) table.clear();
  phase_ = Phase::idle;
}

}  // namespace lockstep::detail
