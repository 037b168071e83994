#include "findings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>

namespace lockstep::tools {
namespace {

/// Docker's default is 64 MiB for a whole container.
constexpr std::int64_t enough_shm_per_rank = std::int64_t{256} << 20;

struct Host {
  std::string name;
  std::vector<const RankSurvey*> ranks;
  std::set<std::string> visible_gpus;
  std::map<std::string, std::vector<int>> ranks_by_gpu;
};

std::vector<Host> hosts_of(const JobSurvey& job) {
  std::vector<Host> hosts;
  std::map<std::string, std::size_t> places;
  for (const RankSurvey& rank : job.ranks) {
    const auto [place, is_new] = places.try_emplace(rank.host, hosts.size());
    if (is_new) hosts.push_back({.name = rank.host});
    Host& host = hosts[place->second];
    host.ranks.push_back(&rank);
    host.visible_gpus.insert(rank.visible_uuids.begin(), rank.visible_uuids.end());
    if (rank.gpu >= 0) host.ranks_by_gpu[rank.uuid].push_back(rank.rank);
  }
  return hosts;
}

std::string ranks_per_node_flag(const Launch& launch, std::size_t count) {
  return launch.by == Launch::By::srun ? fmt::format("srun --ntasks-per-node={}", count)
                                       : fmt::format("mpirun --map-by ppr:{}:node", count);
}

std::optional<Finding> shared_gpu(const Host& host, const JobSurvey& job) {
  const auto shared = std::ranges::find_if(host.ranks_by_gpu,
                                           [](const auto& gpu) { return gpu.second.size() > 1; });
  if (shared == host.ranks_by_gpu.end()) return {};
  const std::string more_gpus =
      job.launch.in_slurm
          ? fmt::format("ask for --gres=gpu:{} in place of any GPUs-per-task option",
                        host.ranks.size())
          : "show each rank every GPU (unset CUDA_VISIBLE_DEVICES)";
  const bool enough_gpus = host.visible_gpus.size() >= host.ranks.size();
  return Finding{
      "shared_gpu",
      fmt::format("ranks {} share {} on {}", format_ranges(shared->second), shared->first,
                  host.name),
      enough_gpus
          ? "Give each rank its own: " + more_gpus
          : fmt::format("Start one rank a GPU ({}), or {}",
                        ranks_per_node_flag(job.launch, host.visible_gpus.size()), more_gpus)};
}

std::optional<Finding> idle_gpu(const Host& host, const JobSurvey& job) {
  const std::size_t gpus = host.visible_gpus.size();
  const std::size_t used = host.ranks_by_gpu.size();
  if (used >= gpus) return {};
  return Finding{"idle_gpu",
                 fmt::format("no rank uses {} of the {} GPUs on {}", gpus - used, gpus, host.name),
                 "Start one rank a GPU: " + ranks_per_node_flag(job.launch, gpus)};
}

std::optional<Finding> far_from_gpu(const Host& host, const JobSurvey& job) {
  const auto far = std::ranges::find_if(host.ranks, [](const RankSurvey* rank) {
    return !rank->cpus_near_gpu.empty() &&
           std::ranges::find_first_of(rank->cpus, rank->cpus_near_gpu) == rank->cpus.end();
  });
  if (far == host.ranks.end()) return {};
  const RankSurvey& rank = **far;
  return Finding{
      "far_from_gpu",
      fmt::format("rank {} on {} is pinned to CPUs {}, and its GPU is beside CPUs {}", rank.rank,
                  host.name, format_ranges(rank.cpus), format_ranges(rank.cpus_near_gpu)),
      job.launch.by == Launch::By::srun
          ? "Pair them with srun --gpu-bind=closest, or unpin with --cpu-bind=none"
          : "Unpin with mpirun --bind-to none, or place the ranks with --map-by ppr:N:numa"};
}

std::optional<Finding> shared_cpu(const Host& host, const JobSurvey& job) {
  std::set<int> cpus;
  for (const RankSurvey* rank : host.ranks) cpus.insert(rank->cpus.begin(), rank->cpus.end());
  if (cpus.size() >= host.ranks.size()) return {};
  return Finding{
      "shared_cpu",
      fmt::format("{} ranks take turns on CPUs {} of {}", host.ranks.size(),
                  format_ranges({cpus.begin(), cpus.end()}), host.name),
      "Allocate more CPUs, or start fewer ranks: " + ranks_per_node_flag(job.launch, cpus.size())};
}

/// NCCL moves data over a network on a thread of its own, which a busy rank would starve.
std::optional<Finding> one_core(const Host& host, const JobSurvey& job) {
  std::map<CpuSet, std::vector<int>> ranks_by_cpus;
  for (const RankSurvey* rank : host.ranks) {
    if (rank->gpu >= 0 && !rank->cpus.empty()) ranks_by_cpus[rank->cpus].push_back(rank->rank);
  }
  for (const auto& [cpus, ranks] : ranks_by_cpus) {
    if (cpus.size() >= 2 * ranks.size()) continue;
    const std::string problem =
        ranks.size() == 1 ? fmt::format("GPU rank {} on {} has one core, CPU {}", ranks.front(),
                                        host.name, cpus.front())
                          : fmt::format("GPU ranks {} on {} have less than two cores each, CPUs {}",
                                        format_ranges(ranks), host.name, format_ranges(cpus));
    std::string remedy = "Give each rank two or more: ";
    if (job.launch.in_slurm) remedy += "--cpus-per-task=2";
    if (job.launch.by != Launch::By::srun) {
      remedy += job.launch.in_slurm ? ", and " : "";
      remedy += "mpirun --map-by slot:PE=2 or --bind-to none";
    }
    return Finding{"one_core", problem + ", and NCCL's proxy thread needs a core too", remedy};
  }
  return {};
}

std::optional<Finding> save_memory(const Host& host, const JobSurvey& job) {
  const std::int64_t ranks = std::ssize(host.ranks);
  std::int64_t free_bytes = host.ranks.front()->host_free_bytes;
  for (const RankSurvey* rank : host.ranks)
    free_bytes = std::min(free_bytes, rank->host_free_bytes);
  // Ranks on the CPU keep the state that is saved in the same memory, at the least a share each.
  const bool on_cpu = host.ranks.front()->gpu < 0;
  const std::int64_t state = on_cpu ? job.save.checkpoint_bytes / std::ssize(job.ranks) * ranks : 0;
  const std::int64_t snapshots = job.save.rank_bytes * ranks;
  // The library gives snapshots at most half of what is free.
  if (state + 2 * snapshots <= free_bytes) return {};
  return Finding{
      "save_memory",
      fmt::format("a save needs {} of memory on {}, and may take only half of the {} that the job "
                  "has free there{}",
                  format_bytes(snapshots), host.name, format_bytes(free_bytes),
                  on_cpu ? ", less " + format_bytes(state) + " or more for the model" : ""),
      fmt::format("Ask for more memory{}, or training will wait for the disk at each save",
                  job.launch.in_slurm ? " with --mem" : "")};
}

std::optional<Finding> small_disk(const JobSurvey& job) {
  // A save prunes only after it has committed, so even `keep = 1` needs room for two.
  if (!job.folder || !job.folder->error.empty() ||
      job.folder->free_bytes / 2 >= job.save.checkpoint_bytes) {
    return {};
  }
  return Finding{
      "small_disk",
      fmt::format("{} has {} free, and a checkpoint takes {}", job.folder->path,
                  format_bytes(job.folder->free_bytes), format_bytes(job.save.checkpoint_bytes)),
      "Make room for the checkpoints that the job keeps, and for one more"};
}

std::optional<Finding> small_shm(const Host& host, const JobSurvey& /*job*/) {
  const std::int64_t free_bytes = host.ranks.front()->shm_free_bytes;
  const std::int64_t enough = std::ssize(host.ranks) * enough_shm_per_rank;
  if (host.ranks.size() == 1 || free_bytes >= enough) return {};
  return Finding{"small_shm",
                 fmt::format("/dev/shm on {} has {} MiB free for {} ranks", host.name,
                             free_bytes >> 20, host.ranks.size()),
                 fmt::format("Give it {0} MiB or more: docker run --shm-size={0}m, or mount -o "
                             "remount,size={0}m /dev/shm",
                             enough >> 20)};
}

constexpr std::array host_checks = {shared_gpu, idle_gpu,  far_from_gpu, shared_cpu,
                                    one_core,   small_shm, save_memory};

}  // namespace

Finding lone_rank(const Launch& launch) {
  const int count = launch.processes;
  if (launch.by == Launch::By::nothing) {
    return {"lone_rank", fmt::format("SLURM allocated {} tasks, and this job has one rank", count),
            "Start the program with srun --mpi=pmix, or with mpirun"};
  }
  return {"lone_rank",
          fmt::format("{0} jobs of one rank were started, not one job of {0} ranks", count),
          launch.by == Launch::By::srun
              ? "Start it with srun --mpi=pmix (srun --mpi=list shows the choices)"
              : "Use the mpirun of the MPI that Lockstep was built with"};
}

std::vector<Finding> diagnose(const JobSurvey& job) {
  std::vector<Finding> findings;
  if (job.ranks.size() == 1 && job.launch.processes > 1) findings.push_back(lone_rank(job.launch));

  const std::vector<Host> hosts = hosts_of(job);
  for (const auto check : host_checks) {
    int affected = 0;
    for (const Host& host : hosts) {
      const std::optional<Finding> finding = check(host, job);
      if (finding && affected++ == 0) findings.push_back(*finding);
    }
    if (affected > 1) findings.back().problem += fmt::format(" ({} hosts in all)", affected);
  }
  if (const auto finding = small_disk(job)) findings.push_back(*finding);
  return findings;
}

}  // namespace lockstep::tools
