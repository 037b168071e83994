#pragma once

#include <lockstep/stop.hpp>

#include "options.hpp"

namespace train {

/// Collective. Starts or resumes a run, and trains until it is complete or `stop` ends it.
ExitStatus run_training(ls::Team& team, ls::Stop& stop, const Options& options);

}  // namespace train
