// Moves arrays between the caller, who has them whole, and the ranks, which each keep a part. The
// caller's memory may be on the host or on the device. Each call waits for the replica's stream.
#pragma once

#include "base/saveable.hpp"
#include "model/model.hpp"

namespace lockstep::detail::inline optimizer {

/// An array of the caller's.
struct CallersArray {
  const void* data;
  std::int64_t count;
  DType type;
};

/// Refuses an array whose type and size are not those of `kept`, which is called `what`.
void require_fit(const CallersArray& given, const SavedArray& kept, std::string_view what);

/// Collective. Copies the whole of `kept` to `to`, on each rank where that is not null.
void gather_whole(const Model& model, const SavedArray& kept, void* to);

/// Copies this rank's part of a whole array into `kept`.
void keep_part(const Model& model, const SavedArray& kept, const void* from);

/// Sees the elements at one index of some arrays, and throws to refuse them.
using ElementCheck = std::function<void(std::int64_t index, std::span<const double> elements)>;

/// Collective. Throws on every rank unless `check` accepts all the elements of these arrays, which
/// have one size, and every rank has the same ones. Returns a hash of them.
std::uint64_t check_everywhere(const Model& model, std::span<const CallersArray> arrays,
                               std::string_view what, const ElementCheck& check);

}  // namespace lockstep::detail::inline optimizer
