// Exports a model to safetensors, for other frameworks. `load_parameters` reads that format too.
#pragma once

#include <lockstep/checkpoint_file.hpp>
#include <lockstep/replica.hpp>

#include <string>

namespace lockstep {

/// The type in which floating-point tensors are exported. Integers always keep theirs.
enum class ExportType : int { unchanged, f16, bf16, f32, f64 };

/// For `export_parameters` and `export_checkpoint`.
struct ExportOptions {
  ExportType type = ExportType::unchanged;  ///< Of floating-point tensors.
  /// The most bytes of tensors in one file; a larger model is written as shards with an index. A
  /// tensor is never split. 0 means one file.
  std::int64_t shard_bytes = 0;
  /// For a checkpoint: the prefix that the model was tracked under. By default, the model that has
  /// none, or else the only model.
  const char* group = nullptr;
  /// For a checkpoint: exports the optimizer's moving average in place of the parameters.
  bool ema = false;
};

namespace detail {
LOCKSTEP_API void export_parameters(Team& team, Replica& model, const std::string& path,
                                    Sized<ExportOptions> options);
LOCKSTEP_API void export_checkpoint(const CheckpointFile& file, const std::string& path,
                                    Sized<ExportOptions> options);
}  // namespace detail

/// Returns once rank 0 has written its parameters, tables and buffers. A `path` that does not end
/// in ".safetensors" is a folder, which gets "model.safetensors". An earlier export of that name is
/// replaced atomically.
/// Collective, between steps; waits for the ranks, the stream and the disk;
/// fails on all: invalid_argument, io.
inline void export_parameters(Team& team, Replica& model, const std::string& path,
                              const ExportOptions& options = {}) {
  detail::export_parameters(team, model, path, detail::sized(options));
}

/// The same for a model in a checkpoint, whose checksums it checks. It needs no team and no MPI.
/// Local; waits for the disk; fails here: invalid_argument, mismatch, io, corrupt.
inline void export_checkpoint(const CheckpointFile& file, const std::string& path,
                              const ExportOptions& options = {}) {
  detail::export_checkpoint(file, path, detail::sized(options));
}

}  // namespace lockstep
