// What a team can tell about itself. Only the library makes these records.
#pragma once

#include <lockstep/export.h>

#include <cstdint>
#include <string>

namespace lockstep {

/// Versions as loaded at run time. Those of parts that were not built are empty.
struct Versions {
  std::string lockstep, mpi, cuda, nccl, hdf5;  ///< Each library's version.
};

/// Needs neither `MPI_Init` nor a GPU. Local; no wait; no errors.
LOCKSTEP_API Versions versions();

/// A GPU that this process can see.
struct GpuInfo {
  int index = -1;                ///< As `cudaSetDevice` counts.
  std::string name;              ///< As the driver reports it.
  std::string uuid;              ///< The same in every process.
  std::string pci_bus_id;        ///< Such as "0000:3b:00.0".
  std::int64_t total_bytes = 0;  ///< Its memory.
  bool has_context = false;      ///< Whether this process has opened it.
};

/// Memory that the library holds on this rank for one purpose.
struct MemoryUse {
  std::string purpose;  ///< Such as "values", "gradients", "optimizer state" or "transport".
  std::int64_t device_bytes = 0;  ///< On the GPU.
  std::int64_t host_bytes = 0;    ///< In host memory.
};

/// Totals on this rank since the team was made.
struct Counters {
  std::int64_t steps = 0;          ///< Steps finished.
  std::int64_t buckets = 0;        ///< Buckets launched.
  std::int64_t early_buckets = 0;  ///< Those launched by `ready`, ahead of `finish`.
  std::int64_t reduced_bytes = 0;  ///< Gradient bytes handed to the transport.
  /// Time that the host spent in `finish`, waiting for the reduction. NCCL makes the stream wait
  /// instead, which a trace shows.
  double exposed_seconds = 0;
  double compute_seconds = 0;  ///< Host time from each step's first `begin` to its `finish`.
};

}  // namespace lockstep
