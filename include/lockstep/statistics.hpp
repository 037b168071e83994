#pragma once

#include <lockstep/array_view.hpp>
#include <lockstep/team.hpp>

namespace lockstep {

/// The running mean and variance of each feature, over the samples of all ranks. Their bits do not
/// depend on which rank added a sample, or on the number of ranks.
///
/// Arrays are f32 or f64, and have the shape [samples, features, ...]. Any further axes, such as a
/// grid's, count as more samples.
class LOCKSTEP_API Statistics : public Trackable {
 public:
  /// Collective. `stream` orders all of its work on device memory.
  Statistics(Team& team, std::int64_t features, Stream stream = nullptr);

  /// Collective, between steps. Takes in this rank's samples, which may be none. If they are on a
  /// GPU it waits for the stream, and copies them to the host. A NaN or an infinity throws on every
  /// rank, and changes nothing.
  void add(const ArrayView& samples);
  /// Subtracts each feature's mean, and divides by its standard deviation unless that is 0. It
  /// works in place, and is not collective. It throws if no sample has been added.
  void normalise(const ArrayView& samples) const;
  /// The reverse.
  void denormalise(const ArrayView& samples) const;

  /// The values of each feature that have been added since the start of the run.
  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] std::int64_t features() const;
  [[nodiscard]] const std::vector<double>& mean() const;
  /// The mean of the squared deviations.
  [[nodiscard]] const std::vector<double>& variance() const;
};

}  // namespace lockstep
