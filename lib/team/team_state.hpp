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

namespace lockstep::detail {

/// Owns a team's parts, and starts and ends them in order.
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

 private:
  void set_up(const TeamOptions& options);
  void close();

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
};

}  // namespace lockstep::detail
