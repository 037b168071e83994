// Moves samples on the ranks' hosts. GPU teams do so too, since NCCL would keep hundreds of MiB of
// GPU memory for each pair of ranks that ever exchanged one.
#pragma once

#include "base/array_view.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail::inline data {

/// Bytes for, or from, each rank.
using Messages = std::vector<std::vector<std::byte>>;

inline void append(std::vector<std::byte>& message, const void* data, std::int64_t bytes) {
  message.insert(message.end(), advance(data, 0), advance(data, bytes));
}

/// Collective. An all-to-all, for ranks that have sized `received` to fit.
void exchange_into(TeamState& team, Messages sent, Messages& received);
/// Collective. The same for ranks that do not know what is coming.
Messages exchange_messages(TeamState& team, Messages sent);

/// Collective.
template <class T>
void allreduce_on_host(TeamState& team, std::span<T> values, Op op) {
  const Range range{values.data(), static_cast<std::int64_t>(values.size_bytes())};
  team.monitor().run(team.transport(Space::host).allreduce({&range, 1}, dtype_of<T>(), op, {}));
}

/// A caller's array where the host can read it: in place, or else as a copy.
class HostArray {
 public:
  /// Waits for `stream` if the array is on the GPU. Errors call it `what`.
  HostArray(TeamState& team, const ArrayView& array, Stream stream, std::string_view what);

  [[nodiscard]] const void* data() const { return copy_.empty() ? original_ : copy_.data(); }

 private:
  const void* original_;
  std::vector<std::byte> copy_;
};

}  // namespace lockstep::detail::inline data
