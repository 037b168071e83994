// The training loop. It is the same on any device and in every mode.
#include "training.hpp"

#include <fmt/format.h>

#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <stdexcept>

#include "../blas/blas.hpp"
#include "blas_threads.hpp"
#include "console.hpp"
#include "input/load.hpp"

namespace train {
namespace {

/// The reported loss is taken on a fixed part of the training set, so it depends on the parameters
/// alone: it is the same after a resume, and costs a step nothing.
constexpr std::int64_t loss_samples = 5000;

ls::Rule rule_of(const Options& options) {
  if (options.rule == RuleName::sgd) return ls::SGD{.lr = options.lr};
  if (options.rule == RuleName::adam) return ls::Adam{.lr = options.lr};
  if (options.rule == RuleName::amsgrad) return ls::Adam{.lr = options.lr, .amsgrad = true};
  return ls::AdamW{.lr = options.lr};
}

/// A run that ends within its warm-up never gets to the fall.
ls::Schedule schedule_of(const Options& options, std::int64_t total) {
  if (options.schedule == ScheduleName::constant || total <= options.warmup)
    return ls::Constant{.warmup = options.warmup};
  if (options.schedule == ScheduleName::linear)
    return ls::Linear{.warmup = options.warmup, .total = total};
  return ls::Cosine{.warmup = options.warmup, .total = total};
}

class Run {
 public:
  Run(ls::Team& team, const Options& options)
      : team_(team),
        options_(options),
        console_(team.rank() == 0),
        data_(load_dataset(team, options.data)),
        network_(make_network(team, data_, options.network)),
        optimizer_(network_->model(), rule_of(options), options.optimizer),
        sampler_(team, {.samples = data_.train.count(),
                        .batch = options.network.batch,
                        .grain = options.network.grain,
                        .seed = options.seed,
                        .drop_last = options.drop_last}) {
    describe();
    optimizer_.set_schedule(schedule_of(options, total_steps()));
    if (!options.checkpoint_dir.empty()) {
      checkpoints_.emplace(team, options.checkpoint_dir,
                           ls::CheckpointOptions{.keep = options.keep});
      checkpoints_->track(network_->model(), optimizer_, sampler_);
    }
    start_or_resume();
    first_step_ = optimizer_.steps();
  }

  ExitStatus train(ls::Stop& stop) {
    while (!complete() && !stop.requested()) {
      const std::int64_t epoch = sampler_.epoch();
      const std::vector<ls::Grain>& grains = sampler_.next();
      const bool ends_epoch = sampler_.epoch() > epoch;
      network_->step(grains, optimizer_, !ends_epoch);

      const std::int64_t every = options_.checkpoint_every;
      if (every > 0 && optimizer_.steps() % every == 0 && !diverged()) {
        checkpoints_->save(optimizer_.steps());
      }
      if (ends_epoch) console_.line(fmt::format("epoch={} {}", sampler_.epoch(), summary()));
      if (console_.bar_is_due()) show_progress(epoch);
    }
    return finish(stop.reason());
  }

 private:
  void describe() {
    const bool on_cpu = team_.device() == ls::DeviceKind::cpu;
    console_.line(fmt::format("data: {} training and {} test samples, {} features, {} classes{}",
                              data_.train.count(), data_.test.count(), data_.train.features,
                              data_.classes, data_.transposed ? " (transposed)" : ""));
    console_.line(fmt::format(
        "team: ranks={} nodes={} device={} transport={} reduction={}{}", team_.size(),
        team_.nodes(), name_of(team_.device()), name_of(team_.transport()),
        name_of(network_->model().reduce_method()), on_cpu ? " " + blas::describe() : ""));
    if (on_cpu) warn_of_slow_blas(team_);
  }

  void start_or_resume() {
    if (checkpoints_ && checkpoints_->restore()) {
      optimizer_.set_lr(options_.lr);
      optimizer_.set_schedule(schedule_of(options_, total_steps()));
      console_.line(fmt::format("resumed at step {}", optimizer_.steps()));
    } else if (!options_.init_from.empty()) {
      ls::load_parameters(team_, network_->model(), options_.init_from);
    } else {
      initialise(team_, network_->model(), options_.seed);
    }
  }

  [[nodiscard]] std::int64_t total_steps() const {
    constexpr std::int64_t endless = std::int64_t{1} << 53;
    const std::int64_t batches = sampler_.batches_per_epoch();
    return std::min(options_.steps.value_or(std::min(options_.epochs, endless / batches) * batches),
                    endless);
  }

  [[nodiscard]] bool complete() const {
    return options_.steps ? optimizer_.steps() >= *options_.steps
                          : sampler_.epoch() >= options_.epochs;
  }

  /// Saving such a run would prune the checkpoints from which it could still be rescued. Under fp16
  /// an overflowing gradient is ordinary, so only the loss tells.
  [[nodiscard]] bool diverged() const {
    if (optimizer_.steps() == first_step_) return false;
    const ls::Replica& model = network_->model();
    return !std::isfinite(model.loss()) ||
           (options_.network.precision != ls::f16 && model.nonfinite_tensor() >= 0);
  }

  ExitStatus finish(ls::StopReason reason) {
    const std::int64_t step = optimizer_.steps();
    // Only an evaluation shows what the last update did, but a run that must stop saves first.
    const bool sound = !diverged() && (!complete() || std::isfinite(score().loss));
    if (checkpoints_) {
      if (sound && checkpoints_->step() != step) checkpoints_->save(step);
      checkpoints_->wait();
    }
    if (!sound) {
      throw std::runtime_error(
          fmt::format("the run has diverged: its loss or gradient is not finite at step {}. Lower "
                      "--lr, or pass --clip.",
                      step));
    }
    if (!complete() && checkpoints_) {
      console_.line(fmt::format("stopped early ({}); the same command resumes", name_of(reason)));
    }
    if (const std::int64_t skipped = network_->model().skipped_steps(); skipped > 0) {
      console_.line(fmt::format("steps skipped for a gradient that was not finite{}: {}",
                                options_.optimizer.skip_above > 0 ? " or too large" : "", skipped));
    }
    if (options_.optimizer.ema > 0 && complete()) report_average();
    console_.line(summary());
    if (complete()) return ExitStatus::done;
    if (checkpoints_) return ExitStatus::stopped;
    throw std::runtime_error(fmt::format(
        "stopped early ({}), with nothing saved: pass --checkpoint-dir", name_of(reason)));
  }

  /// Collective.
  void report_average() {
    optimizer_.use_average();
    const auto [loss, accuracy] = evaluate();
    optimizer_.use_average(false);
    console_.line(fmt::format("average: loss {:.4f}, test accuracy {:.4f}", loss, accuracy));
  }

  void show_progress(std::int64_t epoch) {
    console_.bar(static_cast<double>(optimizer_.steps()) / static_cast<double>(total_steps()),
                 fmt::format("epoch {}, step {}, batch loss {:.3f}", epoch + 1, optimizer_.steps(),
                             network_->model().loss()));
  }

  /// Collective. The training loss and the test accuracy.
  Score evaluate() {
    return {mean_score(Split::train, std::min(data_.train.count(), loss_samples)).loss,
            mean_score(Split::test, data_.test.count()).correct};
  }

  /// Collective. The same, computed once for each step.
  Score score() {
    if (scored_step_ != optimizer_.steps()) {
      scored_step_ = optimizer_.steps();
      score_ = evaluate();
    }
    return score_;
  }

  /// Collective.
  std::string summary() {
    const auto [loss, accuracy] = score();
    return fmt::format("step={} loss={:.4f} test_accuracy={:.4f}", optimizer_.steps(), loss,
                       accuracy);
  }

  /// Collective. Over `count` evenly spaced samples, in pieces that do not depend on the ranks.
  Score mean_score(Split split, std::int64_t count) {
    if (count == 0) return {NAN, NAN};
    constexpr std::int64_t piece = Network::score_rows;
    std::array<double, 2> sums{};
    for (std::int64_t first = team_.rank() * piece; first < count; first += team_.size() * piece) {
      std::vector<std::int64_t> samples(std::min(piece, count - first));
      for (std::int64_t i = first; std::int64_t& sample : samples) {
        sample = i++ * data_[split].count() / count;
      }
      const Score score = network_->score(split, samples);
      sums = {sums[0] + score.loss, sums[1] + score.correct};
    }
    team_.allreduce(sums.data(), sums.size());
    return {sums[0] / static_cast<double>(count), sums[1] / static_cast<double>(count)};
  }

  ls::Team& team_;
  const Options& options_;
  Console console_;
  Dataset data_;
  std::unique_ptr<Network> network_;
  ls::Optimizer optimizer_;
  ls::Sampler sampler_;
  std::optional<ls::Checkpoints> checkpoints_;
  std::int64_t first_step_ = 0;
  std::int64_t scored_step_ = -1;
  Score score_;
};

}  // namespace

ExitStatus run_training(ls::Team& team, ls::Stop& stop, const Options& options) {
  return Run(team, options).train(stop);
}

}  // namespace train
