#pragma once

#include <lockstep/team.hpp>

namespace train {

/// Collective. Lowers the BLAS's thread count until a node's ranks together have no more threads
/// than cores.
void share_cores(lockstep::Team& team);

/// Collective. Prints the BLAS's advice of the lowest rank that has any, since nodes may differ.
void warn_of_slow_blas(lockstep::Team& team);

}  // namespace train
