#include "team/bootstrap.hpp"

#include <cmath>

#include "base/access.hpp"
#include "team/cores.hpp"
#include "transport/mpi/mpi_transport.hpp"
#include "transport/nccl/nccl_transport.hpp"
#include "transport/shm/shm_transport.hpp"
#include "transport/staged/staged_transport.hpp"

namespace lockstep::detail::inline team {
namespace {

void notice(const Agreement& agreement, std::string_view message) {
  if (agreement.rank() == 0) warn(message);
}

/// Zeros, unless the team has several nodes, each with consecutive ranks, and some with several.
std::vector<int> consecutive_nodes(Agreement& agreement, const Topology& topology) {
  std::vector<int> nodes(agreement.size());
  if (topology.nodes == 1 || topology.most_on_a_node == 1) return nodes;
  const std::array own = {topology.node.rank()};
  const std::vector<int> places = agreement.allgather_values<int>(own);
  for (std::size_t rank = 1; rank < places.size(); ++rank) {
    if (places[rank] != 0 && places[rank] != places[rank - 1] + 1)
      return std::vector<int>(places.size());
    nodes[rank] = nodes[rank - 1] + (places[rank] == 0 ? 1 : 0);
  }
  return nodes;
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
        "Enlarge it, as with docker run --shm-size, check ulimit -f, or set "
        "LOCKSTEP_TRANSPORT=mpi.";
    if (must_share) fail(ErrorCode::transport, "shm was asked for, but {}. {}", lack, remedy);
    notice(agreement, fmt::format("{}, so host memory goes through MPI. {}", lack, remedy));
  }
  transports.host =
      make_mpi_transport(device, agreement.monitor().comm().duplicate(), settings.piece_bytes);
}

/// Throws on every rank if NCCL fails on any.
std::unique_ptr<Transport> connect_nccl(Agreement& agreement, Device& device) {
  Monitor& monitor = agreement.monitor();
  std::string id;
  agreement.agree([&] {
    if (agreement.rank() == 0) id = make_nccl_id();
  });
  id = agreement.broadcast(id, 0);
  // Inside NCCL the other ranks would wait for one that has failed, so it tells them to stop.
  const Comm alarms = monitor.comm().duplicate();
  std::vector<Pending> sent;
  std::exception_ptr failure;
  std::unique_ptr<Transport> transport;
  Task opening = open_nccl_transport(transport, device, monitor.comm(), id);
  const auto is_over = [&] {
    try {
      return opening.poll() || alarms.probe();
    } catch (const Error&) {
      failure = std::current_exception();
      for (int rank = 0; rank < alarms.size(); ++rank) sent.push_back(alarms.send("!", rank, 0));
      return true;
    }
  };
  monitor.wait(is_over,
               "NCCL to connect (NCCL_DEBUG=INFO shows how far it is; check NCCL_SOCKET_IFNAME)");
  try {
    agreement.agree([&] {
      if (failure) std::rethrow_exception(failure);
    });
  } catch (const Error&) {
    alarms.abandon();
    if (transport) transport->abort();
    throw;
  }
  return transport;
}

/// NCCL if it can be had, and otherwise null, with a notice that says why.
std::unique_ptr<Transport> try_nccl(Agreement& agreement, Device& device, GpuLayout layout) {
  std::string obstacle =
      layout == GpuLayout::shared ? "ranks share a GPU" : "ranks have MIG slices of one GPU";
  const bool has_nccl = agreement.allreduce(nccl_version().empty() ? 0 : 1, MPI_MIN) == 1;
  if (layout <= GpuLayout::hidden && !has_nccl) obstacle = "this build has no NCCL";
  if (layout <= GpuLayout::hidden && has_nccl) {
    try {
      return connect_nccl(agreement, device);
    } catch (const Error& error) {
      if (layout == GpuLayout::separate || error.code() != ErrorCode::transport ||
          agreement.monitor().failed())
        throw;
      obstacle = fmt::format(
          "NCCL cannot connect ranks that do not see each other's GPUs (ask SLURM for "
          "--gpus-per-node instead of --gpus-per-task; {})",
          error.message());
    }
  }
  notice(agreement,
         fmt::format("{}, so GPU memory is staged through the host, which is slower than "
                     "NCCL. LOCKSTEP_TRANSPORT=mpi does so without this notice.",
                     obstacle));
  return nullptr;
}

std::unique_ptr<Transport> connect_gpus(Transport& host, Agreement& agreement,
                                        const Settings& settings, Device& device,
                                        GpuLayout layout) {
  TransportKind kind = settings.transport;
  if (kind == TransportKind::nccl) return connect_nccl(agreement, device);
  if (kind == TransportKind::automatic) {
    if (agreement.size() == 1) return make_lone_transport(device);
    if (auto nccl = try_nccl(agreement, device, layout)) return nccl;
    kind = TransportKind::mpi;
  }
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
  if (options.trace != nullptr) settings.trace = trace_path(options.trace);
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

Topology survey(Agreement& agreement) {
  Topology topology{agreement.monitor().comm().split_by_node()};
  topology.nodes =
      static_cast<int>(agreement.allreduce(topology.node.rank() == 0 ? 1 : 0, MPI_SUM));
  topology.fewest_on_a_node = static_cast<int>(agreement.allreduce(topology.node.size(), MPI_MIN));
  topology.most_on_a_node = static_cast<int>(agreement.allreduce(topology.node.size(), MPI_MAX));
  topology.node_of_rank = consecutive_nodes(agreement, topology);
  topology.cores = bound_cores();
  const Pending gathered =
      agreement.monitor().wait(topology.node.allgather(bytes_of<cpu_set_t>({&topology.cores, 1})));
  const std::vector<cpu_set_t> node = gathered.values<cpu_set_t>();
  topology.share_of_cores = share_of_cores(topology.cores, node);
  topology.crowded = topology.node.size() > count_cores(node);
  return topology;
}

Transports connect(Agreement& agreement, const Topology& topology, const Settings& settings,
                   Device& device, GpuLayout layout) {
  if (device.gpu() < 0 && settings.transport == TransportKind::nccl) {
    fail(ErrorCode::unsupported,
         "nccl was asked for, but the team is on the CPU. Give every rank a GPU, or unset "
         "LOCKSTEP_TRANSPORT.");
  }
  Transports transports;
  connect_hosts(transports, agreement, topology, settings, device);
  if (device.gpu() >= 0) {
    transports.gpu = connect_gpus(*transports.host, agreement, settings, device, layout);
  }
  return transports;
}

}  // namespace lockstep::detail::inline team
