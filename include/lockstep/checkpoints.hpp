#pragma once

#include <lockstep/checkpoint_file.hpp>
#include <lockstep/replica.hpp>

#include <string>

namespace lockstep {

namespace detail {
inline namespace checkpoint {
class CheckpointsState;
}
}  // namespace detail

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
};

/// A folder of HDF5 checkpoints. Every rank tracks the same things; they must outlive this object.
class LOCKSTEP_API Checkpoints {
 public:
  /// Collective. Creates the folder if need be, and keeps other jobs from saving to it.
  Checkpoints(Team& team, const std::string& folder, const CheckpointOptions& options = {})
      : Checkpoints(team, folder, detail::sized(options)) {}
  /// Commits the save in flight, collectively, unless an exception is unwinding. It cannot throw
  /// a failure as `wait` would, so it prints it, and the process exits with a non-zero status.
  ~Checkpoints() = default;
  Checkpoints(Checkpoints&&) noexcept = default;
  Checkpoints& operator=(Checkpoints&&) noexcept = default;
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;

  /// Tracks replicas, optimizers and samplers.
  template <class... Items>
  void track(Items&... items) {
    track_under("", items...);
  }
  /// The same in a sub-group, which keeps two models apart.
  template <class... Items>
  void track_under(const std::string& prefix, Items&... items) {
    (add(prefix, items), ...);
  }
  /// Tracks an array that is the same on every rank, in host, device or managed memory. If a
  /// save finds that it differs, it warns and takes rank 0's, or fails if it is over 64 KiB.
  void track_array(const std::string& name, void* data, DType type, const Shape& shape,
                   Stream stream = nullptr);
  /// Tracks an array of one shape whose contents differ from rank to rank. Each rank gets back
  /// what the rank of its number saved; one past `restored_ranks()` keeps what it has.
  void track_rank_array(const std::string& name, void* data, DType type, const Shape& shape,
                        Stream stream = nullptr);
  template <class T>
  void track_value(const std::string& name, T& value) {
    track_array(name, &value, dtype_of<T>(), {});
  }
  /// Tracks a string of any length that is the same on every rank.
  void track_text(const std::string& name, std::string& text);

  /// Collective. What the checkpoint that `restore` would try first holds; empty if there is none.
  std::vector<ArrayInfo> peek();
  /// Collective. Restores the newest good checkpoint. False only if the folder has none at all.
  /// A damaged or mismatched checkpoint throws with every tracked array untouched.
  bool restore();
  /// Collective. Takes a snapshot, after which the caller may write any tracked array, and writes
  /// it in the background. It first waits for the save before it.
  void save(std::int64_t step);
  /// Collective. Returns once the save in flight is committed.
  void wait();
  /// Advances the save in flight, as steps and collective calls also do. It never waits and is not
  /// collective, but the commit needs every rank to advance. True once the save is over; if it
  /// failed, the next `wait` or `save` throws.
  bool poll();
  /// The step last restored or given to `save`, or -1.
  [[nodiscard]] std::int64_t step() const;
  /// The size of the team that saved the checkpoint last restored, or 0.
  [[nodiscard]] int restored_ranks() const;

 private:
  friend struct detail::Access;
  Checkpoints(Team& team, const std::string& folder, detail::Sized<CheckpointOptions> options);
  void add(const std::string& prefix, Trackable& item);
  std::shared_ptr<detail::CheckpointsState> state_;
};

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

/// Collective. Loads parameters, tables and buffers by name from a checkpoint, any plain HDF5
/// file or safetensors. Returns the names of the tensors that were not loaded, and warns of the
/// file's extra ones.
inline std::vector<std::string> load_parameters(Team& team, Replica& model, const std::string& path,
                                                const LoadOptions& options = {}) {
  return detail::load_parameters(team, model, path, detail::sized(options));
}

}  // namespace lockstep
