#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench.hpp"
#include "device.hpp"
#include "report.hpp"

namespace lockstep::bench {

inline constexpr std::int64_t kib = 1024, mib = 1024 * kib, gib = 1024 * mib;
inline constexpr std::int64_t float_bytes = sizeof(float);

/// Prepares its input, does the work once, and returns the milliseconds that count.
using Contender = std::function<double()>;

double median(std::vector<double> values);
/// Collective. The largest of the ranks' values.
double largest(double value);

/// What every suite is given: a team of all ranks, their device, the clock and the report.
class Context {
 public:
  /// Collective.
  explicit Context(const Options& options);

  [[nodiscard]] const Options& options() const { return options_; }
  Team& team() { return team_; }
  Device& device() { return *device_; }
  [[nodiscard]] bool on_gpu() const { return team_.device() == DeviceKind::cuda; }
  /// `size` divided by --shrink, rounded up.
  [[nodiscard]] std::int64_t shrunk(std::int64_t size) const;
  /// Whether to run the cases whose names start with `prefix`.
  [[nodiscard]] bool wants(const std::string& prefix) const;

  /// Collective. Starts the ranks together, and returns the slowest one's milliseconds.
  double time(const Work& work);
  /// Collective. Each contender's median. After a round to warm up they take turns, so that a
  /// drift of the machine's speed touches all alike. The race takes `share` of --seconds.
  std::vector<double> race(const std::vector<Contender>& contenders, double share = 1) const;
  /// Collective. Throws on every rank unless `what` is `right` on all.
  void check(bool right, const std::string& what) const;

  void report(const Row& row);
  void note(const std::string& text) const;
  void skip(const std::string& name, const std::string& reason) const;
  /// Throws if nothing was reported.
  void finish() const;

 private:
  Options options_;
  Team team_;
  std::unique_ptr<Device> device_;
  std::optional<Report> report_;  // On rank 0.
  bool reported_ = false;
};

}  // namespace lockstep::bench
