#include "optimizer/lbfgs/lbfgs_state.hpp"

#include "base/floating_point.hpp"
#include "base/hash.hpp"
#include "optimizer/attachment.hpp"
#include "optimizer/rules/rule.hpp"

namespace lockstep::detail::inline optimizer {
namespace {

constexpr std::int64_t max_history = 1000;

void check_parameters(const Model& model) {
  for (TensorId id = 0; id < model.storage.size(); ++id) {
    const TensorSpec& spec = *model.storage[id].spec;
    if (!spec.trained() || (spec.dense() && !is_16_bit_float(spec.type))) continue;
    fail(ErrorCode::unsupported, "L-BFGS takes parameters of f32 or f64, and \"{}\" is {}",
         spec.name, spec.dense() ? name_of(spec.type) : "a table");
  }
}

/// Collective. Checks the options, and has the reduction leave each sum with its block's owner.
LbfgsOptions set_up(ReplicaState& replica, const LbfgsOptions& options) {
  Agreement& agreement = replica.model().team.agreement();
  agreement.agree([&] {
    require(options.history >= 1 && options.history <= max_history,
            "L-BFGS takes a history of 1 to {}, not {}", max_history, options.history);
    require(options.max_trials >= 1, "max_trials must be at least 1, not {}", options.max_trials);
    require_not_negative(options.gradient_tolerance, "gradient_tolerance");
    require_not_negative(options.loss_tolerance, "loss_tolerance");
    require(std::isfinite(options.first_move) && options.first_move > 0,
            "first_move must be finite and positive, but is {}", options.first_move);
    check_parameters(replica.model());
  });
  agreement.require_same(
      "the options of L-BFGS",
      fmt::format("history {}, gradient_tolerance {}, loss_tolerance {}, first_move {}, "
                  "max_trials {}",
                  options.history, options.gradient_tolerance, options.loss_tolerance,
                  options.first_move, options.max_trials),
      "Every rank must make the same optimizer.");
  replica.pipeline().reducers().set_sharded(true);
  replica.pipeline().expect_updates();
  return options;
}

void check_bounds(double lower, double upper, const std::function<std::string()>& describe_what) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (lower <= upper && lower < infinity && upper > -infinity) return;
  fail(ErrorCode::invalid_argument, "no number lies between the bounds {} and {} of {}", lower,
       upper, describe_what());
}

/// The nearest f32 bounds that lie within the given ones, if there are any.
std::array<double, 2> round_inwards(double lower, double upper) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  auto low = static_cast<float>(lower), high = static_cast<float>(upper);
  if (low < lower) low = std::nextafter(low, infinity);
  if (high > upper) high = std::nextafter(high, -infinity);
  return low <= high ? std::array<double, 2>{low, high} : std::array{lower, upper};
}

}  // namespace

LbfgsState::LbfgsState(std::shared_ptr<ReplicaState> replica, const LbfgsOptions& options)
    : replica_(std::move(replica)),
      model_(enter_construction(*replica_, "making an Lbfgs")),
      options_(set_up(*replica_, options)),
      space_(model_),
      history_(space_, options.history),
      distribution_(model_),
      bound_hashes_(model_.storage.size()) {
  const std::vector<Vector> vectors = space_.allocate(3);
  point_ = vectors[0], gradient_ = vectors[1], direction_ = vectors[2];
  replica_->set_masters(this);
}

void LbfgsState::enter_bounds_call(TensorId id) {
  TeamState& team = model_.team;
  team.collectives().enter(fmt::format("set_bounds(replica {})", model_.number));
  team.agreement().agree([&] {
    require(model_.at(id).spec->trained(), "\"{}\" is not trained, so it takes no bounds",
            model_.name(id));
    if (!awaits_evaluation_) return;
    fail(ErrorCode::invalid_state, "bounds cannot change between lbfgs.next and lbfgs.step");
  });
  team.agreement().require_same("the parameter to bound", model_.name(id),
                                "Every rank must set the same bounds.");
  bounds_changed_ = true;
  if (mask_ != nullptr) return;
  const std::vector<Vector> vectors = space_.allocate(3);
  bounds_ = {vectors[0], vectors[1]}, mask_ = vectors[2];
  space_.launch(FillVector{{}, bounds_.lower, -std::numeric_limits<double>::infinity()});
  space_.launch(FillVector{{}, bounds_.upper, std::numeric_limits<double>::infinity()});
}

void LbfgsState::set_bounds(TensorId id, double lower, double upper) {
  enter_bounds_call(id);
  const std::string name = fmt::format("\"{}\"", model_.name(id));
  model_.team.agreement().require_same("the bounds of " + name,
                                       fmt::format("{} and {}", lower, upper),
                                       "Every rank must set the same bounds.");
  check_bounds(lower, upper, [&] { return std::string(name); });
  const auto kept =
      model_.at(id).spec->type == f32 ? round_inwards(lower, upper) : std::array{lower, upper};
  space_.fill(bounds_.lower, id, kept[0]);
  space_.fill(bounds_.upper, id, kept[1]);
  bound_hashes_[id] = hash_bytes(kept.data(), sizeof kept);
}

void LbfgsState::set_bounds(TensorId id, const CallersArray& lower, const CallersArray& upper) {
  enter_bounds_call(id);
  const SavedArray kept_lower = space_.part_of(bounds_.lower, id, {});
  const std::string what = fmt::format("a bound of \"{}\"", model_.name(id));
  model_.team.agreement().agree([&] { require_fit(lower, kept_lower, what); });
  bound_hashes_[id] = check_everywhere(
      model_, std::array{lower, upper}, what,
      [&](std::int64_t index, std::span<const double> bounds) {
        check_bounds(bounds[0], bounds[1],
                     [&] { return fmt::format("element {} of \"{}\"", index, model_.name(id)); });
      });
  keep_part(model_, kept_lower, lower.data);
  keep_part(model_, space_.part_of(bounds_.upper, id, {}), upper.data);
}

void LbfgsState::settle_restart() {
  if (frozen_ != model_.frozen.describe()) must_restart_ = true;
  frozen_ = model_.frozen.describe();
  if (!std::exchange(must_restart_, false)) return;
  phase_ = unstarted;
  awaits_evaluation_ = false;
  history_.clear();
}

void LbfgsState::follow_bounds() {
  if (!std::exchange(bounds_changed_, false)) return;
  const auto hash = static_cast<std::int64_t>(hash_text(bytes_of<std::uint64_t>(bound_hashes_)));
  if (std::exchange(followed_bounds_, hash) != hash) {  // Wider bounds may allow more progress.
    decrease_ = std::numeric_limits<double>::max();
    if (phase_ == stalled) phase_ = accepted;
  }
  if (phase_ == unstarted || move_to(point_, nullptr, 0) == 0) return;
  phase_ = unstarted;
  history_.clear();
}

bool LbfgsState::next() {
  settle_restart();
  // A rank that alone has restarted is at another phase, or has no history.
  model_.team.collectives().enter(fmt::format("lbfgs.next({}, {})", model_.title(),
                                              phase_ == unstarted ? "at its start" : "under way"));
  replica_->announce(ReplicaEvent::access);
  {
    const DefaultArithmetic scope;
    follow_bounds();
    status_ = phase_ == stalled ? LbfgsStatus::stalled : LbfgsStatus::running;
    if (phase_ == accepted) status_ = begin_search();
    if (phase_ == searching) {
      move_to(point_, direction_, search_.step());
    } else {
      move_to(phase_ == unstarted ? nullptr : point_, nullptr, 0);
    }
  }
  distribution_.allgather_all();
  awaits_evaluation_ = status_ == LbfgsStatus::running;
  replica_->updated();
  return awaits_evaluation_;
}

LbfgsStatus LbfgsState::begin_search() {
  double largest = 0;
  for (const Measures& block :
       space_.measure(ProjectGradient{{}, point_, gradient_, mask_, bounds_}))
    largest = std::max(largest, block[0]);
  if (largest <= options_.gradient_tolerance) return LbfgsStatus::small_gradient;
  if (decrease_ <= options_.loss_tolerance) return LbfgsStatus::small_decrease;
  if (aim()) return LbfgsStatus::running;
  history_.clear();
  if (aim()) return LbfgsStatus::running;
  phase_ = stalled;
  return LbfgsStatus::stalled;
}

bool LbfgsState::aim() {
  const bool has_scale = history_.descend(direction_, gradient_, mask_);
  move_to(point_, nullptr, 0);
  const double slope =
      total(space_.measure(MeasureTrial{{}, point_, gradient_, direction_, gradient_, bounds_}))[0];
  if (!std::isfinite(slope) || slope >= 0) return false;
  // Straight downhill, the slope is minus the square of the direction's length.
  search_ = {loss_, slope, has_scale ? 1 : options_.first_move / std::sqrt(-slope)};
  phase_ = searching;
  return true;
}

double LbfgsState::move_to(Vector point, Vector direction, double step) {
  return total(space_.measure(
      MoveParameters{{}, point, direction, step, bounds_, model_.frozen.on_device()}))[0];
}

bool LbfgsState::step() {
  const Tracer::Span span(model_.team.tracer(), "step");
  if (model_.device().capturing(stream()))
    fail(ErrorCode::unsupported, "L-BFGS cannot be captured in a graph: it waits for the stream");
  const bool was_awaited = awaits_evaluation_;
  settle_restart();
  const Reduced reduced = replica_->take_reduced(
      fmt::format("lbfgs.step({}{})", model_.title(), awaits_evaluation_ ? "" : ", restarted"));
  const Verdict verdict = replica_->judge().wait_for_verdict();
  if (!std::exchange(awaits_evaluation_, false) || verdict.idle) {
    replica_->clear();
    if (was_awaited && !verdict.idle) return false;  // The evaluation was from before a restart.
    fail(ErrorCode::invalid_state, "{}",
         was_awaited ? "lbfgs.step came with no grain on any rank, so there is no loss"
                     : "lbfgs.step came without a point to evaluate. Call it once after each "
                       "lbfgs.next that returns true.");
  }
  ++evaluations_;
  space_.take_gradient(history_.next_turn(), reduced, replica_->judge().latest());
  const DefaultArithmetic scope;
  saw_a_loss_ = saw_a_loss_ || verdict.loss != 0;
  const LineSearch::Outcome outcome = judge_trial(verdict);
  if (outcome == LineSearch::Outcome::accept) accept(verdict.loss);
  if (outcome == LineSearch::Outcome::fail) abandon_search();
  return outcome == LineSearch::Outcome::accept;
}

LineSearch::Outcome LbfgsState::judge_trial(const Verdict& verdict) {
  const bool finite = verdict.applies && std::isfinite(verdict.loss);
  if (phase_ == unstarted) {
    if (finite) return LineSearch::Outcome::accept;
    fail(ErrorCode::not_finite, "L-BFGS cannot start where the {} is not finite",
         verdict.nonfinite_tensor < 0
             ? "loss"
             : fmt::format("gradient of \"{}\"", model_.name(verdict.nonfinite_tensor)));
  }
  const auto [slope, predicted, stopped] = total(space_.measure(
      MeasureTrial{{}, point_, gradient_, direction_, history_.next_turn(), bounds_}));
  if (!finite || !std::isfinite(slope)) return search_.retreat(options_.max_trials);
  return search_.advance({verdict.loss, slope, predicted, stopped > 0}, options_.max_trials);
}

void LbfgsState::accept(double loss) {
  space_.launch(AcceptTrial{{}, point_, gradient_, history_.next_move(), history_.next_turn()});
  decrease_ = std::numeric_limits<double>::max();
  if (phase_ == searching) {
    history_.push();
    ++iterations_;
    decrease_ = (loss_ - loss) / std::max({std::fabs(loss_), std::fabs(loss), 1.0});
  }
  loss_ = loss;
  phase_ = accepted;
}

// A history can mislead, so the next search goes straight downhill, unless this one did.
void LbfgsState::abandon_search() {
  phase_ = history_.empty() ? stalled : accepted;
  history_.clear();
  if (phase_ == accepted || saw_a_loss_ || loss_ != 0) return;
  fail(ErrorCode::invalid_state,
       "the loss has been 0 in every evaluation, though the gradient has not. L-BFGS needs the "
       "loss too: call add_loss in each grain.");
}

std::vector<SavedArray> LbfgsState::arrays() {
  settle_restart();
  std::vector<SavedArray> arrays = {required_array("lbfgs", "phase", &phase_),
                                    required_array("lbfgs", "loss", &loss_),
                                    required_array("lbfgs", "decrease", &decrease_),
                                    required_array("lbfgs", "bounds_hash", &followed_bounds_),
                                    required_array("lbfgs", "iterations", &iterations_),
                                    required_array("lbfgs", "evaluations", &evaluations_)};
  history_.add_saved_arrays(arrays);
  search_.add_saved_arrays(arrays);
  for (const TensorId id : model_.storage.parameters()) {
    arrays.push_back(space_.part_of(point_, id, "point"));
    arrays.push_back(space_.part_of(gradient_, id, "gradient"));
    arrays.push_back(space_.part_of(direction_, id, "direction"));
    history_.add_saved_vectors(arrays, id);
  }
  return arrays;
}

void LbfgsState::restored() {
  must_restart_ = awaits_evaluation_ = false;
  bounds_changed_ = true;
  frozen_ = model_.frozen.describe();
  status_ = LbfgsStatus::running;
}

}  // namespace lockstep::detail::inline optimizer
