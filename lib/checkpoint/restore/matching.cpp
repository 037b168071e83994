#include "checkpoint/restore/matching.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <unordered_map>

namespace lockstep::detail {
namespace {

class Differences {
 public:
  void add(std::string line) {
    if (++count_ <= most_shown) text_ += "\n  " + std::move(line);
  }
  void add_unlike(const ArrayInfo& found, const ArrayInfo& wanted) {
    add(fmt::format("{} is {} in the file, and {} here", found.path,
                    describe(found.type, found.shape), describe(wanted.type, wanted.shape)));
  }

  void throw_if_any(const Source& source, std::string_view what, std::string_view remedy) const {
    if (count_ == 0) return;
    const std::string more =
        count_ > most_shown ? fmt::format("\n  and {} more", count_ - most_shown) : "";
    fail(ErrorCode::mismatch, "\"{}\" does not match {}:{}{}\n{}", source.path(), what, text_, more,
         remedy);
  }

 private:
  static constexpr int most_shown = 20;
  std::string text_;
  int count_ = 0;
};

bool fits_exactly(const ArrayInfo& found, const TrackedArray& array) {
  const ArrayInfo& wanted = array.stored;
  // A parameter is saved as its f32 master only while it has an optimizer.
  const bool convertible =
      array.group == "parameters" && is_float(found.type) && is_float(wanted.type);
  if ((found.type != wanted.type && !convertible) || found.shape.size() != wanted.shape.size()) {
    return false;
  }
  const int free_extents =
      array.text != nullptr || array.distribution == Distribution::per_rank ? 1 : 0;
  return std::equal(wanted.shape.begin() + free_extents, wanted.shape.end(),
                    found.shape.begin() + free_extents);
}

/// The groups of a tracked model or optimizer. An untracked array in one of them is a mismatch.
class Scopes {
 public:
  void add(const TrackedArray& array) {
    if (array.optional || array.group == "arrays" || array.group == "text" ||
        array.group == "rank_state") {
      return;
    }
    const std::string prefix = array.prefix.empty() ? "" : "/" + array.prefix;
    (array.has_slot ? with_slots_ : plain_).insert("/" + array.group + prefix);
    if (array.group == "parameters") plain_.insert("/buffers" + prefix);
    if (array.group == "buffers") plain_.insert("/parameters" + prefix);
  }

  [[nodiscard]] bool contain(std::string_view path) const {
    return plain_.contains(parent(path)) || with_slots_.contains(parent(parent(path)));
  }

 private:
  static std::string_view parent(std::string_view path) { return path.substr(0, path.rfind('/')); }

  std::set<std::string, std::less<>> plain_, with_slots_;
};

bool fits_loosely(const ArrayInfo& found, const ArrayInfo& wanted) {
  // MATLAB has no vectors, and stores one as a matrix of one row or column.
  const auto squeezed = [](Shape shape) {
    std::erase(shape, 1);
    return shape;
  };
  return (found.type == wanted.type || (is_float(found.type) && is_float(wanted.type))) &&
         squeezed(found.shape) == squeezed(wanted.shape);
}

/// Drops "/parameters" or "/buffers", so that a tensor is found whichever kind it was saved as.
std::string_view without_kind(std::string_view path) {
  for (const std::string_view kind : {"/parameters/", "/buffers/"}) {
    if (path.starts_with(kind)) return path.substr(kind.size() - 1);
  }
  return path;
}

/// For each group, written as "/" or "/a/b/", the arrays in it that are named like a tensor.
using Candidates = std::map<std::string, std::map<std::size_t, const ArrayInfo*>>;

Candidates find_candidates(const Source& source, const std::vector<TrackedArray>& arrays) {
  const auto dotted = [](std::string name) {
    std::ranges::replace(name, '/', '.');
    return name;
  };
  std::unordered_map<std::string, std::size_t> exact;
  std::unordered_map<std::string, std::size_t> loose;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    exact.emplace(arrays[i].name, i);
    loose.emplace(dotted(arrays[i].name), i);
  }
  Candidates candidates;
  for (const ArrayInfo& found : source.arrays()) {
    const std::string path(without_kind(found.path));
    for (std::size_t slash = 0; slash != std::string::npos; slash = path.find('/', slash + 1)) {
      const std::string group = path.substr(0, slash + 1);
      const std::string written = path.substr(slash + 1);
      const std::string name = decode_name(written);
      if (const auto hit = exact.find(exact.contains(name) ? name : written); hit != exact.end()) {
        candidates[group][hit->second] = &found;
      } else if (const auto like = loose.find(dotted(name)); like != loose.end()) {
        candidates[group].emplace(like->second, &found);
      }
    }
  }
  return candidates;
}

/// The group with the most names, and among equals the one nearest the root.
std::string best_group(const Source& source, const Candidates& candidates) {
  std::vector<std::string> best;
  std::pair<std::size_t, std::ptrdiff_t> best_score;
  for (const auto& [group, found] : candidates) {
    const std::pair score(found.size(), -std::ranges::count(group, '/'));
    if (score > best_score) best.clear();
    if (score >= best_score) best.push_back(group);
    best_score = std::max(best_score, score);
  }
  if (best.size() > 1) {
    fail(ErrorCode::mismatch,
         "\"{}\" has the model's names both in {} and in {}. Choose with LoadOptions::group.",
         source.path(), best[0], best[1]);
  }
  return best.empty() ? "/" : best[0];
}

/// The caller names a path of HDF5 groups, or a prefix as it was given to `track_under`.
std::string chosen_group(const std::string& given, const Candidates& candidates) {
  std::string as_prefix = "/" + encode_name(given) + "/";
  if (candidates.contains(as_prefix)) return as_prefix;
  std::string path = given.starts_with('/') ? given : "/" + given;
  if (!path.ends_with('/')) path += '/';
  return std::string(without_kind(path));
}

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
    } else if (found != nullptr && !array.optional) {
      differences.add_unlike(*found, array.stored);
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

NameMatch match_names(const Source& source, const std::vector<TrackedArray>& arrays,
                      const std::optional<std::string>& group, bool strict) {
  Candidates candidates = find_candidates(source, arrays);
  const std::string within =
      group ? chosen_group(*group, candidates) : best_group(source, candidates);
  const auto& found = candidates[within];
  if (found.empty() && !arrays.empty() && !strict) {
    fail(ErrorCode::mismatch, "\"{}\" has none of the model's tensors, such as \"{}\", in {}",
         source.path(), arrays[0].name, within);
  }

  NameMatch match;
  Differences differences;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const auto entry = found.find(i);
    if (entry == found.end()) {
      match.missing.push_back(arrays[i].name);
      if (strict) differences.add(fmt::format("\"{}\" is not in {}", arrays[i].name, within));
    } else if (fits_loosely(*entry->second, arrays[i].stored)) {
      match.items.push_back({entry->second, &arrays[i]});
    } else {
      differences.add_unlike(*entry->second, arrays[i].stored);
    }
  }
  differences.throw_if_any(source, "the model",
                           "Shapes must agree. To leave out tensors that the file lacks, turn off "
                           "LoadOptions::strict.");
  return match;
}

}  // namespace lockstep::detail
