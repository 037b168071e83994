// Arrays of rows whose number differs by rank and changes. The file holds the rows of all ranks as
// one array, in the order of the ranks, and beside it the number that each rank had.
#pragma once

#include <lockstep/checkpoints.hpp>

#include "checkpoint/distributed/subarray.hpp"

namespace lockstep::detail::inline checkpoint {

/// What a restore does with rows that a team of another size has saved.
enum class Dealing {
  evenly,   ///< The rows keep their order, and are divided evenly among the ranks.
  by_rank,  ///< Each rank gets what the rank of its number saved, or else keeps what it has.
};

struct RaggedArray {
  Resizable storage;
  std::int64_t row_elements = 1;
  Dealing dealing = Dealing::evenly;
};

/// The group of the file that holds such rows.
std::string group_of(Dealing dealing);
/// The path of the array that says how many of the rows called `name` each rank had.
std::string row_counts_path(const std::string& name, Dealing dealing);

/// Storage with room for `capacity` rows, of which the caller uses `count`.
Resizable fixed_storage(const std::string& name, void* data, std::int64_t capacity,
                        std::int64_t row_elements, std::int64_t& count);

/// The number of rows that this rank has now. `what` names the array in an error.
std::int64_t rows_held(const RaggedArray& array, std::string_view what);

/// The cut of an array of shape `global` in which the ranks have `counts` rows each.
Decomposition cut_into_rows(const Shape& global, std::span<const std::int64_t> counts,
                            std::int64_t width);

/// The rows that a restore gives to `rank` of `ranks`, out of `total` that were saved with `counts`
/// on each rank. Empty if the rank is to keep what it has.
std::optional<ElementRange> rows_to_restore(Dealing dealing, std::span<const std::int64_t> counts,
                                            std::int64_t total, int rank, int ranks);

}  // namespace lockstep::detail::inline checkpoint
