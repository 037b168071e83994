#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace lockstep::bench {

/// One case's medians.
struct Row {
  std::string name;
  std::int64_t bytes = 0;
  double ms = 0;
  std::map<std::string, double> baselines = {};  ///< In milliseconds.
  std::map<std::string, double> figures = {};    ///< Whatever else was measured.
};

/// Prints rows as they come, and rewrites a JSON file after each, so that a failure loses none.
class Report {
 public:
  /// Throws at once if `path` cannot be written. An empty one means no file.
  Report(std::string path, int ranks, std::string device);

  void add(const Row& row);

 private:
  void write() const;

  std::string path_;
  int ranks_;
  std::string device_;
  std::vector<Row> rows_;
};

}  // namespace lockstep::bench
