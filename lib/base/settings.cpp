#include "base/settings.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <lockstep/parse.hpp>

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>

#include "base/error.hpp"

namespace lockstep::detail::inline base {
namespace {

/// In lower case and without white space, whatever the locale.
std::string normalised(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (c == ' ' || (c >= '\t' && c <= '\r')) continue;
    result += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return result;
}

double positive_seconds(std::string_view text) {
  const double seconds = parse_seconds(text);
  require(seconds >= 1e-3, "\"{}\" is not valid: expected a time of at least 1ms", text);
  return std::min(seconds, longest_time);
}

std::int64_t buffer_bytes(std::string_view text) {
  const std::int64_t bytes = parse_bytes(text);
  require(bytes >= 64, "\"{}\" is not valid: expected a size of at least 64 bytes", text);
  return bytes;
}

int thread_count(std::string_view text) {
  constexpr std::int64_t most = 1024;
  return static_cast<int>(std::min(parse_count(text, 1), most));
}

/// The threads of OpenMP's outermost level. A bad value is for OpenMP to report, and counts as
/// none.
int openmp_threads(std::string_view text) {
  try {
    return thread_count(normalised(text.substr(0, text.find(','))));
  } catch (const Error&) {
    return 0;
  }
}

std::optional<bool> as_switch(std::string_view text) {
  try {
    return parse_switch(text);
  } catch (const Error&) {
    return {};
  }
}

/// A path, or "off" for none, or "on" for `usual_name`.
std::string switchable_path(std::string_view text, std::string_view usual_name) {
  const std::optional<bool> wanted = as_switch(text);
  if (!wanted) return absolute_path(text);
  return *wanted ? absolute_path(usual_name) : "";
}

/// Returns false if there is no setting of that name.
bool apply(Settings& settings, std::string_view key, std::string_view text) {
  // Variables may have spaces anywhere, as in "1 000 000".
  const std::string value = normalised(text);
  if (key == "device") {
    using enum DeviceKind;
    settings.device = std::array{automatic, cpu, cuda}[parse_choice(value, "auto|cpu|cuda")];
  } else if (key == "transport") {
    using enum TransportKind;
    settings.transport =
        std::array{automatic, nccl, mpi, shm}[parse_choice(value, "auto|nccl|mpi|shm")];
  } else if (key == "timeout") {
    settings.timeout = positive_seconds(value);
  } else if (key == "grace") {
    settings.grace = positive_seconds(value);
  } else if (key == "abort") {
    settings.abort = parse_switch(value);
  } else if (key == "bucket") {
    settings.bucket_bytes = buffer_bytes(value);
  } else if (key == "piece") {
    // MPI counts in `int`, and a piece holds whole elements of any type.
    settings.piece_bytes = std::min(buffer_bytes(value), gib) / 64 * 64;
  } else if (key == "fan_in") {
    settings.fan_in = static_cast<int>(std::min<std::int64_t>(parse_count(value, 2), 1 << 20));
  } else if (key == "check_every") {
    settings.check_every = parse_count(value);
  } else if (key == "staging") {
    settings.staging_bytes = buffer_bytes(value);
  } else if (key == "gpu_staging") {
    settings.gpu_staging_bytes = parse_bytes(value);
  } else if (key == "threads") {
    settings.threads = thread_count(value);
  } else if (key == "stop_file") {
    settings.stop_file = as_switch(text).value_or(true) ? absolute_path(text) : "";
  } else if (key == "time_limit") {
    settings.time_limit = positive_seconds(value);
  } else if (key == "trace") {
    settings.trace = trace_path(text);
  } else if (key == "failure_report") {
    settings.failure_report = switchable_path(text, "lockstep-failure.json");
  } else if (key == "trace_events") {
    settings.trace_events = parse_count(value);
  } else {
    return false;
  }
  return true;
}

}  // namespace

std::string absolute_path(std::string_view text) {
  if (text.empty()) return {};
  std::error_code error;
  const std::filesystem::path path = std::filesystem::absolute(parse_path(text), error);
  require(!error, "\"{}\" is relative to a working folder that cannot be found: {}", text,
          error.message());
  return path;
}

std::string trace_path(std::string_view text) {
  return switchable_path(text, "lockstep-trace.json");
}

Settings parse_settings(const std::vector<std::string_view>& environment) {
  constexpr std::string_view prefix = "lockstep_";
  Settings settings;
  for (const std::string_view entry : environment) {
    const std::size_t equals = entry.find('=');
    if (equals == std::string_view::npos) continue;
    const std::string_view name = entry.substr(0, equals);
    const std::string_view text = entry.substr(equals + 1);
    const std::string key = normalised(name);
    if (name == "OMP_NUM_THREADS" && settings.threads == 0) settings.threads = openmp_threads(text);
    // Batch scripts unset a variable by leaving it blank.
    if (!key.starts_with(prefix) || normalised(text).empty()) continue;
    try {
      const bool known = apply(settings, std::string_view(key).substr(prefix.size()), text);
      if (!known) settings.unknown_names.emplace_back(name);
    } catch (const Error& error) {
      fail(error.code(), "{}={}", name, error.message());
    }
  }
  return settings;
}

Settings read_settings() {
  std::vector<std::string_view> environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    environment.emplace_back(*entry);
  }
  return parse_settings(environment);
}

}  // namespace lockstep::detail::inline base
