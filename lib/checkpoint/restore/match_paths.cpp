#include "checkpoint/restore/match_paths.hpp"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "checkpoint/restore/differences.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

bool fits_exactly(const ArrayInfo& found, const TrackedArray& array) {
  const ArrayInfo& wanted = array.stored;
  // A parameter is saved as its f32 master only while it has an optimizer.
  const bool convertible =
      array.group == "parameters" && is_float(found.type) && is_float(wanted.type);
  if ((found.type != wanted.type && !convertible) || found.shape.size() != wanted.shape.size()) {
    return false;
  }
  const int free_extents =
      array.text != nullptr || array.ragged || array.distribution == Distribution::per_rank ? 1 : 0;
  return std::equal(wanted.shape.begin() + free_extents, wanted.shape.end(),
                    found.shape.begin() + free_extents);
}

/// The groups of a tracked model or optimizer. An untracked array in one of them is a mismatch.
class Scopes {
 public:
  void add(const TrackedArray& array) {
    if (array.optional || array.from_caller || array.group == "rank_state") return;
    const std::string prefix = array.prefix.empty() ? "" : "/" + array.prefix;
    (array.has_slot ? with_slots_ : plain_).insert("/" + array.group + prefix);
    if (array.group == "parameters") plain_.insert("/buffers" + prefix);
    if (array.group == "buffers") plain_.insert("/parameters" + prefix);
  }

  [[nodiscard]] bool contain(std::string_view path) const {
    const bool is_average = path.substr(path.rfind('/') + 1) == average_slot;
    return plain_.contains(parent(path)) ||
           (with_slots_.contains(parent(parent(path))) && !is_average);
  }

 private:
  static std::string_view parent(std::string_view path) { return path.substr(0, path.rfind('/')); }

  std::set<std::string, std::less<>> plain_, with_slots_;
};

}  // namespace

std::vector<ReadItem> match_paths(const Source& source, const std::vector<TrackedArray>& arrays) {
  std::vector<ReadItem> items;
  Differences differences;
  Scopes scopes;
  std::unordered_set<const ArrayInfo*> tracked;
  for (const TrackedArray& array : arrays) {
    scopes.add(array);
    const ArrayInfo* found = source.find(array.stored.path);
    tracked.insert(found);
    if (found != nullptr && fits_exactly(*found, array)) {
      items.push_back({found, &array});
    } else if (found != nullptr && (!array.optional || array.has_slot)) {
      differences.add_unlike(*found, array.stored);
      if (array.from_caller && array.distribution == Distribution::per_rank) {
        differences.add(
            "(a subdomain restores on any ranks if it is saved with track_distributed)");
      }
    } else if (!array.optional) {
      differences.add(fmt::format("{} is not in the file", array.stored.path));
    }
  }
  for (const ArrayInfo& found : source.arrays()) {
    if (!tracked.contains(&found) && scopes.contain(found.path)) {
      differences.add(fmt::format("{} is only in the file", found.path));
    }
  }
  differences.throw_if_any(source, "what is tracked",
                           "Resume with the model and optimizer that saved it, or start in another "
                           "folder and take its parameters with load_parameters.");
  return items;
}

}  // namespace lockstep::detail::inline checkpoint
