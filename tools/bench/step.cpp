// Whole steps of lockstep-train's network: sampling, both passes, the reduction and AdamW.
#include <lockstep/sampler.hpp>

#include <algorithm>
#include <numeric>
#include <random>

#include "../../examples/train/blas_threads.hpp"
#include "../../examples/train/network.hpp"
#include "scratch.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

// Noise of Fashion-MNIST's size, in which every tenth pixel hints at a class. Half of the hints
// mislead, so the loss falls but the gradients never vanish.
train::Dataset noisy_images(const Context& context) {
  constexpr int features = 784, classes = 10;
  std::mt19937 engine(0);
  train::Dataset data{.train = {.features = features}, .classes = classes};
  for (std::int64_t sample = std::max<std::int64_t>(context.shrunk(60'000), 1024); sample-- > 0;) {
    const auto hint = static_cast<int>(engine() % classes);
    data.train.labels.push_back(engine() % 2 == 0 ? hint : static_cast<int>(engine() % classes));
    for (int pixel = 0; pixel < features; ++pixel) {
      data.train.bytes.push_back(engine() % 128 + (pixel % classes == hint ? 128 : 0));
    }
  }
  return data;
}

class Training {
 public:
  Training(Context& context, Team& team, const train::Dataset& data,
           const train::NetworkOptions& options = {})
      : context_(context),
        network_(train::make_network(team, data, options)),
        optimizer_(network_->model(), AdamW{}),
        sampler_(team, {.samples = data.train.count() / options.batch * options.batch,
                        .batch = options.batch}) {
    train::initialise(team, network_->model(), 0);
    first_loss_ = loss();
  }

  [[nodiscard]] std::int64_t bytes() const {
    const Replica& model = network_->model();
    std::int64_t count = 0;
    for (TensorId id = 0; id < model.size(); ++id) count += model.tensor(id).count();
    return count * float_bytes;
  }

  /// The mean of a run of steps, so that the GPU's queue stays full.
  double time(std::int64_t steps) {
    const double ms = context_.time([&] {
      for (std::int64_t i = 0; i < steps; ++i) network_->step(sampler_.next(), optimizer_, true);
      // Waits for the network's own stream.
      static_cast<void>(network_->model().loss());
    });
    return ms / static_cast<double>(steps);
  }

  void check() {
    network_->model().check_identical();
    context_.check(loss() < first_loss_, "the loss");
  }

 private:
  double loss() {
    std::vector<std::int64_t> samples(train::Network::score_rows);
    std::iota(samples.begin(), samples.end(), 0);
    return network_->score(train::Split::train, samples).loss;
  }

  Context& context_;
  std::unique_ptr<train::Network> network_;
  Optimizer optimizer_;
  Sampler sampler_;
  double first_loss_ = 0;
};

void race_tracing(Context& context, const std::string& name, const train::Dataset& data,
                  const train::NetworkOptions& options) {
  if (!context.wants(name)) return;
  const Scratch scratch(context);
  const std::string path = scratch / "trace.json";
  Row row;
  {
    Team team(MPI_COMM_WORLD, {.device = context.team().device(), .trace = path.c_str()});
    Training traced(context, team, data, options);
    Training untraced(context, context.team(), data, options);
    // Many short turns and one BLAS thread, or the noise would hide a difference of a percent.
    train::use_one_blas_thread();
    const std::int64_t steps = context.on_gpu() ? 25 : 5;
    const auto ms =
        context.race({[&] { return traced.time(steps); }, [&] { return untraced.time(steps); }});
    traced.check();
    row = {name, traced.bytes(), ms[0], {{"untraced", ms[1]}}};
  }
  context.check(context.team().rank() != 0 || std::filesystem::file_size(path) > 0, "the trace");
  context.report(row);
}

}  // namespace

void step_suite(Context& context) {
  const train::Dataset data = noisy_images(context);
  Training training(context, context.team(), data);
  if (!context.on_gpu()) context.note("OpenBLAS: " + train::describe_blas());
  const std::int64_t steps = std::max<std::int64_t>(context.shrunk(50), 10);
  const auto ms = context.race({[&] { return training.time(steps); }});
  training.check();
  context.report({"network", training.bytes(), ms[0]});
}

void trace_suite(Context& context) {
  const train::Dataset data = noisy_images(context);
  // A trace has no spans from inside a graph, so the GPU launches these steps kernel by kernel.
  race_tracing(context, "network", data, {.graph = false});
  if (context.on_gpu())
    race_tracing(context, "wide", data, {.hidden = {4096, 4096}, .graph = false});
}

}  // namespace lockstep::bench
