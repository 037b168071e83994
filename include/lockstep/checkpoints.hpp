#pragma once

#include <lockstep/replica.hpp>

#include <string>

namespace lockstep {

namespace detail {
class CheckpointsState;
}

struct CheckpointOptions {
  std::int64_t keep = 3;  ///< How many of the newest checkpoints stay. 0 keeps all.
  /// Most host memory a rank uses for a snapshot; past it `save` streams. LOCKSTEP_STAGING
  std::int64_t staging_bytes = 0;
};

/// An array in a checkpoint file.
struct ArrayInfo {
  std::string path;  ///< Within the file, such as "/parameters/fc1.weight".
  DType type = DType::f32;
  Shape shape;
};

/// A folder of HDF5 checkpoints. Every rank tracks the same things; they must outlive this object.
class LOCKSTEP_API Checkpoints {
 public:
  /// Collective. Creates the folder if need be.
  Checkpoints(Team& team, const std::string& folder, const CheckpointOptions& options = {})
      : Checkpoints(team, folder, detail::sized(options)) {}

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
  /// Tracks an array that is the same on every rank, in host, device or managed memory.
  void track_array(const std::string& name, void* data, DType type, const Shape& shape,
                   Stream stream = nullptr);
  /// Tracks an array of one shape whose contents differ from rank to rank.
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
  bool restore();
  /// Collective. Takes a snapshot, after which the caller may write any tracked array, and writes
  /// it in the background. It first waits for the save before it.
  void save(std::int64_t step);
  /// Collective. Returns once the save in flight is committed.
  void wait();
  /// The step last restored or given to `save`, or -1.
  [[nodiscard]] std::int64_t step() const;

 private:
  Checkpoints(Team& team, const std::string& folder, detail::Sized<CheckpointOptions> options);
  void add(const std::string& prefix, Trackable& item);
  std::shared_ptr<detail::CheckpointsState> state_;
};

struct LoadOptions {
  bool strict = true;           ///< Whether a tensor missing from the file is an error.
  const char* group = nullptr;  ///< Where in the file to look, such as a tracking prefix.
};

namespace detail {
LOCKSTEP_API std::vector<std::string> load_parameters(Team& team, Replica& model,
                                                      const std::string& path,
                                                      Sized<LoadOptions> options);
}

/// Collective. Loads parameters, tables and buffers by name from a checkpoint or any plain HDF5
/// file. Returns the names of the tensors that the file lacks.
inline std::vector<std::string> load_parameters(Team& team, Replica& model, const std::string& path,
                                                const LoadOptions& options = {}) {
  return detail::load_parameters(team, model, path, detail::sized(options));
}

}  // namespace lockstep
