#include "data/sampler_check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <utility>

#include "base/error.hpp"
#include "base/teardown.hpp"
#include "base/text.hpp"

namespace lockstep::detail::inline data {
namespace {

/// A batch count travels with its rank in these low bits, so that a message can name the rank.
constexpr int rank_bits = 24;

/// The smallest and the largest of the ranks' values, from one allreduce with MPI_MAX.
class Extremes {
 public:
  Extremes() = default;
  explicit Extremes(std::int64_t mine) : largest_(mine), complement_of_smallest_(~mine) {}

  [[nodiscard]] std::int64_t smallest() const { return ~complement_of_smallest_; }
  [[nodiscard]] std::int64_t largest() const { return largest_; }
  [[nodiscard]] bool equal() const { return smallest() == largest(); }

 private:
  std::int64_t largest_ = 0;
  std::int64_t complement_of_smallest_ = ~0;
};

/// What the ranks compare of one sampler.
struct SamplerReport {
  Extremes batches_and_rank;
  Extremes next_batch;
  Extremes draws;
  std::int64_t drawn_on_other_thread = 0;
  std::int64_t destroyed = 0;

  [[nodiscard]] bool drawn_on_all_ranks() const { return draws.smallest() > 0; }
  [[nodiscard]] bool out_of_step() const {
    return destroyed == 0 &&
           batches_and_rank.smallest() >> rank_bits != batches_and_rank.largest() >> rank_bits;
  }
  /// Whether ranks have trained on parts of different batches. Ranks that draw unequally often may
  /// be evaluating, unless the step can have had its batch from no other sampler.
  [[nodiscard]] bool spoils_training(bool only_source) const {
    const bool feeds_step = draws.equal() || (only_source && draws.smallest() == 1);
    return drawn_on_all_ranks() && feeds_step && drawn_on_other_thread == 0 && !next_batch.equal();
  }
};

SamplerReport take_report(SamplerProgress& progress, int rank) {
  const std::scoped_lock lock(progress.mutex);
  return {.batches_and_rank = Extremes((progress.batches << rank_bits) | rank),
          .next_batch = Extremes(progress.next_batch),
          .draws = Extremes(std::exchange(progress.draws, 0)),
          .drawn_on_other_thread = progress.drawn_on != std::this_thread::get_id() ? 1 : 0};
}

std::string describe_progress(std::int64_t batches_and_rank, const Monitor& monitor) {
  const std::array rank{static_cast<int>(batches_and_rank & ((1 << rank_bits) - 1))};
  return fmt::format("{} on {}", batches_and_rank >> rank_bits,
                     describe_ranks(rank, monitor.hosts()));
}

}  // namespace

void SamplerCheck::watch(TeamState& team, const std::shared_ptr<SamplerProgress>& progress) {
  if (team.size() == 1) return;
  std::shared_ptr<void>& owner = team.steps().sampler_check;
  if (!owner) owner = std::make_shared<SamplerCheck>(team);
  auto* const check = static_cast<SamplerCheck*>(owner.get());
  check->watched_.push_back({.progress = progress, .number = ++check->made_});
}

SamplerCheck::SamplerCheck(TeamState& team)
    : monitor_(team.monitor()),
      comm_(monitor_.comm().duplicate()),
      step_hook_(team.steps().on_end.add([this] {
        if (!monitor_.usable()) return;
        finish_comparison();
        start_comparison();
      })),
      finalize_hook_([this] { close(); }) {}

SamplerCheck::~SamplerCheck() { close(); }

void SamplerCheck::start_comparison() {
  if (watched_.empty()) return;
  std::vector<SamplerReport> reports;
  for (const Watched& sampler : watched_) {
    const auto progress = sampler.progress.lock();
    reports.push_back(progress ? take_report(*progress, monitor_.rank())
                               : SamplerReport{.destroyed = 1});
  }
  const std::string_view bytes = bytes_of<SamplerReport>(reports);
  std::vector<std::int64_t> numbers(bytes.size() / sizeof(std::int64_t));
  std::memcpy(numbers.data(), bytes.data(), bytes.size());
  comparison_ = comm_.allreduce(numbers, MPI_MAX);
}

void SamplerCheck::finish_comparison() {
  if (!comparison_) return;
  monitor_.wait([this] { return comparison_->done(); }, "every rank to end the previous step");
  const auto reports = std::exchange(comparison_, {})->values<SamplerReport>();
  const bool one_source = std::ranges::count_if(reports, &SamplerReport::drawn_on_all_ranks) == 1;

  for (std::size_t i = 0; i < reports.size(); ++i) {
    const SamplerReport& report = reports[i];
    if (!report.out_of_step()) continue;
    const bool is_error = report.spoils_training(one_source);
    if (!is_error && (std::exchange(watched_[i].warned, true) || monitor_.rank() != 0)) continue;
    const std::string finding = fmt::format(
        "the team's sampler {} is out of step: its count of batches is {}, and {}.",
        watched_[i].number, describe_progress(report.batches_and_rank.smallest(), monitor_),
        describe_progress(report.batches_and_rank.largest(), monitor_));
    if (is_error) {
      fail(ErrorCode::mismatch,
           "{} Every rank must call next() once a step, even if it gets no grain.", finding);
    }
    warn(finding + " If its batches are for training, every rank must call next() equally often.");
  }
  // Every rank has the same reports, so all lists stay equally long.
  for (auto i = std::ssize(reports) - 1; i >= 0; --i) {
    if (reports[i].destroyed != 0) watched_.erase(watched_.begin() + i);
  }
}

// MPI cannot cancel an allreduce, so the last one must finish before its communicator is freed.
void SamplerCheck::close() noexcept {
  if (!monitor_.failed()) tear_down([this] { finish_comparison(); });
}

}  // namespace lockstep::detail::inline data
