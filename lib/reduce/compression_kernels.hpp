// Kernels that pack f32 sums into 16 bits for the wire, and back. Each job is one packet.
#pragma once

#include "device/kernel.hpp"
#include "model/statistics.hpp"

namespace lockstep::detail::inline reduce {

/// Values that share a power-of-two scale, which puts their largest at the top of f16's range. So a
/// large gradient does not overflow, and a small one does not vanish.
struct alignas(8) Packet {
  static constexpr std::int64_t capacity = 256;
  std::uint16_t values[capacity];
  float unscale;
};

struct Compress {
  static constexpr int chunk = blocks_a_chunk * block_elements / Packet::capacity;
  Packet* packets;
  const float* sums;
  float* residuals;  ///< What earlier steps rounded away, free of the loss scale; may be null.
  const StepHistory* history;
  std::int64_t count;
  DType type;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    type == DType::f16 ? pack<Half>(threads, job) : pack<BFloat>(threads, job);
  }

 private:
  LOCKSTEP_HOST_DEVICE static float finite_or_zero(float value) {
    return std::fabs(value) <= std::numeric_limits<float>::max() ? value : 0;
  }

  /// The largest power of two that keeps `term(i)` within f16's range.
  LOCKSTEP_HOST_DEVICE static float scale_for(const auto& threads, std::int64_t length, auto term) {
    constexpr float f16_max = 65504;
    const float largest = threads.reduce(
        length, 0.0F, [](float a, float b) { return a > b ? a : b; },
        [&](std::int64_t i) { return std::fabs(finite_or_zero(term(i))); });
    int exponent = 0;
    std::frexp(largest / f16_max, &exponent);
    return std::ldexp(1.0F, exponent < -120 ? 120 : -exponent);
  }

  template <class T>
  LOCKSTEP_HOST_DEVICE void pack(const auto& threads, std::int64_t job) const {
    const Stretch part(job, count, Packet::capacity);
    const float* const sum = sums + part.first;
    T* const packed = as<T>(packets[job].values);
    float scale = 1;
    if (residuals == nullptr) {
      scale = scale_for(threads, part.count, [&](std::int64_t i) { return sum[i]; });
      threads.map(
          part.count, [scale](T& out, const float& in) { out = T(in * scale); },
          write_only<T>(packed), sum);
    } else {
      // A skipped step's residuals are dropped. An exact zero takes none, so that a tensor that no
      // rank used stays unused.
      float* const residual = residuals + part.first;
      const float loss_scale = history->loss_scale;
      const float kept = history->skipped_in_a_row == 0 ? 1 : 0;
      const auto fed = [=](float in, float rest) {
        return in == 0 ? 0 : in + (rest * kept * loss_scale);
      };
      scale =
          scale_for(threads, part.count, [&](std::int64_t i) { return fed(sum[i], residual[i]); });
      const auto rule = [=](T& out, const float& in, float& rest) {
        const float exact = fed(in, rest);
        out = T(exact * scale);
        rest = in == 0 ? rest * kept : finite_or_zero((exact - (widen(out) / scale)) / loss_scale);
      };
      threads.map(part.count, rule, packed, sum, residual);
    }
    if (threads.leads()) packets[job].unscale = 1 / scale;
  }
};
LOCKSTEP_KERNEL(Compress);

/// Drops the residuals of a skipped step, where `Compress` will not run to do so.
struct DropResiduals {
  static constexpr int chunk = blocks_a_chunk;
  float* residuals;
  const StepHistory* history;
  std::int64_t count;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Stretch part(job, count, block_elements);
    if (history->skipped_in_a_row != 0) set_to_zero(threads, part.count, residuals + part.first);
  }
};
LOCKSTEP_KERNEL(DropResiduals);

/// Adds several ranks' packets to the sums, in order; or replaces the sums with one rank's.
struct Decompress {
  static constexpr int chunk = Compress::chunk;
  enum Mode { add, replace };
  float* sums;
  const Packet* packets;
  std::int64_t count;
  DType type;
  int ranks;
  std::int64_t packets_a_rank;
  Mode mode;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    type == DType::f16 ? unpack<Half>(threads, job) : unpack<BFloat>(threads, job);
  }

 private:
  template <class T>
  LOCKSTEP_HOST_DEVICE void unpack(const auto& threads, std::int64_t job) const {
    const Stretch part(job, count, Packet::capacity);
    if (mode == replace) set_to_zero(threads, part.count, sums + part.first);
    for (int rank = 0; rank < ranks; ++rank) {
      const Packet& packet = packets[(rank * packets_a_rank) + job];
      threads.map(
          part.count,
          [unscale = packet.unscale](float& sum, const T& in) { sum += widen(in) * unscale; },
          sums + part.first, as_const<T>(packet.values));
    }
  }
};
LOCKSTEP_KERNEL(Decompress);

}  // namespace lockstep::detail::inline reduce
