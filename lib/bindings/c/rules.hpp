// C's rules and schedules, as those of C++.
#pragma once

#include "bindings/c/handles.hpp"

namespace lockstep::detail::c {

/// `shapes` has that of each of the replica's tensors, which a custom rule is shown.
std::vector<Group> convert_groups(const lockstep_group* groups, int count,
                                  const std::vector<Shape>& shapes);
Schedule convert_schedule(const lockstep_schedule* schedule);

}  // namespace lockstep::detail::c
