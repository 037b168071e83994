#include "team/team_state.hpp"

namespace lockstep::detail::inline team {

std::shared_ptr<TeamState> TeamState::make(MPI_Comm comm, const TeamOptions& options) {
  return {new TeamState(comm, options), release};
}

TeamState::TeamState(MPI_Comm comm, const TeamOptions& options) {
  // A rank with bad settings still joins the others, to tell them.
  std::exception_ptr refusal;
  try {
    settings_ = settings_for(options);
  } catch (const Error&) {
    refusal = std::current_exception();
  }
  watch_exit_status();
  monitor_ = std::make_unique<Monitor>(comm, settings_);
  agreement_.emplace(*monitor_);
  try {
    agreement_->agree([&] {
      if (refusal) std::rethrow_exception(refusal);
      monitor_->watchdog().require_running();
    });
    close_postponed();
    set_up(options);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::timeout) FinalizeHook({}).bequeath(monitor_->leave());
    throw;
  }
}

void TeamState::set_up(const TeamOptions& options) {
  static std::atomic<std::int64_t> teams_made = 0;
  id_ = agreement_->allreduce(rank() == 0 ? ++teams_made : 0, MPI_MAX);
  compare_settings(*agreement_, settings_);
  topology_ = survey(*agreement_);
  Binding binding = bind_device(*agreement_, topology_, settings_, options);
  device_ = std::move(binding.device);
  transports_ = connect(*agreement_, topology_, settings_, *device_, binding.layout);
  audit_.emplace(device_->gpu(), monitor_->who());

  const bool on_nccl = transport().kind() == TransportKind::nccl;
  monitor_->set_crowded(topology_.crowded || on_nccl);
  const bool tracing = !agreement_->broadcast(settings_.trace, 0).empty();
  agreement_->agree([&] {
    tracer_ = std::make_unique<Tracer>(*device_, *monitor_, settings_, tracing);
    if (tracing && rank() == 0) tracer_->require_writable();
    device_->use_threads(threads(), topology_.cores);
    streams_.emplace(*device_, *monitor_, transport().kind());
    collectives_.emplace(*monitor_, *streams_, steps_, transport().kind());
    if (const std::string strays = audit_->report(); !strays.empty()) warn(strays);
    finalize_hook_.emplace([this] { close_now(); });
  });

  if (on_nccl) {
    watch_nccl();
  } else if (transports_.shared_memory != nullptr) {
    monitor_->calls().check_through(*transports_.shared_memory);
  }
}

void TeamState::watch_nccl() {
  auto board = std::make_unique<FailureBoard>(topology_.node);
  monitor_->run(board->open(monitor_->who(), rank()));
  if (board->blank() && topology_.node.size() > 1 && topology_.node.rank() == 0) {
    warn(
        "/dev/shm has no room, so this node's ranks will notice each other's failures only at the "
        "deadline");
  }
  monitor_->watchdog().use_board(std::move(board));
  // The first message between two ranks may need both to stay in MPI while it makes a connection.
  monitor_->calls().check_with_neighbours();
  collectives_->compare("set-up");
  monitor_->watchdog().watch(transport(), [this] { return device_->make_event(false); });
  if (topology_.nodes > 1) monitor_->span_nodes();
}

int TeamState::threads() const {
  if (device_->space() == Space::device) return 1;
  return settings_.threads > 0 ? settings_.threads : topology_.share_of_cores;
}

Transport& TeamState::transport(Space space) const {
  return space == Space::device ? *transports_.gpu : *transports_.host;
}

SharedMemory* TeamState::shared_memory() const {
  return device_->gpu() < 0 ? transports_.shared_memory : nullptr;
}

Allocation TeamState::allocate(std::int64_t bytes, std::string_view purpose) {
  Allocation result;
  monitor_->run(transport().allocate(result, bytes, purpose));
  if (!result.memory) agreement_->agree([&] { result.memory = device_->allocate(bytes, purpose); });
  return result;
}

std::span<std::byte> TeamState::workspace(Space space, std::int64_t bytes) {
  if (!workspaces_.contains(space)) {
    Memory memory;
    agreement_->agree([&] {
      memory = space == Space::device ? device_->allocate(bytes, "reduction")
                                      : device_->allocate_pinned(bytes, "reduction");
    });
    workspaces_[space] = std::move(memory);
  }
  return {workspaces_[space].get(), static_cast<std::size_t>(bytes)};
}

void TeamState::end_step() {
  ++counters_.steps;
  tracer_->end_step(counters_.steps);
  monitor_->calls().count_step();
  steps_.on_end.run();
}

}  // namespace lockstep::detail::inline team
