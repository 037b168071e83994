#pragma once

#include "control/monitor.hpp"

namespace lockstep::detail::inline control {

/// The small collectives with which the ranks' hosts agree on things. Each is collective, waits
/// under the deadline, and belongs inside a call that all ranks are known to have entered.
class Agreement {
 public:
  explicit Agreement(Monitor& monitor) : monitor_(monitor) {}

  [[nodiscard]] int rank() const { return monitor_.rank(); }
  [[nodiscard]] int size() const { return monitor_.size(); }
  [[nodiscard]] const std::vector<std::string>& hosts() const { return monitor_.hosts(); }
  [[nodiscard]] Monitor& monitor() const { return monitor_; }

  /// Runs `action`; if it throws on any rank, throws the lowest such rank's error on all.
  void agree(const std::function<void()>& action);
  /// Throws on all ranks unless `value` is the same on all: "ranks disagree on WHAT: ... REMEDY".
  void require_same(std::string_view what, std::string_view value, std::string_view remedy);
  /// The first index at which the ranks' equally long lists differ, or -1.
  std::int64_t first_difference(std::span<const std::uint64_t> values);
  std::int64_t allreduce(std::int64_t value, MPI_Op op);
  /// The root's bytes, of any length.
  std::string broadcast(std::string_view bytes, int root);
  /// Every rank's bytes, of any lengths, on `among` or else the whole team.
  std::vector<std::string> allgather(std::string_view mine, const Comm* among = nullptr);
  /// Every rank's list, back to back. The lists are equally long.
  template <class T>
  std::vector<T> allgather_values(std::span<const T> mine) {
    return monitor_.wait(monitor_.comm().allgather(bytes_of(mine))).template values<T>();
  }

 private:
  Monitor& monitor_;
};

}  // namespace lockstep::detail::inline control
