// `lockstep blame`, which spares a batch script the parsing of JSON.
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <lockstep/error.hpp>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include "commands.hpp"

namespace lockstep::tools {

int blame(const std::string& path) {
  std::ifstream file(path);
  if (!file) {
    throw Error(ErrorCode::io, fmt::format("cannot open \"{}\": {}", path,
                                           std::generic_category().message(errno)));
  }
  std::string cause;
  std::vector<std::string> hosts;
  try {
    const auto report = nlohmann::json::parse(file);
    report.at("cause").get_to(cause);
    report.at("hosts").get_to(hosts);
  } catch (const std::exception& error) {
    throw Error(ErrorCode::corrupt,
                fmt::format("\"{}\" is not a failure report: {}", path, error.what()));
  }
  for (const std::string& host : hosts) fmt::print("{} {}\n", host, cause);
  return EXIT_SUCCESS;
}

}  // namespace lockstep::tools
