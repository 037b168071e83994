// Here, because this is the one layer that sees every dependency.
#include <mpi.h>

#include <lockstep/diagnostics.hpp>

#include <array>

#include "checkpoint/format/hdf5.hpp"
#include "device/gpu.hpp"
#include "transport/nccl/nccl_transport.hpp"

namespace lockstep {
namespace {

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  // The name and the number come first; the rest is a paragraph on the build.
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

}  // namespace

Versions versions() {
  return {.lockstep = LOCKSTEP_VERSION,
          .mpi = mpi_version(),
          .cuda = detail::cuda_version(),
          .nccl = detail::nccl_version(),
          .hdf5 = detail::hdf5_version()};
}

}  // namespace lockstep
