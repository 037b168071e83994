#include "../../tools/doctor/findings.hpp"

#include <map>
#include <numeric>
#include <random>

#include "support/test.hpp"

TEST_LAUNCHES("serial");

namespace lockstep::tools {
namespace {

using By = Launch::By;
using Texts = std::vector<std::string>;

constexpr Launch mpirun{By::mpirun, 1, false, true};
constexpr Launch mpirun_in_slurm{By::mpirun, 1, true, true};
constexpr Launch srun{By::srun, 1, true, true};

/// A healthy rank on the CPU.
RankSurvey on(const std::string& host) {
  return {.host = host, .cpus = {0, 1, 2, 3, 4, 5, 6, 7}, .shm_free_bytes = std::int64_t{8} << 30};
}

/// A rank bound to one of the GPUs that it sees, each of which a letter names.
RankSurvey on(const std::string& host, char bound, std::string_view visible) {
  RankSurvey rank = on(host);
  rank.gpu = static_cast<int>(visible.find(bound));
  rank.uuid = std::string("GPU-") + bound;
  for (const char gpu : visible) rank.visible_uuids.push_back(std::string("GPU-") + gpu);
  return rank;
}

RankSurvey pinned(RankSurvey rank, CpuSet cpus, CpuSet near_gpu = {}) {
  rank.cpus = std::move(cpus);
  rank.cpus_near_gpu = std::move(near_gpu);
  return rank;
}

RankSurvey with_shm(RankSurvey rank, std::int64_t mebibytes) {
  rank.shm_free_bytes = mebibytes << 20;
  return rank;
}

struct Case {
  const char* name;
  Launch launch;
  std::vector<RankSurvey> ranks;
  Texts kinds;
  Texts phrases;
};

std::vector<Case> gpu_cases() {
  return {
      {"all visible", mpirun, {on("n1", 'a', "ab"), on("n1", 'b', "ab")}},
      {"one visible a task", srun, {on("n1", 'a', "a"), on("n1", 'b', "b")}},
      {"cyclic, on unequal nodes",
       srun,
       {on("n1", 'a', "ab"), on("n2", 'c', "c"), on("n1", 'b', "ab")}},
      {"two tasks a GPU",
       srun,
       {on("n1", 'a', "a"), on("n1", 'a', "a"), on("n1", 'b', "b"), on("n1", 'b', "b")},
       {"shared_gpu"},
       {"ranks 0-1 share GPU-a on n1", "srun --ntasks-per-node=2", "--gres=gpu:4"}},
      {"--gpus-per-task=1 under mpirun",
       mpirun_in_slurm,
       {on("n1", 'a', "ab"), on("n1", 'b', "ab"), on("n2", 'c', "c"), on("n2", 'c', "c")},
       {"shared_gpu"},
       {"ranks 2-3 share GPU-c on n2", "--gres=gpu:2"}},
      {"one GPU shared and one idle",
       mpirun,
       {on("n1", 'a', "ab"), on("n1", 'a', "a")},
       {"shared_gpu", "idle_gpu"},
       {"Give each rank its own", "unset CUDA_VISIBLE_DEVICES"}},
      {"one rank a node",
       mpirun,
       {on("n1", 'a', "abcd"), on("n2", 'e', "efgh")},
       {"idle_gpu"},
       {"3 of the 4 GPUs on n1 (2 hosts in all)", "mpirun --map-by ppr:4:node"}},
      {"pinned partly beside its GPU", srun, {pinned(on("n1", 'a', "a"), {3, 4}, {0, 1, 2, 3})}},
      {"pinned to the other socket",
       srun,
       {pinned(on("n1", 'a', "ab"), {0, 4}, {0, 1}), pinned(on("n1", 'b', "ab"), {1, 5}, {2, 3})},
       {"far_from_gpu"},
       {"rank 1 on n1 is pinned to CPUs 1,5, and its GPU is beside CPUs 2-3",
        "--gpu-bind=closest"}},
      {"the same under mpirun",
       mpirun,
       {pinned(on("n1", 'a', "a"), {0, 1}, {2, 3})},
       {"far_from_gpu"},
       {"--bind-to none"}},
      {"srun's one CPU a task",
       srun,
       {pinned(on("n1", 'a', "a"), {0, 1}), pinned(on("n1", 'b', "b"), {2})},
       {"one_core"},
       {"GPU rank 1 on n1 has one core", "proxy thread", "--cpus-per-task=2"}},
      {"unpinned, with a CPU a rank",
       mpirun,
       {pinned(on("n1", 'a', "a"), {0, 1}), pinned(on("n1", 'b', "b"), {0, 1})},
       {"one_core"},
       {"GPU ranks 0-1 on n1", "--map-by slot:PE=2"}},
      {"one core is enough on the CPU", srun, {pinned(on("n1"), {0}), pinned(on("n1"), {1})}},
  };
}

std::vector<Case> host_cases() {
  return {
      {"CPU ranks", mpirun, {on("n1"), on("n1"), on("n2")}},
      {"two ranks on a core",
       mpirun,
       {pinned(on("n1"), {5}), pinned(on("n1"), {5})},
       {"shared_cpu"},
       {"2 ranks take turns on CPUs 5 of n1", "ppr:1:node"}},
      {"Docker's /dev/shm",
       mpirun,
       {with_shm(on("n1"), 64), with_shm(on("n1"), 64)},
       {"small_shm"},
       {"64 MiB free for 2 ranks", "--shm-size=512m"}},
      {"just enough /dev/shm", mpirun, {with_shm(on("n1"), 512), with_shm(on("n1"), 512)}},
      {"no /dev/shm, and no one to share it with", mpirun, {with_shm(on("n1"), 0)}},
      {"srun without PMI",
       {By::srun, 4, true, false},
       {on("n1")},
       {"lone_rank"},
       {"4 jobs of one rank", "srun --mpi=pmix"}},
      {"another MPI's launcher",
       {By::mpirun, 8, false, true},
       {on("n1")},
       {"lone_rank"},
       {"8 jobs of one rank", "the mpirun of the MPI"}},
      {"bare in a batch script",
       {By::nothing, 8, true, false},
       {on("n1")},
       {"lone_rank"},
       {"allocated 8 tasks", "srun --mpi=pmix"}},
      {"bare on a laptop", {}, {on("n1")}},
  };
}

void check_findings(Case each) {
  BOOST_TEST_INFO_SCOPE(each.name);
  for (int rank = 0; rank < std::ssize(each.ranks); ++rank) each.ranks[rank].rank = rank;
  Texts kinds;
  std::string text;
  for (const Finding& finding : diagnose({each.launch, each.ranks})) {
    kinds.push_back(finding.kind);
    text += finding.problem + ". " + finding.remedy + ". ";
  }
  BOOST_TEST(kinds == each.kinds, boost::test_tools::per_element());
  for (const std::string& phrase : each.phrases) {
    BOOST_TEST(text.find(phrase) != std::string::npos, phrase << " is not in: " << text);
  }
}

Launch launch_under(const std::map<std::string, const char*>& variables) {
  return read_launch(
      [&](const char* name) { return variables.contains(name) ? variables.at(name) : nullptr; });
}

}  // namespace

BOOST_AUTO_TEST_CASE(finds_what_is_wrong_with_gpus) {
  for (const Case& each : gpu_cases()) check_findings(each);
}

BOOST_AUTO_TEST_CASE(finds_what_is_wrong_with_hosts_and_launchers) {
  for (const Case& each : host_cases()) check_findings(each);
}

BOOST_AUTO_TEST_CASE(finds_a_save_that_would_not_fit) {
  const auto kinds = [](std::vector<RankSurvey> ranks, std::int64_t memory, std::int64_t disk) {
    for (RankSurvey& rank : ranks) rank.host_free_bytes = memory;
    std::string all;
    for (const Finding& finding : diagnose({srun,
                                            ranks,
                                            {},
                                            FolderTrial{.free_bytes = disk},
                                            {.checkpoint_bytes = 300, .rank_bytes = 100}})) {
      all += finding.kind;
    }
    return all;
  };
  const std::vector gpus = {on("n1", 'a', "a"), on("n1", 'b', "b"), on("n2", 'c', "c")};
  BOOST_TEST(kinds(gpus, 400, 600) == "");
  BOOST_TEST(kinds(gpus, 399, 600) == "save_memory");
  BOOST_TEST(kinds(gpus, 400, 599) == "small_disk");
  const std::vector cpus = {on("n1"), on("n1"), on("n2")};
  BOOST_TEST(kinds(cpus, 600, 600) == "");
  BOOST_TEST(kinds(cpus, 599, 600) == "save_memory");
}

BOOST_AUTO_TEST_CASE(tells_the_launcher_from_its_variables) {
  const auto is = [](const Launch& launch, By by, int processes, bool wired) {
    return launch.by == by && launch.processes == processes && launch.wired == wired;
  };
  BOOST_TEST(is(launch_under({}), By::nothing, 1, false));
  BOOST_TEST(is(launch_under({{"SLURM_NTASKS", "8"}}), By::nothing, 8, false));
  BOOST_TEST(is(launch_under({{"SLURM_NTASKS", "many"}}), By::nothing, 1, false));
  BOOST_TEST(is(launch_under({{"SLURM_STEP_NUM_TASKS", "4"}}), By::srun, 4, false));
  BOOST_TEST(is(launch_under({{"SLURM_STEP_NUM_TASKS", "4"}, {"PMI_RANK", "0"}, {"PMI_SIZE", "4"}}),
                By::srun, 4, true));
  BOOST_TEST(is(launch_under({{"SLURM_STEP_NUM_TASKS", "2"}, {"OMPI_COMM_WORLD_SIZE", "6"}}),
                By::mpirun, 6, true));
  BOOST_TEST(is(launch_under({{"MPI_LOCALNRANKS", "2"}, {"PMI_SIZE", "6"}}), By::mpirun, 6, true));
}

BOOST_AUTO_TEST_CASE(cpu_lists_round_trip) {
  BOOST_TEST(parse_cpu_list("\t0-2,8,10-11") == CpuSet({0, 1, 2, 8, 10, 11}));
  BOOST_TEST(format_ranges({0, 1, 2, 8, 10, 11}) == "0-2,8,10-11");
  BOOST_TEST(parse_cpu_list("3,5-") == CpuSet({3}));
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    CpuSet cpus(trial);
    std::iota(cpus.begin(), cpus.end(), 0);
    std::erase_if(cpus, [&](int /*cpu*/) { return random() % 3 == 0; });
    BOOST_TEST(parse_cpu_list(format_ranges(cpus)) == cpus);
  }
}

}  // namespace lockstep::tools
