#pragma once

#include "base/saveable.hpp"
#include "optimizer/groups.hpp"
#include "optimizer/update_kernels.hpp"

namespace lockstep::detail::inline optimizer {

/// The settings of an optimizer that can change between steps. Each change goes to the device in
/// stream order, so a captured graph sees it. A refused change changes nothing.
class Tuning {
 public:
  /// `groups` has the settings that the optimizer was made with, and must outlive this.
  Tuning(const Model& model, const Groups& groups, const OptimizerOptions& options);

  [[nodiscard]] const Hyperparameters* rules_on_device() const { return device_rules_.data(); }
  [[nodiscard]] const CommonSettings* common_on_device() const { return device_common_.data(); }
  /// Refuses a group that the optimizer lacks.
  [[nodiscard]] const Hyperparameters& rule(int group) const;
  [[nodiscard]] const RateCurve& schedule() const { return common_.schedule; }
  /// The rates, and whatever else has changed since the optimizer was made, for ranks to compare.
  [[nodiscard]] const std::string& describe() const;

  // An empty `group` means all that have the setting.
  void set_rate(std::optional<int> group, double lr);
  void set_weight_decay(std::optional<int> group, double weight_decay);
  void set_betas(std::optional<int> group, double beta1, double beta2);
  void set_momentum(std::optional<int> group, double momentum);
  void set_clip(double clip);
  void set_schedule(const RateCurve& schedule);
  /// Multiplies the rates, but takes none below `least`. Returns whether any has changed.
  bool reduce_rates(double factor, double least);

  void add_saved_arrays(std::vector<SavedArray>& arrays);
  /// Takes the saved rates. Takes each other saved setting if the saved run started with the same
  /// one as this program; otherwise the program has been changed on purpose, and its setting stays.
  void restored();

 private:
  using GroupRow = std::array<double, 6>;
  using CurveRow = std::array<double, 4>;
  /// What a checkpoint holds.
  struct Record {
    std::vector<double> rates;
    std::vector<GroupRow> first_groups, groups;
    std::array<double, 3> first_options;  ///< `clip`, `ema` and `skip_above`.
    double clip;
    CurveRow first_schedule, schedule;
  };

  void change(std::optional<int> group, const std::function<void(Hyperparameters&)>& edit);
  void restore_groups();
  void restore_options();
  void restore_schedule();
  void warn_of_override(std::string_view what, std::string_view set, std::string_view saved) const;
  void warn_of_change(std::string_view what, std::string_view saved, std::string_view now) const;
  void write_rules(int first, std::span<const Hyperparameters> rules);
  void write_common();

  const Model& model_;
  const Groups& groups_;
  const OptimizerOptions options_;
  std::vector<Hyperparameters> rules_;
  CommonSettings common_;
  RateCurve first_schedule_;
  DeviceArray<Hyperparameters> device_rules_;
  DeviceArray<CommonSettings> device_common_;
  mutable std::optional<std::string> description_;
  Record record_;
};

}  // namespace lockstep::detail::inline optimizer
