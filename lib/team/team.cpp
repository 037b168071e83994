#include <fmt/compile.h>

#include <cmath>
#include <lockstep/team.hpp>

#include "base/access.hpp"
#include "device/gpu.hpp"
#include "team/team_state.hpp"

namespace lockstep {

using detail::Access;
using detail::require;
using detail::Space;
using detail::TeamState;
using detail::Tracer;

namespace {

const char* name_of(Op op) {
  constexpr std::array names = {"sum", "min", "max"};
  return names.at(static_cast<std::size_t>(op));
}

/// The memory that one of a team's own collectives works on.
class Buffer {
 public:
  /// `copies` arrays of `count` elements, back to back.
  Buffer(TeamState& team, const char* what, const void* data, std::int64_t count, DType type,
         int copies = 1)
      : team_(team), count_(count), type_(type) {
    detail::require_known(type, u64, "data type");
    require(count >= 0 && count <= (std::int64_t{1} << 56) / copies, "{} cannot have {} elements",
            what, count);
    if (count == 0) return;
    require(data != nullptr, "{} is a null pointer", what);
    space_ = team.device().space_of(data, what);
  }

  [[nodiscard]] Space space() const { return space_; }
  [[nodiscard]] std::int64_t bytes() const { return count_ * size_of(type_); }

  /// Makes the call `name(type[count]DETAIL)`, which is the task that `start` returns.
  template <class Start>
  void run(const char* name, std::string_view detail, Stream stream, Start start) const {
    fmt::memory_buffer text;
    fmt::format_to(fmt::appender(text), FMT_COMPILE("{}({}[{}]{}{})"), name,
                   lockstep::name_of(type_), count_, space_ == Space::device ? " on the GPU" : "",
                   detail);
    text.append(team_.collectives().flush_open_steps());
    const std::string_view call(text.data(), text.size());
    const Tracer::Span span(team_.tracer(), name);
    if (count_ == 0) return team_.collectives().meet(call);

    const auto start_on = [&](Stream on) { return start(team_.transport(space_), on); };
    if (space_ == Space::host)
      return team_.collectives().run_single(call, space_, stream, std::ref(start_on));
    team_.collectives().run(call, space_, stream,
                            [&](Stream on) { return traced(name, on, start_on(on)); });
  }

 private:
  detail::Task traced(const char* name, Stream stream, detail::Task task) const {
    const Tracer::StreamSpan span(team_.tracer(), name, stream);
    co_await task;
  }

  TeamState& team_;
  std::int64_t count_;
  DType type_;
  Space space_ = Space::host;
};

}  // namespace

const char* name_of(DeviceKind device) {
  constexpr std::array names = {"auto", "cpu", "cuda"};
  detail::require_known(device, DeviceKind::cuda, "device kind");
  return names[static_cast<std::size_t>(device)];
}

const char* name_of(TransportKind transport) {
  constexpr std::array names = {"auto", "nccl", "mpi", "shm", "none"};
  detail::require_known(transport, TransportKind::none, "transport");
  return names[static_cast<std::size_t>(transport)];
}

Team::Team(MPI_Comm comm, detail::Sized<TeamOptions> options)
    : state_(std::make_shared<TeamState>(comm, detail::unpack(options))) {}

int Team::rank() const { return Access::state(*this)->rank(); }
int Team::size() const { return Access::state(*this)->size(); }
int Team::local_rank() const { return Access::state(*this)->topology().node.rank(); }
int Team::local_size() const { return Access::state(*this)->topology().node.size(); }
int Team::nodes() const { return Access::state(*this)->topology().nodes; }
std::string Team::host() const { return Access::state(*this)->monitor().hosts()[rank()]; }
DeviceKind Team::device() const { return gpu() < 0 ? DeviceKind::cpu : DeviceKind::cuda; }
int Team::gpu() const { return Access::state(*this)->device().gpu(); }
TransportKind Team::transport() const { return Access::state(*this)->transport().kind(); }

void Team::broadcast(void* data, std::int64_t count, DType type, int root, Stream stream) {
  TeamState& team = *Access::state(*this);
  const Buffer buffer = team.collectives().checked([&] {
    require(root >= 0 && root < team.size(), "broadcast's root is {}, but the ranks are 0 to {}",
            root, team.size() - 1);
    return Buffer(team, "broadcast's data", data, count, type);
  });
  const detail::Range range{data, buffer.bytes(), root};
  buffer.run("broadcast", fmt::format(", root {}", root), stream,
             [&](detail::Transport& transport, Stream on) {
               return transport.broadcast({&range, 1}, on);
             });
}

void Team::allreduce(void* data, std::int64_t count, DType type, Op op, Stream stream) {
  TeamState& team = *Access::state(*this);
  const Buffer buffer = team.collectives().checked([&] {
    detail::require_known(op, Op::max, "reduction");
    const Buffer result(team, "allreduce's data", data, count, type);
    team.transport(result.space()).require_reducible(type);
    return result;
  });
  const detail::Range range{data, buffer.bytes()};
  buffer.run("allreduce", std::string(", ") + name_of(op), stream,
             [&](detail::Transport& transport, Stream on) {
               return transport.allreduce({&range, 1}, type, op, on);
             });
}

void Team::allgather(const void* mine, void* all, std::int64_t count, DType type, Stream stream) {
  TeamState& team = *Access::state(*this);
  const auto [part, whole] = team.collectives().checked([&] {
    return std::pair(Buffer(team, "allgather's input", mine, count, type),
                     Buffer(team, "allgather's output", all, count, type, team.size()));
  });
  const std::int64_t bytes = part.bytes();
  if (void* const place = detail::advance(all, team.rank() * bytes); place != mine && bytes > 0) {
    if (whole.space() == Space::device) {
      team.device().copy(place, mine, bytes, stream);
      // The caller may reuse host memory as soon as the call returns.
      if (part.space() == Space::host) team.streams().wait_for(stream);
    } else if (part.space() == Space::device) {
      copy(place, mine, bytes, stream);
    } else {
      std::memmove(place, mine, bytes);
    }
  }
  std::vector<detail::Range> parts(team.size());
  for (int rank = 0; rank < team.size(); ++rank) {
    parts[rank] = {detail::advance(all, rank * bytes), bytes, rank, false, rank > 0};
  }
  whole.run("allgather", "", stream, [&](detail::Transport& transport, Stream on) {
    return transport.allgather(parts, on);
  });
}

void Team::barrier() {
  TeamState& team = *Access::state(*this);
  const Tracer::Span span(team.tracer(), "barrier");
  team.collectives().meet("barrier()" + team.collectives().flush_open_steps());
}

void Team::wait() {
  TeamState& team = *Access::state(*this);
  const Tracer::Span span(team.tracer(), "wait");
  team.streams().drain();
}

void Team::copy(void* to, const void* from, std::int64_t bytes, Stream stream) {
  TeamState& team = *Access::state(*this);
  require(bytes >= 0, "{} bytes cannot be copied", bytes);
  if (bytes == 0) return;
  require(to != nullptr && from != nullptr, "copy was given a null pointer");
  std::ignore = team.device().space_of(to, "copy's destination");
  std::ignore = team.device().space_of(from, "copy's source");
  // A copy with pageable memory would wait for the stream inside CUDA, with no deadline.
  team.streams().wait_for(stream);
  team.device().copy(to, from, bytes, stream);
  team.streams().wait_for(stream);
}

void Team::fail(const std::string& reason) noexcept {
  detail::warn_on_error([&] {
    detail::Monitor& monitor = Access::state(*this)->monitor();
    monitor.give_up({ErrorCode::peer_failed, fmt::format("{} gave up: {}", monitor.who(), reason)});
  });
}

void Team::declare_gpu(int gpu) { Access::state(*this)->audit().declare_gpu(gpu); }
std::string Team::audit() const { return Access::state(*this)->audit().report(); }

std::vector<GpuInfo> Team::gpus() const {
  return gpu() < 0 ? std::vector<GpuInfo>() : detail::find_gpus();
}

std::int64_t Team::free_bytes() const { return Access::state(*this)->device().free_bytes(); }
std::vector<MemoryUse> Team::memory() const { return Access::state(*this)->device().book().uses(); }
Counters Team::counters() const { return Access::state(*this)->counters(); }

int Team::slowest_rank() {
  TeamState& team = *Access::state(*this);
  team.collectives().enter("slowest_rank()");
  const std::int64_t mine = std::llround(team.counters().compute_seconds * 1e9);
  const bool slowest = mine == team.agreement().allreduce(mine, MPI_MAX);
  return static_cast<int>(team.agreement().allreduce(slowest ? team.rank() : team.size(), MPI_MIN));
}

class Patience::Scope {
 public:
  Scope(std::shared_ptr<TeamState> team, double seconds)
      : team_(std::move(team)), usual_(watchdog().timeout()) {
    team_->collectives().checked([&] {
      require(seconds > 0, "Patience needs a positive number of seconds, not {}", seconds);
    });
    team_->collectives().enter(fmt::format("Patience({} s)", seconds));
    watchdog().set_timeout(std::max(usual_, seconds));
  }

  ~Scope() {
    if (!unwind_.unwinding() && team_->monitor().usable()) {
      detail::warn_on_error([this] {
        team_->collectives().enter("the end of a Patience scope");
        team_->streams()
            .drain();  // Work still on the GPU has been waiting under the longer deadline.
      });
    }
    watchdog().set_timeout(usual_);
  }

  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  [[nodiscard]] detail::Watchdog& watchdog() const { return team_->monitor().watchdog(); }

  std::shared_ptr<TeamState> team_;
  double usual_;
  detail::UnwindDetector unwind_;
};

Patience::Patience(Team& team, double seconds)
    : scope_(std::make_unique<Scope>(Access::state(team), seconds)) {}

Patience::~Patience() = default;

}  // namespace lockstep
