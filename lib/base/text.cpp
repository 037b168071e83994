#include "base/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <vector>

namespace lockstep::detail::inline base {
namespace {

std::string join_first(std::vector<std::string> items, std::string_view separator) {
  constexpr std::size_t most = 8;
  if (const std::size_t count = items.size(); count > most) {
    items.resize(most);
    items.push_back(fmt::format("and {} more", count - most));
  }
  return fmt::format("{}", fmt::join(items, separator));
}

}  // namespace

std::string describe_ranks(std::span<const int> ranks, std::span<const std::string> hosts) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  std::set<std::string> names;
  for (const int rank : ranks) names.insert(hosts[rank]);
  return fmt::format("rank{} {} ({})", ranks.size() == 1 ? "" : "s", join_first(runs, ", "),
                     join_first({names.begin(), names.end()}, ", "));
}

std::string describe_by_rank(std::span<const std::string> values,
                             std::span<const std::string> hosts) {
  std::map<std::string_view, std::vector<int>> holders;
  for (int rank = 0; rank < std::ssize(values); ++rank) holders[values[rank]].push_back(rank);
  std::vector<std::string> phrases;
  for (int rank = 0; rank < std::ssize(values); ++rank) {
    const std::vector<int>& ranks = holders[values[rank]];
    if (ranks.front() == rank) {
      phrases.push_back(fmt::format("{} on {}", values[rank], describe_ranks(ranks, hosts)));
    }
  }
  return join_first(phrases, "; ");
}

std::string describe_bytes(std::int64_t bytes) {
  constexpr std::array units = {"bytes", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < units.size(); ++unit) value /= 1024;
  return fmt::format("{:.4g} {}", value, units[unit]);
}

}  // namespace lockstep::detail::inline base
