#include "model.hpp"

#include <lockstep/optimizer.hpp>

#include <bit>
#include <cmath>
#include <utility>

namespace lockstep::bench {
namespace {

Shapes shrunk(const Context& context, Shapes shapes) {
  for (Shape& shape : shapes) shape.front() = context.shrunk(shape.front());
  return shapes;
}

ReplicaOptions on_stream(ReplicaOptions options, Stream stream) {
  options.stream = stream;
  return options;
}

}  // namespace

Shapes gpt2_shapes(const Context& context) {
  constexpr std::int64_t width = 768, vocabulary = 50257, positions = 1024, blocks = 12;
  Shapes shapes{{vocabulary, width}, {positions, width}};
  const auto layer_norm = [&] { shapes.insert(shapes.end(), 2, {width}); };
  const auto linear = [&](std::int64_t in, std::int64_t out) {
    shapes.push_back({out, in});
    shapes.push_back({out});
  };
  for (int block = 0; block < blocks; ++block) {
    layer_norm();
    linear(width, 3 * width);
    linear(width, width);
    layer_norm();
    linear(width, 4 * width);
    linear(4 * width, width);
  }
  layer_norm();
  return shrunk(context, shapes);
}

Shapes resnet50_shapes(const Context& context) {
  Shapes shapes;
  const auto convolution = [&](std::int64_t in, std::int64_t out, std::int64_t kernel) {
    shapes.push_back({out, in, kernel, kernel});
    shapes.insert(shapes.end(), 2, {out});  // Its batch normalisation.
  };
  std::int64_t channels = 64, width = 64;
  convolution(3, channels, 7);
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      convolution(channels, width, 1);
      convolution(width, width, 3);
      convolution(width, 4 * width, 1);
      if (block == 0) convolution(channels, 4 * width, 1);
      channels = 4 * width;
    }
    width *= 2;
  }
  shapes.push_back({1000, channels});
  shapes.push_back({1000});
  return shrunk(context, shapes);
}

std::vector<Tensor> parameters_of(const Shapes& shapes, DType type) {
  std::vector<Tensor> tensors;
  for (const Shape& shape : shapes) {
    tensors.push_back(parameter("tensor" + std::to_string(tensors.size()), type, shape));
  }
  return tensors;
}

Model::Model(Context& context, const Shapes& shapes, ReplicaOptions options)
    : context_(context),
      replica_(context.team(), parameters_of(shapes),
               on_stream(options, context.device().stream())),
      noise_(context.device(), context.team().rank()) {
  for (TensorId id = 0; id < replica_.size(); ++id) {
    starts_.push_back(starts_.back() + replica_.tensor(id).count());
  }
}

void Model::initialise(int seed) {
  const Noise noise(context_.device(), seed);
  for (TensorId id = 0; id < replica_.size(); ++id) {
    noise.fill(replica_.values<float>(id), count(id), starts_[id]);
  }
  context_.device().wait();
}

void Model::add_gradients() {
  for (TensorId id = 0; id < replica_.size(); ++id) {
    noise_.add(replica_.gradient<float>(id), count(id), starts_[id]);
  }
}

void Model::ready() {
  for (TensorId id = replica_.size(); id-- > 0;) replica_.ready(id);
}

double Model::time_reduction() {
  const Team& team = context_.team();
  replica_.begin({.index = team.rank()});
  add_gradients();
  context_.device().wait();
  const double ms = context_.time([&] {
    ready();
    replica_.finish();
  });
  if (!std::exchange(checked_, true)) {
    const auto mean = [&](std::int64_t i) { return Noise::mean(team.size(), i); };
    context_.check(gradients_match(mean), "the reduced gradient");
  }
  replica_.clear();
  return ms;
}

bool Model::tensor_matches(TensorId id, const float* data, const Expected& expected) {
  const auto within = [&](std::int64_t i) { return expected(starts_[id] + i); };
  return matches(context_.device(), data, count(id), within, 2);
}

bool Model::values_match(const Expected& expected) {
  for (TensorId id = 0; id < replica_.size(); ++id) {
    if (!tensor_matches(id, replica_.values<float>(id), expected)) return false;
  }
  return true;
}

bool Model::gradients_match(const Expected& expected) {
  for (TensorId id = 0; id < replica_.size(); ++id) {
    if (!tensor_matches(id, replica_.gradient<float>(id), expected)) return false;
  }
  return true;
}

std::vector<std::uint32_t> Model::sample_bits() {
  std::vector<std::uint32_t> bits;
  for (TensorId id = 0; id < replica_.size(); ++id) {
    for (const std::int64_t index : {std::int64_t{0}, count(id) / 2, count(id) - 1}) {
      const float value = context_.device().read(replica_.values<float>(id) + index);
      bits.push_back(std::bit_cast<std::uint32_t>(value));
    }
  }
  return bits;
}

// With the same gradient in every step, the corrected moments are that gradient and its square.
Expected after_adamw_steps(int ranks, std::int64_t steps, double clip_factor) {
  return [=](std::int64_t i) {
    constexpr AdamW rule;
    const double gradient = Noise::mean(ranks, i) * clip_factor;
    double value = Noise::at(Model::values_seed, i);
    for (std::int64_t step = 0; step < steps; ++step) {
      value -= rule.lr * (rule.weight_decay * value + gradient / (std::abs(gradient) + rule.eps));
    }
    return value;
  };
}

}  // namespace lockstep::bench
