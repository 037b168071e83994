#include "team/team_state.hpp"

#include <fmt/format.h>

#include "device/gpu.hpp"
#include "team/slice_sum.hpp"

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
  monitor_->agree([&] {
    if (refusal) std::rethrow_exception(refusal);
  });
  set_up(options);
}

void TeamState::set_up(const TeamOptions& options) {
  compare_settings(*monitor_, settings_);
  topology_ = survey(*monitor_);
  monitor_->set_crowded(topology_.crowded);
  Binding binding = bind_device(*monitor_, topology_, settings_, options);
  device_ = std::move(binding.device);
  transports_ = connect(*monitor_, topology_, settings_, *device_, binding.gpus_shared);
  plan_by_rank_ = SumPlan::by_rank(size(), rank(), settings_.fan_in);

  const bool on_nccl = transport().kind() == TransportKind::nccl;
  const bool tracing = !monitor_->broadcast(settings_.trace, 0).empty();
  monitor_->agree([&] {
    tracer_ = std::make_unique<Tracer>(*device_, settings_, tracing);
    if (tracing && rank() == 0) tracer_->require_writable();
    if (on_nccl) {
      side_stream_ = device_->make_stream();
      ordering_ = device_->make_event(false);
    }
    if (const std::string strays = audit(); !strays.empty()) warn(strays);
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
  if (std::ranges::any_of(open_steps_, &OpenStep::launched)) {
    monitor_->give_up({ErrorCode::invalid_state, "MPI_Finalize came in the middle of a step"});
  }
  if (monitor_->announced()) return;
  meet("the team's end (its destructor or MPI_Finalize)");
  drain();
  tracer_->write(*monitor_);
}

Transport& TeamState::transport(Space space) const {
  return space == Space::device ? *transports_.gpu : *transports_.host;
}

SharedMemory* TeamState::shared_memory() const {
  return device_->gpu() < 0 ? transports_.shared_memory : nullptr;
}

// A broadcast for each owner is a ring each on NCCL, and on MPI they follow one another.
Task TeamState::share(Ranges slices, Space space, Stream stream) const {
  const bool in_memory = space == Space::host && transports_.shared_memory != nullptr;
  if (in_memory || size() <= settings_.fan_in) return transport(space).broadcast(slices, stream);
  return spread_slices(transport(space), plan_by_rank_, rank(), slices, stream);
}

void TeamState::enter(std::string_view call) {
  require_no_open_step(call);
  meet(call);
}

void TeamState::meet(std::string_view call, std::int64_t unchecked) {
  monitor_->check_collective();
  CallLog& calls = monitor_->calls();
  calls.record(call);
  monitor_->wait([&] { return calls.checked(unchecked); });
}

void TeamState::require_no_open_step(std::string_view call) const {
  if (open_steps_.empty()) return;
  fail(ErrorCode::invalid_state,
       "{} is collective, and came between a replica's begin and its finish. Call it after finish, "
       "or after the optimizer's step.",
       call);
}

void TeamState::collective(std::string_view call, Space space, Stream stream,
                           const std::function<Task(Stream)>& start) {
  if (transport(space).kind() != TransportKind::nccl) {
    enter(call);
    monitor_->run(start(stream));
    return;
  }
  require_no_open_step(call);
  meet(call, CallLog::max_unchecked);
  fork(stream);
  // NCCL blocks while it makes a connection that it has not needed before.
  monitor_->watchdog().guard(std::string(call), [&] { monitor_->run(start(side_stream_.get())); });
  join(stream);
}

void TeamState::single_collective(std::string_view call, Space space, Stream stream,
                                  const std::function<Task(Stream)>& start) {
  if (space != Space::host || !monitor_->calls().checks_in_memory()) {
    collective(call, space, stream, start);
    return;
  }
  require_no_open_step(call);
  monitor_->check_collective();
  monitor_->calls().record_for_next_barrier(call);
  monitor_->run(start(stream));
}

Allocation TeamState::allocate(std::int64_t bytes, std::string_view purpose) {
  Allocation result;
  monitor_->run(transport().allocate(result, bytes, purpose));
  if (!result.memory) monitor_->agree([&] { result.memory = device_->allocate(bytes, purpose); });
  return result;
}

std::span<std::byte> TeamState::workspace(Space space, std::int64_t bytes) {
  if (!workspaces_.contains(space)) {
    Memory memory;
    monitor_->agree([&] {
      memory = space == Space::device ? device_->allocate(bytes, "reduction")
                                      : device_->allocate_pinned(bytes, "reduction");
    });
    workspaces_[space] = std::move(memory);
  }
  return {workspaces_[space].get(), static_cast<std::size_t>(bytes)};
}

Stream TeamState::side_stream(Stream stream) const {
  return side_stream_ ? side_stream_.get() : stream;
}

void TeamState::fork(Stream stream) {
  if (side_stream_) ordering_->order(stream, side_stream_.get());
}

void TeamState::join(Stream stream) {
  if (!side_stream_) return;
  ordering_->order(side_stream_.get(), stream);
  if (device_->capturing(side_stream_.get())) return;
  const std::int64_t call = monitor_->calls().latest();
  monitor_->watchdog().mark(side_stream_.get(), call, monitor_->calls().describe(call));
}

void TeamState::wait_for(Stream stream) {
  if (device_->gpu() < 0) return;
  if (device_->capturing(stream)) {
    fail(ErrorCode::invalid_state,
         "this call waits for its stream, so it cannot be captured in a graph");
  }
  const std::unique_ptr<Event> event = device_->make_event(false);
  event->record(stream);
  monitor_->wait([&] { return event->done(); }, "the GPU");
}

void TeamState::drain() {
  monitor_->check();
  if (monitor_->closed()) return;
  monitor_->check_collective();
  if (side_stream_) wait_for(side_stream_.get());
  monitor_->wait([this] { return monitor_->calls().checked(); });
}

std::shared_ptr<void> TeamState::on_step(std::function<void()> hook) {
  const auto place = step_hooks_.insert(step_hooks_.end(), std::move(hook));
  return {&*place, [this, place](void*) { step_hooks_.erase(place); }};
}

void TeamState::end_step() {
  ++counters_.steps;
  tracer_->end_step(counters_.steps);
  monitor_->calls().count_step();
  for (const auto& hook : step_hooks_) hook();
}

void TeamState::declare_gpu(int gpu) {
  require(device_->gpu() >= 0, "GPU {} cannot be declared on a CPU team", gpu);
  const auto visible = std::ssize(find_gpus());
  require(gpu >= 0 && gpu < visible, "GPU {} cannot be declared: this rank sees GPUs 0 to {}", gpu,
          visible - 1);
  const std::scoped_lock lock(declared_mutex_);
  declared_gpus_.push_back(gpu);
}

bool TeamState::declared(int gpu) const {
  const std::scoped_lock lock(declared_mutex_);
  return std::ranges::find(declared_gpus_, gpu) != declared_gpus_.end();
}

std::string TeamState::audit() const {
  const int bound = device_->gpu();
  if (bound < 0) return {};
  std::vector<int> strays;
  for (const GpuInfo& gpu : find_gpus()) {
    if (gpu.has_context && gpu.index != bound && !declared(gpu.index)) strays.push_back(gpu.index);
  }
  if (strays.empty()) return {};
  return fmt::format(
      "{} is bound to GPU {}, but its process also has a context on GPU {}, which takes memory "
      "from the rank there. Make the team before any CUDA call, and call "
      "cudaSetDevice(team.gpu()) first on every new thread. If it is meant, call "
      "team.declare_gpu.",
      monitor_->who(), bound, fmt::join(strays, " and GPU "));
}

}  // namespace lockstep::detail
