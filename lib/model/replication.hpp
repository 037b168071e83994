// Makes values the same on all ranks, in place. Everything here is collective.
#pragma once

#include "model/model.hpp"

namespace lockstep::detail::inline model {

enum class Replicated { everything, buffers };

/// Copies the root's values to every rank. `call` names it in errors.
void broadcast_values(const Model& model, Replicated what, int root, std::string_view call);

/// Averages floating-point buffers, and gives the others rank 0's values. 16-bit ones are summed in
/// `scratch`, which it allocates on the first call.
void average_buffers(const Model& model, DeviceArray<float>& scratch);

}  // namespace lockstep::detail::inline model
