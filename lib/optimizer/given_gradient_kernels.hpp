#pragma once

#include "step/verdict_kernels.hpp"

namespace lockstep::detail::inline optimizer {

/// The verdict on gradients that are reduced already, from their squared norms alone. One job.
struct JudgeGiven {
  const double* squares;
  std::int64_t count;
  Verdict* verdict;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t /*job*/) const {
    const double total = threads.sum(count, [](double square) { return square; }, squares);
    if (threads.leads())
      *verdict = {.norm = std::sqrt(total), .unscale = 1, .applies = std::isfinite(total)};
  }
};
LOCKSTEP_KERNEL(JudgeGiven);

}  // namespace lockstep::detail::inline optimizer
