#include <cmath>
#include <lockstep/team.hpp>

#include "base/access.hpp"
#include "base/teardown.hpp"
#include "device/gpu.hpp"
#include "team/team_state.hpp"

namespace lockstep {

using detail::Access;
using detail::require;
using detail::TeamState;
using detail::Tracer;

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
    : state_(TeamState::make(comm, detail::unpack(options))) {}

int Team::rank() const { return Access::state(*this)->rank(); }
int Team::size() const { return Access::state(*this)->size(); }
int Team::local_rank() const { return Access::state(*this)->topology().node.rank(); }
int Team::local_size() const { return Access::state(*this)->topology().node.size(); }
int Team::nodes() const { return Access::state(*this)->topology().nodes; }
std::string Team::host() const { return Access::state(*this)->monitor().hosts()[rank()]; }
DeviceKind Team::device() const { return gpu() < 0 ? DeviceKind::cpu : DeviceKind::cuda; }
int Team::gpu() const { return Access::state(*this)->device().gpu(); }
int Team::threads() const { return Access::state(*this)->threads(); }
TransportKind Team::transport() const { return Access::state(*this)->transport().kind(); }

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
  team.streams().copy_and_wait(to, from, bytes, stream);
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
std::vector<MemoryUse> Team::memory() const {
  return Access::state(*this)->device().tracker().uses();
}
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
      detail::tear_down([this] {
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
