// Muon as a custom rule. It orthogonalises each matrix's momentum, which needs the whole matrix and
// costs far more than AdamW. Lockstep deals the matrices out, so that each rank does a part of
// that.
//
//     mpirun -n 4 muon [--width 512] [--layers 4] [--steps 10] [--save DIR]
//
// The tensors have the shapes of a transformer's layers, and the loss is their distance from a
// fixed target. It trains twice, with and without sharding, and prints the time of a step.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <lockstep/lockstep.hpp>

#include "orthogonalise.hpp"

namespace muon {
namespace {

namespace ls = lockstep;

struct Options {
  std::int64_t width = 512, layers = 4, steps = 10;
  std::string folder;
};

void update(const ls::OwnedTensor& tensor, int rows, int columns) {
  constexpr float beta = 0.95F;
  auto* const values = static_cast<float*>(tensor.values);
  auto* const direction = static_cast<float*>(tensor.gradient);
  auto* const momentum = static_cast<float*>(tensor.slots[0]);
  for (int i = 0; i < rows * columns; ++i) {
    momentum[i] = (beta * momentum[i]) + direction[i];
    direction[i] += beta * momentum[i];  // Nesterov's
  }
  orthogonalise(direction, rows, columns);
  const auto rate = static_cast<float>(tensor.lr * std::sqrt(std::max(1.0, 1.0 * rows / columns)));
  const auto shrink = static_cast<float>(1 - (tensor.lr * tensor.weight_decay));
  for (int i = 0; i < rows * columns; ++i) values[i] = (shrink * values[i]) - (rate * direction[i]);
}

ls::CustomRule muon_rule(const ls::Replica& model) {
  const auto update_each = [&model](const std::vector<ls::OwnedTensor>& tensors) {
    for (const ls::OwnedTensor& tensor : tensors) {
      const ls::Shape& shape = model.tensor(tensor.id).shape();
      update(tensor, static_cast<int>(shape[0]), static_cast<int>(shape[1]));
    }
  };
  const auto multiplications = [&model](ls::TensorId id) {
    const auto [m, n] = std::ranges::minmax(model.tensor(id).shape());
    return static_cast<double>(m * m * ((2 * n) + m));
  };
  return {.update = update_each,
          .slots = {"momentum"},
          .lr = 0.02,
          .weight_decay = 0.1,
          .cost = multiplications};
}

/// Each rank takes its share of the loss, as if it had a part of a batch.
void backward(ls::Team& team, ls::Replica& model) {
  model.begin();
  for (ls::TensorId id = model.size() - 1; id >= 0; --id) {
    const float* const values = model.values<float>(id);
    auto* const gradient = model.gradient<float>(id);
    for (std::int64_t i = team.rank(); i < model.tensor(id).count(); i += team.size()) {
      const auto target = static_cast<float>(((((i + id) % 1009) * (i % 997)) % 101) - 50) / 1000;
      gradient[i] += values[i] - target;
      model.add_loss(0.5 * gradient[i] * gradient[i]);
    }
    model.ready(id);
  }
}

/// Returns the median milliseconds of the optimizer's step.
double train(ls::Team& team, const Options& options, ls::Sharding shard) {
  std::vector<ls::Tensor> tensors;
  std::vector<ls::TensorId> biases;
  for (std::int64_t layer = 0, width = options.width; layer < options.layers; ++layer) {
    const auto add = [&](const std::string& name, const ls::Shape& shape) {
      tensors.push_back(ls::parameter(std::to_string(layer) + "." + name, ls::f32, shape));
    };
    add("attention", {3 * width, width});
    add("projection", {width, width});
    add("up", {4 * width, width});
    add("down", {width, 4 * width});
    biases.push_back(static_cast<ls::TensorId>(tensors.size()));
    add("bias", {width});
  }
  ls::Replica model(team, tensors, {.result = ls::Reduction::sum});
  ls::Optimizer optimizer(model, {{muon_rule(model)}, {ls::AdamW{}, biases}}, {.shard = shard});

  std::vector<double> times;
  while (optimizer.steps() < options.steps) {
    backward(team, model);
    team.barrier();
    const auto start = std::chrono::steady_clock::now();
    optimizer.step();
    team.barrier();
    times.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
            .count());
  }
  if (!options.folder.empty() && optimizer.sharded()) {
    ls::Checkpoints checkpoints(team, options.folder);
    checkpoints.track(model, optimizer);
    checkpoints.save(optimizer.steps());
  }
  std::ranges::sort(times);
  if (team.rank() == 0) {
    std::printf("sharded=%d loss=%.9g step_ms=%.1f\n", optimizer.sharded() ? 1 : 0, model.loss(),
                times[times.size() / 2]);
  }
  return times[times.size() / 2];
}

void compare(const Options& options) {
  ls::Team team(MPI_COMM_WORLD, {.device = ls::DeviceKind::cpu});
  blas::limit_threads(team.threads());
  const double every_rank_does_all = train(team, options, ls::Sharding::off);
  const double dealt_out = train(team, options, ls::Sharding::on);
  if (team.rank() == 0) std::printf("speedup=%.2f\n", every_rank_does_all / dealt_out);
}

}  // namespace
}  // namespace muon

int main(int argc, char** argv) try {
  muon::Options options;
  CLI::App app("Trains with Muon, a rule of the program's own.");
  app.add_option("--width", options.width)->check(CLI::Range(1, 8192));
  app.add_option("--layers", options.layers)->check(CLI::Range(1, 1000));
  app.add_option("--steps", options.steps)->check(CLI::PositiveNumber);
  app.add_option("--save", options.folder, "A folder for the sharded run's checkpoint");
  CLI11_PARSE(app, argc, argv);

  MPI_Init(&argc, &argv);
  muon::compare(options);
  MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
