#pragma once

#include <lockstep/checkpoint_file.hpp>
#include <lockstep/replica.hpp>

#include <functional>
#include <string>

namespace lockstep {

namespace detail {
inline namespace checkpoint {
class CheckpointsState;
}

/// The caller's storage for a changing number of elements.
struct Resizable {
  std::function<std::int64_t()> size;
  /// Makes room for so many elements, keeps the size and the contents, and returns their address.
  std::function<void*(std::int64_t)> reserve;
  std::function<void(std::int64_t)> resize;
};

template <class Container>
Resizable resizable(Container& container) {
  return {[&container] { return static_cast<std::int64_t>(container.size()); },
          [&container](std::int64_t size) -> void* {
            if (static_cast<std::size_t>(size) > container.capacity())
              container.reserve(static_cast<std::size_t>(size));
            return container.data();
          },
          [&container](std::int64_t size) { container.resize(static_cast<std::size_t>(size)); }};
}
}  // namespace detail

/// For `Checkpoints`.
struct CheckpointOptions {
  std::int64_t keep = 3;  ///< How many of the newest checkpoints stay. 0 keeps all.
  /// Most host memory a rank uses for a snapshot; past it `save` streams. LOCKSTEP_STAGING
  std::int64_t staging_bytes = 0;
  /// Restores only, and changes nothing in the folder, which another job may be using.
  bool read_only = false;
  /// Most GPU memory a rank keeps for a snapshot, within a quarter of what is free. The rest goes
  /// straight to the host, which stalls the stream for longer. It may be 0. If it is negative,
  /// LOCKSTEP_GPU_STAGING sets it, or it is 4 GiB.
  std::int64_t gpu_staging_bytes = -1;
  /// The first checkpoint at or past each multiple of so many steps is never pruned. 0 keeps none.
  std::int64_t keep_every = 0;
  double interval = 0;  ///< The seconds from one save until `due` asks for the next.
  /// Sets aside the checkpoints that the folder holds, so that the run starts anew. A requeued job
  /// would do that again, so let a flag of the first launch decide it.
  bool fresh = false;
};

/// Where a rank's block lies in a global array. Each member has an element for each axis.
struct Subdomain {
  Shape global;  ///< The shape of the whole array, without halos.
  Shape first;   ///< The global index of the block's first interior element.
  /// The elements on both sides of the interior, which are neither saved nor restored. If it is
  /// empty, there are none.
  Shape halo = {};
  /// The size of the interior, for a block that is allocated larger. If it is empty, the interior
  /// is all that lies between the halos.
  Shape count = {};
};

/// A folder of HDF5 checkpoints. Every rank tracks the same things; they must outlive this object.
class LOCKSTEP_API Checkpoints {
 public:
  /// Creates the folder if need be, and keeps other jobs from saving to it.
  /// Collective, between steps; waits for the ranks and the disk;
  /// fails on all: invalid_argument, mismatch, io.
  Checkpoints(Team& team, const std::string& folder, const CheckpointOptions& options = {})
      : Checkpoints(team, folder, detail::sized(options)) {}
  /// Commits the save in flight, unless an exception is unwinding. It cannot throw a failure as
  /// `wait` would, so it prints it, and the process exits with a non-zero status.
  /// Collective; waits for the ranks and the disk; fails on all: io.
  ~Checkpoints() = default;
  Checkpoints(Checkpoints&&) noexcept = default;
  Checkpoints& operator=(Checkpoints&&) noexcept = default;
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;

  /// Tracks replicas, optimizers, samplers, reservoirs and statistics.
  /// Local; no wait; fails here: invalid_argument, limit.
  template <class... Items>
  void track(Items&... items) {
    track_under("", items...);
  }
  /// The same in a sub-group, which keeps two models apart.
  /// Local; no wait; fails here: invalid_argument, limit.
  template <class... Items>
  void track_under(const std::string& prefix, Items&... items) {
    (add(prefix, items), ...);
  }
  /// Tracks an array that is the same on every rank, in host, device or managed memory. If a save
  /// finds that it differs, it warns and takes rank 0's, or fails if it is over 64 KiB.
  /// Local; no wait; fails here: invalid_argument, limit.
  void track_array(const std::string& name, void* data, DType type, const Shape& shape,
                   Stream stream = nullptr);
  /// Tracks an array of one shape whose contents differ from rank to rank. Each rank gets back what
  /// the rank of its number saved; one past `restored_ranks()` keeps what it has.
  /// Local; no wait; fails here: invalid_argument, limit.
  void track_rank_array(const std::string& name, void* data, DType type, const Shape& shape,
                        Stream stream = nullptr);
  /// Tracks this rank's block of a global array, in host, device or managed memory. `shape` is that
  /// of the memory, with its halos. The blocks may be uneven or empty, and must cover the array
  /// exactly once. The file holds the whole array, so it restores under any other cut.
  /// Collective, between steps; waits for the ranks;
  /// fails on all: invalid_argument, mismatch, limit.
  void track_distributed(const std::string& name, void* data, DType type, const Shape& shape,
                         const Subdomain& subdomain, Stream stream = nullptr);
  /// Tracks rows whose number differs by rank and changes, such as particles. The first extent of
  /// `shape` is the number of rows that the memory has room for. `count` is the number in use:
  /// `save` reads it and `restore` sets it. A team of the size that saved gets back each rank's own
  /// rows. Any other gets all rows in the same order, divided evenly.
  /// Local; no wait; fails here: invalid_argument, limit.
  void track_rows(const std::string& name, void* data, DType type, const Shape& shape,
                  std::int64_t& count, Stream stream = nullptr);
  /// The same for a vector of rows of shape `row`. `restore` resizes it.
  /// Local; no wait; fails here: invalid_argument, limit.
  template <class T>
  void track_rows(const std::string& name, std::vector<T>& values, const Shape& row = {}) {
    add_rows(name, dtype_of<T>(), row, detail::resizable(values));
  }
  /// Tracks bytes of any length that differ from rank to rank, such as a generator's state. Each
  /// rank gets back what the rank of its number saved; one past `restored_ranks()` keeps what it
  /// has.
  /// Local; no wait; fails here: invalid_argument, limit.
  void track_rank_bytes(const std::string& name, std::string& bytes);
  /// Tracks one number that is the same on every rank.
  /// Local; no wait; fails here: invalid_argument, limit.
  template <class T>
  void track_value(const std::string& name, T& value) {
    track_array(name, &value, dtype_of<T>(), {});
  }
  /// Tracks a string of any length that is the same on every rank.
  /// Local; no wait; fails here: invalid_argument, limit.
  void track_text(const std::string& name, std::string& text);
  /// Forgets the caller's arrays and strings of this name. One that has moved or has been cut anew
  /// can then be tracked again. A save in flight is not affected.
  /// Local; no wait; fails here: invalid_argument.
  void untrack(const std::string& name);

  /// What the checkpoint that `restore` would try first holds; empty if there is none.
  /// Collective, between steps; waits for the ranks and the disk; fails on all: io, corrupt.
  std::vector<ArrayInfo> peek();
  /// The number of rows that this rank would get from that checkpoint, for rows tracked under
  /// `name`. It is 0 if there are none.
  /// Collective, between steps; waits for the ranks and the disk;
  /// fails on all: invalid_argument, io, corrupt.
  std::int64_t peek_rows(const std::string& name);
  /// Restores the newest good checkpoint. False only if the folder has none at all. A damaged or
  /// mismatched checkpoint throws with every tracked array untouched.
  /// Collective, between steps; waits for the ranks, the stream and the disk;
  /// fails on all: invalid_state, mismatch, io, corrupt, unsupported.
  bool restore();
  /// Restores `step`, and moves the later checkpoints, with a later best, to a sub-folder
  /// "set-aside-N". A requeued job would repeat this call, which `rewind_folder` avoids.
  /// Collective, between steps; waits for the ranks, the stream and the disk;
  /// fails on all: invalid_argument, invalid_state, mismatch, io, corrupt.
  void rewind(std::int64_t step);
  /// Takes a snapshot, after which the caller may write any tracked array, and writes it in the
  /// background. It first waits for the save before it.
  /// Collective, between steps;
  /// waits for the ranks, the stream, and the disk if staging is full or a save is in flight;
  /// fails on all: invalid_argument, invalid_state, mismatch, io, out_of_memory.
  void save(std::int64_t step);
  /// The same with a score, such as a validation loss, of which rank 0's counts. The checkpoint
  /// with the lowest finite score so far is also kept in the sub-folder "best".
  /// Collective, between steps;
  /// waits for the ranks, the stream, and the disk if staging is full or a save is in flight;
  /// fails on all: invalid_argument, invalid_state, mismatch, io, out_of_memory.
  void save(std::int64_t step, double score);
  /// Whether `CheckpointOptions::interval` has passed on rank 0 since the last save or restore, or
  /// else since this object was made. All ranks get the same answer.
  /// Collective, between steps; waits for the ranks; fails on all: invalid_state.
  bool due();
  /// Has `callback(step)` called once for each committed save, on the caller's thread, from the end
  /// of a step, a call of this object, or its destructor. Ranks hear of a commit at different
  /// times, so it must make no collective call. What it throws becomes a warning. An empty one
  /// removes it.
  /// Local; no wait; no errors.
  void on_commit(std::function<void(std::int64_t)> callback);
  /// Returns once the save in flight is committed.
  /// Collective, between steps; waits for the ranks and the disk; fails on all: io.
  void wait();
  /// Advances the save in flight, as steps and collective calls also do. It never waits and is not
  /// collective, but the commit needs every rank to advance. True once the save is over; if it
  /// failed, the next `wait` or `save` throws.
  /// Local; no wait; fails here: timeout, peer_failed.
  bool poll();
  /// The step last restored or given to `save`, or -1. Local; no wait; no errors.
  [[nodiscard]] std::int64_t step() const;
  /// The size of the team that saved the checkpoint last restored, or 0.
  /// Local; no wait; no errors.
  [[nodiscard]] int restored_ranks() const;

 private:
  friend struct detail::Access;
  Checkpoints(Team& team, const std::string& folder, detail::Sized<CheckpointOptions> options);
  void add(const std::string& prefix, Trackable& item);
  void add_rows(const std::string& name, DType type, const Shape& row, detail::Resizable storage);
  std::shared_ptr<detail::CheckpointsState> state_;
};

/// Verifies the checkpoint of `step`, and sets the later ones aside as `Checkpoints::rewind` does,
/// so that the next job resumes from it. It needs no team, and fails while a job is saving to the
/// folder.
/// Local; waits for the disk; fails here: invalid_argument, io, corrupt.
LOCKSTEP_API void rewind_folder(const std::string& folder, std::int64_t step);

/// For `load_parameters`.
struct LoadOptions {
  bool strict = true;  ///< Whether a tensor missing from the file is an error.
  /// The tracking prefix or HDF5 group to look in. By default, the one that has most of the names.
  const char* group = nullptr;
  /// Is removed from the file's names. PyTorch's "module." and "_orig_mod." are by default.
  const char* strip_prefix = nullptr;
  bool skip_mismatched = false;  ///< Leaves out tensors of another shape, such as a new head.
  bool allow_untied = false;     ///< Loads a tied tensor from a file in which its uses differ.
};

namespace detail {
LOCKSTEP_API std::vector<std::string> load_parameters(Team& team, Replica& model,
                                                      const std::string& path,
                                                      Sized<LoadOptions> options);
}  // namespace detail

/// Loads parameters, tables and buffers by name from a checkpoint, any plain HDF5 file or
/// safetensors. Returns the names of the tensors that were not loaded, and warns of the file's
/// extra ones.
/// Collective, between steps; waits for the ranks, the stream and the disk;
/// fails on all: invalid_argument, invalid_state, mismatch, io, corrupt.
inline std::vector<std::string> load_parameters(Team& team, Replica& model, const std::string& path,
                                                const LoadOptions& options = {}) {
  return detail::load_parameters(team, model, path, detail::sized(options));
}

}  // namespace lockstep
