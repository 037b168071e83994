// What stands behind a `Team`, and what the layers above it build on.
#pragma once

#include <lockstep/team.hpp>

#include <optional>

#include "base/settings.hpp"
#include "team/bootstrap.hpp"
#include "team/collectives.hpp"
#include "team/context_audit.hpp"
#include "trace/tracer.hpp"
#include "transport/mpi/finalize_hook.hpp"

namespace lockstep::detail::inline team {

/// Owns a team's parts, and starts and ends them in order.
/// Objects made from a team hold a `shared_ptr` to this as their first member.
class TeamState {
 public:
  /// Collective. So is the end of the last pointer to it, unless the team has failed or an
  /// exception is unwinding: see closing.cpp.
  static std::shared_ptr<TeamState> make(MPI_Comm comm, const TeamOptions& options);
  ~TeamState();
  TeamState(const TeamState&) = delete;
  TeamState& operator=(const TeamState&) = delete;

  [[nodiscard]] int rank() const { return monitor_->rank(); }
  [[nodiscard]] int size() const { return monitor_->size(); }
  [[nodiscard]] const Topology& topology() const { return topology_; }
  /// The LOCKSTEP_* variables, with the team's options over them.
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] Device& device() const { return *device_; }
  /// Of this rank's passes over the replicas.
  [[nodiscard]] int threads() const;
  [[nodiscard]] Monitor& monitor() const { return *monitor_; }
  [[nodiscard]] Agreement& agreement() { return *agreement_; }
  [[nodiscard]] Collectives& collectives() { return *collectives_; }
  [[nodiscard]] Streams& streams() { return *streams_; }
  [[nodiscard]] Steps& steps() { return steps_; }
  [[nodiscard]] ContextAudit& audit() { return *audit_; }
  [[nodiscard]] Tracer& tracer() const { return *tracer_; }
  [[nodiscard]] Counters& counters() { return counters_; }
  [[nodiscard]] Transport& transport(Space space) const;
  /// The one for the device's own memory.
  [[nodiscard]] Transport& transport() const { return transport(device_->space()); }
  /// Not null if all of the team's ranks can address each other's shared allocations.
  [[nodiscard]] SharedMemory* shared_memory() const;

  /// Collective. Zeroed device memory that the transport moves fastest.
  Allocation allocate(std::int64_t bytes, std::string_view purpose);
  /// Collective. Scratch memory for one call at a time; every call asks for as much.
  std::span<std::byte> workspace(Space space, std::int64_t bytes);
  /// Counts a step, and runs the hooks of `steps`.
  void end_step();
  /// Makes the team's end wait for the other ranks up to the deadline. It is for C's
  /// destroy function, which is an explicit call, and can return an error.
  void end_patiently() { ends_patiently_ = true; }
  /// Collective, and idempotent. Ends the team's communication, as `MPI_Finalize` does. The objects
  /// that hold the team can then only be destroyed.
  void close_now();

 private:
  TeamState(MPI_Comm comm, const TeamOptions& options);
  void set_up(const TeamOptions& options);
  void watch_nccl();

  static void release(TeamState* team) noexcept;
  /// Collective. Returns whether every rank came to the team's end before any stopped waiting.
  bool all_arrive_at_end();
  /// Collective, and idempotent.
  void close() noexcept;
  /// Collective. Closes the teams of these same ranks whose closing was put off.
  void close_postponed();

  UnwindDetector unwind_;
  Settings settings_;
  std::unique_ptr<Monitor> monitor_;
  std::optional<Agreement> agreement_;
  Topology topology_;
  std::unique_ptr<Device> device_;
  Transports transports_;
  Steps steps_;
  std::optional<Streams> streams_;
  std::optional<Collectives> collectives_;
  std::optional<ContextAudit> audit_;
  std::unique_ptr<Tracer> tracer_;
  std::optional<FinalizeHook> finalize_hook_;

  std::map<Space, Memory> workspaces_;
  Counters counters_;
  bool ends_patiently_ = false;
  std::uint64_t id_ = 0;  ///< Tells it from other teams of the same ranks, alike on all of them.
  enum class Ending { not_yet, together, postponed } ending_ = Ending::not_yet;
  std::optional<Pending> end_vote_;  ///< Whether any rank stopped waiting at the team's end.
};

}  // namespace lockstep::detail::inline team
