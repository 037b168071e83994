#include "report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "examine.hpp"

namespace lockstep::tools {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankSurvey, rank, host, local_rank, gpu, gpu_name, uuid,
                                   visible_uuids, free_bytes, cpus, cpus_near_gpu, transport,
                                   shm_free_bytes, wrong_sums, host_free_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Finding, kind, problem, remedy)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StepTrial, mode, bytes, seconds, wrong_ranks, error)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FolderTrial, path, bytes, save_seconds, restore_seconds,
                                   free_bytes, error)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SaveNeeds, checkpoint_bytes, rank_bytes)

namespace {

bool is_right(const StepTrial& trial) { return trial.error.empty() && trial.wrong_ranks.empty(); }

double bytes_per_second(std::int64_t bytes, double seconds) {
  return seconds > 0 ? static_cast<double>(bytes) / seconds : 0;
}

std::string format_rate(std::int64_t bytes, double seconds) {
  return fmt::format("{:.3g} GB/s", bytes_per_second(bytes, seconds) / 1e9);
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

void print_ranks(const std::vector<RankSurvey>& ranks) {
  using Row = std::array<std::string, 8>;
  std::vector<Row> rows = {{"rank", "host", "local", "GPU", "UUID", "free", "CPUs", "transport"}};
  for (const RankSurvey& rank : ranks) {
    const bool on_gpu = rank.gpu >= 0;
    rows.push_back({fmt::to_string(rank.rank), rank.host, fmt::to_string(rank.local_rank),
                    on_gpu ? fmt::format("{} ({})", rank.gpu, rank.gpu_name) : "-",
                    on_gpu ? rank.uuid : "-", format_bytes(rank.free_bytes),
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

}  // namespace

bool is_healthy(const JobSurvey& job) {
  return ranks_with_wrong_sums(job).empty() && std::ranges::all_of(job.steps, is_right) &&
         (!job.folder || job.folder->error.empty());
}

void print_json_report(const JobSurvey& job) {
  nlohmann::json report = {
      {"ranks", job.ranks},
      {"collective", {{"elements", test_elements}, {"ok", ranks_with_wrong_sums(job).empty()}}},
      {"findings", diagnose(job)},
      {"save", job.save}};
  for (const StepTrial& trial : job.steps) {
    nlohmann::json& entry = report["steps"].emplace_back(trial);
    entry["ok"] = is_right(trial);
    entry["bytes_per_second"] = bytes_per_second(trial.bytes, trial.seconds);
  }
  if (job.folder) {
    report["folder"] = *job.folder;
    report["folder"]["ok"] = job.folder->error.empty();
  }
  for (const auto& [name, version] : named_versions()) report["versions"][name] = version;
  fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

void print_placement(const JobSurvey& job) {
  print_ranks(job.ranks);
  fmt::print("\n");
  for (const auto& [name, version] : named_versions()) {
    fmt::print("{:10}{}\n", name, version.empty() ? "not in this build" : version);
  }
  const std::vector<int> wrong = ranks_with_wrong_sums(job);
  fmt::print("\nallreduce of {} floats: {}\n", test_elements,
             wrong.empty() ? "correct on every rank" : "WRONG on ranks " + format_ranges(wrong));
}

void print_step_trial(const StepTrial& trial) {
  fmt::print("{} step of {}: ", trial.mode, format_bytes(trial.bytes));
  if (!trial.error.empty()) {
    fmt::print("FAILED: {}\n", trial.error);
  } else if (!trial.wrong_ranks.empty()) {
    fmt::print("WRONG on ranks {}\n", format_ranges(trial.wrong_ranks));
  } else {
    fmt::print("correct, {:.2f} ms, {}\n", 1e3 * trial.seconds,
               format_rate(trial.bytes, trial.seconds));
  }
}

void print_folder_trial(const FolderTrial& trial) {
  fmt::print("checkpoint in {}: ", trial.path);
  if (!trial.error.empty()) return fmt::print("FAILED: {}\n", trial.error);
  fmt::print("correct, {} saved at {} and restored at {}; {} free\n", format_bytes(trial.bytes),
             format_rate(trial.bytes, trial.save_seconds),
             format_rate(trial.bytes, trial.restore_seconds), format_bytes(trial.free_bytes));
}

void print_conclusion(const JobSurvey& job) {
  const RankSurvey& tightest =
      *std::ranges::min_element(job.ranks, {}, &RankSurvey::host_free_bytes);
  fmt::print("host memory: the job has {} free on {}; ", format_bytes(tightest.host_free_bytes),
             tightest.host);
  if (job.save.checkpoint_bytes > 0) {
    fmt::print("a save of {} takes {} a rank\n", format_bytes(job.save.checkpoint_bytes),
               format_bytes(job.save.rank_bytes));
  } else {
    fmt::print("a save takes each rank's share of the checkpoint (see --checkpoint-size)\n");
  }
  const std::vector<Finding> findings = diagnose(job);
  for (const Finding& finding : findings) print_finding(stdout, finding);
  if (findings.empty() && is_healthy(job)) fmt::print("no warnings\n");
}

void print_finding(std::FILE* stream, const Finding& finding) {
  fmt::print(stream, "warning: {}.\n         {}.\n", finding.problem, finding.remedy);
}

std::vector<std::uint8_t> pack_survey(const RankSurvey& survey) {
  return nlohmann::json::to_cbor(survey);
}

RankSurvey unpack_survey(const std::uint8_t* bytes, int length) {
  return nlohmann::json::from_cbor(bytes, bytes + length).get<RankSurvey>();
}

}  // namespace lockstep::tools
