#include "data/sample_order.hpp"

#include <limits>
#include <numeric>

#include "data/host_data.hpp"

namespace lockstep::detail::inline data {
namespace {

/// Collective. The sum of `count` over the lower ranks, and over all.
std::pair<std::int64_t, std::int64_t> scan(TeamState& team, std::int64_t count) {
  const auto counts = team.agreement().allgather_values<std::int64_t>({&count, 1});
  return {std::reduce(counts.begin(), counts.begin() + team.rank()),
          std::reduce(counts.begin(), counts.end())};
}

std::span<std::int64_t> integers_in(std::vector<std::byte>& message) {
  return {reinterpret_cast<std::int64_t*>(message.data()), message.size() / sizeof(std::int64_t)};
}

/// Collective. Replaces each of the keys that this rank was sent with its place among all ranks'.
/// Higher ranks must have been sent higher keys.
void replace_with_places(TeamState& team, Messages& keys) {
  struct Entry {
    std::int64_t key;
    int sender;
    std::int64_t* where;
  };
  std::vector<Entry> entries;
  for (int sender = 0; sender < team.size(); ++sender) {
    for (std::int64_t& key : integers_in(keys[sender])) entries.push_back({key, sender, &key});
  }
  std::ranges::stable_sort(entries, {}, &Entry::key);
  team.agreement().agree([&] {
    const auto twin = std::ranges::adjacent_find(entries, {}, &Entry::key);
    if (twin == entries.end()) return;
    fail(ErrorCode::invalid_argument,
         "the reservoir was given two samples with the key {}, on rank {} and on rank {}. Give "
         "each its global index, and leave the halos out.",
         twin->key, twin->sender, std::next(twin)->sender);
  });
  std::int64_t place = scan(team, std::ssize(entries)).first;
  for (const Entry& entry : entries) *entry.where = place++;
}

}  // namespace

void SampleOrder::arrange(TeamState& team, std::int64_t count, const std::int64_t* keys) {
  enum : std::uint8_t { with_keys = 1, without_keys = 2, new_keys = 4 };
  std::vector<std::int64_t> given(keys, keys != nullptr ? keys + count : keys);
  const int kind = keys != nullptr ? with_keys : without_keys;
  const std::int64_t found =
      team.agreement().allreduce((count > 0 ? kind : 0) | (given != keys_ ? new_keys : 0), MPI_BOR);
  if ((found & with_keys) == 0) {
    keys_.reset();
    places_.resize(count);
    const auto [first, total] = scan(team, count);
    std::iota(places_.begin(), places_.end(), first);
    total_ = total;
  } else if ((found & without_keys) != 0) {
    fail(ErrorCode::mismatch, "some ranks gave the reservoir keys, and others did not");
  } else if ((found & new_keys) != 0) {
    sort_by_key(team, given);
    total_ = team.agreement().allreduce(count, MPI_SUM);
    keys_ = std::move(given);
  }
}

// Each rank sorts an equal part of the range of the keys, and tells their senders the places.
void SampleOrder::sort_by_key(TeamState& team, const std::vector<std::int64_t>& keys) {
  using Limits = std::numeric_limits<std::int64_t>;
  Agreement& agreement = team.agreement();
  const auto lowest = static_cast<std::uint64_t>(
      agreement.allreduce(keys.empty() ? Limits::max() : std::ranges::min(keys), MPI_MIN));
  const auto highest = static_cast<std::uint64_t>(
      agreement.allreduce(keys.empty() ? Limits::min() : std::ranges::max(keys), MPI_MAX));
  const std::uint64_t width = ((highest - lowest) / team.size()) + 1;
  const auto sorter_of = [&](std::int64_t key) {
    return team.size() == 1 ? 0 : (static_cast<std::uint64_t>(key) - lowest) / width;
  };

  Messages answers(team.size());
  for (const std::int64_t key : keys) append(answers[sorter_of(key)], &key, sizeof key);
  Messages to_sort = exchange_messages(team, answers);
  replace_with_places(team, to_sort);
  exchange_into(team, std::move(to_sort), answers);

  std::vector<std::size_t> taken(team.size());
  places_.clear();
  for (const std::int64_t key : keys) {
    const std::size_t sorter = sorter_of(key);
    places_.push_back(integers_in(answers[sorter])[taken[sorter]++]);
  }
}

}  // namespace lockstep::detail::inline data
