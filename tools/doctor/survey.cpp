#include "survey.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cstring>
#include <sstream>

namespace lockstep::tools {

CpuSet parse_cpu_list(const std::string& text) {
  CpuSet cpus;
  std::istringstream list(text);
  for (int first = 0; list >> first; list.ignore()) {
    int last = first;
    if (list.peek() == '-' && !(list.ignore() >> last)) break;
    for (int cpu = first; cpu <= last; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

std::string format_ranges(const std::vector<int>& numbers) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += fmt::format("{}{}", text.empty() ? "" : ",", numbers[first]);
    if (last > first) text += fmt::format("-{}", numbers[last]);
  }
  return text;
}

std::string format_bytes(std::int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.1f} MiB", mebibytes)
                          : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

Launch read_launch(const Environment& variable) {
  const auto is_set = [&](const char* name) { return variable(name) != nullptr; };
  const auto count = [&](const char* name) {
    int number = 1;
    if (const char* text = variable(name)) std::from_chars(text, text + std::strlen(text), number);
    return number;
  };
  const bool in_slurm = is_set("SLURM_JOB_ID");
  using By = Launch::By;

  // Inside a SLURM job mpirun starts its daemons with srun, so its own variables come first.
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"}) {
    if (!is_set(name)) continue;
    return {By::mpirun, count(is_set("PMI_SIZE") ? "PMI_SIZE" : name), in_slurm, true};
  }
  if (is_set("SLURM_STEP_NUM_TASKS")) {
    const bool wired = is_set("PMIX_RANK") || is_set("PMI_RANK");
    return {By::srun, count("SLURM_STEP_NUM_TASKS"), true, wired};
  }
  return {By::nothing, count("SLURM_NTASKS"), in_slurm, false};
}

}  // namespace lockstep::tools
