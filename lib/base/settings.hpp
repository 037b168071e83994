// The LOCKSTEP_* environment variables.
#pragma once

#include <lockstep/team.hpp>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail::inline base {

inline constexpr std::int64_t kib = 1024, mib = 1024 * kib, gib = 1024 * mib;
/// The seconds that stand for "unlimited": 31 years, which no clock overflows on.
inline constexpr double longest_time = 1e9;

struct Settings {
  DeviceKind device = DeviceKind::automatic;
  TransportKind transport = TransportKind::automatic;
  double timeout = 600;
  double grace = 30;  ///< From the watchdog's report to its abort.
  bool abort = true;
  std::int64_t bucket_bytes = 25 * mib;
  std::int64_t piece_bytes = mib;  ///< The most that MPI or a staging buffer moves at once.
  int fan_in = 16;                 ///< The most ranks whose slices one rank adds up at once.
  std::int64_t check_every = 0;
  std::int64_t staging_bytes = 4 * gib;
  std::int64_t gpu_staging_bytes = 4 * gib;
  int threads = 0;        ///< 0 for the rank's share of the cores.
  std::string stop_file;  ///< Absolute or empty, as `trace` is.
  double time_limit = 0;
  std::string trace;
  std::int64_t trace_events = 200'000;  ///< The most that a rank keeps.
  std::string failure_report;           ///< Absolute or empty.

  std::vector<std::string> unknown_names;
};

/// `parse_path` from the present working folder, which the host program may change later. Empty
/// text stays empty.
std::string absolute_path(std::string_view text);
/// The same for a trace, which may also be switched "off", or "on" to get a default name.
std::string trace_path(std::string_view text);

/// Reads NAME=VALUE entries, ignoring those of other programs. Throws on a bad value.
Settings parse_settings(const std::vector<std::string_view>& environment);

/// The same for this process's environment.
Settings read_settings();

}  // namespace lockstep::detail::inline base
