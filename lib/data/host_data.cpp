#include "data/host_data.hpp"

namespace lockstep::detail::inline data {
namespace {

std::vector<Range> ranges_to_others(Messages& messages, int own_rank) {
  std::vector<Range> ranges;
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    if (rank != own_rank && !messages[rank].empty())
      ranges.push_back({messages[rank].data(), std::ssize(messages[rank]), rank});
  }
  return ranges;
}

}  // namespace

void exchange_into(TeamState& team, Messages sent, Messages& received) {
  const std::vector<Range> sends = ranges_to_others(sent, team.rank());
  const std::vector<Range> receives = ranges_to_others(received, team.rank());
  team.monitor().run(team.transport(Space::host).alltoall(sends, receives, {}));
  received[team.rank()] = std::move(sent[team.rank()]);
}

Messages exchange_messages(TeamState& team, Messages sent) {
  Messages lengths(team.size());
  for (int rank = 0; rank < team.size(); ++rank) {
    const std::size_t length = sent[rank].size();
    append(lengths[rank], &length, sizeof length);
  }
  Messages received = lengths;
  exchange_into(team, std::move(lengths), received);
  for (std::vector<std::byte>& message : received) {
    std::size_t length = 0;
    std::memcpy(&length, message.data(), sizeof length);
    message.resize(length);
  }
  exchange_into(team, std::move(sent), received);
  return received;
}

HostArray::HostArray(TeamState& team, const ArrayView& array, Stream stream, std::string_view what)
    : original_(array.data()) {
  const std::int64_t bytes = checked_bytes(array, what);
  if (bytes == 0 || team.device().space_of(original_, what) == Space::host) return;
  copy_.resize(bytes);
  team.streams().copy_and_wait(copy_.data(), original_, bytes, stream);
}

}  // namespace lockstep::detail::inline data
