// Gathers each node's inventory, and opens the device that the placement policy picks.
#include <set>
#include <sstream>

#include "base/error.hpp"
#include "control/first_contact.hpp"
#include "device/gpu.hpp"
#include "team/bootstrap.hpp"
#include "team/placement.hpp"

namespace lockstep::detail::inline team {
namespace {

std::string encode(std::span<const GpuInfo> gpus, int chosen, int launcher) {
  std::string text = fmt::format("{} {}", chosen, launcher);
  for (const GpuInfo& gpu : gpus) text += fmt::format(" {:d} {}\n", gpu.has_context, gpu.uuid);
  return text;
}

RankInventory decode(const std::string& text) {
  RankInventory inventory;
  std::istringstream words(text);
  words.imbue(std::locale::classic());
  words >> inventory.chosen >> inventory.launcher_rank;
  bool opened = false;
  for (std::string uuid; std::getline(words >> opened >> std::ws, uuid);) {
    if (opened) inventory.opened.push_back(static_cast<int>(inventory.uuids.size()));
    inventory.uuids.push_back(uuid);
  }
  return inventory;
}

Comm node_of(MPI_Comm parent, Monitor& monitor, const Settings& settings) {
  const Comm adopted = adopt_comm(parent, settings);
  const BlockingCalls::Scope scope(*monitor.comm().blocking_calls(),
                                   "splitting the parent by node");
  return adopted.split_by_node();
}

/// Collective. Compares this rank's GPU with those that the node's other ranks have taken.
GpuLayout survey_gpus(Agreement& agreement, const Comm& node, std::span<const GpuInfo> visible,
                      int gpu) {
  const std::vector<std::string> uuids = agreement.allgather(visible[gpu].uuid, &node);
  const std::vector<std::string> buses = agreement.allgather(visible[gpu].pci_bus_id, &node);
  const auto repeats = [](const auto& all) {
    return std::set(all.begin(), all.end()).size() < all.size();
  };
  const auto is_hidden = [&](const std::string& uuid) {
    return std::ranges::count(visible, uuid, &GpuInfo::uuid) == 0;
  };
  GpuLayout layout = GpuLayout::separate;
  if (std::ranges::any_of(uuids, is_hidden)) layout = GpuLayout::hidden;
  if (repeats(buses)) layout = GpuLayout::slices;
  if (repeats(uuids)) layout = GpuLayout::shared;
  return static_cast<GpuLayout>(agreement.allreduce(static_cast<int>(layout), MPI_MAX));
}

std::vector<GpuInfo> usable_gpus(const Settings& settings) {
  if (settings.device == DeviceKind::cpu) return {};
  std::vector<GpuInfo> gpus = find_gpus();
  if (gpus.empty() && settings.device == DeviceKind::cuda) {
    fail(ErrorCode::device, "a GPU was asked for, but {}",
         cuda_version().empty()
             ? "this Lockstep was built without CUDA. Configure it --with-cuda."
             : "CUDA sees none. Check nvidia-smi, CUDA_VISIBLE_DEVICES and the job's GPU request.");
  }
  return gpus;
}

}  // namespace

Binding bind_device(Agreement& agreement, const Topology& topology, const Settings& settings,
                    const TeamOptions& options) {
  // With a parent, the policy sees the sibling teams too, and needs no hint from the launcher.
  const bool has_parent = options.parent != MPI_COMM_NULL;
  const Comm siblings =
      has_parent ? node_of(options.parent, agreement.monitor(), settings) : Comm();
  const Comm& neighbours = has_parent ? siblings : topology.node;

  std::vector<GpuInfo> gpus;
  std::exception_ptr unusable;
  try {
    gpus = usable_gpus(settings);
  } catch (const Error&) {
    unusable = std::current_exception();  // Sibling teams still wait for this rank's inventory.
  }
  const int launcher =
      has_parent ? -1 : launcher_rank([](const char* name) { return std::getenv(name); });
  std::vector<RankInventory> node;
  for (const std::string& text :
       agreement.allgather(encode(gpus, options.gpu, launcher), &neighbours)) {
    node.push_back(decode(text));
  }

  int gpu = -1;
  agreement.agree([&] {
    if (unusable) std::rethrow_exception(unusable);
    if (!gpus.empty()) gpu = place(node)[neighbours.rank()];
  });
  agreement.require_same("the device", gpu < 0 ? "no GPU" : "a GPU",
                         "Give every rank a GPU, or set LOCKSTEP_DEVICE=cpu on all.");
  if (gpu < 0) return {open_host()};

  Binding binding;
  agreement.agree([&] { binding.device = open_gpu(gpu); });
  binding.layout = survey_gpus(agreement, topology.node, gpus, gpu);
  return binding;
}

}  // namespace lockstep::detail::inline team
