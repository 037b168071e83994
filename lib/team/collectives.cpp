#include "team/collectives.hpp"

namespace lockstep::detail::inline team {

void Collectives::enter(std::string_view call) {
  require_no_open_step(call);
  compare(call);
}

void Collectives::enter_mid_step(std::string_view call, CallLog::Check check) {
  flush_open_step(call);
  record(call, check);
  // Another rank may have released a bucket where this one has not.
  if (std::ranges::any_of(steps_.open, &OpenStep::overlaps)) monitor_.calls().mark_mid_step();
  await_check(check);
}

void Collectives::compare(std::string_view call, CallLog::Check check) {
  record(call, check);
  await_check(check);
}

void Collectives::record(std::string_view call, CallLog::Check check) {
  monitor_.check_collective();
  on_call_.run();
  monitor_.calls().record(call, check);
}

void Collectives::await_check(CallLog::Check check) {
  monitor_.wait([&] { return monitor_.calls().checked(CallLog::backlog_for(check)); });
}

void Collectives::require_no_open_step(std::string_view call) const {
  if (steps_.open.empty()) return;
  fail(ErrorCode::invalid_state,
       "{} is collective, and came between a replica's begin and its finish. Call it after finish, "
       "or after the optimizer's step.",
       call);
}

void Collectives::flush_open_step(std::string_view call) {
  const auto step = std::ranges::find_if(steps_.open, &OpenStep::launched);
  if (step == steps_.open.end()) return;
  monitor_.check_collective();
  (*step)->flush(call);
}

void Collectives::run(std::string_view call, Space space, Stream stream, const Start& start) {
  if (space == Space::host || gpu_transport_ != TransportKind::nccl) {
    enter_mid_step(call);
    monitor_.run(start(stream));
    return;
  }
  enter_mid_step(call, CallLog::Check::later);
  streams_.fork(stream);
  monitor_.run(start(streams_.side(stream)));
  streams_.join(stream);
}

void Collectives::run_single(std::string_view call, Space space, Stream stream,
                             const Start& start) {
  if (space != Space::host || !monitor_.calls().checks_in_memory()) {
    run(call, space, stream, start);
    return;
  }
  flush_open_step(call);
  monitor_.check_collective();
  on_call_.run();
  monitor_.calls().record_for_next_barrier(call);
  monitor_.run(start(stream));
}

}  // namespace lockstep::detail::inline team
