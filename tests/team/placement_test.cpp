#include "team/placement.hpp"

#include <map>

#include "support/dice.hpp"
#include "support/test.hpp"

namespace lockstep::test {
namespace {

using detail::place;
using detail::RankInventory;
using Uuids = std::vector<std::string>;

struct Layout {
  const char* name;
  std::vector<RankInventory> node;
  std::vector<int> expected;
};

RankInventory launched(const Uuids& uuids, int local_rank) { return {uuids, {}, -1, local_rank}; }

std::vector<Layout> layouts() {
  const Uuids two = {"GPU-a", "GPU-b"};
  const Uuids four = {"GPU-a", "GPU-b", "GPU-c", "GPU-d"};
  const Uuids a = {"GPU-a"};
  const Uuids b = {"GPU-b"};
  return {
      {"srun --gres=gpu:2", {launched(two, 0), launched(two, 1)}, {0, 1}},
      {"srun --gpus-per-task=1", {launched(a, 0), launched(b, 1)}, {0, 0}},
      {"srun --ntasks-per-gpu=2",
       {launched(a, 0), launched(a, 1), launched(b, 2), launched(b, 3)},
       {0, 0, 0, 0}},
      {"sbatch --gpus-per-task=1 with mpirun", {launched(a, 0), launched(a, 1)}, {0, 0}},
      {"3+1 ranks, the full node",
       {launched(two, 0), launched(two, 1), launched(two, 2)},
       {0, 1, 0}},
      {"3+1 ranks, the other node; a bare program in a batch script", {launched(two, 0)}, {0}},
      {"SLURM_LOCALID is 0 on every rank", std::vector(4, launched(four, 0)), {0, 1, 2, 3}},
      {"an unknown launcher", std::vector(3, launched(four, -1)), {0, 1, 2}},
      {"the second half of a node's ranks", {launched(four, 2), launched(four, 3)}, {2, 3}},
      {"every other rank, on two GPUs", {launched(two, 0), launched(two, 2)}, {0, 1}},
      {"twice as many ranks as GPUs", std::vector(4, launched(two, -1)), {0, 1, 0, 1}},
      {"MIG slices", {launched({"MIG-1", "MIG-2"}, 0), launched({"MIG-1", "MIG-2"}, 1)}, {0, 1}},
      {"lists in another order", {launched(two, 0), launched({"GPU-b", "GPU-a"}, 1)}, {0, 0}},
      {"a later rank sees only the first GPU", {launched(two, 0), launched(a, 1)}, {1, 0}},
      {"a CPU team among the parent's ranks",
       {{}, launched(two, -1), {}, launched(two, -1)},
       {-1, 0, -1, 1}},
      {"a choice beats a context", {{four, {0}, 3, 0}, launched(four, 1)}, {3, 1}},
      {"a context beats the launcher", {{two, {1}, -1, 0}, {two, {0}, -1, 1}}, {1, 0}},
      {"two contexts say nothing", {{four, {0, 1}, -1, 2}}, {2}},
      {"a choice displaces a neighbour", {launched(two, 0), {two, {}, 0, 1}}, {1, 0}},
      {"sharing by choice", {{two, {0}, 0, 0}, {two, {0}, 0, 1}}, {0, 0}},
      {"contexts on the only GPU", {{a, {0}, -1, 0}, {a, {0}, -1, 1}}, {0, 0}},
  };
}

int launcher_rank_in(const std::map<std::string, const char*>& variables) {
  return detail::launcher_rank(
      [&](const char* name) { return variables.contains(name) ? variables.at(name) : nullptr; });
}

}  // namespace

BOOST_AUTO_TEST_CASE(placement_follows_the_table) {
  for (const Layout& layout : layouts()) {
    BOOST_TEST_INFO(layout.name);
    BOOST_CHECK(place(layout.node) == layout.expected);
  }
}

BOOST_AUTO_TEST_CASE(placement_refuses_a_crowded_gpu_and_an_invisible_one) {
  const Uuids four = {"GPU-a", "GPU-b", "GPU-c", "GPU-d"};
  CHECK_ERROR(place(std::vector(4, RankInventory{four, {0}})), device,
              "4 ranks of one node are on GPU 0, which the program opened before it made the team, "
              "while GPU 1 is idle. Make the team before any CUDA call");
  CHECK_ERROR(place(std::vector{RankInventory{four, {}, 4}}), device, "sees only 4 GPUs");
}

BOOST_AUTO_TEST_CASE(placement_balances_whatever_the_launcher_says) {
  for (int seed = 0; seed < 500; ++seed) {
    Dice dice(seed);
    Uuids uuids(dice.between(1, 8));
    for (int index = 0; std::string & uuid : uuids) uuid = std::to_string(index++);
    std::map<std::string, int> load;
    for (const std::string& uuid : uuids) load[uuid] = 0;
    std::vector<RankInventory> node(dice.between(1, 20));
    for (RankInventory& inventory : node) {
      dice.shuffle(uuids);
      inventory = launched(uuids, dice.between(-1, 20));
    }
    for (std::size_t index = 0; const int gpu : place(node)) ++load[node[index++].uuids.at(gpu)];
    const auto [least, most] =
        std::ranges::minmax_element(load, {}, [](const auto& entry) { return entry.second; });
    BOOST_TEST(most->second - least->second <= 1, "seed " << seed);
  }
}

BOOST_AUTO_TEST_CASE(mpirun_is_believed_before_slurm) {
  BOOST_TEST(launcher_rank_in({{"OMPI_COMM_WORLD_LOCAL_RANK", "3"}, {"SLURM_LOCALID", "0"}}) == 3);
  BOOST_TEST(launcher_rank_in({{"MPI_LOCALRANKID", "2"}, {"SLURM_LOCALID", "0"}}) == 2);
  // A cyclic placement, where the global rank says nothing about the node.
  BOOST_TEST(launcher_rank_in({{"SLURM_LOCALID", "1"}, {"SLURM_PROCID", "2"}}) == 1);
  BOOST_TEST(launcher_rank_in({{"SLURM_LOCALID", "1x"}, {"MPI_LOCALRANKID", ""}}) == -1);
  BOOST_TEST(launcher_rank_in({{"SLURM_NTASKS", "8"}}) == -1);
}

}  // namespace lockstep::test
