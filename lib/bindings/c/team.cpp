#include "base/access.hpp"
#include "bindings/c/handles.hpp"
#include "team/team_state.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

static_assert(LOCKSTEP_DEVICE_CUDA == static_cast<int>(DeviceKind::cuda));
static_assert(LOCKSTEP_TRANSPORT_NONE == static_cast<int>(TransportKind::none));
static_assert(LOCKSTEP_OP_MAX == static_cast<int>(Op::max));

namespace {

Team& team_of(const lockstep_team* handle) { return *open(handle).team; }

/// A zeroed handle is a null pointer in Open MPI, which would abort on it.
MPI_Comm null_if_zero(MPI_Comm comm) { return comm == MPI_Comm{} ? MPI_COMM_NULL : comm; }

TeamOptions convert(const lockstep_team_options* options) {
  const auto given = unpack(options, lockstep_team_defaults(), "lockstep_team_defaults()");
  return {.device = DeviceKind{given.device},
          .gpu = given.gpu,
          .transport = TransportKind{given.transport},
          .abort_when_stuck = given.abort_when_stuck,
          .parent = null_if_zero(given.parent),
          .timeout = given.timeout,
          .trace = given.trace};
}

/// A null pointer gives no counts, which the collective call then refuses on every rank.
Counts counts_of(const Team& team, const int64_t* counts) {
  return counts == nullptr ? Counts() : Counts(counts, counts + team.size());
}

}  // namespace

const char* lockstep_device_name(lockstep_device device) {
  return get(__func__, [&] { return name_of(DeviceKind{device}); });
}

const char* lockstep_transport_name(lockstep_transport transport) {
  return get(__func__, [&] { return name_of(TransportKind{transport}); });
}

lockstep_status lockstep_team_create(MPI_Comm comm, const lockstep_team_options* options,
                                     lockstep_team** team) {
  return call(__func__, [&] {
    // Only a team can tell every rank of a bad argument on one, so it is made all the same.
    TeamOptions chosen;
    std::exception_ptr refusal;
    try {
      result(team, "team");
      chosen = convert(options);
    } catch (const Error&) {
      refusal = std::current_exception();
    }
    const auto made = std::make_shared<Team>(null_if_zero(comm), chosen);
    detail::Access::state(*made)->end_patiently();
    on_all_or_none(*made, [&] {
      if (refusal) std::rethrow_exception(refusal);
    });
    *team = make<lockstep_team>(made, made->host());
  });
}

lockstep_status lockstep_team_destroy(lockstep_team** team) {
  return call(__func__, [&] { destroy(team); });
}

lockstep_status lockstep_team_fail(lockstep_team* team, const char* reason) {
  return call(__func__,
              [&] { team_of(team).fail(reason != nullptr ? reason : "no reason given"); });
}

int lockstep_team_rank(const lockstep_team* team) {
  return get(__func__, [&] { return team_of(team).rank(); });
}

int lockstep_team_size(const lockstep_team* team) {
  return get(__func__, [&] { return team_of(team).size(); });
}

int lockstep_team_local_rank(const lockstep_team* team) {
  return get(__func__, [&] { return team_of(team).local_rank(); });
}

int lockstep_team_local_size(const lockstep_team* team) {
  return get(__func__, [&] { return team_of(team).local_size(); });
}

int lockstep_team_nodes(const lockstep_team* team) {
  return get(__func__, [&] { return team_of(team).nodes(); });
}

int lockstep_team_threads(const lockstep_team* team) {
  return get(__func__, [&] { return team_of(team).threads(); });
}

int lockstep_team_gpu(const lockstep_team* team) {
  return get(__func__, [&] { return team_of(team).gpu(); });
}

const char* lockstep_team_host(const lockstep_team* team) {
  return get(__func__, [&] { return open(team).host.c_str(); });
}

lockstep_device lockstep_team_device(const lockstep_team* team) {
  return get(__func__, [&] { return static_cast<int>(team_of(team).device()); });
}

lockstep_transport lockstep_team_transport(const lockstep_team* team) {
  return get(__func__, [&] { return static_cast<int>(team_of(team).transport()); });
}

lockstep_status lockstep_team_broadcast(lockstep_team* team, void* data, int64_t count,
                                        lockstep_dtype type, int root, lockstep_stream stream) {
  return call(__func__, [&] { team_of(team).broadcast(data, count, DType{type}, root, stream); });
}

lockstep_status lockstep_team_allreduce(lockstep_team* team, void* data, int64_t count,
                                        lockstep_dtype type, lockstep_op op,
                                        lockstep_stream stream) {
  return call(__func__, [&] { team_of(team).allreduce(data, count, DType{type}, Op{op}, stream); });
}

lockstep_status lockstep_team_allgather(lockstep_team* team, const void* mine, void* all,
                                        int64_t count, lockstep_dtype type,
                                        lockstep_stream stream) {
  return call(__func__, [&] { team_of(team).allgather(mine, all, count, DType{type}, stream); });
}

lockstep_status lockstep_team_reduce_scatter(lockstep_team* team, void* data, const int64_t* counts,
                                             lockstep_dtype type, lockstep_op op,
                                             lockstep_stream stream) {
  return call(__func__, [&] {
    team_of(team).reduce_scatter(data, counts_of(team_of(team), counts), DType{type}, Op{op},
                                 stream);
  });
}

lockstep_status lockstep_team_allgatherv(lockstep_team* team, void* data, const int64_t* counts,
                                         lockstep_dtype type, lockstep_stream stream) {
  return call(__func__, [&] {
    team_of(team).allgatherv(data, counts_of(team_of(team), counts), DType{type}, stream);
  });
}

lockstep_status lockstep_team_alltoall(lockstep_team* team, const void* sent,
                                       const int64_t* send_counts, void* received,
                                       const int64_t* receive_counts, lockstep_dtype type,
                                       lockstep_stream stream) {
  return call(__func__, [&] {
    Team& ranks = team_of(team);
    ranks.alltoall(sent, counts_of(ranks, send_counts), received, counts_of(ranks, receive_counts),
                   DType{type}, stream);
  });
}

lockstep_status lockstep_team_ordered_sum(lockstep_team* team, const void* data, int64_t first,
                                          int64_t terms, void* sum, int64_t count,
                                          lockstep_dtype type, lockstep_stream stream) {
  return call(__func__, [&] {
    team_of(team).ordered_sum(data, first, terms, sum, count, DType{type}, stream);
  });
}

lockstep_status lockstep_team_mean(lockstep_team* team, double value, double weight, double* mean) {
  return deliver(__func__, mean, "mean", [&] { return team_of(team).mean(value, weight); });
}

lockstep_status lockstep_team_barrier(lockstep_team* team) {
  return call(__func__, [&] { team_of(team).barrier(); });
}

lockstep_status lockstep_team_wait(lockstep_team* team) {
  return call(__func__, [&] { team_of(team).wait(); });
}

lockstep_status lockstep_team_copy(lockstep_team* team, void* to, const void* from, int64_t bytes,
                                   lockstep_stream stream) {
  return call(__func__, [&] { team_of(team).copy(to, from, bytes, stream); });
}

lockstep_status lockstep_team_begin_patience(lockstep_team* team, double seconds) {
  return call(__func__, [&] {
    open(team).patience.push_back(std::make_unique<Patience>(team_of(team), seconds));
  });
}

lockstep_status lockstep_team_end_patience(lockstep_team* team) {
  return call(__func__, [&] {
    auto& scopes = open(team).patience;
    if (scopes.empty()) detail::fail(ErrorCode::invalid_state, "no patience has begun");
    scopes.pop_back();
    team_of(team).wait();  // Throws the failure that a destructor can only warn of.
  });
}

lockstep_status lockstep_team_declare_gpu(lockstep_team* team, int gpu) {
  return call(__func__, [&] { team_of(team).declare_gpu(gpu); });
}

const char* lockstep_team_audit(lockstep_team* team) {
  return get(__func__, [&] { return (open(team).audit = team_of(team).audit()).c_str(); });
}

const lockstep_gpu_info* lockstep_team_gpus(lockstep_team* team) {
  return get(__func__, [&] {
    return open(team).gpus.assign(team_of(team).gpus(), [](const GpuInfo& gpu) {
      return lockstep_gpu_info{nullptr,
                               gpu.index,
                               gpu.name.c_str(),
                               gpu.uuid.c_str(),
                               gpu.pci_bus_id.c_str(),
                               gpu.total_bytes,
                               gpu.has_context};
    });
  });
}

const lockstep_memory_use* lockstep_team_memory(lockstep_team* team) {
  return get(__func__, [&] {
    return open(team).memory.assign(team_of(team).memory(), [](const MemoryUse& use) {
      return lockstep_memory_use{nullptr, use.purpose.c_str(), use.device_bytes, use.host_bytes};
    });
  });
}

const lockstep_counters* lockstep_team_counters(lockstep_team* team) {
  return get(__func__, [&] {
    const Counters now = team_of(team).counters();
    team->counters = {now.steps,         now.buckets,         now.early_buckets,
                      now.reduced_bytes, now.exposed_seconds, now.compute_seconds};
    return &team->counters;
  });
}

int64_t lockstep_team_free_bytes(const lockstep_team* team) {
  return get(__func__, [&] { return team_of(team).free_bytes(); });
}

lockstep_status lockstep_team_slowest_rank(lockstep_team* team, int* rank) {
  return deliver(__func__, rank, "rank", [&] { return team_of(team).slowest_rank(); });
}
