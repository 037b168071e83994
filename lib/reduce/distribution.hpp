#pragma once

#include "model/model.hpp"

namespace lockstep::detail::inline reduce {

/// The places, other than its own, to which a rank writes each block of values that it updates.
struct Mirrors {
  std::vector<std::ptrdiff_t> offsets;  ///< From this rank's copy to each peer's.
  bool fit_in_cache = true;

  void write(void* values, std::int64_t bytes) const;
};

/// The last stage of a sharded step: every rank gets the values that the others have updated.
class ValueDistribution {
 public:
  explicit ValueDistribution(const Model& model);

  /// Where ranks can address each other's values, the update writes each block to its mirrors while
  /// that block is in cache. Elsewhere there are none.
  [[nodiscard]] const Mirrors& mirrors() const { return mirrors_; }
  /// Collective, after an update that wrote to the mirrors.
  void distribute();
  /// Collective. Sends every owner's values, frozen ones too.
  void allgather_all();

 private:
  void allgather(const std::function<bool(const Bucket&)>& wanted);

  const Model& model_;
  Mirrors mirrors_;
  std::vector<std::vector<Range>> slices_;  ///< For each bucket.
};

}  // namespace lockstep::detail::inline reduce
