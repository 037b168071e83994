#include "../raw_nccl.hpp"

#include <mpi.h>
#include <nccl.h>

#include <stdexcept>
#include <string>

namespace lockstep::bench {
namespace {

void check_nccl(ncclResult_t status) {
  if (status == ncclSuccess) return;
  throw std::runtime_error(std::string("the NCCL baseline failed: ") + ncclGetErrorString(status));
}

}  // namespace

NcclSum connect_nccl(Stream stream) {
  int rank = 0, ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  ncclUniqueId id{};
  if (rank == 0) check_nccl(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
  // The root may leave the broadcast before it is delivered, and NCCL does not progress MPI.
  MPI_Barrier(MPI_COMM_WORLD);

  ncclComm_t comm = nullptr;
  check_nccl(ncclCommInitRank(&comm, ranks, id, rank));
  const std::shared_ptr<ncclComm> owner(comm, ncclCommDestroy);
  return [owner, stream](float* data, std::int64_t count) {
    check_nccl(ncclAllReduce(data, data, count, ncclFloat, ncclSum, owner.get(), stream));
  };
}

}  // namespace lockstep::bench
