#include "team/bootstrap.hpp"

#include <sched.h>

#include <bit>
#include <cmath>

#include "base/access.hpp"
#include "base/clock.hpp"
#include "transport/mpi/mpi_transport.hpp"
#include "transport/nccl/nccl_transport.hpp"
#include "transport/shm/shm_transport.hpp"
#include "transport/staged/staged_transport.hpp"

namespace lockstep::detail {
namespace {

void require_usable(MPI_Comm comm) {
  if (!mpi_is_running()) {
    fail(ErrorCode::invalid_state, "a team can be made only between MPI_Init and MPI_Finalize");
  }
  int level = 0;
  int is_main = 0;
  MPI_Query_thread(&level);
  MPI_Is_thread_main(&is_main);
  if (is_main == 0 && level < MPI_THREAD_SERIALIZED) {
    fail(ErrorCode::invalid_state,
         "a team was made on a thread that may not call MPI. Make it on the main thread, or ask "
         "MPI_Init_thread for MPI_THREAD_MULTIPLE.");
  }
  require(comm != MPI_COMM_NULL, "a team cannot be made from MPI_COMM_NULL");
  int is_inter = 0;
  MPI_Comm_test_inter(comm, &is_inter);
  require(is_inter == 0, "a team cannot be made from an intercommunicator. Merge it first.");
}

void notice(const Agreement& agreement, std::string_view message) {
  if (agreement.rank() == 0) warn(message);
}

/// The cores on which any of the node's ranks may run.
int count_cores(Agreement& agreement, const Comm& node) {
  cpu_set_t mine{};
  if (sched_getaffinity(0, sizeof mine, &mine) != 0) CPU_ZERO(&mine);
  const auto words = std::bit_cast<std::array<std::int64_t, sizeof mine / 8>>(mine);
  const Pending all = agreement.monitor().wait(node.allreduce(words, MPI_BOR));
  int cores = 0;
  for (const std::uint64_t word : all.values<std::uint64_t>()) cores += std::popcount(word);
  return cores;
}

void connect_hosts(Transports& transports, Agreement& agreement, const Topology& topology,
                   const Settings& settings, Device& device) {
  const bool must_share = settings.transport == TransportKind::shm;
  const bool must_send = settings.transport == TransportKind::mpi;
  if (agreement.size() == 1 && !must_share && !must_send) {
    transports.host = make_lone_transport(device);
    return;
  }
  if (must_share || (!must_send && topology.most_on_a_node > 1)) {
    ShmConnection shm;
    agreement.monitor().run(
        open_shm_transport(shm, device, agreement.monitor().comm(), topology.node,
                           {topology.nodes, topology.fewest_on_a_node, settings.piece_bytes}));
    if (shm.transport) {
      transports.host = std::move(shm.transport);
      if (topology.nodes == 1) transports.shared_memory = shm.memory;
      return;
    }
    constexpr std::string_view lack = "/dev/shm is missing or too small on at least one node";
    constexpr std::string_view remedy =
        "Enlarge it, as with docker run --shm-size, or set LOCKSTEP_TRANSPORT=mpi.";
    if (must_share) fail(ErrorCode::transport, "shm was asked for, but {}. {}", lack, remedy);
    notice(agreement, fmt::format("{}, so host memory goes through MPI. {}", lack, remedy));
  }
  transports.host =
      make_mpi_transport(device, agreement.monitor().comm().duplicate(), settings.piece_bytes);
}

std::unique_ptr<Transport> connect_nccl(Agreement& agreement, Device& device) {
  std::string id;
  agreement.agree([&] {
    if (agreement.rank() == 0) id = make_nccl_id();
  });
  id = agreement.broadcast(id, 0);
  std::unique_ptr<Transport> transport;
  Task opening = open_nccl_transport(transport, device, agreement.monitor().comm().duplicate(), id);
  agreement.monitor().wait(
      [&] { return opening.poll(); },
      "NCCL to connect (NCCL_DEBUG=INFO shows how far it is; check NCCL_SOCKET_IFNAME)");
  agreement.agree([] {});  // No rank goes on unless all have connected.
  return transport;
}

std::unique_ptr<Transport> connect_gpus(Transport& host, Agreement& agreement,
                                        const Settings& settings, Device& device,
                                        bool gpus_shared) {
  TransportKind kind = settings.transport;
  if (kind == TransportKind::automatic) {
    if (agreement.size() == 1) return make_lone_transport(device);
    const bool has_nccl = agreement.allreduce(nccl_version().empty() ? 0 : 1, MPI_MIN) == 1;
    kind = has_nccl && !gpus_shared ? TransportKind::nccl : TransportKind::mpi;
    if (kind == TransportKind::mpi) {
      notice(agreement,
             fmt::format("{}, so GPU memory is staged through the host, which is slower than NCCL. "
                         "LOCKSTEP_TRANSPORT=mpi does so without this notice.",
                         gpus_shared ? "ranks share a GPU" : "this build has no NCCL"));
    }
  }
  if (kind == TransportKind::nccl) return connect_nccl(agreement, device);
  std::unique_ptr<Transport> staged;
  agreement.agree([&] {
    staged = make_staged_transport(
        device, host, {kind, agreement.rank(), agreement.size(), settings.piece_bytes});
  });
  return staged;
}

}  // namespace

Settings settings_for(const TeamOptions& options) {
  require_known(options.device, DeviceKind::cuda, "device kind");
  require_known(options.transport, TransportKind::shm, "transport to ask for");
  require(options.gpu >= -1, "TeamOptions::gpu is {}; give a CUDA device, or -1", options.gpu);
  require(options.gpu < 0 || options.device != DeviceKind::cpu,
          "TeamOptions::gpu is {}, but TeamOptions::device is cpu", options.gpu);
  require(std::isfinite(options.timeout) && options.timeout >= 0,
          "TeamOptions::timeout is {}; give a positive number of seconds, or 0", options.timeout);

  Settings settings = read_settings();
  if (options.device != DeviceKind::automatic) settings.device = options.device;
  if (options.gpu >= 0) settings.device = DeviceKind::cuda;
  if (options.transport != TransportKind::automatic) settings.transport = options.transport;
  if (options.timeout > 0) settings.timeout = options.timeout;
  if (!options.abort_when_stuck) settings.abort = false;
  if (options.trace != nullptr) settings.trace = options.trace;
  return settings;
}

void compare_settings(Agreement& agreement, const Settings& settings) {
  for (const std::string& name : settings.unknown_names) {
    notice(agreement,
           fmt::format("{} is not a setting, and is ignored. Check its spelling.", name));
  }
  const std::array<std::pair<const char*, std::string>, 5> shared = {{
      {"LOCKSTEP_TRANSPORT", name_of(settings.transport)},
      {"LOCKSTEP_PIECE", std::to_string(settings.piece_bytes)},
      {"LOCKSTEP_FAN_IN", std::to_string(settings.fan_in)},
      {"LOCKSTEP_BUCKET", std::to_string(settings.bucket_bytes)},
      {"LOCKSTEP_CHECK_EVERY", std::to_string(settings.check_every)},
  }};
  for (const auto& [name, value] : shared) {
    agreement.require_same(name, value,
                           "Set it alike on all ranks; mpirun exports a variable with -x NAME.");
  }
}

Comm adopt_comm(MPI_Comm comm, double timeout) {
  require_usable(comm);
  // MPI may write the result at any time, so after a timeout it is never freed.
  auto copy = std::make_unique<MPI_Comm>(MPI_COMM_NULL);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Comm_idup(comm, copy.get(), &request), "MPI_Comm_idup");

  const double start = now();
  const auto report = [&] {
    int rank = 0;
    MPI_Comm_rank(comm, &rank);
    return fmt::format(
        "rank {} has waited {:.3g} s for the other ranks to make the team. Every "
        "rank of the communicator, and of its parent if one is given, must make one.",
        rank, now() - start);
  };
  bool warned = false;
  for (int done = 0;; std::this_thread::yield()) {
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    if (done != 0) return Comm(*copy);
    if (now() - start > timeout) {
      std::ignore = copy.release();
      throw Error(ErrorCode::timeout, report());
    }
    if (now() - start > timeout / 4 && !std::exchange(warned, true)) warn(report());
  }
}

Topology survey(Agreement& agreement) {
  Topology topology{agreement.monitor().comm().split_by_node()};
  topology.nodes =
      static_cast<int>(agreement.allreduce(topology.node.rank() == 0 ? 1 : 0, MPI_SUM));
  topology.fewest_on_a_node = static_cast<int>(agreement.allreduce(topology.node.size(), MPI_MIN));
  topology.most_on_a_node = static_cast<int>(agreement.allreduce(topology.node.size(), MPI_MAX));
  topology.crowded = topology.node.size() > count_cores(agreement, topology.node);
  return topology;
}

Transports connect(Agreement& agreement, const Topology& topology, const Settings& settings,
                   Device& device, bool gpus_shared) {
  if (device.gpu() < 0 && settings.transport == TransportKind::nccl) {
    fail(ErrorCode::unsupported,
         "nccl was asked for, but the team is on the CPU. Give every rank a GPU, or unset "
         "LOCKSTEP_TRANSPORT.");
  }
  Transports transports;
  connect_hosts(transports, agreement, topology, settings, device);
  if (device.gpu() >= 0) {
    transports.gpu = connect_gpus(*transports.host, agreement, settings, device, gpus_shared);
  }
  return transports;
}

}  // namespace lockstep::detail
