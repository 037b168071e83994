#include "checkpoint/finite_history.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/format/finite.hpp"
#include "checkpoint/format/reader.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

bool is_parameter(const std::string& path) { return path.starts_with("/parameters/"); }

/// Lower is better, and parameters count first.
std::pair<std::int64_t, std::int64_t> badness(const NonFinite& arrays) {
  return {std::ranges::count_if(arrays, is_parameter), std::ssize(arrays)};
}

bool holds_finite(const Reader& reader, const ArrayInfo& array) {
  if (!is_float(array.type)) return true;
  const std::int64_t width = size_of(array.type);
  const std::int64_t total = element_count(array.shape);
  const std::int64_t most = std::min(total, 16 * checksum_block_bytes / width);
  std::vector<std::byte> buffer(most * width);
  for (std::int64_t first = 0; first < total; first += most) {
    const std::int64_t count = std::min(most, total - first);
    reader.read(array, buffer.data(), first, count);
    if (!all_finite(buffer.data(), count * width, array.type)) return false;
  }
  return true;
}

}  // namespace

FiniteHistory::FiniteHistory(std::string folder, std::int64_t most) : folder_(std::move(folder)) {
  for (auto steps = committed_steps(folder_); !steps.empty() && most-- > 0; steps.pop_back()) {
    try {
      const File file = File::to_read(path_in(folder_, checkpoint_name(steps.back())));
      entries_[steps.back()] = {.metadata = read_metadata(file)};
    } catch (const Error&) {
      // A file that cannot be read is nothing to go back to, and `restore` will report it.
    }
  }
}

const NonFinite* FiniteHistory::examine(std::int64_t step, const NonFinite& suspects) {
  const auto found = entries_.find(step);
  if (found == entries_.end()) return nullptr;
  Entry& entry = found->second;
  if (entry.arrays) return &*entry.arrays;
  try {
    const Reader reader(File::to_read(path_in(folder_, checkpoint_name(step))), *entry.metadata);
    // Looking at the suspects first spares a run with a constant mask from reading whole files.
    const auto is_finite_here = [&](const std::string& path) {
      const ArrayInfo* array = reader.find(path);
      return array != nullptr && holds_finite(reader, *array);
    };
    if (std::ranges::none_of(suspects, is_finite_here)) return nullptr;
    NonFinite arrays;
    for (const ArrayInfo& array : reader.arrays()) {
      if (!holds_finite(reader, array)) arrays.insert(array.path);
    }
    entry = {.arrays = std::move(arrays)};
    return &*entry.arrays;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::corrupt) throw;
    entries_.erase(found);
    return nullptr;
  }
}

bool FiniteHistory::is_better(std::int64_t step, const NonFinite& arrays) {
  if (arrays.empty() || !std::ranges::binary_search(committed_steps(folder_), step)) return false;
  const NonFinite* found = examine(step, arrays);
  return found != nullptr && badness(*found) < badness(arrays);
}

std::set<std::int64_t> FiniteHistory::last_good(const NonFinite& arrays) {
  if (arrays.empty()) return {};
  auto least = badness(arrays);
  std::optional<std::int64_t> by_parameters;
  std::set<std::int64_t> good;
  for (auto steps = committed_steps(folder_); !steps.empty() && least.second > 0;
       steps.pop_back()) {
    const NonFinite* found = examine(steps.back(), arrays);
    if (found == nullptr || badness(*found) >= least) continue;
    if (badness(*found).first < least.first) by_parameters = steps.back();
    least = badness(*found);
    good = {steps.back(), by_parameters.value_or(steps.back())};
  }
  return good;
}

bool includes_trained_state(const NonFinite& arrays) {
  return std::ranges::any_of(arrays, [](const std::string& path) {
    return is_parameter(path) || path.starts_with("/optimizer/");
  });
}

std::string describe_arrays(const NonFinite& arrays) {
  const auto parameter = std::ranges::find_if(arrays, is_parameter);
  const std::string& first = parameter != arrays.end() ? *parameter : *arrays.begin();
  if (arrays.size() == 1) return first;
  return fmt::format("{} and {} other array{}", first, arrays.size() - 1,
                     arrays.size() > 2 ? "s" : "");
}

}  // namespace lockstep::detail::inline checkpoint
