#include "control/failure_report.hpp"

#include <fmt/chrono.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <array>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <future>
#include <random>
#include <set>

#include "base/error.hpp"
#include "base/thread.hpp"

namespace lockstep::detail::inline control {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds longest_write(3);

/// In the order of `ErrorCode`, from 1.
constexpr std::array error_names = {
    "invalid_argument", "invalid_state", "mismatch",   "limit",       "out_of_memory",
    "device",           "transport",     "timeout",    "peer_failed", "io",
    "corrupt",          "unsupported",   "not_finite", "drift",       "internal"};
static_assert(error_names.size() == static_cast<std::size_t>(ErrorCode::internal));
constexpr std::array cause_names = {"unknown", "missing", "died", "failed"};

[[noreturn]] void fail_report(const std::string& path, std::string_view reason) {
  fail(ErrorCode::io, "cannot write the failure report \"{}\": {}", path, reason);
}

/// A report takes the place of what has its name, which must not happen to /dev/null or to a link.
bool report_exists(const std::string& path) {
  std::error_code left_to_the_writer;
  const fs::file_status status = fs::symlink_status(path, left_to_the_writer);
  if (fs::exists(status) && !fs::is_regular_file(status))
    fail_report(path, "it is not a regular file");
  return fs::exists(status);
}

void clear_report(const std::string& path) {
  const bool usable = report_exists(path) ? unlink(path.c_str()) == 0 || errno == ENOENT
                                          : access(fs::path(path).parent_path().c_str(), W_OK) == 0;
  if (!usable) fail_report(path, std::generic_category().message(errno));
}

bool improves_on_report(const std::string& path, std::size_t ranks_named) {
  if (ranks_named == 0) return false;
  const auto other = nlohmann::json::parse(std::ifstream(path), nullptr, false);
  const auto ranks = other.find("ranks");
  return ranks == other.end() || ranks->empty() || ranks_named < ranks->size();
}

/// A reader sees a whole report or none.
void publish_report(const std::string& path, const std::string& text, std::size_t ranks_named) {
  if (report_exists(path) && !improves_on_report(path, ranks_named)) return;
  std::random_device random;
  const std::string temporary = fmt::format("{}.{:08x}{:08x}", path, random(), random());
  std::ofstream file(temporary);
  file << text;
  file.close();
  // Unlike a rename, a link does not replace a report that another rank has written meanwhile.
  bool done = !file.fail();
  if (done && link(temporary.c_str(), path.c_str()) != 0 &&
      (errno != EEXIST || improves_on_report(path, ranks_named))) {
    done = rename(temporary.c_str(), path.c_str()) == 0;
  }
  const int code = errno;
  unlink(temporary.c_str());
  if (!done) fail_report(path, std::generic_category().message(code));
}

}  // namespace

FailureReport::FailureReport(std::string path, int rank, const std::vector<std::string>& hosts)
    : path_(std::move(path)), rank_(rank), hosts_(hosts) {
  static std::atomic<bool> had_a_team = false;
  if (!had_a_team.exchange(true) && rank == 0 && !path_.empty())
    warn_on_error([&] { clear_report(path_); });
}

void FailureReport::write_own(const Error& error) noexcept {
  using enum ErrorCode;
  // These are verdicts on the whole team, or what a rank sees when another has gone.
  constexpr std::array shared = {timeout, transport, mismatch, not_finite, drift};
  const bool own = std::ranges::find(shared, error.code()) == shared.end();
  warn_on_error([&] { write(error, own ? Blame{Blame::Cause::failed, {rank_}} : Blame{}); });
}

void FailureReport::write(const Error& error, const Blame& blame) noexcept {
  if (path_.empty()) return;
  warn_on_error([&] {
    const std::scoped_lock lock(mutex_);
    const std::size_t named = blame.ranks.size();
    const bool adds_names = ranks_named_ == 0U && named > 0 && blame.cause != Blame::Cause::failed;
    if (ranks_named_ && !adds_names) return;
    ranks_named_ = named;
    const auto written = std::make_shared<std::promise<void>>();
    const std::future<void> done = written->get_future();
    std::thread writer = start_thread(
        "the failure report", [written, named, path = path_, text = describe(error, blame)] {
          warn_on_error([&] { publish_report(path, text, named); });
          written->set_value();
        });
    if (done.wait_for(longest_write) == std::future_status::ready) return writer.join();
    writer.detach();
    fail_report(path_, "the file system does not answer");
  });
}

std::string FailureReport::describe(const Error& error, const Blame& blame) const {
  std::set<std::string> hosts;
  for (const int rank : blame.ranks) hosts.insert(hosts_[rank]);
  const nlohmann::json report = {
      {"format", "lockstep-failure"},
      {"format_version", 1},
      {"time", fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr)))},
      {"error", error_names.at(static_cast<std::size_t>(error.code()) - 1)},
      {"message", error.message()},
      {"cause", cause_names.at(blame.ranks.empty() ? 0 : static_cast<std::size_t>(blame.cause))},
      {"ranks", blame.ranks},
      {"hosts", hosts},
      {"team_size", hosts_.size()},
      {"reporter", {{"rank", rank_}, {"host", hosts_[rank_]}}}};
  // A message need not be UTF-8, which JSON must be.
  return report.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace lockstep::detail::inline control
