// `lockstep doctor`: runs the survey and the trials in turn, and reports them on rank 0.
#include "doctor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <lockstep/error.hpp>
#include <lockstep/parse.hpp>
#include <numeric>
#include <string_view>

#include "../commands.hpp"
#include "examine.hpp"
#include "folder_trial.hpp"
#include "report.hpp"
#include "step_trial.hpp"

namespace lockstep::tools {
namespace {

bool is_set(const char* variable) {
  const char* const text = std::getenv(variable);
  return text != nullptr &&
         std::string_view(text).find_first_not_of(" \t\r\n") != std::string_view::npos;
}

/// Someone is waiting for the report, so a hang is named sooner than in training.
TeamOptions team_options() { return {.timeout = is_set("LOCKSTEP_TIMEOUT") ? 0.0 : 60.0}; }

/// A team reports the free memory of its own device, so a rank on a GPU asks a CPU team of one.
std::int64_t host_free_bytes(const Team& team) {
  if (team.device() == DeviceKind::cpu) return team.free_bytes();
  return Team(MPI_COMM_SELF, {.device = DeviceKind::cpu, .transport = TransportKind::mpi})
      .free_bytes();
}

/// Collective. Empty on every rank but the first.
std::vector<RankSurvey> gather_surveys(const Team& team, const RankSurvey& mine) {
  const std::vector<std::uint8_t> packed = pack_survey(mine);
  const int length = static_cast<int>(packed.size());
  std::vector<int> lengths(team.rank() == 0 ? team.size() : 0);
  MPI_Gather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, 0, MPI_COMM_WORLD);

  std::vector<int> starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  std::vector<std::uint8_t> all(starts.back());
  MPI_Gatherv(packed.data(), length, MPI_UINT8_T, all.data(), lengths.data(), starts.data(),
              MPI_UINT8_T, 0, MPI_COMM_WORLD);

  std::vector<RankSurvey> surveys(lengths.size());
  for (std::size_t rank = 0; rank < surveys.size(); ++rank) {
    surveys[rank] = unpack_survey(&all[starts[rank]], lengths[rank]);
  }
  return surveys;
}

/// Collective. The model is made smaller where the job's memory or a shared GPU requires it.
TestModel model_that_fits(Team& team, const RankSurvey& mine, std::int64_t wanted_bytes) {
  constexpr int copies_with_room_to_spare = 8;
  const std::int64_t room = std::min(mine.free_bytes, mine.host_free_bytes) / team.local_size();
  std::int64_t bytes = std::min(wanted_bytes, room / copies_with_room_to_spare);
  team.allreduce(&bytes, 1, Op::min);
  return TestModel(bytes);
}

std::int64_t staging_cap() {
  return parse_bytes(is_set("LOCKSTEP_STAGING") ? std::getenv("LOCKSTEP_STAGING") : "4GiB");
}

/// Ranks write equal shares of a checkpoint, and each holds its share until the disk has it.
SaveNeeds save_needs(const DoctorOptions& options, int ranks) {
  std::int64_t bytes = options.checkpoint_bytes;
  if (bytes == 0 && options.folder) bytes = newest_checkpoint_bytes(*options.folder);
  return {bytes, std::min((bytes + ranks - 1) / ranks, staging_cap())};
}

/// Collective. Only rank 0's result is complete.
JobSurvey survey_job(Team& team, const Launch& launch, const DoctorOptions& options) {
  const auto show = [&](auto print, const auto& part) {
    if (team.rank() == 0 && !options.json) print(part);
    std::fflush(stdout);
  };
  RankSurvey mine = examine(team);
  mine.host_free_bytes = host_free_bytes(team);
  const TestModel model = model_that_fits(team, mine, options.model_bytes);
  JobSurvey job{launch, gather_surveys(team, mine)};
  if (team.rank() == 0) job.save = save_needs(options, team.size());
  show(print_placement, job);

  for (const StepMode& mode : step_modes) {
    show(print_step_trial, job.steps.emplace_back(try_steps(team, model, mode)));
    if (!job.steps.back().error.empty()) break;
  }
  if (options.folder && job.steps.back().error.empty()) {
    show(print_folder_trial, job.folder.emplace(try_folder(team, model, *options.folder)));
  }
  show(print_conclusion, job);
  return job;
}

int report_on(Team& team, const Launch& launch, const DoctorOptions& options) {
  const JobSurvey job = survey_job(team, launch, options);
  if (team.rank() == 0 && options.json) print_json_report(job);
  std::fflush(stdout);
  // A launcher ends the job as soon as one rank fails, so none may before the report is out. Where
  // the team has failed, this throws.
  team.barrier();
  return is_healthy(job) ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace

int doctor(const DoctorOptions& options) {
  const Launch launch = read_launch([](const char* name) { return std::getenv(name); });
  // Open MPI does not return from MPI_Init under an srun that is not wired for it.
  if (launch.by == Launch::By::srun && !launch.wired && launch.processes > 1) {
    print_finding(stderr, lone_rank(launch));
  }
  MPI_Init(nullptr, nullptr);

  int status = EXIT_FAILURE;
  bool has_team = false;
  try {
    Team team(MPI_COMM_WORLD, team_options());
    has_team = true;
    status = report_on(team, launch, options);
  } catch (const Error& error) {
    if (has_team) throw;  // Other ranks may be stuck, and MPI_Finalize would wait for them.
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) fmt::print(stderr, "{}\n", error.what());  // Set-up fails alike on every rank.
  }
  MPI_Finalize();
  return status;
}

}  // namespace lockstep::tools
