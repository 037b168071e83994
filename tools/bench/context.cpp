#include "context.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace lockstep::bench {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

double largest(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

Context::Context(const Options& options)
    : options_(options),
      team_(MPI_COMM_WORLD, {.device = options.device}),
      device_(on_gpu() ? make_cuda_device(team_.gpu()) : make_host_device()) {
  if (team_.rank() != 0) return;
  report_.emplace(options.json, team_.size(), name_of(team_.device()));
  fmt::print("{}: ranks={} nodes={} device={} transport={}\n", options.suite, team_.size(),
             team_.nodes(), name_of(team_.device()), name_of(team_.transport()));
}

std::int64_t Context::shrunk(std::int64_t size) const { return (size - 1) / options_.shrink + 1; }

bool Context::wants(const std::string& prefix) const {
  return prefix.starts_with(options_.only) || options_.only.starts_with(prefix);
}

double Context::time(const Work& work) {
  MPI_Barrier(MPI_COMM_WORLD);
  return largest(device_->time(work));
}

std::vector<double> Context::race(const std::vector<Contender>& contenders, double share) const {
  constexpr int fewest_rounds = 3, most_rounds = 201;
  for (const Contender& contender : contenders) contender();

  std::vector<std::vector<double>> times(contenders.size());
  const double start = MPI_Wtime();
  for (int round = 1; round <= most_rounds; ++round) {
    for (std::size_t i = 0; i < contenders.size(); ++i) times[i].push_back(contenders[i]());
    if (round >= fewest_rounds && largest(MPI_Wtime() - start) >= share * options_.seconds) break;
  }
  std::vector<double> medians(times.size());
  std::ranges::transform(times, medians.begin(), median);
  return medians;
}

void Context::check(bool right, const std::string& what) const {
  const int rank = static_cast<int>(largest(right ? -1 : team_.rank()));
  if (rank < 0) return;
  throw std::runtime_error(
      fmt::format("bench {}: {} came out wrong on rank {}", options_.suite, what, rank));
}

void Context::report(const Row& row) {
  if (!row.name.starts_with(options_.only)) return;
  reported_ = true;
  if (report_) report_->add(row);
}

void Context::note(const std::string& text) const {
  if (report_) fmt::print("{}\n", text);
}

void Context::skip(const std::string& name, const std::string& reason) const {
  note(fmt::format("{:<30} skipped: {}", name, reason));
}

void Context::finish() const {
  if (reported_) return;
  throw std::runtime_error(
      fmt::format("bench {}: no case ran{}", options_.suite,
                  options_.only.empty() ? "" : "; run without --only to see their names"));
}

}  // namespace lockstep::bench
