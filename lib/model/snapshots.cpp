#include <lockstep/snapshots.hpp>

#include <deque>

#include "base/access.hpp"
#include "base/clock.hpp"
#include "model/model_state.hpp"

namespace lockstep {
namespace detail::inline model {

class SnapshotsState {
 public:
  SnapshotsState(std::shared_ptr<ModelState> replica, int slots)
      : replica_(std::move(replica)), model_(replica_->model()) {
    require(slots >= 2 && slots <= 1024, "snapshots need 2 to 1,024 slots, not {}", slots);
    lay_out();
    for (int i = 0; i < slots; ++i) {
      slots_.push_back(
          {model_.device().allocate(bytes_, "snapshots"), model_.device().make_event(false)});
    }
  }

  /// Copies that readers have queued still need the slots.
  ~SnapshotsState() {
    const double deadline = running_time() + model_.team.monitor().watchdog().timeout();
    for (const Slot& slot : slots_) {
      while (*slot.readers > 0 && running_time() < deadline) std::this_thread::yield();
    }
  }
  SnapshotsState(const SnapshotsState&) = delete;
  SnapshotsState& operator=(const SnapshotsState&) = delete;

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  [[nodiscard]] std::int64_t offset(TensorId id) const {
    require(model_.at(id).spec->kind != TensorKind::rank_state,
            "\"{}\" is per-rank state, which snapshots leave out", model_.name(id));
    return offsets_[id];
  }

  bool publish(std::int64_t version) {
    require(version >= 0, "a snapshot's version must be 0 or more, not {}", version);
    refuse_capture("publish", model_.stream());
    Slot* const slot = claim_spare();
    if (slot == nullptr) return false;
    for (const Copy& copy : copies_) {
      model_.device().copy(slot->memory.get() + copy.offset, copy.from, copy.bytes,
                           model_.stream());
    }
    slot->written->record(model_.stream());
    const std::scoped_lock lock(mutex_);
    slot->version = version;
    in_flight_.push_back(slot);
    return true;
  }

  std::int64_t read(void* to, Stream stream) {
    require(to != nullptr, "the destination of a snapshot is a null pointer");
    Device& device = model_.device();
    const int gpu = device.gpu_of(to);
    require(gpu < 0 || gpu == device.gpu() || model_.team.audit().declared(gpu),
            "the destination of a snapshot is on GPU {0}, but this rank is bound to GPU {1}. Call "
            "team.declare_gpu({0}) first.",
            gpu, device.gpu());
    refuse_capture("read", stream);
    std::unique_lock lock(mutex_);
    land();
    if (newest_ == nullptr) return -1;
    const Slot& slot = *newest_;
    const std::int64_t version = slot.version;
    auto reading = std::make_unique<Reading>(slot.readers);
    lock.unlock();
    const auto done = [](void* finished) { delete static_cast<Reading*>(finished); };
    device.copy_out(to, slot.memory.get(), bytes_, stream, done, reading.get());
    std::ignore = reading.release();
    return version;
  }

 private:
  using Count = std::shared_ptr<std::atomic<int>>;

  struct Slot {
    Memory memory;
    std::unique_ptr<Event> written;
    std::int64_t version = -1;
    Count readers = std::make_shared<std::atomic<int>>(0);
  };

  /// Keeps a slot from being written again.
  class Reading {
   public:
    explicit Reading(Count readers) : readers_(std::move(readers)) { ++*readers_; }
    ~Reading() { --*readers_; }
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;

   private:
    Count readers_;
  };

  struct Copy {
    const std::byte* from;
    std::int64_t offset;
    std::int64_t bytes;
  };

  void refuse_capture(std::string_view call, Stream stream) const {
    if (!model_.device().capturing(stream)) return;
    fail(ErrorCode::invalid_state,
         "a snapshot's {} cannot be captured in a graph, since it picks a slot each time", call);
  }

  /// Pooled parameters are spaced here as they are in the replica, and so take one copy.
  void lay_out() {
    const Storage& storage = model_.storage;
    offsets_.resize(storage.size());
    const auto place = [&](TensorId id, bool follows) {
      const std::byte* const values = advance(storage[id].values, 0);
      if (copies_.empty() || !follows)
        copies_.push_back({values, round_up(bytes_, Arena::alignment), 0});
      offsets_[id] = copies_.back().offset + (values - copies_.back().from);
      bytes_ = offsets_[id] + storage[id].spec->bytes();
      copies_.back().bytes = bytes_ - copies_.back().offset;
    };
    for (const TensorId id : storage.parameters()) place(id, storage[id].values_follow);
    for (TensorId id = 0; id < storage.size(); ++id) {
      const TensorKind kind = storage[id].spec->kind;
      if (kind == TensorKind::table || kind == TensorKind::buffer) place(id, false);
    }
  }

  /// Readers get only slots whose copy is complete, so that they never wait for the learner.
  void land() {
    for (; !in_flight_.empty() && in_flight_.front()->written->done(); in_flight_.pop_front()) {
      // An aborted collective may have left garbage in the values.
      if (model_.team.monitor().watchdog().failed_on_node()) return;
      newest_ = in_flight_.front();
    }
  }

  Slot* claim_spare() {
    const std::scoped_lock lock(mutex_);
    land();
    const auto spare = std::ranges::find_if(slots_, [&](const Slot& slot) {
      return &slot != newest_ && *slot.readers == 0 && std::ranges::count(in_flight_, &slot) == 0;
    });
    return spare == slots_.end() ? nullptr : &*spare;
  }

  std::shared_ptr<ModelState> replica_;
  const Model& model_;
  std::vector<std::int64_t> offsets_;
  std::vector<Copy> copies_;
  std::int64_t bytes_ = 0;
  std::vector<Slot> slots_;
  std::mutex mutex_;
  std::deque<Slot*> in_flight_;
  Slot* newest_ = nullptr;
};

}  // namespace detail::inline model

using detail::Access;

Snapshots::Snapshots(Replica& model, int slots)
    : state_(std::make_shared<detail::SnapshotsState>(
          std::static_pointer_cast<detail::ModelState>(Access::state<Trackable>(model)), slots)) {}

std::int64_t Snapshots::bytes() const { return Access::state(*this)->bytes(); }
std::int64_t Snapshots::offset(TensorId id) const { return Access::state(*this)->offset(id); }
bool Snapshots::publish(std::int64_t version) { return Access::state(*this)->publish(version); }
std::int64_t Snapshots::read(void* to, Stream stream) {
  return Access::state(*this)->read(to, stream);
}

}  // namespace lockstep
