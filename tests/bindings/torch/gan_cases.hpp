// Two models, two optimizers, and backward passes that cross from one model into the other.
#pragma once

#include "bindings/torch/fixture.hpp"

namespace lockstep::torch_test {

struct Gan {
  std::shared_ptr<Net> generator, critic;
  at::Tensor real, noise;

  explicit Gan(const Fixture& f, int seed = 0)
      : generator(f.make(perceptron, seed + 1)),
        critic(f.make(perceptron, seed + 2)),
        real(f.random({7, 4}, 3)),
        noise(f.random({7, 4}, 4)) {}

  [[nodiscard]] at::Tensor judge(const at::Tensor& images, double sign) const {
    return at::softplus(sign * critic->forward(images)).mean();
  }

  /// The fakes are not detached, so this reaches the generator too.
  [[nodiscard]] at::Tensor fake_loss(const at::Tensor& seeds) const {
    return judge(generator->forward(seeds), 1);
  }
  [[nodiscard]] at::Tensor generator_loss(const at::Tensor& seeds) const {
    return judge(generator->forward(seeds), -1);
  }

  /// With a gradient penalty, which differentiates twice.
  [[nodiscard]] at::Tensor real_loss(const at::Tensor& images) const {
    const at::Tensor probe = images.detach().requires_grad_();
    const at::Tensor slope =
        torch::autograd::grad({critic->forward(probe).sum()}, {probe}, {}, true, true)[0];
    return judge(images, -1) + slope.square().mean();
  }

  /// The generator's gradient comes after the critic's update, or before it if `simultaneous`.
  void train_alone(int steps, bool simultaneous) const {
    auto generator_rule = torch_rule(generator->parameters());
    auto critic_rule = torch_rule(critic->parameters());
    for (int step = 0; step < steps; ++step) {
      critic->zero_grad(true);
      (real_loss(real) + fake_loss(noise)).backward();
      if (!simultaneous) critic_rule.step();
      generator->zero_grad(true);
      generator_loss(noise).backward({}, false, false, generator->parameters());
      generator_rule.step();
      if (simultaneous) critic_rule.step();
    }
  }

  [[nodiscard]] bool matches(const Gan& other) const {
    return same_parameters(*other.generator, *generator) && same_parameters(*other.critic, *critic);
  }
};

struct TeamGan : Gan {
  const Fixture& f;
  TorchReplica generator_model{f.team, *generator}, critic_model{f.team, *critic};
  Optimizer generator_rule{generator_model, rule}, critic_rule{critic_model, rule};
  Sampler sampler = f.dealer(real);

  explicit TeamGan(const Fixture& fixture, int seed = 0) : Gan(fixture, seed), f(fixture) {}

  void step_in_turn() {
    const std::vector<Grain>& grains = sampler.next();
    for (const Grain& grain : grains) {
      critic_model.begin(grain);
      critic_model.accumulate(real_loss(f.part(real, grain)));
      critic_model.backward(fake_loss(f.part(noise, grain)));
    }
    critic_rule.step();
    for (const Grain& grain : grains) {
      generator_model.begin(grain);
      generator_model.backward(generator_loss(f.part(noise, grain)));
    }
    generator_rule.step();
  }
};

inline void gan_resumes_from_one_checkpoint(const Fixture& f) {
  const Gan reference(f);
  reference.train_alone(4, false);
  for (const int run : {0, 1}) {
    TeamGan gan(f, 10 * run);
    Checkpoints checkpoints(f.team, f.folder);
    checkpoints.track_under("generator", gan.generator_model, gan.generator_rule);
    checkpoints.track_under("critic", gan.critic_model, gan.critic_rule);
    checkpoints.track(gan.sampler);
    EXPECT(checkpoints.restore() == (run == 1));
    gan.step_in_turn();
    gan.step_in_turn();
    checkpoints.save(gan.critic_rule.steps());
    checkpoints.wait();
    if (run == 1) EXPECT(gan.matches(reference));
  }
}

inline void gan_with_both_grains_open_does_not_leak(const Fixture& f) {
  const Gan reference(f);
  reference.train_alone(3, true);
  TeamGan gan(f);
  for (int step = 0; step < 3; ++step) {
    for (const Grain& grain : gan.sampler.next()) {
      gan.critic_model.begin(grain);
      gan.generator_model.begin(grain);
      gan.critic_model.accumulate(gan.fake_loss(f.part(gan.noise, grain)));
      gan.generator_model.backward(gan.generator_loss(f.part(gan.noise, grain)));
      gan.critic_model.backward(gan.real_loss(f.part(gan.real, grain)));
    }
    gan.critic_rule.step();
    gan.generator_rule.step();
  }
  EXPECT(gan.matches(reference));
}

inline void gan_with_torchs_own_passes_does_not_leak(const Fixture& f) {
  for (const bool simultaneous : {false, true}) {
    const Gan reference(f);
    reference.train_alone(3, simultaneous);
    TeamGan gan(f);
    for (int step = 0; step < 3; ++step) {
      const std::vector<Grain>& grains = gan.sampler.next();
      for (const Grain& grain : grains) {
        gan.critic_model.begin(grain);
        gan.real_loss(f.part(gan.real, grain)).backward();
        gan.critic_model.scaled(gan.fake_loss(f.part(gan.noise, grain))).backward();
      }
      // The generator's pass then crosses a critic whose grad() is the reduced gradient.
      simultaneous ? gan.critic_model.finish() : gan.critic_rule.step();
      for (const Grain& grain : grains) {
        gan.generator_model.begin(grain);
        gan.generator_loss(f.part(gan.noise, grain)).backward();
      }
      if (simultaneous) gan.critic_rule.step();
      gan.generator_rule.step();
    }
    EXPECT(gan.matches(reference));
  }
}

}  // namespace lockstep::torch_test
