#pragma once

#include "optimizer/groups.hpp"

namespace lockstep::detail::inline optimizer {

/// Collective. Deals the tensors that have a custom rule out to the ranks, so that each has about
/// the same work. Returns every tensor's rank, or `any_owner` for one that has no custom rule.
std::vector<int> deal_out_tensors(const Model& model, const Groups& groups);

}  // namespace lockstep::detail::inline optimizer
