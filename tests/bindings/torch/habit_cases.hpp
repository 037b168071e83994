// What programs do out of habit from plain torch. Each gets the right numbers, or an error.
#pragma once

#include "bindings/torch/fixture.hpp"

namespace lockstep::torch_test {

/// Three weights of 2, and a buffer.
struct Weights : nn::Module {
  at::Tensor weight, statistic;

  explicit Weights(const Fixture& f, at::ScalarType type = at::kDouble)
      : weight(register_parameter("weight", torch::full({3}, 2, at::device(f.device).dtype(type)))),
        statistic(register_buffer("statistic", torch::zeros({2}, f.device))) {}

  /// A loss whose gradient is `slope` in every weight.
  [[nodiscard]] at::Tensor loss(double slope) const { return slope * weight.to(at::kDouble).sum(); }
  [[nodiscard]] bool are(double value) const { return weight.eq(value).all().item<bool>(); }
};

/// Every step subtracts the gradient itself.
struct Trained : Weights {
  TorchReplica model;
  Optimizer optimizer{model, SGD{.lr = 1}};

  explicit Trained(const Fixture& f, at::ScalarType type = at::kDouble)
      : Weights(f, type), model(f.team, *this) {}
};

/// An error in a collective call may end its team, so each mistake is made on a new one.
inline void expect_refusal(const Fixture& f, const std::string& text,
                           const std::function<void(const Fixture&)>& mistake) {
  std::string said = "nothing was thrown";
  // It outlives the error, or a slower rank would hear that this one has left before it had the
  // error itself.
  Team team(MPI_COMM_WORLD);
  try {
    mistake({team, f.folder});
    team.barrier();
  } catch (const Error& error) {
    said = error.what();
  }
  expect(said.find(text) != std::string::npos, said + "; expected: " + text, __LINE__);
  MPI_Barrier(MPI_COMM_WORLD);
}

inline void gradients_are_handed_over_unless_the_program_adds_to_them(const Fixture& f) {
  Trained net(f);
  const auto in_replica = [&](void* gradient) {
    double first = 0;
    f.team.copy(&first, gradient, sizeof first, net.model.stream());
    return first;
  };
  net.model.begin();
  net.model.backward(net.loss(0.5));
  // With a transport, a bucket may have taken it already.
  if (f.team.transport() == TransportKind::none)
    expect(in_replica(net.model.gradient(0)) == 0, "nothing is added", __LINE__);
  net.optimizer.step();
  expect(net.are(1.5), "the step that was handed over", __LINE__);

  net.model.begin();
  const std::vector<double> penalty(3, 0.25);
  f.team.copy(static_cast<Replica&>(net.model).gradient(0), penalty.data(), 3 * sizeof(double),
              net.model.stream());
  net.model.backward(net.loss(0.25));
  net.optimizer.step();
  expect(net.are(1), "the step with the program's own part", __LINE__);
}

inline void moved_tensors_are_refused_before_their_memory_is_used(const Fixture& f) {
  expect_refusal(f, "\"statistic\" has moved", [](const Fixture& own) {
    Trained net(own);
    if (own.team.rank() == 0) net.statistic.resize_({1000});
    net.model.broadcast_buffers();
  });
  expect_refusal(f, "\"statistic\" has moved", [](const Fixture& own) {
    Trained net(own);
    Checkpoints checkpoints(own.team, own.folder);
    checkpoints.track(net.model);
    net.statistic.set_data(net.statistic + 1);
    checkpoints.save(1);
    checkpoints.wait();
  });
  expect_refusal(f, "\"weight\" has moved", [](const Fixture& own) {
    Trained net(own);
    net.model.begin();
    net.model.backward(net.loss(1));
    net.weight.set_data(net.weight.clone());
    net.optimizer.step();
  });
  Trained net(f);
  net.statistic.resize_({1});
  EXPECT_ERROR(net.model.begin(), invalid_state, "changed its shape");
}

inline void zero_grad_discards_a_plain_pass_that_another_follows(const Fixture& f) {
  for (const bool to_none : {false, true}) {
    Trained net(f);
    net.model.begin();
    net.loss(64).backward();
    net.zero_grad(to_none);
    net.model.backward(net.loss(1));
    net.optimizer.step();
    EXPECT(net.are(1));

    net.model.begin();
    net.loss(64).backward();
    torch_rule(net.parameters()).zero_grad();
    net.loss(1).backward();
    net.loss(2).backward();
    net.optimizer.step();
    EXPECT(net.are(-2));

    for (const bool last : {false, true}) {
      net.zero_grad(to_none);
      net.model.begin({.last = last});
      net.loss(last ? 3 : 1).backward();
    }
    net.optimizer.step();
    EXPECT(net.are(-4) && !net.weight.grad().defined());
  }
}

/// Multiplies by weights that the graph does not show, and differentiates them in a nested pass.
struct Hidden : torch::autograd::Function<Hidden> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const Weights* net) {
    context->saved_data["weight"] = net->weight;
    context->save_for_backward({input});
    return input * net->weight;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& outer) {
    const at::AutoGradMode recording(true);
    const at::Tensor weight = context->saved_data["weight"].toTensor();
    (context->get_saved_variables()[0].detach() * weight).backward(outer[0]);
    return {outer[0] * weight.detach(), at::Tensor()};
  }
};

inline void nested_passes_reach_this_replica_and_no_other(const Fixture& f) {
  Trained net(f), other(f);
  const at::Tensor input = torch::ones_like(net.weight).requires_grad_();
  net.model.begin();
  net.model.backward(Hidden::apply(input, &net).sum());
  net.optimizer.step();
  EXPECT(net.are(1) && !input.grad().defined());

  net.model.begin();
  other.model.begin();
  net.model.backward(Hidden::apply(net.weight, &other).sum() + other.loss(8));
  other.model.backward(other.loss(0.5));
  net.optimizer.step();
  other.optimizer.step();
  EXPECT(net.are(-1) && other.are(1.5));
}

inline void gradients_are_edited_only_after_finish(const Fixture& f) {
  const std::function<void(Trained&)> edits[] = {
      [](Trained& net) { nn::utils::clip_grad_norm_(net.parameters(), 1); },
      [](Trained& net) { nn::utils::clip_grad_value_(net.parameters(), 1); },
      [](Trained& net) { net.weight.mutable_grad().div_(4); },
      [](Trained& net) { net.weight.mutable_grad() = torch::ones_like(net.weight); }};
  bool plain = false;
  for (const auto& edit : edits) {
    Trained net(f);
    net.model.begin({.last = false});
    (plain = !plain) ? net.loss(8).backward() : net.model.backward(net.loss(8));
    edit(net);
    EXPECT_ERROR(net.model.begin(), invalid_state, "Call finish()");
  }
  expect_refusal(f, "Call finish()", [&](const Fixture& own) {
    Trained net(own);
    if (own.team.rank() == 0) {
      net.model.begin();
      net.model.backward(net.loss(8));
    }
    edits[0](net);
    net.optimizer.step();
  });
  for (const std::size_t edit : {1, 3}) {
    Trained net(f);
    net.model.begin();
    net.model.backward(net.loss(8));
    net.model.finish();
    edits[edit](net);
    net.optimizer.step();
    EXPECT(net.are(1));
  }
}

inline void a_loop_without_begin_is_refused(const Fixture& f) {
  for (const bool with_torch : {false, true}) {
    expect_refusal(f, "Call begin()", [&](const Fixture& own) {
      Trained net(own);
      net.loss(1).backward();
      with_torch ? net.model.finish() : net.optimizer.step();
    });
  }
  // A pass for another purpose, on ranks that then get no grain, is no such mistake.
  Trained net(f);
  net.loss(64).backward();
  if (f.team.rank() == 0) {
    net.model.begin();
    net.model.backward(net.loss(1));
  }
  net.optimizer.step();
  EXPECT(net.are(1));
}

inline void every_pass_carries_the_right_loss_scale(const Fixture& f) {
  expect_refusal(f, "left out the loss scale", [](const Fixture& own) {
    Trained net(own, at::kHalf);
    net.model.begin();
    net.model.scaled(net.loss(0.125)).backward();
    net.loss(0.125).backward();
    net.optimizer.step();
  });
  const double slope = 1.0 / 16;
  Trained half(f, at::kHalf), wide(f);
  half.model.begin();
  wide.model.begin();
  half.model.scaled(half.loss(slope) + wide.loss(slope)).backward();
  wide.model.scaled(half.loss(slope) + wide.loss(slope)).backward();
  float scale = 0;
  f.team.copy(&scale, half.model.loss_scale(), sizeof scale);
  half.loss(slope * scale).backward();
  half.optimizer.step();
  wide.optimizer.step();
  EXPECT(half.are(2 - 3 * slope) && wide.are(2 - 2 * slope));
}

inline void a_schedulers_changes_are_serialized(const Fixture& f) {
  const Weights net(f);
  auto saved = torch_rule(net.parameters()), resumed = torch_rule(net.parameters());
  const auto options = [](torch::optim::SGD& optimizer) -> torch::optim::SGDOptions& {
    return static_cast<torch::optim::SGDOptions&>(optimizer.param_groups()[0].options());
  };
  options(saved).lr(0.25).momentum(0.5);
  deserialize(f.team, resumed, serialize(f.team, saved));
  EXPECT(options(resumed).lr() == 0.25 && options(resumed).momentum() == 0.5);
}

inline void the_module_follows_freezing_that_it_was_not_told_of(const Fixture& f) {
  Trained net(f);
  static_cast<Replica&>(net.model).freeze(0);
  net.model.begin();
  EXPECT(!net.weight.requires_grad());
  net.optimizer.step();
}

inline void a_restore_thaws_what_the_saved_run_thawed(const Fixture& f) {
  for (const int run : {0, 1}) {
    Weights net(f);
    net.weight.set_requires_grad(false);
    TorchReplica model(f.team, net);
    Optimizer optimizer(model, SGD{.lr = 1});
    Checkpoints checkpoints(f.team, f.folder);
    checkpoints.track(model, optimizer);
    if (!checkpoints.restore()) model.freeze(0, false);
    EXPECT(net.weight.requires_grad());
    model.begin();
    model.backward(net.loss(1));
    optimizer.step();
    checkpoints.save(run);
    checkpoints.wait();
    EXPECT(net.are(1 - run));
  }
}

inline void writes_to_16_bit_parameters_reach_their_masters(const Fixture& f) {
  Trained net(f, at::kBFloat16);
  net.weight.detach().fill_(8);
  const at::Tensor loss = net.weight.square().sum() / 16;
  net.model.begin();
  net.model.backward(loss);
  net.optimizer.step();
  EXPECT(net.are(7));

  net.model.begin();
  net.model.backward(net.loss(1));
  net.weight.detach().clamp_max_(4);
  net.optimizer.step();
  EXPECT(net.are(3));

  Checkpoints checkpoints(f.team, f.folder);
  checkpoints.track(net.model, net.optimizer);
  net.weight.detach().fill_(5);
  checkpoints.save(1);
  checkpoints.wait();
  net.weight.detach().zero_();
  EXPECT(checkpoints.restore() && net.are(5));
}

inline void lazily_conjugated_and_negated_parameters_train(const Fixture& f) {
  const auto make = [&] {
    auto net = std::make_shared<Net>();
    const auto numbers = [&](int seed) {
      return at::complex(f.random({4}, seed), f.random({4}, seed + 1));
    };
    const auto modes = net->register_parameter("modes", numbers(1).conj());
    const auto shift = net->register_parameter("shift", at::_neg_view(f.random({4}, 3)).detach());
    const auto phase = net->register_buffer("phase", numbers(5).conj());
    net->forward = [=](const at::Tensor& x) {
      return (at::imag(x * modes * phase) + shift).tanh();
    };
    return net;
  };
  f.expect_same_training(*make(), *make(), f.random({7, 4}));

  const auto net = make();
  net->register_parameter("mirror", net->parameters().front().detach().conj());
  EXPECT_ERROR(TorchReplica(f.team, *net), unsupported, "\"mirror\" overlaps \"modes\"");
}

inline void on_update_is_the_programs_own(const Fixture& f) {
  Trained net(f);
  int calls = 0;
  net.model.on_update([&] { ++calls; });
  const auto version = net.weight._version();
  net.model.begin();
  net.model.backward(net.loss(1));
  net.optimizer.step();
  EXPECT(calls == 1 && net.weight._version() > version);
}

}  // namespace lockstep::torch_test
