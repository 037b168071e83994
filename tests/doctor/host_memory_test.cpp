#include "device/host/host_memory.hpp"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "support/test.hpp"

TEST_LAUNCHES("serial");

namespace lockstep::detail {
namespace {

constexpr std::int64_t free_on_node = 1024 * std::int64_t{1'000'000};

/// The kernel's files, made up.
struct Machine {
  Machine() { write("proc/meminfo", "MemFree: 5 kB\nMemAvailable: 1000000 kB\n"); }

  static void write(const std::string& name, const std::string& text) {
    std::filesystem::create_directories((test::scratch() / name).parent_path());
    std::ofstream(test::scratch() / name) << text << '\n';
  }

  static void use_version_2(const std::string& group, const std::string& shown = "/") {
    write("proc/self/cgroup", "0::" + group);
    write("proc/self/mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 " + shown +
                                     " /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate");
  }

  /// Beside a mount of version 2 that has no controllers, as systemd arranges it.
  static void use_version_1(const std::string& group, const std::string& shown = "/") {
    write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:" + group + "\n0::/");
    write("proc/self/mountinfo",
          "31 22 0:27 / /cpu rw - cgroup cgroup rw,cpu,cpuacct\n32 22 0:28 " + shown +
              " /cg rw - cgroup cgroup rw,memory\n33 22 0:29 / /unified rw - cgroup2 cgroup2 rw");
  }

  static void limit_2(const std::string& group, const std::string& limit, int used) {
    write("cg" + group + "/memory.max", limit);
    write("cg" + group + "/memory.current", std::to_string(used));
  }

  static void limit_1(const std::string& group, const std::string& limit, int used) {
    write("cg" + group + "/memory.limit_in_bytes", limit);
    write("cg" + group + "/memory.usage_in_bytes", std::to_string(used));
  }

  static std::int64_t free_bytes() { return HostMemory(test::scratch()).free_bytes(); }
};

std::int64_t mapping_count() {
  std::ifstream maps("/proc/self/maps");
  return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
}

}  // namespace

BOOST_FIXTURE_TEST_CASE(without_a_limit_the_node_counts, Machine) {
  BOOST_TEST(free_bytes() == free_on_node);
  use_version_2("/job");
  limit_2("/job", "max", 100);
  BOOST_TEST(!HostMemory(test::scratch()).job_limit().has_value());
  limit_2("/job", "9000000000000", 100);
  BOOST_TEST(free_bytes() == free_on_node);
  use_version_1("/job");
  limit_1("/job", "9223372036854771712", 100);
  BOOST_TEST(!HostMemory(test::scratch()).job_limit().has_value());
}

BOOST_FIXTURE_TEST_CASE(the_fullest_ancestor_counts, Machine) {
  use_version_2("/job:7/step/task");
  limit_2("/job:7/step/task", "max", 100);
  limit_2("/job:7/step", "1000", 200);
  BOOST_TEST(free_bytes() == 800);
  limit_2("/job:7", "5000", 4700);
  limit_2("/job:8", "10", 10);
  BOOST_TEST(free_bytes() == 300);
  BOOST_TEST(HostMemory(test::scratch()).job_limit().value_or(MemoryLimit{}).bytes == 1000);
  limit_2("/job:7", "5000", 5001);
  BOOST_TEST(free_bytes() == 0);
}

BOOST_FIXTURE_TEST_CASE(file_cache_is_free_and_shared_memory_is_not, Machine) {
  use_version_2("/job");
  limit_2("/job", "1000", 1000);
  write("cg/job/memory.stat",
        "file 700\nshmem 400\ninactive_file 200\nactive_file 100\nslab_reclaimable 5");
  BOOST_TEST(free_bytes() == 305);

  use_version_1("/old/task");
  limit_1("/old", "1000", 900);
  write("cg/old/memory.stat",
        "inactive_file 1\nactive_file 2\ntotal_cache 700\ntotal_inactive_file "
        "200\ntotal_active_file 50");
  BOOST_TEST(free_bytes() == 350);
}

BOOST_FIXTURE_TEST_CASE(a_container_sees_only_its_own_cgroup, Machine) {
  use_version_2("/");
  limit_2("", "1000", 100);
  BOOST_TEST(free_bytes() == 900);
  use_version_2("/elsewhere", "/docker/abc");
  BOOST_TEST(free_bytes() == free_on_node);

  use_version_1("/docker/abc", "/docker/abc");
  limit_1("", "2000", 100);
  BOOST_TEST(free_bytes() == 1900);
  write("cg/memory.stat", "hierarchical_memory_limit 500");
  BOOST_TEST(free_bytes() == 400);
}

BOOST_AUTO_TEST_CASE(small_allocations_are_zeroed_and_aligned_and_take_no_mappings) {
  const auto host = open_host();
  std::vector<Memory> kept(4000);
  const std::int64_t before = mapping_count();
  for (int round = 0; round < 2; ++round) {
    for (Memory& memory : kept) {
      memory = host->allocate(72, "test");
      BOOST_REQUIRE(reinterpret_cast<std::uintptr_t>(memory.get()) % 256 == 0);
      BOOST_REQUIRE(std::count(memory.get(), memory.get() + 72, std::byte{0}) == 72);
      std::fill_n(memory.get(), 72, std::byte{1});
    }
    // The kernel merges neighbouring mappings, so only gaps show how many there are.
    for (std::size_t i = 0; i < kept.size(); i += 2) kept[i].reset();
  }
  BOOST_TEST(mapping_count() - before < 200);
}

}  // namespace lockstep::detail
