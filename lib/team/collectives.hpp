#pragma once

#include "base/error.hpp"
#include "team/steps.hpp"
#include "team/streams.hpp"

namespace lockstep::detail::inline team {

/// The way into a collective call. Each rank describes its call in words, such as "save(step 5)",
/// which hold whatever must match, and the ranks compare their descriptions.
class Collectives {
 public:
  /// Makes the task of a collective, for the stream that it is to run on.
  using Start = std::function<Task(Stream)>;

  /// `gpu_transport` is what moves device memory.
  Collectives(Monitor& monitor, Streams& streams, const Steps& steps, TransportKind gpu_transport)
      : monitor_(monitor), streams_(streams), steps_(steps), gpu_transport_(gpu_transport) {}

  /// Starts a call that belongs between steps, and waits until every rank has made the same one.
  void enter(std::string_view call);
  /// The same for a call that a program may also make in mid-step. It comes after the buckets that
  /// `ready` has released.
  void enter_mid_step(std::string_view call, CallLog::Check check = CallLog::Check::now);
  /// The same for a call that is itself part of a step.
  void compare(std::string_view call, CallLog::Check check = CallLog::Check::now);
  /// Refuses `call` while a replica is between `begin` and `finish`.
  void require_no_open_step(std::string_view call) const;

  /// A whole call on memory in `space`, which may come in mid-step. On NCCL it waits for nothing,
  /// and is compared later.
  void run(std::string_view call, Space space, Stream stream, const Start& start);
  /// The same for a task that is one allreduce, broadcast or allgather of at least one byte. In
  /// shared memory the task's first barrier then compares the call too.
  void run_single(std::string_view call, Space space, Stream stream, const Start& start);

  /// These run at the start of every collective call, to advance work in the background, such as a
  /// checkpoint's commit. They may call MPI, but must not wait, call CUDA, or throw.
  [[nodiscard]] Hooks<>& on_call() { return on_call_; }

  /// Runs `check` on the arguments of a call. What it throws reaches every rank.
  template <class Check>
  auto checked(Check&& check) {
    try {
      return std::forward<Check>(check)();
    } catch (...) {
      enter_mid_step(fmt::format("a call refused because {}", current_error().message()));
      throw;
    }
  }

 private:
  void record(std::string_view call, CallLog::Check check);
  void await_check(CallLog::Check check);
  void flush_open_step(std::string_view call);

  Monitor& monitor_;
  Streams& streams_;
  const Steps& steps_;
  TransportKind gpu_transport_;
  Hooks<> on_call_;
};

}  // namespace lockstep::detail::inline team
