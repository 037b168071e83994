// What a `Checkpoints` tracks, seen as one list of arrays with their paths in the file.
#pragma once

#include <list>
#include <unordered_set>

#include "base/saveable.hpp"
#include "checkpoint/distributed/ragged.hpp"
#include "checkpoint/format/format.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail::inline checkpoint {

struct TrackedArray {
  ArrayInfo stored;
  Distribution distribution = Distribution::replicated;
  /// The parts that this rank holds. Per-rank state starts at this rank's row of the stored array.
  std::vector<Extent> extents;
  Space space = Space::host;
  Stream stream = nullptr;

  std::string group;
  std::string prefix;  ///< Percent-encoded.
  std::string name;    ///< As the caller gave it.
  bool has_slot = false;
  bool optional = false;
  bool from_caller = false;  ///< It is no part of a replica, an optimizer or a sampler.
  std::function<void(const void*)> vet;
  LateReader* late = nullptr;
  std::function<void()> if_missing;
  std::string* text = nullptr;  ///< The caller's string, if the array stands for one.
  /// This rank's part of a decomposed array. It takes the place of `extents`.
  std::shared_ptr<const Subarray> subarray = {};
  /// Set if the number of rows changes. Each save then makes a new `subarray`, and each restore new
  /// `extents`.
  std::shared_ptr<const RaggedArray> ragged = {};
};

/// Whether some of its elements are written and read by a rank that does not hold them. The answer
/// is the same on every rank.
inline bool needs_exchange(const TrackedArray& array) {
  return array.subarray && array.subarray->decomposition().most_exchanged() > 0;
}

class Registry {
 public:
  explicit Registry(TeamState& team) : team_(team) {}

  void add(const std::string& prefix, std::shared_ptr<Saveable> item);
  /// One of the caller's own arrays, held whole by every rank.
  void add_array(const std::string& name, void* data, DType type, const Shape& shape,
                 Distribution distribution, Stream stream);
  void add_text(const std::string& name, std::string& text);
  /// Collective, and throws on all ranks or on none.
  void add_distributed(const std::string& name, void* data, DType type, const Shape& shape,
                       const Subdomain& subdomain, Stream stream);
  void add_ragged(const std::string& name, DType type, const Shape& row, Resizable storage,
                  Dealing dealing, Stream stream);
  /// Forgets the caller's own arrays of this name.
  void remove(const std::string& name);
  void remove(const Saveable& item);

  /// Before a restore, strings and ragged arrays are listed as empty, since the file decides their
  /// lengths.
  enum class Purpose { save, restore };

  struct Listing {
    std::vector<TrackedArray> arrays;
    std::uint64_t signature = 0;  ///< Changes with any path, type or shape.
    /// The memory of the arrays that say how many rows of a ragged array each rank has.
    std::list<std::vector<std::int64_t>> row_counts = {};
  };
  /// Collective. Throws unless every rank lists the same arrays.
  Listing list(Purpose purpose);
  /// Collective. Tells the items that the arrays last listed were overwritten.
  void notify_restored();

 private:
  struct Item {
    std::string prefix;
    std::shared_ptr<Saveable> state;
    bool is_model = false;
  };

  [[nodiscard]] TrackedArray locate(SavedArray array, const std::string& prefix,
                                    Stream stream) const;
  void require_untracked(const TrackedArray& array) const;
  void add_own(TrackedArray array);
  std::vector<TrackedArray> collect(Purpose purpose);
  /// Collective. Gives the listing's ragged arrays their present shapes, and appends their counts.
  void measure_ragged(Listing& listing);
  /// A device that can copy memory in `space`.
  [[nodiscard]] Device& device_for(Space space) const;

  TeamState& team_;
  const std::unique_ptr<Device> host_ = open_host();
  std::vector<Item> items_;
  std::vector<TrackedArray> own_;
  std::unordered_set<std::string> own_paths_;
};

/// Forgets a replica, an optimizer or a sampler. No save may be in flight.
void stop_tracking(Checkpoints& checkpoints, const Trackable& item);

/// Refuses two arrays with one path, and an array whose path is another's group.
void require_distinct_paths(const std::vector<TrackedArray>& arrays);

}  // namespace lockstep::detail::inline checkpoint
