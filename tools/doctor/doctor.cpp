// `lockstep doctor`: gathers every rank's survey, and prints the report on rank 0.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <lockstep/error.hpp>
#include <nlohmann/json.hpp>
#include <numeric>

#include "../commands.hpp"
#include "examine.hpp"
#include "findings.hpp"

namespace lockstep::tools {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankSurvey, rank, host, local_rank, gpu, gpu_name, uuid,
                                   visible_uuids, free_bytes, cpus, cpus_near_gpu, transport,
                                   shm_free_bytes, wrong_sums)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Finding, kind, problem, remedy)

namespace {

/// Collective. Empty on every rank but the first.
std::vector<RankSurvey> gather_surveys(const Team& team, const RankSurvey& mine) {
  const std::vector<std::uint8_t> packed = nlohmann::json::to_cbor(mine);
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
    nlohmann::json::from_cbor(all.begin() + starts[rank], all.begin() + starts[rank + 1])
        .get_to(surveys[rank]);
  }
  return surveys;
}

std::vector<int> ranks_with_wrong_sums(const JobSurvey& job) {
  std::vector<int> ranks;
  for (const RankSurvey& rank : job.ranks) {
    if (rank.wrong_sums > 0) ranks.push_back(rank.rank);
  }
  return ranks;
}

std::array<std::pair<const char*, std::string>, 5> named_versions() {
  const Versions all = versions();
  return {{{"lockstep", all.lockstep},
           {"mpi", all.mpi},
           {"cuda", all.cuda},
           {"nccl", all.nccl},
           {"hdf5", all.hdf5}}};
}

void print_json_report(const JobSurvey& job) {
  nlohmann::json report = {
      {"ranks", job.ranks},
      {"collective", {{"elements", test_elements}, {"ok", ranks_with_wrong_sums(job).empty()}}},
      {"findings", diagnose(job)}};
  for (const auto& [name, version] : named_versions()) report["versions"][name] = version;
  fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

void print_ranks(const std::vector<RankSurvey>& ranks) {
  using Row = std::array<std::string, 8>;
  std::vector<Row> rows = {{"rank", "host", "local", "GPU", "UUID", "free", "CPUs", "transport"}};
  for (const RankSurvey& rank : ranks) {
    const bool on_gpu = rank.gpu >= 0;
    rows.push_back({fmt::to_string(rank.rank), rank.host, fmt::to_string(rank.local_rank),
                    on_gpu ? fmt::format("{} ({})", rank.gpu, rank.gpu_name) : "-",
                    on_gpu ? rank.uuid : "-",
                    fmt::format("{:.1f} GiB", static_cast<double>(rank.free_bytes) / (1 << 30)),
                    format_ranges(rank.cpus), rank.transport});
  }
  std::array<std::size_t, 7> widths{};
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < widths.size(); ++i) fmt::print("{:{}}  ", row[i], widths[i]);
    fmt::print("{}\n", row.back());
  }
}

void print_finding(std::FILE* stream, const Finding& finding) {
  fmt::print(stream, "warning: {}.\n         {}.\n", finding.problem, finding.remedy);
}

void print_text_report(const JobSurvey& job) {
  print_ranks(job.ranks);
  fmt::print("\n");
  for (const auto& [name, version] : named_versions()) {
    fmt::print("{:10}{}\n", name, version.empty() ? "not in this build" : version);
  }
  const std::vector<int> wrong = ranks_with_wrong_sums(job);
  fmt::print("\nallreduce of {} floats: {}\n", test_elements,
             wrong.empty() ? "correct on every rank" : "WRONG on ranks " + format_ranges(wrong));
  const std::vector<Finding> findings = diagnose(job);
  for (const Finding& finding : findings) print_finding(stdout, finding);
  if (findings.empty()) fmt::print("no warnings\n");
}

int report_on(Team& team, const Launch& launch, bool json) {
  const JobSurvey job{launch, gather_surveys(team, examine(team))};
  if (team.rank() == 0) (json ? print_json_report : print_text_report)(job);
  std::fflush(stdout);
  return ranks_with_wrong_sums(job).empty() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace

int doctor(bool json) {
  const Launch launch = read_launch([](const char* name) { return std::getenv(name); });
  // Open MPI does not return from MPI_Init under an srun that is not wired for it.
  if (launch.by == Launch::By::srun && !launch.wired && launch.processes > 1) {
    print_finding(stderr, lone_rank(launch));
  }
  MPI_Init(nullptr, nullptr);

  int status = EXIT_FAILURE;
  bool has_team = false;
  try {
    Team team(MPI_COMM_WORLD);
    has_team = true;
    status = report_on(team, launch, json);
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
