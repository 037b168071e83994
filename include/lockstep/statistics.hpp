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
  /// `stream` orders all of its work on device memory.
  /// Collective, between steps; waits for the ranks;
  /// fails on all: invalid_argument, mismatch, out_of_memory.
  Statistics(Team& team, std::int64_t features, Stream stream = nullptr);

  /// Takes in this rank's samples, which may be none. If they are on a GPU it waits for the stream,
  /// and copies them to the host. A NaN or an infinity throws on every rank, and changes nothing.
  /// Collective, between steps; waits for the ranks, and the stream if the samples are on a GPU;
  /// fails on all: invalid_argument.
  void add(const ArrayView& samples);
  /// Subtracts each feature's mean, and divides by its standard deviation unless that is 0. It
  /// works in place, and is not collective. It throws if no sample has been added.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  void normalise(const ArrayView& samples) const;
  /// The reverse. Local; no wait; fails here: invalid_argument, invalid_state.
  void denormalise(const ArrayView& samples) const;

  /// The values of each feature that have been added since the start of the run.
  /// Local; no wait; no errors.
  [[nodiscard]] std::int64_t count() const;
  /// The number of features. Local; no wait; no errors.
  [[nodiscard]] std::int64_t features() const;
  /// The mean of each feature. Local; no wait; no errors.
  [[nodiscard]] const std::vector<double>& mean() const;
  /// The mean of the squared deviations. Local; no wait; no errors.
  [[nodiscard]] const std::vector<double>& variance() const;
};

}  // namespace lockstep
