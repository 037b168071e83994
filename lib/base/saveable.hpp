// How replicas, optimizers, samplers and the like show their state to checkpoints: as named arrays.
#pragma once

#include <lockstep/types.hpp>

#include <functional>
#include <numeric>
#include <string>
#include <string_view>

namespace lockstep::detail::inline base {

/// Consecutive elements of an array, in host, device or managed memory.
struct Extent {
  std::int64_t first = 0;
  std::int64_t count = 0;
  void* data = nullptr;
};

enum class Distribution {
  replicated,  ///< Every rank holds the same whole array, as one extent.
  sharded,     ///< Each checksum block is held by exactly one rank.
  per_rank,    ///< Every rank holds a whole array of its own, as one extent.
  decomposed,  ///< It is cut into `rows`, or anywhere if it is the caller's own array.
};

/// An array in host memory of which each rank holds some consecutive rows, in the order of the
/// ranks.
struct RowBlocks {
  std::vector<std::int64_t> counts;  ///< For each rank.
  void* data = nullptr;              ///< This rank's.
};

/// Lets a save read arrays that the caller cannot write while the caller's stream goes on.
class LateReader {
 public:
  virtual ~LateReader() = default;

  /// The stream for the reads. It follows what the caller's holds at a save's first call.
  virtual Stream begin() = 0;
  /// Holds back the arrays' next change until what is now on that stream is done.
  virtual void end() = 0;
};

/// Stored at /GROUP[/PREFIX]/NAME[/SLOT], where PREFIX is the one that it is tracked under.
struct SavedArray {
  std::string group;
  std::string name;  ///< Not yet percent-encoded.
  std::string slot;  ///< May be empty.
  DType type = f32;
  Shape shape;
  Distribution distribution = Distribution::replicated;
  std::vector<Extent> extents;  ///< This rank's, in ascending order.
  /// Whether it depends on options that a resumed run may change. If so, neither a file that lacks
  /// it nor one that has it in excess is a mismatch. Such arrays have groups of their own.
  bool optional = false;
  /// For a small replicated array: is shown the saved elements before anything is overwritten, and
  /// throws to refuse the checkpoint. What `restored` throws comes too late, and fails the team.
  std::function<void(const void*)> vet = {};
  LateReader* late = nullptr;  ///< If a save may read it in the background.
  /// For an optional array: is called on every rank, ahead of `restored`, if the file lacked it.
  std::function<void()> if_missing = {};
  RowBlocks rows = {};  ///< For a decomposed array, in place of `extents`.
};

/// The moving average. It is the one optional array that shares a group with required ones.
inline constexpr std::string_view average_slot = "ema";

/// An array, or a single number, that is the same on every rank.
template <class T>
SavedArray required_array(std::string_view group, std::string_view name, T* data,
                          const Shape& shape = {}) {
  const std::int64_t count =
      std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
  return {.group = std::string(group),
          .name = std::string(name),
          .type = dtype_of<T>(),
          .shape = shape,
          .extents = {{0, count, data}}};
}

template <class T>
SavedArray optional_array(std::string_view group, std::string_view name, T* data,
                          const Shape& shape = {}) {
  SavedArray array = required_array(group, name, data, shape);
  array.optional = true;
  return array;
}

class Saveable {
 public:
  Saveable() = default;
  Saveable(const Saveable&) = delete;
  Saveable& operator=(const Saveable&) = delete;
  virtual ~Saveable() = default;

  /// The arrays as they are now, in the same order on every rank. Not collective.
  [[nodiscard]] virtual std::vector<SavedArray> arrays() = 0;
  /// The stream that orders every access to those in device memory.
  [[nodiscard]] virtual Stream stream() const { return nullptr; }
  /// Collective. Throws on all ranks if state that should be the same on all is not.
  virtual void check_before_save() {}
  /// Throws, on all ranks alike, if the arrays may not be overwritten now.
  virtual void check_before_restore() {}
  /// Collective. Called after the arrays were overwritten, to derive everything else from them.
  virtual void restored() {}
};

}  // namespace lockstep::detail::inline base
