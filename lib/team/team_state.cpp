#include "team/team_state.hpp"

namespace lockstep::detail {

TeamState::TeamState(MPI_Comm comm, const TeamOptions& options) {
  // A rank with bad settings still joins the others, to tell them.
  std::exception_ptr refusal;
  try {
    settings_ = settings_for(options);
  } catch (const Error&) {
    refusal = std::current_exception();
  }
  monitor_ = std::make_unique<Monitor>(adopt_comm(comm, settings_.timeout), settings_);
  agreement_.emplace(*monitor_);
  agreement_->agree([&] {
    if (refusal) std::rethrow_exception(refusal);
  });
  set_up(options);
}

void TeamState::set_up(const TeamOptions& options) {
  compare_settings(*agreement_, settings_);
  topology_ = survey(*agreement_);
  monitor_->set_crowded(topology_.crowded);
  Binding binding = bind_device(*agreement_, topology_, settings_, options);
  device_ = std::move(binding.device);
  transports_ = connect(*agreement_, topology_, settings_, *device_, binding.gpus_shared);
  audit_.emplace(device_->gpu(), monitor_->who());

  const bool on_nccl = transport().kind() == TransportKind::nccl;
  const bool tracing = !agreement_->broadcast(settings_.trace, 0).empty();
  agreement_->agree([&] {
    tracer_ = std::make_unique<Tracer>(*device_, settings_, tracing);
    if (tracing && rank() == 0) tracer_->require_writable();
    streams_.emplace(*device_, *monitor_, transport().kind());
    collectives_.emplace(*monitor_, *streams_, steps_, transport().kind());
    if (const std::string strays = audit_->report(); !strays.empty()) warn(strays);
    finalize_hook_.emplace([this] {
      warn_on_error([this] { close(); });
      if (monitor_->failed()) monitor_->leave()();
    });
  });

  // A check in memory advances only inside the library, which a host that runs ahead has left.
  if (transports_.shared_memory != nullptr && !on_nccl) {
    monitor_->calls().check_through(*transports_.shared_memory);
  }
  if (on_nccl) {
    monitor_->watchdog().watch(transport(), [this] { return device_->make_event(false); });
  }
}

TeamState::~TeamState() {
  if (!monitor_->closed()) {
    const bool may_close = !unwind_.unwinding() && monitor_->may_call_mpi();
    if (may_close) warn_on_error([this] { close(); });
    if (!may_close || monitor_->failed()) {
      warn_on_error([this] { finalize_hook_->bequeath(monitor_->leave()); });
    }
  }
  monitor_->watchdog().unwatch();
  monitor_->watchdog().guard("NCCL's teardown, which waits for captured graphs to be destroyed,",
                             [this] { transports_.gpu.reset(); });
}

void TeamState::close() {
  const std::shared_ptr<void> on_exit(nullptr, [this](void*) { monitor_->close(); });
  if (std::ranges::any_of(steps_.open, &OpenStep::launched)) {
    monitor_->give_up({ErrorCode::invalid_state, "MPI_Finalize came in the middle of a step"});
  }
  if (monitor_->announced()) return;
  collectives_->meet("the team's end (its destructor or MPI_Finalize)");
  streams_->drain();
  tracer_->write(*agreement_);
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

}  // namespace lockstep::detail
