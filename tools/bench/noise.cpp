#include "noise.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::bench {
namespace {

// Calls `visit(done, phase, length)` for each run of the sequence that lies within one period.
template <class Visit>
void for_each_run(std::int64_t count, std::int64_t first, Visit visit) {
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t phase = (first + done) % Noise::period;
    const std::int64_t length = std::min(count - done, Noise::period - phase);
    visit(done, phase, length);
    done += length;
  }
}

}  // namespace

Noise::Noise(Device& device, int seed) : device_(device), values_(device.array<float>(period)) {
  std::vector<float> values(period);
  for (std::int64_t i = 0; i < period; ++i) values[i] = at(seed, i);
  device.copy(values_.get(), values.data(), period * sizeof(float));
  device.wait();
}

void Noise::fill(float* to, std::int64_t count, std::int64_t first) const {
  for_each_run(count, first, [&](std::int64_t done, std::int64_t phase, std::int64_t length) {
    device_.copy(to + done, values_.get() + phase, length * std::int64_t{sizeof(float)});
  });
}

void Noise::add(float* to, std::int64_t count, std::int64_t first) const {
  for_each_run(count, first, [&](std::int64_t done, std::int64_t phase, std::int64_t length) {
    device_.add(to + done, values_.get() + phase, length);
  });
}

float Noise::at(int seed, std::int64_t index) {
  // SplitMix64, which can jump to any element.
  std::uint64_t bits = static_cast<std::uint64_t>(seed * period + index % period + 1);
  bits *= 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return static_cast<float>(bits >> 40) * 0x1p-23F - 1;
}

double Noise::mean(int seeds, std::int64_t index) {
  double sum = 0;
  for (int seed = 0; seed < seeds; ++seed) sum += at(seed, index);
  return sum / seeds;
}

bool matches(Device& device, const float* data, std::int64_t count, const Expected& expected,
             std::int64_t samples, double scale) {
  for (std::int64_t sample = 0; sample <= samples + 1; ++sample) {
    const std::int64_t index = (count - 1) * sample / (samples + 1);
    const bool near = std::abs(device.read(data + index) - expected(index)) <= 1e-4 * scale;
    if (!near) return false;
  }
  return true;
}

}  // namespace lockstep::bench
