#include "report.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <system_error>

namespace lockstep::bench {

Report::Report(std::string path, int ranks, std::string device)
    : path_(std::move(path)), ranks_(ranks), device_(std::move(device)) {
  write();
}

void Report::add(const Row& row) {
  fmt::print("{:<30} {:>11} B {:>11.5g} ms", row.name, row.bytes, row.ms);
  for (const auto& [name, ms] : row.baselines) {
    fmt::print("  {} {:.5g} ms ({:.2f}x)", name, ms, ms / row.ms);
  }
  for (const auto& [name, value] : row.figures) fmt::print("  {}={:.5g}", name, value);
  fmt::print("\n");
  std::fflush(stdout);
  rows_.push_back(row);
  write();
}

void Report::write() const {
  if (path_.empty()) return;
  auto list = nlohmann::ordered_json::array();
  for (const Row& row : rows_) {
    list.push_back({{"case", row.name},
                    {"bytes", row.bytes},
                    {"ranks", ranks_},
                    {"device", device_},
                    {"ms", row.ms},
                    {"baselines", row.baselines}});
    if (!row.figures.empty()) list.back()["figures"] = row.figures;
  }
  std::ofstream file(path_);
  file << list.dump(2) << '\n' << std::flush;
  if (!file) throw std::system_error(errno, std::generic_category(), "cannot write " + path_);
}

}  // namespace lockstep::bench
