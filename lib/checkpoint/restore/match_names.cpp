#include "checkpoint/restore/match_names.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "checkpoint/restore/differences.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

std::string dotted(std::string name) {
  std::ranges::replace(name, '/', '.');
  return name;
}

/// Drops "/parameters" or "/buffers", so that a tensor is found whichever kind it was saved as.
std::string_view without_kind(std::string_view path) {
  for (const std::string_view kind : {"/parameters/", "/buffers/"}) {
    if (path.starts_with(kind)) return path.substr(kind.size() - 1);
  }
  return path;
}

/// For each group, written as "/" or "/a/b/": the path that is named like each tensor, by its
/// index.
using Candidates = std::map<std::string, std::map<std::size_t, std::string>>;

Candidates find_candidates(const Source& source, const std::vector<TrackedArray>& arrays,
                           const std::string& prefix) {
  std::unordered_map<std::string, std::size_t> exact;
  std::unordered_map<std::string, std::size_t> loose;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    exact.emplace(prefix + arrays[i].name, i);
    loose.emplace(dotted(prefix + arrays[i].name), i);
  }
  // A name in the file that lacks the prefix is taken as it is.
  for (std::size_t i = 0; i < arrays.size(); ++i) loose.emplace(dotted(arrays[i].name), i);

  Candidates candidates;
  const auto consider = [&](const std::string& found) {
    const std::string path(without_kind(found));
    for (std::size_t slash = 0; slash != std::string::npos; slash = path.find('/', slash + 1)) {
      const std::string group = path.substr(0, slash + 1);
      const std::string written = path.substr(slash + 1);
      const std::string name = decode_name(written);
      if (const auto hit = exact.find(exact.contains(name) ? name : written); hit != exact.end()) {
        candidates[group][hit->second] = found;
      } else if (const auto like = loose.find(dotted(name)); like != loose.end()) {
        candidates[group].emplace(like->second, found);
      }
    }
  };
  for (const ArrayInfo& array : source.arrays()) consider(array.path);
  for (const Unreadable& entry : source.unreadable()) consider(entry.path);
  return candidates;
}

/// The shortest prefix, such as "module.", with which the file has one of the model's names.
std::string guess_prefix(const Source& source, const std::vector<TrackedArray>& arrays) {
  std::set<std::string_view> names;
  for (const TrackedArray& array : arrays) names.insert(array.name);
  std::string shortest;
  for (const ArrayInfo& array : source.arrays()) {
    const std::string name = decode_name(array.path.substr(array.path.rfind('/') + 1));
    for (std::size_t end = 0; (end = name.find('.', end) + 1) != 0;) {
      const bool shorter = shortest.empty() || end < shortest.size();
      if (shorter && names.contains(name.substr(end))) shortest = name.substr(0, end);
    }
  }
  return shortest;
}

/// DistributedDataParallel and torch.compile put these before every name of the module they wrap.
bool is_wrapper_prefix(std::string_view prefix) {
  return prefix == "module." || prefix == "_orig_mod." || prefix == "module._orig_mod." ||
         prefix == "_orig_mod.module.";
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

class NameMatcher {
 public:
  NameMatcher(const Source& source, const std::vector<TrackedArray>& arrays,
              const LoadOptions& options)
      : source_(source), arrays_(arrays), options_(options) {}

  NameMatch run() {
    choose_group(options_.strip_prefix != nullptr ? options_.strip_prefix : "");
    if (found().empty() && options_.strip_prefix == nullptr) {
      const std::string guess = guess_prefix(source_, arrays_);
      if (is_wrapper_prefix(guess)) choose_group(guess);
    }
    if (found().empty() && !arrays_.empty()) explain_no_match();
    for (std::size_t i = 0; i < arrays_.size(); ++i) match_tensor(i);
    differences_.throw_if_any(source_, "the model",
                              "To leave out tensors that the file lacks, turn off "
                              "LoadOptions::strict. To leave out those "
                              "of another shape, turn on LoadOptions::skip_mismatched.");
    list_extra();
    return std::move(match_);
  }

 private:
  void choose_group(const std::string& prefix) {
    candidates_ = find_candidates(source_, arrays_, prefix);
    group_ = options_.group != nullptr ? chosen_group(options_.group, candidates_)
                                       : best_group(source_, candidates_);
  }
  const std::map<std::size_t, std::string>& found() { return candidates_[group_]; }

  void explain_no_match() {
    differences_.add(fmt::format("it has none of the model's tensors, such as \"{}\", in {}",
                                 arrays_[0].name, group_));
    if (const std::string guess = guess_prefix(source_, arrays_); !guess.empty()) {
      differences_.add(fmt::format(
          "its names start with \"{}\", which LoadOptions::strip_prefix can remove", guess));
    }
    for (const Unreadable& entry : source_.unreadable()) {
      if (entry.broken_link) differences_.add(entry.path + " " + entry.reason);
    }
  }

  void match_tensor(std::size_t index) {
    const TrackedArray& tensor = arrays_[index];
    const auto entry = found().find(index);
    const ArrayInfo* array = entry != found().end() ? source_.find(entry->second) : nullptr;
    if (array == nullptr) return leave_out(tensor, entry != found().end() ? entry->second : "");

    const ArrayInfo& wanted = tensor.stored;
    const bool convertible =
        array->type == wanted.type || (is_float(array->type) && is_float(wanted.type));
    if (!same_squeezed_shape(*array, wanted) && options_.skip_mismatched) {
      match_.missing.push_back(tensor.name);
      match_.warnings.push_back(
          fmt::format("\"{}\" was not loaded: it is {} in the file, and {} here", tensor.name,
                      describe(array->type, array->shape), describe(wanted.type, wanted.shape)));
    } else if (convertible && same_squeezed_shape(*array, wanted)) {
      match_.items.push_back({array, &tensor});
    } else {
      differences_.add_unlike(*array, wanted);
    }
  }

  /// `path` is the unreadable dataset of that name, if there is one.
  void leave_out(const TrackedArray& tensor, const std::string& path) {
    match_.missing.push_back(tensor.name);
    for (const Unreadable& entry : source_.unreadable()) {
      const bool hides_it = entry.broken_link &&
                            dotted(group_ + tensor.name)
                                .starts_with(dotted(std::string(without_kind(entry.path + "/"))));
      if (entry.path != path && !hides_it) continue;
      const std::string line =
          fmt::format("\"{}\" cannot be loaded: {} {}", tensor.name, entry.path, entry.reason);
      return options_.strict || entry.broken_link ? differences_.add(line)
                                                  : match_.warnings.push_back(line);
    }
    if (options_.strict) differences_.add(fmt::format("\"{}\" is not in {}", tensor.name, group_));
  }

  void list_extra() {
    std::set<std::string_view> used;
    std::set<std::string_view> named_like_a_tensor;
    for (const auto& [group, paths] : candidates_) {
      for (const auto& [index, path] : paths)
        (group == group_ ? used : named_like_a_tensor).insert(path);
    }
    // In a checkpoint, the other groups hold optimizer state and other models.
    const auto has_kind = [](std::string_view path) { return without_kind(path) != path; };
    const bool checkpoint = !used.empty() && std::ranges::all_of(used, has_kind);
    for (const ArrayInfo& array : source_.arrays()) {
      const std::string_view path = without_kind(array.path);
      if (used.contains(array.path) || !path.starts_with(group_)) continue;
      if (checkpoint && (!has_kind(array.path) || path.rfind('/') >= group_.size())) continue;
      match_.extra.push_back(&array);
      if (!named_like_a_tensor.contains(array.path)) match_.foreign.push_back(&array);
    }
  }

  const Source& source_;
  const std::vector<TrackedArray>& arrays_;
  const LoadOptions& options_;
  Candidates candidates_;
  std::string group_;
  Differences differences_;
  NameMatch match_;
};

}  // namespace

NameMatch match_names(const Source& source, const std::vector<TrackedArray>& arrays,
                      const LoadOptions& options) {
  return NameMatcher(source, arrays, options).run();
}

bool same_squeezed_shape(const ArrayInfo& a, const ArrayInfo& b) {
  const auto squeezed = [](Shape shape) {
    std::erase(shape, 1);
    return shape;
  };
  return squeezed(a.shape) == squeezed(b.shape);
}

}  // namespace lockstep::detail::inline checkpoint
