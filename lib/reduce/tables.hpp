#pragma once

#include <deque>

#include "reduce/table_sum.hpp"

namespace lockstep::detail::inline reduce {

/// The gradients of all of a replica's tables. They share three allocations, however many they are.
class Tables {
 public:
  /// Collective.
  explicit Tables(const Model& model);

  /// In the order of their IDs.
  [[nodiscard]] const std::deque<TableSum>& all() const { return sums_; }
  /// Refuses a tensor that is not a table.
  [[nodiscard]] TableSum& at(TensorId id);
  /// Collective. Merges the rows of the ranks in `order`, and leaves each table's squared norm in
  /// `squares`. Waits for the replica's stream.
  void reduce(std::span<const int> order, bool unscales, double* squares);
  void clear();

 private:
  const Model& model_;
  Allocation exchanged_;
  Memory own_, host_numbers_;
  std::deque<TableSum> sums_;
};

}  // namespace lockstep::detail::inline reduce
