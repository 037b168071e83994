#pragma once

#include <array>
#include <lockstep/optimizer.hpp>

#include "survey.hpp"
#include "test_model.hpp"

namespace lockstep::tools {

/// One of the ways in which a step moves its gradients.
struct StepMode {
  const char* name;
  Sharding shard = Sharding::off;
  Compression compress = Compression::none;
  bool reproducible = false;
};

inline constexpr std::array step_modes = {
    StepMode{.name = "plain"}, StepMode{.name = "sharded", .shard = Sharding::on},
    StepMode{.name = "compressed", .compress = Compression::bf16},
    StepMode{.name = "reproducible", .reproducible = true}};

/// Collective. Takes and times a few steps, and then checks every parameter on every rank. After a
/// trial that reports an `error`, the team must not be used again.
StepTrial try_steps(Team& team, const TestModel& shape, const StepMode& mode);

}  // namespace lockstep::tools
