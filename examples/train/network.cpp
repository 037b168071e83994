#include "network.hpp"

#include <random>

#include "layers.hpp"
#include "narrow.hpp"

namespace train {
namespace {

std::int64_t divide_up(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

Plan make_plan(const Dataset& data, const NetworkOptions& options, int ranks) {
  Plan plan;
  const auto add = [&](const char* role, const ls::Shape& shape) {
    const std::string name = "fc" + std::to_string(plan.layers.size() + 1) + "." + role;
    plan.tensors.push_back(ls::parameter(name, options.precision, shape).gradient_as(ls::f32));
    return static_cast<ls::TensorId>(plan.tensors.size() - 1);
  };
  std::vector<std::int64_t> widths = options.hidden;
  widths.push_back(data.classes);
  std::int64_t inputs = data.train.features;
  for (const std::int64_t outputs : widths) {
    plan.layers.push_back(
        {inputs, outputs, add("weight", {outputs, inputs}), add("bias", {outputs})});
    inputs = outputs;
  }

  const std::int64_t batch = std::min(options.batch, data.train.count());
  plan.grain_rows = options.grain > 0 ? std::min(options.grain, batch) : divide_up(batch, ranks);
  plan.grains = divide_up(divide_up(batch, plan.grain_rows), ranks);
  plan.rows = std::max(plan.grain_rows, Network::score_rows);
  return plan;
}

/// Weights are uniform with a variance of 1 / inputs, and biases zero.
template <class Format>
void draw_parameters(ls::Team& team, ls::Replica& model, std::uint64_t seed) {
  // The standard fixes this generator's output, but not that of its distributions.
  std::mt19937_64 random(seed);
  for (ls::TensorId id = 0; id < model.size(); ++id) {
    const ls::Tensor& tensor = model.tensor(id);
    if (tensor.shape().size() != 2) continue;
    const float bound = std::sqrt(3.0F / static_cast<float>(tensor.shape()[1]));
    std::vector<typename Format::Stored> values(tensor.count());
    for (auto& value : values) {
      const float uniform = (static_cast<float>(random() >> 40) * 0x1p-23F) - 1;
      value = Format::encode(Format::round(uniform * bound));
    }
    team.copy(model.values(id), values.data(), tensor.count() * ls::size_of(tensor.type()),
              model.stream());
  }
}

}  // namespace

std::unique_ptr<Network> make_network(ls::Team& team, const Dataset& data,
                                      const NetworkOptions& options) {
  const Plan plan = make_plan(data, options, team.size());
  return team.device() == ls::DeviceKind::cuda ? make_cuda_network(team, data, plan, options)
                                               : make_cpu_network(team, data, plan, options);
}

void initialise(ls::Team& team, ls::Replica& model, std::uint64_t seed) {
  if (team.rank() == 0) {
    const ls::DType type = model.tensor(0).type();
    if (type == ls::f32) draw_parameters<Fp32>(team, model, seed);
    if (type == ls::bf16) draw_parameters<Bf16>(team, model, seed);
    if (type == ls::f16) draw_parameters<Fp16>(team, model, seed);
  }
  model.replicate();
}

}  // namespace train
