// Each line of the input is the rest of a variable that starts with LOCKSTEP_.
#include <cstdlib>
#include <lockstep/error.hpp>
#include <sstream>

#include "base/settings.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::istringstream lines(std::string(data, data + size));
  std::vector<std::string> entries;
  for (std::string line; std::getline(lines, line);) entries.push_back("LOCKSTEP_" + line);
  try {
    const auto settings = lockstep::detail::parse_settings({entries.begin(), entries.end()});
    const bool usable = settings.timeout > 0 && settings.grace > 0 && settings.time_limit >= 0 &&
                        settings.bucket_bytes > 0 && settings.staging_bytes > 0 &&
                        settings.check_every >= 0 && settings.trace_events >= 0 &&
                        settings.piece_bytes > 0 && settings.piece_bytes % 64 == 0 &&
                        settings.piece_bytes <= lockstep::detail::gib;
    if (!usable) std::abort();
  } catch (const lockstep::Error& error) {
    if (error.code() != lockstep::ErrorCode::invalid_argument) std::abort();
  }
  return 0;
}
