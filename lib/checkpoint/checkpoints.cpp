#include <lockstep/checkpoints.hpp>

#include <cmath>
#include <filesystem>

#include "base/access.hpp"
#include "base/clock.hpp"
#include "base/teardown.hpp"
#include "checkpoint/format/hdf5.hpp"
#include "checkpoint/restore/restore.hpp"
#include "checkpoint/save/saver.hpp"

namespace lockstep {
namespace detail::inline checkpoint {

class CheckpointsState {
 public:
  CheckpointsState(std::shared_ptr<TeamState> team, const std::string& folder,
                   Sized<CheckpointOptions> given)
      : team_(std::move(team)), registry_(*team_) {
    CheckpointOptions options =
        team_->collectives().checked([&] { return validated(folder, given); });
    team_->collectives().enter(describe_call(options));
    // The host program may change its working folder later.
    team_->agreement().agree([&] {
      folder_ = std::filesystem::absolute(folder);
      // An HDF5 that Lockstep cannot use is reported now, and not at the first save.
      if (team_->rank() == 0) with_hdf5([] {});
    });
    if (options.staging_bytes == 0) options.staging_bytes = team_->settings().staging_bytes;
    restore_memory_.emplace(RestoreMemory{redistribution_.emplace(*team_, options.staging_bytes)});
    interval_ = options.interval;
    if (options.read_only) return;

    if (options.gpu_staging_bytes < 0)
      options.gpu_staging_bytes = team_->settings().gpu_staging_bytes;
    saver_.emplace(*team_, folder_, options, *redistribution_);
    if (team_->rank() == 0) warn_on_error([&] { unrestored_ = committed_steps(folder_); });
    step_hook_ = team_->steps().on_end.add([this] {
      warn_unless_restored();
      saver_->poll();
      announce_commit();
    });
    call_hook_ = team_->collectives().on_call().add([this] { saver_->poll_quietly(); });
    finalize_hook_.emplace([this] { commit_at_teardown(); });
  }

  /// The deleter. It leaks the state if the writer thread is stuck, since that thread still uses
  /// it.
  static void destroy(CheckpointsState* state) noexcept {
    bool stopped = false;
    if (!state->unwind_.unwinding()) state->commit_at_teardown();
    warn_on_error([&] {
      state->step_hook_.reset();
      state->call_hook_.reset();
      state->finalize_hook_.reset();
      if (state->unwind_.unwinding() && state->saver_ && state->saver_->busy()) {
        warn(
            fmt::format("an exception drops the save of step {} to \"{}\" before this rank saw it "
                        "committed",
                        state->step_, state->folder_));
      }
      stopped = !state->saver_ || state->saver_->stop();
      if (!stopped) {
        warn(fmt::format("a write to \"{}\" has not returned, and is left behind", state->folder_));
      }
    });
    if (stopped) delete state;
  }

  [[nodiscard]] Registry& registry() { return registry_; }
  [[nodiscard]] std::int64_t step() const { return step_; }
  [[nodiscard]] int restored_ranks() const { return restored_ranks_; }

  void track_distributed(const std::string& name, void* data, DType type, const Shape& shape,
                         const Subdomain& subdomain, Stream stream) {
    team_->collectives().enter("Checkpoints::track_distributed()");
    registry_.add_distributed(name, data, type, shape, subdomain, stream);
  }

  std::int64_t peek_rows(const std::string& name) {
    team_->collectives().checked([&] { check_name(name); });
    enter_and_wait(fmt::format("Checkpoints::peek_rows(\"{}\")", name));
    return peek_row_count(team_->agreement(), folder_, name);
  }

  std::vector<ArrayInfo> peek() {
    enter_and_wait("Checkpoints::peek()");
    return peek_newest(team_->agreement(), folder_);
  }

  bool restore() {
    const Tracer::Span span(team_->tracer(), "restore");
    enter_and_wait("Checkpoints::restore()");
    if (saver_) saver_->forget_folder();
    const auto restored = restore_newest(*team_, folder_, registry_, !saver_, *restore_memory_);
    if (restored) note_restored(*restored);
    return restored.has_value();
  }

  void rewind(std::int64_t step) {
    const Tracer::Span span(team_->tracer(), "rewind");
    check_change("rewind to", step);
    enter_and_wait(fmt::format("Checkpoints::rewind(step {})", step));
    note_restored(restore_step(*team_, folder_, step, registry_, *restore_memory_));
    saver_->rewind(step);
  }

  void save(std::int64_t step, std::optional<double> score) {
    const Tracer::Span span(team_->tracer(), "save");
    check_change("save", step);
    enter_and_wait(fmt::format("Checkpoints::save(step {})", step));
    warn_unless_restored();
    saver_->start(step, score, registry_.list(Registry::Purpose::save));
    step_ = step;
    interval_start_ = now();
  }

  bool due() {
    team_->collectives().checked([&] {
      if (interval_ > 0) return;
      fail(ErrorCode::invalid_state, "due needs the option interval, the seconds between saves");
    });
    team_->collectives().enter("Checkpoints::due()");
    warn_unless_restored();
    poll();
    const bool elapsed = team_->rank() == 0 && now() - interval_start_ >= interval_;
    return team_->agreement().allreduce(elapsed ? 1 : 0, MPI_MAX) != 0;
  }

  void on_commit(std::function<void(std::int64_t)> callback) { on_commit_ = std::move(callback); }

  bool poll() {
    if (!saver_) return true;
    if (saver_->busy()) {
      team_->monitor().check_collective();
      saver_->poll();
    }
    // Another thread's wait may end the save at any time, and the callback must come before a true.
    const bool over = !saver_->busy();
    announce_commit();
    return over;
  }

  /// Enters a collective call, and waits for the save in flight.
  void enter_and_wait(std::string_view call) {
    team_->collectives().enter(call);
    if (!saver_) return;
    saver_->finish();
    announce_commit();
  }

 private:
  static CheckpointOptions validated(const std::string& folder, Sized<CheckpointOptions> given) {
    const CheckpointOptions options = unpack(given);
    require(!folder.empty() && folder.find('\0') == std::string::npos,
            "the name of the checkpoint folder is empty or holds a NUL");
    require(options.keep >= 0, "keep is {}, but must be positive, or 0 to keep all", options.keep);
    require(options.staging_bytes >= 0, "staging_bytes is {}, but must not be negative",
            options.staging_bytes);
    require(options.keep_every >= 0, "keep_every is {}, but must be positive, or 0 for none",
            options.keep_every);
    require(std::isfinite(options.interval) && options.interval >= 0,
            "interval is {}, but must be a positive number of seconds, or 0 for none",
            options.interval);
    require(!options.fresh || !options.read_only,
            "fresh changes the folder, so it cannot go with read_only");
    return options;
  }

  /// The options that all ranks must agree on, in words.
  static std::string describe_call(const CheckpointOptions& options) {
    std::string call = fmt::format("Checkpoints(keep {}", options.keep);
    if (options.keep_every > 0) call += fmt::format(" and every {}", options.keep_every);
    if (options.interval > 0) call += fmt::format(", interval {} s", options.interval);
    return call + (options.read_only ? ", read only" : "") + (options.fresh ? ", fresh)" : ")");
  }

  /// Refuses, on all ranks, a call that would change the folder and cannot.
  void check_change(std::string_view action, std::int64_t step) {
    team_->collectives().checked([&] {
      require(step >= 0, "cannot {} step {}, which is negative", action, step);
      if (saver_) return;
      fail(ErrorCode::invalid_state, "cannot {} step {} with checkpoints that are read_only",
           action, step);
    });
  }

  void note_restored(const Restored& restored) {
    step_ = restored.step;
    restored_ranks_ = restored.ranks;
    unrestored_.clear();
    interval_start_ = now();
  }

  /// Called whenever the program shows that its run is under way.
  void warn_unless_restored() {
    if (unrestored_.empty()) return;
    warn(
        fmt::format("\"{}\" holds step {}, but this run has not restored it. Saving an earlier "
                    "step will fail, and "
                    "other saves will replace or prune the old run's files. Call restore, or set "
                    "the option fresh "
                    "to set that run aside.",
                    folder_, std::exchange(unrestored_, {}).back()));
  }

  /// The callback may throw on some ranks only, which would leave the others in a collective call.
  void announce_commit() noexcept {
    const std::optional<std::int64_t> step = saver_->take_committed();
    if (!step || !on_commit_) return;
    try {
      std::function{on_commit_}(*step);  // A copy, since it may replace itself.
    } catch (...) {
      warn(fmt::format("the on_commit callback failed for step {}: {}", *step,
                       current_error().message()));
    }
  }

  void commit_at_teardown() noexcept {
    if (!saver_) return;
    tear_down([this] { saver_->finish_at_teardown(); });
    announce_commit();
  }

  std::shared_ptr<TeamState> team_;
  UnwindDetector unwind_;
  std::string folder_;
  Registry registry_;
  std::optional<Redistribution> redistribution_;
  std::optional<RestoreMemory> restore_memory_;
  std::optional<Saver> saver_;  ///< Empty if the folder is only read.
  std::shared_ptr<void> step_hook_;
  std::shared_ptr<void> call_hook_;
  std::optional<FinalizeHook> finalize_hook_;
  std::int64_t step_ = -1;
  int restored_ranks_ = 0;
  /// On rank 0, the steps of an earlier run, until this one has restored or has been warned.
  std::vector<std::int64_t> unrestored_;
  double interval_ = 0;
  double interval_start_ = now();
  std::function<void(std::int64_t)> on_commit_;
};

}  // namespace detail::inline checkpoint

using detail::Access;
using detail::CheckpointsState;
using detail::Dealing;
using detail::Distribution;

Checkpoints::Checkpoints(Team& team, const std::string& folder,
                         detail::Sized<CheckpointOptions> options)
    : state_(new CheckpointsState(Access::state(team), folder, options),
             CheckpointsState::destroy) {}

void Checkpoints::add(const std::string& prefix, Trackable& item) {
  Access::state(*this)->registry().add(prefix, Access::state(item));
}

void Checkpoints::track_array(const std::string& name, void* data, DType type, const Shape& shape,
                              Stream stream) {
  Access::state(*this)->registry().add_array(name, data, type, shape, Distribution::replicated,
                                             stream);
}

void Checkpoints::track_rank_array(const std::string& name, void* data, DType type,
                                   const Shape& shape, Stream stream) {
  Access::state(*this)->registry().add_array(name, data, type, shape, Distribution::per_rank,
                                             stream);
}

void Checkpoints::track_distributed(const std::string& name, void* data, DType type,
                                    const Shape& shape, const Subdomain& subdomain, Stream stream) {
  Access::state(*this)->track_distributed(name, data, type, shape, subdomain, stream);
}

void Checkpoints::track_rows(const std::string& name, void* data, DType type, const Shape& shape,
                             std::int64_t& count, Stream stream) {
  detail::require(!shape.empty(), "the array \"{}\" is a scalar, which has no rows", name);
  detail::element_count(shape);
  const Shape row(shape.begin() + 1, shape.end());
  Access::state(*this)->registry().add_ragged(
      name, type, row,
      detail::fixed_storage(name, data, shape[0], detail::element_count(row), count),
      Dealing::evenly, stream);
}

void Checkpoints::add_rows(const std::string& name, DType type, const Shape& row,
                           detail::Resizable storage) {
  Access::state(*this)->registry().add_ragged(name, type, row, std::move(storage), Dealing::evenly,
                                              nullptr);
}

void Checkpoints::track_rank_bytes(const std::string& name, std::string& bytes) {
  Access::state(*this)->registry().add_ragged(name, u8, {}, detail::resizable(bytes),
                                              Dealing::by_rank, nullptr);
}

void Checkpoints::untrack(const std::string& name) {
  Access::state(*this)->registry().remove(name);
}

void detail::checkpoint::stop_tracking(Checkpoints& checkpoints, const Trackable& item) {
  Access::state(checkpoints)->registry().remove(*Access::state(item));
}

std::int64_t Checkpoints::peek_rows(const std::string& name) {
  return Access::state(*this)->peek_rows(name);
}

void Checkpoints::track_text(const std::string& name, std::string& text) {
  Access::state(*this)->registry().add_text(name, text);
}

std::vector<ArrayInfo> Checkpoints::peek() { return Access::state(*this)->peek(); }
bool Checkpoints::restore() { return Access::state(*this)->restore(); }
void Checkpoints::rewind(std::int64_t step) { Access::state(*this)->rewind(step); }
void Checkpoints::save(std::int64_t step) { Access::state(*this)->save(step, {}); }
void Checkpoints::save(std::int64_t step, double score) { Access::state(*this)->save(step, score); }
bool Checkpoints::due() { return Access::state(*this)->due(); }
void Checkpoints::on_commit(std::function<void(std::int64_t)> callback) {
  Access::state(*this)->on_commit(std::move(callback));
}
void Checkpoints::wait() { Access::state(*this)->enter_and_wait("Checkpoints::wait()"); }
bool Checkpoints::poll() { return Access::state(*this)->poll(); }
std::int64_t Checkpoints::step() const { return Access::state(*this)->step(); }
int Checkpoints::restored_ranks() const { return Access::state(*this)->restored_ranks(); }

}  // namespace lockstep
