#include "checkpoint/distributed/redistribution.hpp"

#include <algorithm>

#include "transport/mpi/messages.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

/// The elements that one rank's box has in another rank's window. They travel as one message.
struct Transfer {
  int peer = 0;
  ElementRange part;  ///< Counted within the box.
  std::byte* data = nullptr;
  std::int64_t bytes = 0;
};

/// Where the box of `rank` would lie in memory that holds `range` of the array.
BoxMemory in_file_order(void* data, const Decomposition& decomposition, int rank,
                        ElementRange range) {
  BoxMemory memory = {.data = data, .strides = strides_of(decomposition.global())};
  memory.offset = offset_of(decomposition.box(rank).first, memory.strides) - range.begin;
  return memory;
}

void await_messages(Monitor& monitor, Messages& messages) {
  monitor.wait([&] { return messages.done(); }, "the other ranks' parts of a distributed array");
}

}  // namespace

/// The transfers of this rank in one round. Once they have arrived, it stands for the window's
/// elements.
class Redistribution::Round final : public ScatteredElements {
 public:
  Round(const Redistribution& owner, const Decomposition& decomposition, std::int64_t number)
      : owner_(owner), decomposition_(decomposition), number_(number) {
    std::byte* next = owner.window_parts_.get();
    for (int peer = 0; peer < owner.team_.size(); ++peer) {
      const ElementRange part = decomposition.part(peer, window());
      if (part.size() == 0) continue;
      window_parts_.push_back({peer, part, next, part.size() * decomposition.width()});
      next += window_parts_.back().bytes;
    }
  }

  [[nodiscard]] ElementRange window() const { return window_of(owner_.team_.rank()); }
  /// One for each rank that holds some of this rank's window, which may include this rank.
  [[nodiscard]] const std::vector<Transfer>& window_parts() const { return window_parts_; }

  /// One for each other rank whose window this rank holds some of. A rank may hold all of several
  /// windows, so they come in batches that each fit the buffer.
  [[nodiscard]] std::vector<std::vector<Transfer>> own_parts() const {
    const TeamState& team = owner_.team_;
    std::vector<std::vector<Transfer>> batches;
    std::int64_t used = owner_.window_bytes_;
    // Each rank starts with another peer, so that none gets all of its messages at once.
    for (int shift = 1; shift < team.size(); ++shift) {
      const int peer = (team.rank() + shift) % team.size();
      const ElementRange part = decomposition_.part(team.rank(), window_of(peer));
      const std::int64_t bytes = part.size() * decomposition_.width();
      if (bytes == 0) continue;
      if (used + bytes > owner_.window_bytes_) {
        batches.emplace_back();
        used = 0;
      }
      batches.back().push_back({peer, part, owner_.own_parts_.get() + used, bytes});
      used += bytes;
    }
    return batches;
  }

  void gather(void* to, ElementRange range, Stream /*stream*/) const override {
    for (const Transfer& transfer : window_parts_) {
      const Shape& count = decomposition_.box(transfer.peer).count;
      copy_box(*owner_.host_, in_file_order(to, decomposition_, transfer.peer, range),
               packed(transfer.data, count, transfer.part), count,
               decomposition_.part(transfer.peer, range), decomposition_.width(), nullptr);
    }
  }

  /// Fills one of `window_parts` from the whole window, which `from` holds in the file's order.
  void pack(const Transfer& transfer, void* from) const {
    const Shape& count = decomposition_.box(transfer.peer).count;
    copy_box(*owner_.host_, packed(transfer.data, count, transfer.part),
             in_file_order(from, decomposition_, transfer.peer, window()), count, transfer.part,
             decomposition_.width(), nullptr);
  }

 private:
  [[nodiscard]] ElementRange window_of(int rank) const {
    const std::int64_t size = owner_.window_bytes_ / decomposition_.width();
    const ElementRange all = decomposition_.exchanged(rank);
    const std::int64_t begin = std::min(all.begin + (number_ * size), all.end);
    return {begin, std::min(begin + size, all.end)};
  }

  const Redistribution& owner_;
  const Decomposition& decomposition_;
  const std::int64_t number_;
  std::vector<Transfer> window_parts_;
};

void Redistribution::prepare() {
  if (window_bytes_ > 0) return;
  // A small window stays in cache between its copies. But it is cut into a message for each rank,
  // so it grows with the team to keep those long.
  const std::int64_t wanted = std::min({team_.size() * mib, 16 * mib, staging_bytes_ / 8});
  const std::int64_t blocks = std::max<std::int64_t>(wanted / checksum_block_bytes, 1);
  const std::int64_t bytes = team_.agreement().allreduce(blocks, MPI_MIN) * checksum_block_bytes;
  team_.agreement().agree([&] {
    for (Memory* buffer : {&window_parts_, &own_parts_}) {
      if (!*buffer) *buffer = team_.device().allocate_pinned(bytes, "checkpoint staging");
    }
  });
  comm_ = team_.monitor().comm().duplicate();
  window_bytes_ = bytes;
}

std::int64_t Redistribution::rounds(const Decomposition& decomposition) const {
  return divide_up(decomposition.most_exchanged() * decomposition.width(), window_bytes_);
}

void Redistribution::wait_for_copies(Space space, Stream stream) {
  if (space == Space::device) team_.streams().wait_for(stream);
}

// A rank posts all of a round's receives before it waits for any send, so batches cannot deadlock.
void Redistribution::to_file(const Subarray& subarray, Space space, Stream stream,
                             const Take& take) {
  const std::int64_t count = rounds(subarray.decomposition());
  for (std::int64_t number = 0; number < count; ++number) {
    const Round round(*this, subarray.decomposition(), number);
    Messages incoming(comm_, window_bytes_);
    for (const auto& [peer, part, data, bytes] : round.window_parts()) {
      peer == team_.rank() ? subarray.pack(data, part, stream)
                           : incoming.receive(data, bytes, peer);
    }
    for (const std::vector<Transfer>& batch : round.own_parts()) {
      for (const Transfer& transfer : batch) subarray.pack(transfer.data, transfer.part, stream);
      wait_for_copies(space, stream);
      Messages outgoing(comm_, window_bytes_);
      for (const Transfer& each : batch) outgoing.send(each.data, each.bytes, each.peer);
      await_messages(team_.monitor(), outgoing);
    }
    if (round.window().size() == 0) continue;
    await_messages(team_.monitor(), incoming);
    wait_for_copies(space, stream);
    take(round.window(), round);
  }
}

// This is the mirror image: a rank posts all of a round's sends before it waits for any receive.
void Redistribution::from_file(const Subarray& subarray, Space space, Stream stream,
                               const Read& read) {
  const std::int64_t count = rounds(subarray.decomposition());
  for (std::int64_t number = 0; number < count; ++number) {
    const Round round(*this, subarray.decomposition(), number);
    // The buffer of the batches is free until the window has been cut into its parts.
    void* const window = own_parts_.get();
    if (round.window().size() > 0) read(round.window(), window);
    Messages outgoing(comm_, window_bytes_);
    for (const Transfer& transfer : round.window_parts()) {
      round.pack(transfer, window);
      const auto& [peer, part, data, bytes] = transfer;
      peer == team_.rank() ? subarray.unpack(data, part, stream) : outgoing.send(data, bytes, peer);
    }
    for (const std::vector<Transfer>& batch : round.own_parts()) {
      Messages incoming(comm_, window_bytes_);
      for (const Transfer& each : batch) incoming.receive(each.data, each.bytes, each.peer);
      await_messages(team_.monitor(), incoming);
      for (const Transfer& transfer : batch) subarray.unpack(transfer.data, transfer.part, stream);
      wait_for_copies(space, stream);
    }
    await_messages(team_.monitor(), outgoing);
    wait_for_copies(space, stream);
  }
}

}  // namespace lockstep::detail::inline checkpoint
