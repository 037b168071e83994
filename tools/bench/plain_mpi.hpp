// What a program does without the library, on all ranks and in host memory.
#pragma once

#include "context.hpp"
#include "noise.hpp"

namespace lockstep::bench {

/// The piece that makes `mpi_sum` a single call, for any size that a suite uses.
inline constexpr std::int64_t whole = std::int64_t{1} << 30;

/// Collective. `MPI_Allreduce` in place, on at most `piece` elements at a time.
void mpi_sum(float* data, std::int64_t count, std::int64_t piece = whole);

/// Collective. The piece, from 64 KiB to 16 MiB, in which `mpi_sum` does `count` elements fastest.
std::int64_t best_piece(Context& context, std::int64_t count);

/// One array of a rank's noise, for a sum to be timed on.
class FlatSum {
 public:
  FlatSum(Context& context, std::int64_t count);

  [[nodiscard]] std::int64_t count() const { return count_; }
  /// Times `sum` on fresh input, and checks its result. Short sums are timed in runs.
  Contender contender(const std::string& name, const std::function<void(float*)>& sum);
  Contender mpi_contender(std::int64_t piece);

 private:
  Context& context_;
  std::int64_t count_;
  Noise noise_;
  std::shared_ptr<float> data_;
};

}  // namespace lockstep::bench
