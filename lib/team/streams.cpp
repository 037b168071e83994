#include "team/streams.hpp"

#include "base/error.hpp"

namespace lockstep::detail::inline team {

Streams::Streams(Device& device, Monitor& monitor, TransportKind transport)
    : device_(device), monitor_(monitor) {
  if (transport != TransportKind::nccl) return;
  side_ = device.make_stream();
  ordering_ = device.make_event(false);
}

void Streams::fork(Stream stream) {
  if (side_) ordering_->order(stream, side_.get());
}

void Streams::join(Stream stream) {
  if (!side_) return;
  ordering_->order(side_.get(), stream);
  start_deadline();
}

void Streams::start_deadline() {
  if (!side_ || device_.capturing(side_.get())) return;
  const std::int64_t call = monitor_.calls().latest();
  monitor_.watchdog().mark(side_.get(), call, monitor_.calls().describe(call));
}

void Streams::wait_for(Stream stream) {
  if (device_.gpu() < 0) return;
  if (device_.capturing(stream)) {
    fail(ErrorCode::invalid_state,
         "this call waits for its stream, so it cannot be captured in a graph");
  }
  const std::unique_ptr<Event> event = device_.make_event(false);
  event->record(stream);
  const double start = now();
  monitor_.wait([&] { return event->done(); }, "the GPU");
  if (side_) monitor_.confirm(now() - start);
}

void Streams::copy_and_wait(void* to, const void* from, std::int64_t bytes, Stream stream) {
  // A copy with pageable memory would wait for the stream inside CUDA, with no deadline.
  // Waiting first also refuses a capture before the copy becomes part of it.
  wait_for(stream);
  device_.copy(to, from, bytes, stream);
  wait_for(stream);
}

void Streams::drain() {
  monitor_.check();
  if (monitor_.closed()) return;
  monitor_.check_collective();
  if (side_) wait_for(side_.get());
  monitor_.wait([this] { return monitor_.calls().caught_up(); });
}

}  // namespace lockstep::detail::inline team
