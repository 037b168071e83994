#pragma once

#include <lockstep/array_view.hpp>
#include <lockstep/team.hpp>

namespace lockstep {

/// One of the arrays that make up a sample, such as its input or its target.
struct SampleField {
  std::string name;  ///< Names it in checkpoints and messages.
  DType type = f32;  ///< Of the elements.
  Shape shape;       ///< Of one sample.
};

/// For `Reservoir`.
struct ReservoirOptions {
  std::int64_t capacity = 0;  ///< The samples that all ranks keep between them.
  std::int64_t batch = 0;     ///< Samples in a global batch.
  /// Samples in a grain. 0 gives each rank one grain, whose size then depends on the team's.
  std::int64_t grain = 0;
  /// About how many of the latest samples it draws on, for data that drifts: older ones fade out.
  /// It is at least the capacity. With 0, every sample so far is as likely to be kept.
  std::int64_t horizon = 0;
  std::uint64_t seed = 0;   ///< Decides the random choices.
  Stream stream = nullptr;  ///< Orders the reading of samples in device memory.
};

/// Keeps a random selection of the samples that a running solver makes, and deals out batches. It
/// lives in host memory, divided evenly among the ranks. Neither what it keeps nor its batches
/// depend on which rank added a sample, or on the number of ranks.
///
/// Restoring brings back the samples, the position and `seed`. The fields and the capacity must be
/// those of the saved run.
class LOCKSTEP_API Reservoir : public Trackable {
 public:
  /// Makes an empty reservoir. Every rank passes the same fields and options.
  /// Collective, between steps; waits for the ranks;
  /// fails on all: invalid_argument, mismatch, out_of_memory.
  Reservoir(Team& team, const std::vector<SampleField>& fields, const ReservoirOptions& options)
      : Reservoir(team, fields, detail::sized(options)) {}

  /// Offers this rank's samples, which may be none. `samples` has an array for each field, whose
  /// first axis counts them. It waits for the stream if one is on a GPU.
  ///
  /// `keys`, in host memory, numbers each sample in a way that is independent of the decomposition,
  /// as the global index of its cell is. They must be distinct, and may have gaps. Without keys,
  /// the samples are taken in the order of the ranks.
  /// Collective, between steps; waits for the ranks, and the stream if the samples are on a GPU;
  /// fails on all: invalid_argument.
  void add(const ArrayViews& samples, const std::int64_t* keys = nullptr);
  /// Draws a batch of distinct samples, and returns this rank's grains: none, one or many. The
  /// batch is short while the reservoir holds fewer samples.
  /// Collective, between steps; waits for the ranks; fails on all: mismatch.
  const std::vector<Grain>& next();
  /// One field of the samples of such a grain. It is a copy in host memory, which the caller may
  /// change, and is valid until `next` is called again.
  /// Local; no wait; fails here: invalid_argument.
  [[nodiscard]] ArrayView samples(int field, const Grain& grain) const;

  /// The samples that all ranks hold. Local; no wait; no errors.
  [[nodiscard]] std::int64_t size() const;
  /// The samples that all ranks have offered since the start of the run.
  /// Local; no wait; no errors.
  [[nodiscard]] std::int64_t seen() const;
  /// Batches drawn since the start of the run. Local; no wait; no errors.
  [[nodiscard]] std::int64_t batches() const;

 private:
  Reservoir(Team& team, const std::vector<SampleField>& fields,
            detail::Sized<ReservoirOptions> options);
};

}  // namespace lockstep
