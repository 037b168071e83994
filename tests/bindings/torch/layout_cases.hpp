// Parameters that are not one plain row-major array each.
#pragma once

#include "bindings/torch/fixture.hpp"

namespace lockstep::torch_test {

/// Uses `weight` twice: the second time through what `second_use` returns.
inline Design twice(const std::function<at::Tensor(Net&)>& second_use) {
  return [=](Net& net) {
    const at::Tensor weight = net.register_parameter("weight", torch::randn({4, 4}) / 2);
    net.forward = [=, &net](const at::Tensor& x) {
      return x.mm(weight).tanh().mm(second_use(net));
    };
  };
}

inline void tied_weights_are_one_tensor(const Fixture& f) {
  enum class Tie { same_tensor, same_data, transposed };
  for (const Tie tie : {Tie::same_tensor, Tie::same_data, Tie::transposed}) {
    const auto view = [=](const Net& net) {
      const at::Tensor weight = net.named_parameters()["weight"];
      return tie == Tie::transposed ? weight.t() : weight;
    };
    const auto reference = f.make(twice(view));
    const auto net = f.make(twice([](Net& own) { return own.named_parameters()["tied"]; }));
    net->register_parameter("tied", tie == Tie::same_tensor ? view(*net) : view(*net).detach());
    EXPECT(TorchReplica(f.team, *net).size() == 1);
    f.expect_same_training(*net, *reference, f.random({7, 4}));
  }
}

/// As many channels as the kernel is wide, so that no shape could reveal a wrong order.
inline void convolution(Net& net) {
  nn::Conv2d conv = net.register_module("conv", nn::Conv2d(3, 3, 3));
  net.forward = [=](const at::Tensor& x) mutable { return conv(x).tanh(); };
}

inline at::Tensor make_channels_last(Net& net) {
  at::Tensor weight = net.named_parameters()["conv.weight"];
  weight.set_data(weight.contiguous(at::MemoryFormat::ChannelsLast));
  return weight;
}

inline void channels_last_weights_keep_their_layout(const Fixture& f) {
  const auto net = f.make(convolution, f.team.rank());
  const at::Tensor weight = make_channels_last(*net);
  const void* address = weight.data_ptr();
  f.expect_same_training(*net, *f.make(convolution), f.random({7, 3, 5, 5}));
  EXPECT(weight.data_ptr() == address && !weight.is_contiguous());
}

inline void channels_last_weights_are_saved_row_major(const Fixture& f) {
  const auto net = f.make(convolution);
  const at::Tensor weight = make_channels_last(*net);
  TorchReplica model(f.team, *net);
  weight.detach().clamp_(-0.1, 0.1);
  const at::Tensor expected = weight.detach().cpu().contiguous();

  Checkpoints checkpoints(f.team, f.folder);
  checkpoints.track(model);
  checkpoints.save(1);
  checkpoints.wait();
  const at::Tensor saved = at::empty_like(expected);
  CheckpointFile(f.folder).read("/parameters/conv.weight", saved.data_ptr(), 0, saved.numel());
  EXPECT(saved.equal(expected));

  weight.detach().zero_();
  EXPECT(checkpoints.restore());
  EXPECT(weight.cpu().equal(expected));
}

inline void recurrent(Net& net) {
  nn::GRU gru =
      net.register_module("gru", nn::GRU(nn::GRUOptions(4, 5).num_layers(2).batch_first(true)));
  net.forward = [=](const at::Tensor& x) mutable { return std::get<0>(gru(x)); };
}

/// Does on the CPU what cuDNN does on the GPU.
inline void flatten(Net& net) {
  const at::Tensor flat = nn::utils::parameters_to_vector(net.parameters()).detach();
  std::int64_t first = 0;
  for (const at::Tensor& weight : net.parameters()) {
    weight.set_data(flat.narrow(0, first, weight.numel()).view(weight.sizes()));
    first += weight.numel();
  }
}

inline void flattened_gru_weights_stay_flat(const Fixture& f) {
  const auto net = f.make(recurrent, f.team.rank());
  if (f.device.is_cpu()) flatten(*net);
  net->children().front()->as<nn::GRU>()->flatten_parameters();
  f.expect_same_training(*net, *f.make(recurrent), f.random({7, 3, 4}));
  for (const at::Tensor& weight : net->parameters()) {
    EXPECT(weight.is_alias_of(net->parameters().front()));
  }
}

inline void complex_scalar_and_empty_parameters_train(const Fixture& f) {
  const auto make = [&] {
    auto net = std::make_shared<Net>();
    const auto modes =
        net->register_parameter("modes", at::complex(f.random({4}, 1), f.random({4}, 2)));
    const auto gain = net->register_parameter("gain", f.random({}, 3));
    const auto nothing = net->register_parameter("nothing", f.random({0, 3}));
    net->forward = [=](const at::Tensor& x) {
      return (gain * at::real(x * modes * modes)).tanh() + nothing.sum();
    };
    return net;
  };
  f.expect_same_training(*make(), *make(), f.random({7, 4}));
}

inline void overlapping_parameters_are_refused(const Fixture& f) {
  const auto net = f.make(perceptron);
  net->register_parameter("row", net->parameters().front().detach()[0]);
  EXPECT_ERROR(TorchReplica(f.team, *net), unsupported, "\"first.weight\" overlaps \"row\"");
}

}  // namespace lockstep::torch_test
