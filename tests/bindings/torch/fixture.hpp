// The adapter's tests need nothing but libtorch, so that they build wherever it is installed.
// Their reference is an unwrapped copy of the network, which torch alone trains on whole batches.
#pragma once

#include <torch/torch.h>

#include <cstdio>
#include <filesystem>
#include <lockstep/torch.hpp>

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define EXPECT_ERROR(statement, code, text) \
  expect_error([&] { statement; }, ls::ErrorCode::code, text, __LINE__)

namespace lockstep::torch_test {

namespace ls = lockstep;
namespace nn = torch::nn;

inline void expect(bool holds, const std::string& what, int line) {
  if (!holds) throw std::runtime_error(c10::str("line ", line, ": ", what));
}

inline void expect_error(const std::function<void()>& action, ErrorCode code,
                         const std::string& text, int line) {
  try {
    action();
  } catch (const Error& error) {
    const bool matches = std::string(error.what()).find(text) != std::string::npos;
    return expect(error.code() == code && matches, error.what(), line);
  }
  expect(false, "nothing was thrown", line);
}

struct Skipped {
  const char* reason;
};

struct Net : nn::Module {
  std::function<at::Tensor(const at::Tensor&)> forward;
};

/// Adds layers to an empty network.
using Design = std::function<void(Net&)>;

inline void perceptron(Net& net) {
  nn::Linear first = net.register_module("first", nn::Linear(4, 16));
  nn::Linear second = net.register_module("second", nn::Linear(16, 4));
  net.forward = [=](const at::Tensor& x) mutable { return second(first(x).tanh()); };
}

/// The mean over samples.
inline at::Tensor loss_of(Net& net, const at::Tensor& inputs) {
  return (net.forward(inputs) - 0.5).square().mean();
}

inline bool agree(const at::Tensor& found, const at::Tensor& expected) {
  return found.sizes() == expected.sizes() && at::allclose(found, expected, 1e-8, 1e-10);
}

/// `found` may have more names, for tied weights.
inline bool same_parameters(const Net& expected, const Net& found) {
  const auto theirs = found.named_parameters();
  bool same = true;
  for (const auto& item : expected.named_parameters()) {
    if (agree(item.value(), theirs[item.key()])) continue;
    std::fprintf(stderr, "%s differs by %g\n", item.key().c_str(),
                 (item.value() - theirs[item.key()]).abs().max().item<double>());
    same = false;
  }
  return same;
}

// One rule in both libraries. Its decay moves a parameter that is updated by mistake, and its
// step, unlike Adam's, shows a gradient of the wrong size.
inline constexpr SGD rule{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.01};

inline torch::optim::SGD torch_rule(const std::vector<at::Tensor>& parameters) {
  return torch::optim::SGD(parameters,
                           torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.01));
}

inline void step_alone(Net& net, torch::optim::Optimizer& optimizer, const at::Tensor& inputs) {
  net.zero_grad(true);
  loss_of(net, inputs).backward();
  optimizer.step();
}

struct Fixture {
  Team& team;
  /// Empty, and the same on every rank.
  std::filesystem::path folder;
  at::Device device = torch_device(team);

  /// In f64, so that rounding cannot hide a small mistake.
  [[nodiscard]] std::shared_ptr<Net> make(const Design& design, int seed = 0) const {
    torch::manual_seed(seed);
    auto net = std::make_shared<Net>();
    design(*net);
    net->to(device, at::kDouble);
    return net;
  }

  [[nodiscard]] at::Tensor random(at::IntArrayRef shape, int seed = 100) const {
    torch::manual_seed(seed);
    return torch::randn(shape, at::kDouble).to(device);
  }

  /// Deals all of `inputs` in every step.
  [[nodiscard]] Sampler dealer(const at::Tensor& inputs, std::int64_t grain = 2) const {
    return Sampler(team, {.samples = inputs.size(0), .batch = inputs.size(0), .grain = grain});
  }

  [[nodiscard]] at::Tensor part(const at::Tensor& inputs, const Grain& grain) const {
    return inputs.index_select(0, torch_samples(grain).to(device));
  }

  void run_grains(TorchReplica& model, Net& net, Sampler& sampler, const at::Tensor& inputs) const {
    for (const Grain& grain : sampler.next()) {
      model.begin(grain);
      model.backward(loss_of(net, part(inputs, grain)));
    }
  }

  /// Trains `net` on the team, with Lockstep's optimizer and then torch's, and `reference` alone.
  void expect_same_training(Net& net, Net& reference, const at::Tensor& inputs,
                            std::int64_t grain = 2) const {
    TorchReplica model(team, net);
    Sampler sampler = dealer(inputs, grain);
    for (const bool with_torch : {false, true}) {
      auto ours = with_torch ? nullptr : std::make_unique<Optimizer>(model, rule);
      auto theirs = torch_rule(model.parameters());
      auto alone = torch_rule(reference.parameters());
      for (int step = 0; step < 3; ++step) {
        run_grains(model, net, sampler, inputs);
        if (with_torch) {
          model.finish();
          theirs.step();
          model.clear();
        } else {
          ours->step();
        }
        EXPECT(std::abs(model.loss() - loss_of(reference, inputs).item<double>()) < 1e-9);
        step_alone(reference, alone, inputs);
        EXPECT(same_parameters(reference, net));
      }
      model.check_identical();
    }
  }
};

}  // namespace lockstep::torch_test
