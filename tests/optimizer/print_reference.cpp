// Prints scenarios as JSON lines, with their data and what the reference makes of them, for
// test_reference.py. A NaN or an infinity is printed as null.
#include <iostream>
#include <nlohmann/json.hpp>

#include "optimizer/scenario/features.hpp"
#include "optimizer/scenario/reference.hpp"
#include "optimizer/scenario/workload.hpp"

namespace lockstep::test {
namespace {

using Json = nlohmann::json;

// The keys are those of PyTorch's constructors.

Json as_json(const SGD& rule) {
  return {"SGD",
          {{"momentum", rule.momentum},
           {"nesterov", rule.nesterov},
           {"weight_decay", rule.weight_decay}}};
}

template <class AnyAdam>
Json as_json(const AnyAdam& rule) {
  return {std::is_same_v<AnyAdam, AdamW> ? "AdamW" : "Adam",
          {{"betas", {rule.beta1, rule.beta2}},
           {"eps", rule.eps},
           {"amsgrad", rule.amsgrad},
           {"weight_decay", rule.weight_decay}}};
}

Json as_json(const Adagrad& rule) {
  return {"Adagrad", {{"eps", rule.eps}, {"weight_decay", rule.weight_decay}}};
}

Json grain_as_json(const Scenario& scenario, int step, int grain) {
  Json parts = Json::array();
  for (TensorId id = 0; id < scenario.size(); ++id) {
    if (const auto part = contribution(scenario, step, grain, id)) {
      parts.push_back({{"tensor", id}, {"rows", part->rows}, {"values", part->values}});
    }
  }
  return {{"weight", grain_weight(scenario, step, grain)}, {"parts", parts}};
}

void print(Scenario scenario) {
  for (TensorCase& tensor : scenario.tensors) {
    if (tensor.count() > 1000) tensor.shape = tensor.table ? Shape{20, 3} : Shape{20};
  }
  const Outcome outcome = reference_outcome(scenario);
  Json json = {{"text", describe(scenario)},
               {"grain_is_mean", scenario.replica.grain == Reduction::mean},
               {"result_is_mean", scenario.replica.result == Reduction::mean},
               {"clip", scenario.optimizer.clip},
               {"expected", outcome.values}};
  for (TensorId id = 0; id < scenario.size(); ++id) {
    const TensorCase& tensor = scenario.tensor(id);
    const AnyRule& rule = scenario.rules[static_cast<std::size_t>(tensor.group)];
    json["tensors"].push_back(
        {{"shape", tensor.shape},
         {"table", tensor.table},
         {"values", initial_values(scenario, id)},
         {"rule", std::visit([](const auto& known) { return as_json(known); }, rule)}});
  }
  for (int step = 0; step < scenario.steps; ++step) {
    Json entry = {{"grains", Json::array()},
                  {"norm", outcome.steps[static_cast<std::size_t>(step)].norm}};
    for (const TensorCase& tensor : scenario.tensors)
      entry["rates"].push_back(scenario.rate(tensor.group, step));
    for (int grain = 0; grain < grain_count(scenario, step); ++grain) {
      entry["grains"].push_back(grain_as_json(scenario, step, grain));
    }
    json["steps"].push_back(entry);
  }
  std::cout << json << '\n';
}

}  // namespace
}  // namespace lockstep::test

int main() {
  namespace test = lockstep::test;
  for (const auto& [name, scenario] : test::features()) test::print(scenario);
  for (std::uint64_t seed = 0; seed < 60; ++seed) test::print(test::draw_scenario(seed));
}
