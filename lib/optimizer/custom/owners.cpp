#include "optimizer/custom/owners.hpp"

#include <bit>
#include <queue>

#include "base/floating_point.hpp"
#include "reduce/gradient_kernels.hpp"

namespace lockstep::detail::inline optimizer {
namespace {

/// Collective. It is 0 for a tensor that has no custom rule.
std::vector<double> agreed_costs(const Model& model, const Groups& groups) {
  Agreement& agreement = model.team.agreement();
  std::vector<double> costs(model.storage.size());
  agreement.agree([&] {
    for (TensorId id = 0; id < model.storage.size(); ++id) {
      if (!groups.is_custom(id)) continue;
      const CustomRule& rule = groups.custom[groups.group_of[id]];
      costs[id] = rule.cost ? rule.cost(id) : static_cast<double>(model.storage[id].count);
      require_not_negative(costs[id], fmt::format("the cost of \"{}\"", model.name(id)));
    }
  });
  std::vector<std::uint64_t> bits(costs.size());
  std::ranges::transform(costs, bits.begin(),
                         [](double cost) { return std::bit_cast<std::uint64_t>(cost); });
  if (const auto id = static_cast<TensorId>(agreement.first_difference(bits)); id >= 0) {
    agreement.require_same(fmt::format("the cost of \"{}\"", model.name(id)),
                           fmt::to_string(costs[id]), "Every rank must make the same optimizer.");
  }
  return costs;
}

}  // namespace

// Each tensor, from the dearest down, goes to the rank with the least work so far. The busiest rank
// then has at most 4/3 of what it would have in the best deal.
std::vector<int> deal_out_tensors(const Model& model, const Groups& groups) {
  std::vector<int> owners(model.storage.size(), any_owner);
  if (!groups.any_custom()) return owners;
  const std::vector<double> costs = agreed_costs(model, groups);
  std::vector<TensorId> tensors;
  for (TensorId id = 0; id < model.storage.size(); ++id) {
    if (groups.is_custom(id)) tensors.push_back(id);
  }
  std::ranges::stable_sort(tensors, std::greater(), [&](TensorId id) { return costs[id]; });

  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int rank = 0; rank < model.team.size(); ++rank) loads.emplace(0, rank);
  for (const TensorId id : tensors) {
    const auto [work, rank] = loads.top();
    loads.pop();
    loads.emplace(add_by_default(work, costs[id]), rank);
    owners[id] = rank;
  }
  return owners;
}

}  // namespace lockstep::detail::inline optimizer
