#pragma once

#include <mutex>

#include "model/model.hpp"

namespace lockstep::detail::inline reduce {

/// The gradients of the current grain that are in the caller's memory. Thread-safe.
class HandedOver {
 public:
  /// Collective.
  explicit HandedOver(const Model& model);

  void note(TensorId id, void* gradient);
  /// Adds one at once, instead of noting it: to the tensor's noted one if it has that, and
  /// otherwise to the replica's gradient.
  void add_now(TensorId id, void* gradient, Stream stream) const;
  [[nodiscard]] bool any() const { return any_; }
  /// Returns `Sums::handed` for kernels on those blocks that follow on `stream`.
  [[nodiscard]] void* const* publish(BlockRange blocks, Stream stream);
  /// Ends the grain.
  void forget();

 private:
  const Model& model_;
  std::mutex mutex_;
  std::atomic<bool> any_ = false;
  // These are by the tensor's place among the parameters.
  std::vector<void*> addresses_;
  /// A tied tensor has several parts, which are added into its gradient in the order that they
  /// came.
  std::multimap<int, void*> tied_;
  DeviceArray<void*> table_;
  /// What `table_` holds. Allocators tend to give every step the same addresses, and then nothing
  /// need be written. It is not trusted once a graph exists, because replays write the table too.
  std::vector<void*> published_;
  bool in_a_graph_ = false;
};

}  // namespace lockstep::detail::inline reduce
