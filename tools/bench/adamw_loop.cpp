#include "adamw_loop.hpp"

#include <bit>
#include <cmath>

namespace lockstep::bench {
namespace {

constexpr AdamW undecayed{.weight_decay = 0};
/// No power of two, so that multiplying by it is never trivial.
constexpr double samples_a_grain = 24;

/// Noise that bf16 holds exactly.
float coarse_noise(std::int64_t index) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(Noise::at(0, index)) & 0xffff'0000U);
}

std::int64_t held_by(Team& team) {
  std::int64_t bytes = 0;
  for (const MemoryUse& use : team.memory())
    bytes += team.gpu() < 0 ? use.host_bytes : use.device_bytes;
  return bytes;
}

}  // namespace

AdamwLoop::AdamwLoop(Context& context, Team& team, const Shapes& shapes, const Form& form)
    : context_(context),
      team_(team),
      form_(form),
      held_before_(held_by(team)),
      replica_(team, parameters_of(shapes, form.type),
               {.stream = context.device().stream(),
                .grain = form.grain,
                .reproducible = form.reproducible,
                .accumulation = form.accumulation}),
      optimizer_(replica_, undecayed, {.clip = 1}) {
  for (TensorId id = 0; id < replica_.size(); ++id)
    starts_.push_back(starts_.back() + replica_.tensor(id).count());

  // On a little-endian machine, a bf16 is the last two bytes of its float.
  const std::int64_t element = size_of(form.type);
  std::vector<std::byte> period;
  for (std::int64_t i = 0; i < std::min(count(), Noise::period); ++i) {
    const auto bytes = std::bit_cast<std::array<std::byte, float_bytes>>(coarse_noise(i));
    period.insert(period.end(), bytes.end() - element, bytes.end());
  }
  const std::int64_t total = count() * element;
  source_ = context.device().array<std::byte>(total);
  for (std::int64_t done = 0; done < total; done += std::ssize(period)) {
    context.device().copy(source_.get() + done, period.data(),
                          std::min(std::ssize(period), total - done));
  }
  context.device().wait();
}

double AdamwLoop::bytes_a_parameter() const {
  return static_cast<double>(held_by(team_) - held_before_) / static_cast<double>(count());
}

std::byte* AdamwLoop::source(TensorId id) const {
  return source_.get() + (starts_[id] * size_of(form_.type));
}

void AdamwLoop::begin(int grain) {
  replica_.begin({.index = (team_.rank() * form_.grains) + grain,
                  .weight = samples_a_grain,
                  .last = grain + 1 == form_.grains});
}

// In place, a copy overwrites the earlier grains, and so leaves one grain's share of the mean.
void AdamwLoop::produce() {
  for (TensorId id = 0; !form_.handed_over && id < replica_.size(); ++id)
    context_.device().copy(replica_.gradient(id), source(id), source(id + 1) - source(id));
}

double AdamwLoop::gradient_at(std::int64_t index) const {
  const double shares = form_.accumulation == Accumulation::in_place ? form_.grains : 1;
  return coarse_noise(index) / shares / (form_.grain == Reduction::sum ? samples_a_grain : 1);
}

void AdamwLoop::ready() {
  for (TensorId id = replica_.size(); id-- > 0;)
    form_.handed_over ? replica_.hand_over(id, source(id)) : replica_.ready(id);
}

void AdamwLoop::run_grains(int first, int end) {
  for (int grain = first; grain < end; ++grain) {
    begin(grain);
    produce();
    ready();
  }
}

double AdamwLoop::time_update(const Work& backlog) {
  run_grains(0, form_.grains - 1);
  begin(form_.grains - 1);
  produce();
  backlog();
  return context_.time([&] {
    ready();
    optimizer_.step();
  });
}

double AdamwLoop::time_last_begin(const Work& backlog) {
  run_grains(0, form_.grains - 1);
  backlog();
  const double ms = context_.time([&] { begin(form_.grains - 1); });
  produce();
  ready();
  optimizer_.step();
  return ms;
}

double AdamwLoop::time_step() {
  return context_.time([&] {
    run_grains(0, form_.grains);
    optimizer_.step();
  });
}

void AdamwLoop::check() {
  double squares = 0;
  for (std::int64_t i = 0; i < std::min(count(), Noise::period); ++i) {
    const std::int64_t repeats = ((count() - 1 - i) / Noise::period) + 1;
    squares += static_cast<double>(repeats) * std::pow(gradient_at(i), 2);
  }
  const double norm = std::sqrt(squares);
  context_.check(std::abs((replica_.gradient_norm() / norm) - 1) < 1e-2, "the norm");

  // The values start at 0, and with the same gradient in every step each update is the same.
  bool right = true;
  for (TensorId id = 0; id < replica_.size(); ++id) {
    const double gradient = gradient_at(starts_[id]) * std::min(1.0, 1 / norm);
    const double reach = static_cast<double>(optimizer_.steps()) * undecayed.lr;
    const double expected = -reach * gradient / (std::abs(gradient) + undecayed.eps);
    const auto* const halves = static_cast<const std::uint16_t*>(replica_.values(id));
    const std::uint32_t top = context_.device().read(halves + (size_of(form_.type) / 2) - 1);
    right = right && std::abs(std::bit_cast<float>(top << 16) - expected) < 0.02 * reach;
  }
  context_.check(right, "the update");
}

}  // namespace lockstep::bench
