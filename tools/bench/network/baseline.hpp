#pragma once

#include <lockstep/array_view.hpp>
#include <lockstep/team.hpp>

#include <functional>

namespace lockstep::bench {

/// Takes some steps, waits for them, and returns this rank's loss in the last.
using Steps = std::function<double(int steps)>;

/// Trains as TorchFort does: TorchScript with its optimizer on, libtorch's Adam, and an allreduce
/// for each tensor. Unlike TorchFort, it does not wait for the loss at every step. On a GPU it
/// works on the default stream.
Steps torchscript_training(Team& team, const std::string& path, const ArrayView& input,
                           const ArrayView& target, double lr);

}  // namespace lockstep::bench
