// The structs behind the C API's opaque handles.
#pragma once

#include <lockstep/lockstep.hpp>

#include <map>

#include "bindings/c/call.hpp"

struct lockstep_team : lockstep::detail::c::Handle<lockstep_team> {
  static constexpr const char* name = "team";
  /// Shared with its replicas, which may be destroyed after it.
  std::shared_ptr<lockstep::Team> team;
  std::string host;
  std::vector<std::unique_ptr<lockstep::Patience>> patience = {};
  std::string audit = {};
  lockstep::detail::c::RecordList<lockstep_gpu_info, lockstep::GpuInfo> gpus = {};
  lockstep::detail::c::RecordList<lockstep_memory_use, lockstep::MemoryUse> memory = {};
  lockstep_counters counters = {};
  std::shared_ptr<void> signal_watch = {};  ///< Python's.
};

struct lockstep_replica : lockstep::detail::c::Handle<lockstep_replica> {
  static constexpr const char* name = "replica";
  std::shared_ptr<lockstep::Team> team;
  std::shared_ptr<lockstep::Replica> owner;
  lockstep::Replica& model;
  lockstep::Network* network;  ///< The same object, if it is one.
  /// Their names and shapes point into `model`.
  std::vector<lockstep_tensor> tensors;
  std::vector<std::shared_ptr<void>> observers = {};
  lockstep_step_results latest = {};
};

struct lockstep_snapshots : lockstep::detail::c::Handle<lockstep_snapshots> {
  static constexpr const char* name = "snapshots";
  lockstep::Snapshots snapshots;
};

struct lockstep_optimizer : lockstep::detail::c::Handle<lockstep_optimizer> {
  static constexpr const char* name = "optimizer";
  std::shared_ptr<lockstep::Team> team;
  lockstep::Optimizer optimizer;
  std::string slots = {};
};

struct lockstep_lbfgs : lockstep::detail::c::Handle<lockstep_lbfgs> {
  static constexpr const char* name = "lbfgs";
  lockstep::Lbfgs lbfgs;
};

struct lockstep_sampler : lockstep::detail::c::Handle<lockstep_sampler> {
  static constexpr const char* name = "sampler";
  lockstep::Sampler sampler;
  std::vector<lockstep_grain> grains = {};
};

struct lockstep_reservoir : lockstep::detail::c::Handle<lockstep_reservoir> {
  static constexpr const char* name = "reservoir";
  lockstep::Reservoir reservoir;
  std::vector<lockstep_grain> grains = {};
  /// The records that it has returned, with their shapes, by field and grain.
  std::map<std::pair<int, std::int64_t>, std::pair<lockstep::Shape, lockstep_array_view>> samples =
      {};
};

struct lockstep_statistics : lockstep::detail::c::Handle<lockstep_statistics> {
  static constexpr const char* name = "statistics";
  lockstep::Statistics statistics;
};

struct lockstep_stop : lockstep::detail::c::Handle<lockstep_stop> {
  static constexpr const char* name = "stop";
  lockstep::Stop stop;
};

struct lockstep_checkpoints : lockstep::detail::c::Handle<lockstep_checkpoints> {
  static constexpr const char* name = "checkpoints";
  std::shared_ptr<lockstep::Team> team;
  /// These two are tracked by `checkpoints`, which they therefore outlive.
  std::map<std::string, std::string> texts;
  std::map<std::string, std::string> rank_bytes;
  lockstep::Checkpoints checkpoints;
  lockstep::detail::c::RecordList<lockstep_array_info, lockstep::ArrayInfo> arrays = {};
};

struct lockstep_checkpoint_file : lockstep::detail::c::Handle<lockstep_checkpoint_file> {
  static constexpr const char* name = "checkpoint file";
  lockstep::CheckpointFile file;
  lockstep::detail::c::RecordList<lockstep_array_info, lockstep::ArrayInfo> arrays = {};
};

namespace lockstep::detail::c {

ReplicaOptions convert_replica_options(const lockstep_replica_options* options);

inline lockstep_array_info record_of(const ArrayInfo& array) {
  return {nullptr, array.path.c_str(), static_cast<int>(array.type),
          static_cast<int>(array.shape.size()), array.shape.data()};
}

/// Collective. The start of a `_create` on a team or a replica: it nulls the new handle, and runs
/// `check` on the caller's arguments with the same outcome on every rank.
template <class Parent, class Made>
void prepare(Parent* parent, Made** made, const std::function<void()>& check) {
  if (made != nullptr) *made = nullptr;
  on_all_or_none(*open(parent).team, [&] {
    not_null(made, Made::name);
    check();
  });
}

}  // namespace lockstep::detail::c
