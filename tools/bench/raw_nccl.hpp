// NCCL with nothing round it, as a baseline.
#pragma once

#include <lockstep/types.hpp>

#include <functional>

namespace lockstep::bench {

using NcclSum = std::function<void(float* data, std::int64_t count)>;

/// Collective on all ranks. Returns an in-place `ncclAllReduce` on `stream`.
NcclSum connect_nccl(Stream stream);

}  // namespace lockstep::bench
