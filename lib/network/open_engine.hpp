#pragma once

#include <lockstep/replica.hpp>
#include "network/engine.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail::inline network {

/// Collective. Checks that every rank has the same whole file, loads the plug-in if need be, and
/// has it open the file. Throws on all ranks or on none.
std::unique_ptr<Engine> open_engine(TeamState& team, const std::string& path,
                                    const std::string& loss, const ReplicaOptions& options);

/// Runs `action`, and starts the message of what it throws with the network's file.
template <class Action>
auto naming_network(const std::string& path, Action&& action) {
  try {
    return std::forward<Action>(action)();
  } catch (...) {
    const Error error = current_error();
    fail(error.code(), "the network \"{}\": {}", path, error.message());
  }
}

}  // namespace lockstep::detail::inline network
