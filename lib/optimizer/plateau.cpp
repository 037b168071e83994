#include "optimizer/plateau.hpp"

#include "base/error.hpp"
#include "base/floating_point.hpp"
#include "optimizer/rules/rule.hpp"

namespace lockstep::detail::inline optimizer {

void Plateau::check(const PlateauOptions& options) {
  require(options.factor > 0 && options.factor < 1,
          "a plateau's factor must be in (0, 1), but is {}", options.factor);
  require(options.patience >= 0 && options.cooldown >= 0,
          "a plateau's patience and cooldown must not be negative, but are {} and {}",
          options.patience, options.cooldown);
  require_fraction(options.threshold, "a plateau's threshold");
  require_not_negative(options.min_lr, "min_lr");
}

bool Plateau::reached(double score, const PlateauOptions& options) {
  const DefaultArithmetic scope;
  if (std::isfinite(score) && score < best_ - (options.threshold * std::fabs(best_))) {
    best_ = score;
    failures_ = 0;
  } else {
    ++failures_;
  }
  if (cooldown_ > 0) {
    --cooldown_;
    failures_ = 0;
  }
  if (failures_ <= options.patience) return false;
  cooldown_ = options.cooldown;
  failures_ = 0;
  return true;
}

void Plateau::add_saved_arrays(std::vector<SavedArray>& arrays) {
  arrays.push_back(optional_array("plateau", "best", &best_));
  arrays.push_back(optional_array("plateau", "failures", &failures_));
  arrays.push_back(optional_array("plateau", "cooldown", &cooldown_));
}

}  // namespace lockstep::detail::inline optimizer
