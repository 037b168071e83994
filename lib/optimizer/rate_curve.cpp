#include "optimizer/rate_curve.hpp"

#include <lockstep/schedule.hpp>

#include "base/access.hpp"

namespace lockstep {
namespace detail::inline optimizer {
namespace {

RateCurve curve_of(const Constant& given) { return {RateCurve::constant, given.warmup}; }
RateCurve curve_of(const Linear& given) {
  return {RateCurve::linear, given.warmup, given.total, given.end};
}
RateCurve curve_of(const Cosine& given) {
  return {RateCurve::cosine, given.warmup, given.total, given.end};
}
RateCurve curve_of(const StepDecay& given) {
  return {RateCurve::step_decay, given.warmup, given.every, given.factor};
}

template <class PublicSchedule>
auto state_of_schedule(Sized<PublicSchedule> schedule) {
  return std::make_shared<RateCurve>(curve_of(unpack(schedule)));
}

}  // namespace

void RateCurve::check() const {
  constexpr std::int64_t max_exact = std::int64_t{1} << 53;  // Checkpoints hold them in f64.
  require(warmup >= 0, "a schedule's warmup must not be negative, but is {}", warmup);
  require(warmup <= max_exact && length <= max_exact, "a schedule takes at most 2^53 updates");
  if (kind == step_decay) {
    require(length > 0, "a schedule's `every` must be at least 1, but is {}", length);
    require(factor > 0 && factor <= 1, "a schedule's factor must be in (0, 1], but is {}", factor);
  } else if (kind == linear || kind == cosine) {
    require(length > warmup,
            "a schedule's total includes its warmup and must be larger, but they are {} and {}",
            length, warmup);
    require(factor >= 0 && factor <= 1,
            "a schedule's end is a fraction of the rate, and must be in [0, 1], but is {}", factor);
  }
}

std::string RateCurve::describe() const {
  if (kind == none) return "no schedule";
  if (kind == constant) return fmt::format("Constant(warmup {})", warmup);
  if (kind == step_decay)
    return fmt::format("StepDecay(warmup {}, every {}, factor {})", warmup, length, factor);
  return fmt::format("{}(warmup {}, total {}, end {})", kind == linear ? "Linear" : "Cosine",
                     warmup, length, factor);
}

}  // namespace detail::inline optimizer

Schedule::Schedule(detail::Sized<Constant> schedule)
    : state_(detail::state_of_schedule(schedule)) {}
Schedule::Schedule(detail::Sized<Linear> schedule) : state_(detail::state_of_schedule(schedule)) {}
Schedule::Schedule(detail::Sized<Cosine> schedule) : state_(detail::state_of_schedule(schedule)) {}
Schedule::Schedule(detail::Sized<StepDecay> schedule)
    : state_(detail::state_of_schedule(schedule)) {}

}  // namespace lockstep
