#include "plain_mpi.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>
#include <utility>

namespace lockstep::bench {

void mpi_sum(float* data, std::int64_t count, std::int64_t piece) {
  for (std::int64_t done = 0; done < count; done += piece) {
    const int length = static_cast<int>(std::min(piece, count - done));
    MPI_Allreduce(MPI_IN_PLACE, data + done, length, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
}

std::int64_t best_piece(Context& context, std::int64_t count) {
  FlatSum flat(context, count);
  std::int64_t best = 0;
  double best_ms = std::numeric_limits<double>::infinity();
  for (std::int64_t bytes = 64 * kib; bytes <= 16 * mib; bytes *= 2) {
    const Contender sum = flat.mpi_contender(bytes / float_bytes);
    const double ms = std::min(sum(), sum());
    if (ms < best_ms) std::tie(best, best_ms) = std::pair(bytes / float_bytes, ms);
  }
  return best;
}

FlatSum::FlatSum(Context& context, std::int64_t count)
    : context_(context),
      count_(count),
      noise_(context.device(), context.team().rank()),
      data_(context.device().array<float>(count)) {}

Contender FlatSum::contender(const std::string& name, const std::function<void(float*)>& sum) {
  // Every call after the first multiplies by the ranks, and the result must stay finite.
  const int ranks = context_.team().size();
  const auto most_calls = static_cast<std::int64_t>(100 / std::log2(ranks + 1));
  const std::int64_t calls = std::clamp<std::int64_t>(256 * kib / count_, 1, most_calls);
  const double growth = std::pow(ranks, calls);

  return [=, this, checked = false]() mutable {
    noise_.fill(data_.get(), count_);
    context_.device().wait();
    const double ms = context_.time([&] {
      for (std::int64_t call = 0; call < calls; ++call) sum(data_.get());
    });
    if (!std::exchange(checked, true)) {
      const auto expected = [&](std::int64_t i) { return Noise::mean(ranks, i) * growth; };
      context_.check(matches(context_.device(), data_.get(), count_, expected, 256, growth), name);
    }
    return ms / static_cast<double>(calls);
  };
}

Contender FlatSum::mpi_contender(std::int64_t piece) {
  return contender("MPI_Allreduce", [=, this](float* data) { mpi_sum(data, count_, piece); });
}

}  // namespace lockstep::bench
