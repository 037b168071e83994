// What stands behind a `Team`, and what the layers above it build on.
#pragma once

#include <lockstep/team.hpp>

#include <functional>
#include <list>
#include <optional>

#include "base/error.hpp"
#include "base/settings.hpp"
#include "team/bootstrap.hpp"
#include "team/monitor.hpp"
#include "team/step_order.hpp"
#include "team/sum_tree.hpp"
#include "team/tracer.hpp"
#include "transport/mpi/finalize_hook.hpp"

namespace lockstep::detail {

/// A replica's step between `begin` and `finish`, as its team sees it.
struct OpenStep {
  bool launched = false;  ///< Whether it has started to communicate.
};

/// Objects made from a team hold a `shared_ptr` to this as their first member.
class TeamState {
 public:
  /// Collective.
  TeamState(MPI_Comm comm, const TeamOptions& options);
  /// Collective, unless the team has failed or an exception is unwinding.
  ~TeamState();
  TeamState(const TeamState&) = delete;
  TeamState& operator=(const TeamState&) = delete;

  [[nodiscard]] int rank() const { return monitor_->rank(); }
  [[nodiscard]] int size() const { return monitor_->size(); }
  [[nodiscard]] const Topology& topology() const { return topology_; }
  /// The LOCKSTEP_* variables, with the team's options over them.
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] Device& device() const { return *device_; }
  /// Deadlines, failure, and agreement between hosts.
  [[nodiscard]] Monitor& monitor() const { return *monitor_; }
  [[nodiscard]] Tracer& tracer() const { return *tracer_; }
  [[nodiscard]] Counters& counters() { return counters_; }
  [[nodiscard]] Transport& transport(Space space) const;
  /// The one for the device's own memory.
  [[nodiscard]] Transport& transport() const { return transport(device_->space()); }
  /// Not null if all of the team's ranks can address each other's shared allocations.
  [[nodiscard]] SharedMemory* shared_memory() const;
  /// The sum of one term a rank.
  [[nodiscard]] const SumPlan& plan_by_rank() const { return plan_by_rank_; }
  /// Collective. Gives every rank the slices that the others own.
  Task share(Ranges slices, Space space, Stream stream) const;

  /// Starts a collective call: refuses it inside a step, then waits until every rank has made the
  /// same one. `call` reads like "save(step 5)", and holds whatever must match.
  void enter(std::string_view call);
  /// The same for a call that is part of a step. It leaves up to `unchecked` calls to check later.
  void meet(std::string_view call, std::int64_t unchecked = 0);
  /// Refuses a collective call while a replica is between `begin` and `finish`.
  void require_no_open_step(std::string_view call) const;
  /// A whole collective call on memory in `space`: enters it, and runs the task that `start` makes
  /// for the stream that it is given. On NCCL it waits for nothing, and the call is checked later.
  void collective(std::string_view call, Space space, Stream stream,
                  const std::function<Task(Stream)>& start);
  /// The same for a task that is one allreduce, broadcast or allgather of at least one byte. In
  /// shared memory its first barrier then checks the call too.
  void single_collective(std::string_view call, Space space, Stream stream,
                         const std::function<Task(Stream)>& start);
  /// Runs `check` on the arguments of a collective call. What it throws reaches every rank.
  template <class Check>
  auto checked(Check&& check) {
    try {
      return std::forward<Check>(check)();
    } catch (const Error& error) {
      enter(fmt::format("a call refused because {}", error.message()));
      throw;
    }
  }
  /// Collective, after `enter`. Zeroed device memory that the transport moves fastest.
  Allocation allocate(std::int64_t bytes, std::string_view purpose);
  /// Collective, after `enter`. Scratch memory for one call at a time; every call asks for as much.
  std::span<std::byte> workspace(Space space, std::int64_t bytes);

  /// The stream on which to communicate for work ordered on `stream`.
  [[nodiscard]] Stream side_stream(Stream stream) const;
  /// Makes the side stream wait for `stream`.
  void fork(Stream stream);
  /// Makes `stream` wait for the side stream, and starts the watchdog's deadline for that.
  void join(Stream stream);
  /// Waits under the deadline for the work now on `stream`. Not collective; any thread may call it.
  void wait_for(Stream stream);
  /// Waits until all that this rank has started is done, and checked against the other ranks.
  /// If it returns, no update so far has used a partial sum.
  void drain();

  /// `hook` runs at the end of every step, on the stepping thread and outside any graph capture,
  /// until the returned token is destroyed. What it throws comes out of the step.
  [[nodiscard]] std::shared_ptr<void> on_step(std::function<void()> hook);
  /// Counts the step, and runs the hooks.
  void end_step();
  [[nodiscard]] StepOrder& step_order() { return step_order_; }
  /// The steps that are open on this rank.
  [[nodiscard]] std::vector<OpenStep*>& open_steps() { return open_steps_; }

  void declare_gpu(int gpu);
  [[nodiscard]] bool declared(int gpu) const;
  [[nodiscard]] std::string audit() const;

 private:
  void set_up(const TeamOptions& options);
  void close();

  UnwindDetector unwind_;
  Settings settings_;
  std::unique_ptr<Monitor> monitor_;
  Topology topology_;
  std::unique_ptr<Device> device_;
  Transports transports_;
  SumPlan plan_by_rank_;
  OwnedStream side_stream_;  ///< Only with NCCL.
  std::unique_ptr<Event> ordering_;
  std::unique_ptr<Tracer> tracer_;
  std::optional<FinalizeHook> finalize_hook_;

  std::map<Space, Memory> workspaces_;
  Counters counters_;
  StepOrder step_order_;
  std::list<std::function<void()>> step_hooks_;
  std::vector<OpenStep*> open_steps_;
  mutable std::mutex declared_mutex_;
  std::vector<int> declared_gpus_;
};

}  // namespace lockstep::detail
