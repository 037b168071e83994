// Which GPU each rank gets, through the real CUDA backend.
#include <fmt/format.h>

#include "../../tools/doctor/examine.hpp"
#include "stand_in/fixtures.hpp"

namespace lockstep::stand_in {
namespace {

/// Makes a team, and checks its GPU, its transport and a sum on that GPU.
void check_team(MPI_Comm comm, const TeamOptions& options, int gpu, TransportKind transport) {
  {
    Team team(comm, options);
    BOOST_TEST(team.gpu() == gpu);
    BOOST_TEST(current_gpu() == gpu);
    BOOST_TEST(name_of(team.transport()) == name_of(transport));
    BOOST_TEST(team.audit() == "");

    const auto on_gpu = allocate_floats(1);
    auto number = static_cast<float>(team.rank() + 1);
    team.copy(on_gpu.get(), &number, sizeof number);
    team.allreduce(on_gpu.get(), 1);
    team.copy(&number, on_gpu.get(), sizeof number);
    BOOST_TEST(2 * number == team.size() * (team.size() + 1));
  }
  BOOST_TEST(leaves_clean({gpu}));
}

bool is_last_rank() { return test::rank() == test::size() - 1; }

}  // namespace

BOOST_FIXTURE_TEST_SUITE(placement, FreshMachine)

BOOST_AUTO_TEST_CASE(every_gpu_visible) {
  check_team(MPI_COMM_WORLD, {}, local_rank, best_transport());
}

BOOST_AUTO_TEST_CASE(one_gpu_visible_a_task) {
  reset({.visible = {local_rank}});
  check_team(MPI_COMM_WORLD, {}, 0, best_transport());
}

BOOST_AUTO_TEST_CASE(more_ranks_than_gpus) {
  reset({.visible = {4, 6}});
  check_team(MPI_COMM_WORLD, {}, local_rank % 2, TransportKind::mpi);
}

BOOST_AUTO_TEST_CASE(nccl_on_a_shared_gpu_is_an_error_and_no_fallback) {
  if (versions().nccl.empty()) return test::skip("this build has no NCCL");
  reset({.visible = {0}});
  CHECK_ERROR(Team(MPI_COMM_WORLD, {.transport = TransportKind::nccl}), transport,
              "ncclCommInitRank");
  BOOST_TEST(leaves_clean({0}));
}

BOOST_AUTO_TEST_CASE(a_gpu_named_in_the_options) {
  check_team(MPI_COMM_WORLD, {.gpu = 7 - local_rank}, 7 - local_rank, best_transport());
}

BOOST_AUTO_TEST_CASE(a_gpu_that_the_host_chose) {
  cudaSetDevice(7 - local_rank);
  check_team(MPI_COMM_WORLD, {}, 7 - local_rank, best_transport());
}

BOOST_AUTO_TEST_CASE(a_host_that_opened_gpu_0_on_every_rank) {
  cudaFree(nullptr);
  CHECK_ERROR(Team{MPI_COMM_WORLD}, device, "call cudaSetDevice with the node-local rank");
  BOOST_TEST(leaves_clean({0}));
}

BOOST_AUTO_TEST_CASE(teams_split_from_one_node) {
  check_team(split(local_rank % 2), {}, local_rank, best_transport());
}

BOOST_AUTO_TEST_CASE(teams_that_name_their_parent) {
  // The parent has the ranks in reverse, so its order cannot be mistaken for the launcher's.
  MPI_Comm parent = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -test::rank(), &parent);
  check_team(split(local_rank % 2), {.parent = parent}, local_size - 1 - local_rank,
             best_transport());
  MPI_Comm_free(&parent);
}

BOOST_AUTO_TEST_CASE(no_gpu_anywhere_means_the_cpu) {
  reset({.visible = {}});
  BOOST_TEST(Team(MPI_COMM_WORLD).gpu() == -1);
  CHECK_ERROR(Team(MPI_COMM_WORLD, {.device = DeviceKind::cuda}), device, "CUDA sees none");
}

BOOST_AUTO_TEST_CASE(a_cpu_team_opens_no_gpu) {
  BOOST_TEST(Team(MPI_COMM_WORLD, {.device = DeviceKind::cpu}).gpu() == -1);
  BOOST_TEST(leaves_clean({}));
}

BOOST_AUTO_TEST_CASE(one_rank_without_a_gpu) {
  if (is_last_rank()) reset({.visible = {}});
  CHECK_ERROR(Team{MPI_COMM_WORLD}, mismatch, fmt::format("no GPU on rank {}", test::size() - 1));
  BOOST_TEST(record().contexts.empty());
}

BOOST_AUTO_TEST_CASE(one_rank_with_a_broken_driver) {
  if (is_last_rank()) reset({.driver_status = cudaErrorSystemDriverMismatch});
  CHECK_ERROR(Team{MPI_COMM_WORLD}, device, "the driver does not match");
}

BOOST_AUTO_TEST_CASE(one_rank_with_a_gpu_that_will_not_open) {
  if (is_last_rank()) reset({.context_status = cudaErrorDevicesUnavailable});
  CHECK_ERROR(Team{MPI_COMM_WORLD}, device, "busy or unavailable");
  BOOST_TEST(record().unreleased == 0);
}

BOOST_AUTO_TEST_CASE(the_audit_names_other_gpus_until_they_are_declared) {
  Team team(MPI_COMM_WORLD);
  const int other = (local_rank + 3) % gpus_on_a_host;
  BOOST_TEST(std::ssize(team.gpus()) == gpus_on_a_host);
  BOOST_TEST(record().contexts == std::set{local_rank});

  on_new_thread([&] { cudaSetDevice(other); });
  BOOST_TEST(team.audit().find(fmt::format("context on GPU {}", other)) != std::string::npos);
  team.declare_gpu(other);
  BOOST_TEST(team.audit() == "");
  CHECK_ERROR(team.declare_gpu(gpus_on_a_host), invalid_argument, "GPU 8");
}

BOOST_AUTO_TEST_CASE(memory_from_elsewhere_is_refused_by_name) {
  Team team(MPI_COMM_WORLD);
  cudaSetDevice((local_rank + 1) % gpus_on_a_host);
  const auto foreign = allocate_floats(4);
  cudaSetDevice(local_rank);
  const auto own = allocate_floats(4);
  std::array<float, 4> on_host{};

  // One rank alone errs, and all hear of it.
  const auto adopt = [&](const Tensor& wrong) {
    const Replica model(team, {is_last_rank() ? wrong : parameter("fc.bias", f32, {4})});
  };
  const Tensor bias = parameter("fc.bias", f32, {4});
  CHECK_ERROR(adopt(bias.at(foreign.get())), invalid_argument, "\"fc.bias\" is on GPU");
  CHECK_ERROR(adopt(bias.gradient_at(foreign.get())), invalid_argument, "\"fc.bias\" is on GPU");
  CHECK_ERROR(adopt(bias.at(on_host.data())), invalid_argument, "\"fc.bias\" is host memory");
  adopt(bias.at(own.get()));

  Checkpoints checkpoints(team, test::scratch().string());
  CHECK_ERROR(checkpoints.track_array("noise", foreign.get(), f32, {4}), invalid_argument,
              "noise is on GPU");
  const auto reduce = [&] {
    team.allreduce((is_last_rank() ? foreign : own).get(), 4);
    team.wait();  // On NCCL the other hosts run ahead.
  };
  CHECK_ERROR(reduce(), mismatch, "allreduce's data is on GPU");
}

BOOST_AUTO_TEST_CASE(the_doctor_sees_each_ranks_gpu) {
  {
    Team team(MPI_COMM_WORLD);
    const tools::RankSurvey survey = tools::examine(team);
    BOOST_TEST(survey.gpu == local_rank);
    BOOST_TEST(survey.uuid.ends_with(fmt::format("{:02}", local_rank)));
    BOOST_TEST(std::ssize(survey.visible_uuids) == gpus_on_a_host);
    BOOST_TEST(survey.wrong_sums == 0);
  }
  BOOST_TEST(leaves_clean({local_rank}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace lockstep::stand_in
