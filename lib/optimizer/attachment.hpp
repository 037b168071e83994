// What every kind of optimizer does with its replica.
#pragma once

#include "step/replica_state.hpp"

namespace lockstep::detail::inline optimizer {

/// Collective. Starts `call`, which makes an optimizer for this replica.
const Model& enter_construction(ReplicaState& replica, std::string_view call);

/// Refuses that many bytes of state if they do not fit the device, and then suggests `remedy`.
void require_room(const Model& model, std::int64_t bytes, std::string_view remedy);

/// After a sharded reduction, zeroes the gradients of the blocks that other ranks own.
void clear_others_gradients(const Model& model, const Reduced& reduced);

}  // namespace lockstep::detail::inline optimizer
