// From the last `ready` to updated parameters and cleared gradients.
#include <lockstep/optimizer.hpp>

#include <algorithm>
#include <cmath>

#include "model.hpp"
#include "plain_mpi.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

constexpr AdamW rule;

double mean_gradient_norm(int ranks, std::int64_t count) {
  double squares = 0;
  for (std::int64_t i = 0; i < std::min(count, Noise::period); ++i) {
    const std::int64_t repeats = (count - 1 - i) / Noise::period + 1;
    squares += static_cast<double>(repeats) * std::pow(Noise::mean(ranks, i), 2);
  }
  return std::sqrt(squares);
}

class LibraryUpdate {
 public:
  LibraryUpdate(Context& context, const Shapes& shapes, const OptimizerOptions& options)
      : context_(context),
        model_(context, shapes),
        optimizer_(model_.replica(), rule, options),
        clip_(options.clip) {
    model_.initialise();
    model_.replica().changed();
  }

  [[nodiscard]] std::int64_t count() const { return model_.count(); }

  /// `backlog` queues the work that precedes the update.
  double time(const Work& backlog = [] {}) {
    model_.replica().begin({.index = context_.team().rank()});
    model_.add_gradients();
    backlog();
    return context_.time([&] {
      model_.ready();
      optimizer_.step();
    });
  }

  void check() {
    const int ranks = context_.team().size();
    const double norm = mean_gradient_norm(ranks, count());
    context_.check(std::abs(model_.replica().gradient_norm() / norm - 1) < 1e-4, "the norm");
    const double clip_factor = clip_ > 0 ? std::min(1.0, clip_ / norm) : 1;
    context_.check(model_.values_match(after_adamw_steps(ranks, optimizer_.steps(), clip_factor)),
                   "the update");
  }

 private:
  Context& context_;
  Model model_;
  Optimizer optimizer_;
  double clip_;
};

// It neither checks nor clears the gradient, which favours the baseline.
[[gnu::target_clones("avx512f", "avx2", "default")]] void plain_adamw(
    float* values, float* mean, float* square, const float* sum, std::int64_t count, float scale,
    std::int64_t step) {
  const auto rate = static_cast<float>(rule.lr / (1 - std::pow(rule.beta1, step)));
  const auto correction = static_cast<float>(1 / (1 - std::pow(rule.beta2, step)));
  constexpr float beta1 = rule.beta1, beta2 = rule.beta2, eps = rule.eps;
  constexpr float decay = 1 - rule.lr * rule.weight_decay;
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const float gradient = sum[i] * scale;
    mean[i] = beta1 * mean[i] + (1 - beta1) * gradient;
    square[i] = beta2 * square[i] + (1 - beta2) * gradient * gradient;
    values[i] =
        decay * values[i] - rate * mean[i] / (__builtin_sqrtf(square[i] * correction) + eps);
  }
}

class MpiUpdate {
 public:
  MpiUpdate(Context& context, std::int64_t count)
      : context_(context),
        noise_(context.device(), context.team().rank()),
        values_(count),
        mean_(count),
        square_(count),
        gradient_(count) {
    Noise(context.device(), Model::values_seed).fill(values_.data(), count);
  }

  double time(std::int64_t piece) {
    const std::int64_t count = std::ssize(values_);
    const float scale = 1.0F / static_cast<float>(context_.team().size());
    noise_.fill(gradient_.data(), count);
    return context_.time([&] {
      mpi_sum(gradient_.data(), count, piece);
      plain_adamw(values_.data(), mean_.data(), square_.data(), gradient_.data(), count, scale,
                  ++steps_);
    });
  }

  void check() {
    const Expected expected = after_adamw_steps(context_.team().size(), steps_, 1);
    context_.check(matches(context_.device(), values_.data(), std::ssize(values_), expected),
                   "the baseline's update");
  }

 private:
  Context& context_;
  Noise noise_;
  std::vector<float> values_, mean_, square_, gradient_;
  std::int64_t steps_ = 0;
};

void update_against_mpi(Context& context) {
  LibraryUpdate ours(context, resnet50_shapes(context), {});
  MpiUpdate theirs(context, ours.count());
  const std::int64_t piece = best_piece(context, ours.count() / 2);
  const auto ms = context.race({[&] { return ours.time(); }, [&] { return theirs.time(whole); },
                                [&] { return theirs.time(piece); }});
  ours.check();
  theirs.check();
  context.report({"resnet50",
                  ours.count() * float_bytes,
                  ms[0],
                  {{"mpi_allreduce_adamw", ms[1]}, {"mpi_allreduce_pieces_adamw", ms[2]}}});
}

void update_against_copy(Context& context, const std::string& name, const Shapes& shapes) {
  if (!context.wants(name)) return;
  // The norm reads 4 bytes a parameter; the update reads 16 and writes 16.
  constexpr std::int64_t traffic = 36;
  Device& device = context.device();
  LibraryUpdate ours(context, shapes, {.clip = 1});
  const std::int64_t copied = ours.count() * traffic / 2;
  const auto from = device.array<float>(copied / float_bytes + 1);
  const auto to = device.allocate(copied);
  Noise(device, 0).fill(from.get(), copied / float_bytes);

  // As in training, the GPU is still busy when the work is queued, and its cache holds other data.
  const Work copy = [&] { device.copy(to.get(), from.get(), copied); };
  const auto ms = context.race({[&] { return ours.time(copy); },
                                [&] {
                                  copy();
                                  return context.time(copy);
                                }});
  ours.check();
  context.report({name, ours.count() * float_bytes, ms[0], {{"device_copy", ms[1]}}});
}

/// The average adds 8 bytes a parameter to the 36 that a step moves.
void average_against_plain(Context& context) {
  if (!context.wants("average")) return;
  const Shapes shapes = context.on_gpu() ? gpt2_shapes(context) : resnet50_shapes(context);
  LibraryUpdate averaged(context, shapes, {.clip = 1, .ema = 0.999});
  LibraryUpdate plain(context, shapes, {.clip = 1});
  const auto ms = context.race({[&] { return averaged.time(); }, [&] { return plain.time(); }});
  averaged.check();
  context.report({"average", plain.count() * float_bytes, ms[0], {{"no_average", ms[1]}}});
}

}  // namespace

void update_suite(Context& context) {
  average_against_plain(context);
  if (!context.on_gpu()) return update_against_mpi(context);
  update_against_copy(context, "gpt2", gpt2_shapes(context));
  update_against_copy(context, "resnet50", resnet50_shapes(context));
}

}  // namespace lockstep::bench
