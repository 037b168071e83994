// The cores of a rank, and how many threads its passes over host memory use.
#pragma once

#include <sched.h>

#include <span>

namespace lockstep::detail::inline team {

/// The cores that this process is bound to. With OMP_PROC_BIND, OpenMP has narrowed the calling
/// thread's affinity to one of them, so its places count too.
cpu_set_t bound_cores();

/// How many cores are this rank's, if each is divided among the node's ranks that are bound to it.
/// It is at least 1. `node` includes `own`.
int share_of_cores(const cpu_set_t& own, std::span<const cpu_set_t> node);

/// The number of cores that any of them has.
int count_cores(std::span<const cpu_set_t> node);

}  // namespace lockstep::detail::inline team
