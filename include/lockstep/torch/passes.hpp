// Starts backward passes, and tells the replicas that they cross what kind of pass it is.
#pragma once

#include <lockstep/torch/leaf_hooks.hpp>

#include <torch/csrc/autograd/engine.h>

#include <map>
#include <string>
#include <unordered_set>
#include <vector>

namespace lockstep::detail {

/// What can be seen of a backward pass before it runs.
struct GraphSurvey {
  /// The replicas that the graph leads to, and to how many leaves of each.
  std::map<std::shared_ptr<PassNotice>, std::size_t> leaves;
  /// The program's own autograd functions. One may run a nested pass, as activation checkpointing
  /// does, and so reach parameters that the graph does not show.
  torch::autograd::edge_list custom_functions;
};

inline bool is_custom_function(torch::autograd::Node& node) {
  if (node.is_traceable()) return false;  // As the derivatives of torch's operators are.
  const std::string name = node.name();
  return name.rfind("torch::", 0) != 0 || name.find("CppNode") != std::string::npos;
}

inline GraphSurvey survey_graph(const at::Tensor& loss) {
  GraphSurvey survey;
  const torch::autograd::Edge root = torch::autograd::impl::gradient_edge(loss);
  std::unordered_set<const torch::autograd::Node*> seen;
  std::vector<const torch::autograd::Edge*> unvisited = {&root};
  while (!unvisited.empty()) {
    const torch::autograd::Edge& edge = *unvisited.back();
    unvisited.pop_back();
    if (!edge.is_valid() || !seen.insert(edge.function.get()).second) continue;
    if (const auto notice = LeafHooks::notice_at(*edge.function)) {
      ++survey.leaves[notice];
    } else if (is_custom_function(*edge.function)) {
      survey.custom_functions.push_back(edge);
    }
    for (const torch::autograd::Edge& next : edge.function->next_edges())
      unvisited.push_back(&next);
  }
  return survey;
}

/// Differentiates `loss` with respect to `leaves` alone, which are those of the replica `own`.
inline void differentiate(const at::Tensor& loss, const at::Tensor& seed,
                          const std::vector<at::Tensor>& leaves,
                          const std::shared_ptr<PassNotice>& own, bool retain_graph) {
  if (leaves.empty()) return;  // To autograd that would mean every leaf.
  GraphSurvey survey = survey_graph(loss);
  const bool all_are_visible = survey.leaves[own] == leaves.size();
  survey.leaves.erase(own);

  // Autograd skips whatever does not lead to a target, so custom functions are targets too. Running
  // one frees what it saved, so they are spared where they are likely to be another model's.
  torch::autograd::edge_list targets;
  if (survey.leaves.empty() || !all_are_visible) targets = std::move(survey.custom_functions);
  for (const at::Tensor& leaf : leaves)
    targets.push_back(torch::autograd::impl::gradient_edge(leaf));

  // A nested pass knows nothing of the targets.
  const auto exclude_others = [&](bool excluded) {
    for (const auto& other : survey.leaves) other.first->excluded = excluded;
  };
  exclude_others(true);
  try {
    torch::autograd::Engine::get_default_engine().execute(
        {torch::autograd::impl::gradient_edge(loss)}, {seed}, retain_graph, /*create_graph=*/false,
        /*accumulate_grad=*/true, targets);
  } catch (...) {
    exclude_others(false);
    throw;
  }
  exclude_others(false);
}

/// Returns `loss` times `scale`. For as long as a pass from the result lasts, `own` and every other
/// replica that it leads to are told of that scale.
inline at::Tensor announce_scaled(const at::Tensor& loss, const at::Tensor& scale,
                                  const std::shared_ptr<PassNotice>& own) {
  at::Tensor scaled = loss * scale;
  if (!scaled.requires_grad()) return scaled;
  auto told = survey_graph(scaled).leaves;
  told.try_emplace(own);
  scaled.register_hook([told, scale](const at::Tensor& /*gradient*/) {
    for (const auto& replica : told) replica.first->scale = scale;
    torch::autograd::Engine::get_default_engine().queue_callback([told] {
      for (const auto& replica : told) replica.first->scale.reset();
    });
  });
  return scaled;
}

}  // namespace lockstep::detail
