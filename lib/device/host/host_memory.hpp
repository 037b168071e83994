// How much more host memory this process can have. A batch system or a container confines it to a
// cgroup, whose limit is often far below what the node has free.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

namespace lockstep::detail::inline device {

/// What the cgroups above a process allow. The job's other ranks on the node usually share both.
struct MemoryLimit {
  std::int64_t bytes = 0;       ///< The lowest of the limits.
  std::int64_t free_bytes = 0;  ///< What can be added before any of them is reached.
};

/// Reads the kernel's accounts. A file that is missing or unreadable sets no limit.
class HostMemory {
 public:
  /// `root` holds proc/ and the cgroup mounts. Only tests give another.
  explicit HostMemory(std::filesystem::path root = "/") : root_(std::move(root)) {}

  /// The least of what the node and the job have left. File cache counts as free in both, because
  /// the kernel gives it up.
  [[nodiscard]] std::int64_t free_bytes() const {
    const auto kibibytes = number_after(root_ / "proc/meminfo", "MemAvailable:");
    const std::int64_t on_node =
        kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
    const std::optional<MemoryLimit> limit = job_limit();
    return limit ? std::min(on_node, limit->free_bytes) : on_node;
  }

  /// Empty if no cgroup limits this process.
  [[nodiscard]] std::optional<MemoryLimit> job_limit() const {
    std::optional<MemoryLimit> tightest;
    std::ifstream memberships(root_ / "proc/self/cgroup");
    // A line is NUMBER:CONTROLLERS:PATH, and that of version 2 names no controllers.
    for (std::string number, controllers, group; std::getline(memberships, number, ':') &&
                                                 std::getline(memberships, controllers, ':') &&
                                                 std::getline(memberships, group);) {
      if (controllers.empty()) tighten_along(group, version_2, tightest);
      if (lists_memory(controllers)) tighten_along(group, version_1, tightest);
    }
    return tightest;
  }

 private:
  using Path = std::filesystem::path;

  struct Version {
    std::string_view file_system, limit_file, usage_file;
    std::string_view subtree_prefix;  ///< Of the keys in memory.stat that include descendants.
  };
  static constexpr Version version_1{"cgroup", "memory.limit_in_bytes", "memory.usage_in_bytes",
                                     "total_"};
  static constexpr Version version_2{"cgroup2", "memory.max", "memory.current", ""};

  /// Version 1 writes "no limit" as a number near 2^63.
  static constexpr std::int64_t unlimited = std::int64_t{1} << 62;

  static bool lists_memory(const std::string& list) {
    return ("," + list + ",").find(",memory,") != std::string::npos;
  }

  /// The number that follows the word `key`, or that starts the file if `key` is empty.
  static std::optional<std::int64_t> number_after(const Path& path, std::string_view key = {}) {
    std::ifstream file(path);
    for (std::string word; word != key && file >> word;) {
    }
    std::int64_t number = 0;
    return file >> number ? std::optional(number) : std::nullopt;
  }

  /// Visits `group` and its ancestors, as far up as a mount shows them. SLURM, for one, limits the
  /// job and the step, and not the task's own cgroup below them.
  void tighten_along(const Path& group, const Version& version,
                     std::optional<MemoryLimit>& tightest) const {
    std::ifstream mounts(root_ / "proc/self/mountinfo");
    for (std::string line; std::getline(mounts, line);) {
      std::istringstream fields(line);
      std::string word, shown_group, mount_point, file_system, options;
      fields >> word >> word >> word >> shown_group >> mount_point;
      while (fields >> word && word != "-") {
      }
      fields >> file_system >> word >> options;
      if (file_system != version.file_system) continue;
      if (file_system == version_1.file_system && !lists_memory(options)) continue;

      const Path below_mount = group.lexically_relative(shown_group);
      if (below_mount.empty() || *below_mount.begin() == "..") continue;
      Path folder = root_ / Path(mount_point).relative_path();
      tighten(folder, version, tightest);
      for (const Path& name : below_mount) tighten(folder /= name, version, tightest);
    }
  }

  static void tighten(const Path& folder, const Version& version,
                      std::optional<MemoryLimit>& tightest) {
    const auto statistic = [&](const std::string& key) {
      return number_after(folder / "memory.stat", key);
    };
    // Version 1 also reports the limits of ancestors that a container's mount hides.
    const std::int64_t limit =
        std::min(number_after(folder / version.limit_file).value_or(unlimited),
                 statistic("hierarchical_memory_limit").value_or(unlimited));
    if (limit >= unlimited) return;

    // Unlike "cache" and "file", these leave out shared memory, which cannot be dropped.
    const std::string prefix(version.subtree_prefix);
    const std::int64_t reclaimable = statistic(prefix + "active_file").value_or(0) +
                                     statistic(prefix + "inactive_file").value_or(0) +
                                     statistic("slab_reclaimable").value_or(0);
    const std::int64_t used = number_after(folder / version.usage_file).value_or(0) - reclaimable;
    const std::int64_t free_bytes = limit - std::clamp<std::int64_t>(used, 0, limit);
    const MemoryLimit others = tightest.value_or(MemoryLimit{limit, free_bytes});
    tightest = {std::min(limit, others.bytes), std::min(free_bytes, others.free_bytes)};
  }

  Path root_;
};

}  // namespace lockstep::detail::inline device
