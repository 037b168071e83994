#include "examine.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <lockstep/replica.hpp>

namespace lockstep::tools {
namespace {

CpuSet allowed_cpus() {
  const std::string key = "Cpus_allowed_list:";
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) return parse_cpu_list(line.substr(key.size()));
  }
  return {};
}

CpuSet cpus_near(std::string pci_bus_id) {
  std::ranges::transform(pci_bus_id, pci_bus_id.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  std::ifstream file("/sys/bus/pci/devices/" + pci_bus_id + "/local_cpulist");
  std::string list;
  std::getline(file, list);
  return parse_cpu_list(list);
}

std::int64_t free_shared_memory() {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space("/dev/shm", error);
  return error ? 0 : static_cast<std::int64_t>(space.available);
}

/// The terms are small whole numbers, so the sums are exact in any order.
std::int64_t count_wrong_sums(Team& team) {
  constexpr int period = 13;
  const auto term = [](int rank, std::int64_t i) {
    return static_cast<float>(1 + (rank + i) % period);
  };
  std::array<float, period> expected{};
  for (int rank = 0; rank < team.size(); ++rank) {
    for (int i = 0; i < period; ++i) expected[i] += term(rank, i);
  }

  std::vector<float> numbers(test_elements);
  for (std::int64_t i = 0; i < test_elements; ++i) numbers[i] = term(team.rank(), i);
  const Replica owner(team, {buffer("doctor", f32, {test_elements})});
  auto* on_device = owner.values<float>(0);
  team.copy(on_device, numbers.data(), test_elements * size_of(f32));
  team.allreduce(on_device, test_elements);
  team.wait();
  team.copy(numbers.data(), on_device, test_elements * size_of(f32));

  std::int64_t wrong = 0;
  for (std::int64_t i = 0; i < test_elements; ++i) wrong += numbers[i] != expected[i % period];
  return wrong;
}

}  // namespace

RankSurvey examine(Team& team) {
  RankSurvey survey{.rank = team.rank(),
                    .host = team.host(),
                    .local_rank = team.local_rank(),
                    .gpu = team.gpu(),
                    .free_bytes = team.free_bytes(),
                    .cpus = allowed_cpus(),
                    .transport = name_of(team.transport()),
                    .shm_free_bytes = free_shared_memory()};
  for (const GpuInfo& gpu : team.gpus()) {
    survey.visible_uuids.push_back(gpu.uuid);
    if (gpu.index != survey.gpu) continue;
    survey.gpu_name = gpu.name;
    survey.uuid = gpu.uuid;
    survey.cpus_near_gpu = cpus_near(gpu.pci_bus_id);
  }
  survey.wrong_sums = count_wrong_sums(team);
  return survey;
}

}  // namespace lockstep::tools
