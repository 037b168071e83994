#include "baseline.hpp"

#include <ATen/Parallel.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/optim/adam.h>

namespace lockstep::bench {

Steps torchscript_training(Team& team, const std::string& path, const ArrayView& input,
                           const ArrayView& target, double lr) {
  const at::Device device(team.gpu() < 0 ? at::kCPU : at::kCUDA,
                          static_cast<at::DeviceIndex>(team.gpu()));
  at::set_num_threads(team.threads());
  torch::jit::Module module = torch::jit::load(path, device);
  module.train();
  std::vector<at::Tensor> parameters;
  for (const at::Tensor& parameter : module.parameters()) parameters.push_back(parameter);
  const auto optimizer = std::make_shared<torch::optim::Adam>(parameters, lr);
  const at::Tensor x = at::from_blob(input.data(), input.shape(), at::TensorOptions(device));
  const at::Tensor y = at::from_blob(target.data(), target.shape(), at::TensorOptions(device));

  return [=, &team](int steps) mutable {
    at::Tensor loss;
    for (int step = 0; step < steps; ++step) {
      optimizer->zero_grad();
      loss = at::mse_loss(module.forward({x}).toTensor(), y);
      loss.backward();
      for (const at::Tensor& parameter : parameters) {
        if (team.size() == 1) break;
        team.allreduce(parameter.grad().data_ptr<float>(), parameter.numel());
        parameter.grad().div_(team.size());
      }
      optimizer->step();
    }
    return loss.item<double>();
  };
}

}  // namespace lockstep::bench
