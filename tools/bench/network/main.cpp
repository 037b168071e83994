// Whole training steps of a `Network`, beside TorchFort's way. It is a program of its own because
// its baseline links libtorch. tools/bench/scripts/networks.py makes its files.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <lockstep/lockstep.hpp>
#include <numeric>
#include <random>

#include "../context.hpp"
#include "baseline.hpp"

namespace lockstep::bench {
namespace {

constexpr double learning_rate = 1e-4;
constexpr int steps_a_turn = 10;

struct Workload {
  std::string stem;  ///< With ".pt2" it is the package, and with ".pt" the TorchScript.
  Shape input, target;
  int soak_steps = 0;
};

/// Random numbers on the device, different on each rank.
struct RandomArray {
  RandomArray(Context& context, const Shape& shape, std::mt19937& generator)
      : count(std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies())),
        memory(context.device().array<float>(count)),
        view(memory.get(), shape) {
    std::vector<float> numbers(count);
    std::ranges::generate(numbers, [&] { return std::normal_distribution<float>()(generator); });
    context.device().copy(memory.get(), numbers.data(), count * float_bytes);
    context.device().wait();
  }

  std::int64_t count;
  std::shared_ptr<float> memory;
  ArrayView view;
};

class NetworkTraining {
 public:
  NetworkTraining(Context& context, const std::string& path, const std::string& loss,
                  const ArrayView& input, const ArrayView& target)
      : device_(context.device()),
        net_(context.team(), path, {.stream = device_.stream()}, loss),
        optimizer_(net_, Adam{.lr = learning_rate}),
        inputs_{input},
        targets_{target} {}

  /// Returns the last step's loss over all ranks.
  double operator()(int steps) {
    for (int i = 0; i < steps; ++i) graph_ ? replay() : step();
    return net_.loss();
  }

  void capture() {
    graph_ = device_.capture([&] { step(); });
  }

 private:
  void step() {
    net_.begin();
    net_.backward(inputs_, targets_);
    optimizer_.step();
  }

  void replay() {
    graph_();
    optimizer_.replayed();
  }

  Device& device_;
  Network net_;
  Optimizer optimizer_;
  ArrayViews inputs_, targets_;
  Work graph_;
};

/// The bytes by which the host's and the device's memory grow over so many steps.
std::map<std::string, double> growth_over(Context& context, const Steps& training, int steps) {
  const auto host = make_host_device();
  training(steps / 100);
  const std::int64_t on_host = host->used_bytes();
  const std::int64_t on_device = context.device().used_bytes();
  training(steps);
  return {{"host_growth", host->used_bytes() - on_host},
          {"device_growth", context.device().used_bytes() - on_device}};
}

void race_networks(Context& context, const Workload& work) {
  std::mt19937 generator(context.team().rank());
  const RandomArray x(context, work.input, generator);
  const RandomArray y(context, work.target, generator);
  const Steps baseline =
      torchscript_training(context.team(), work.stem + ".pt", x.view, y.view, learning_rate);
  NetworkTraining package(context, work.stem + ".pt2", "", x.view, y.view);
  NetworkTraining script(context, work.stem + ".pt", "mse", x.view, y.view);
  std::optional<NetworkTraining> graph;
  std::vector<std::pair<std::string, Steps>> cases = {{"package", std::ref(package)},
                                                      {"torchscript", std::ref(script)}};
  if (context.on_gpu()) {
    cases.emplace_back("graph",
                       std::ref(graph.emplace(context, work.stem + ".pt2", "", x.view, y.view)));
  }

  const double first = context.team().mean(baseline(1));
  const double later = context.team().mean(baseline(steps_a_turn));
  std::vector<Contender> contenders;
  const auto enter = [&](const Steps& training) {
    contenders.emplace_back(
        [&] { return context.time([&] { training(steps_a_turn); }) / steps_a_turn; });
  };
  for (const auto& [name, training] : cases) {
    training(1);
    if (name == "graph") graph->capture();
    context.check(std::abs(training(steps_a_turn) - later) < (first - later) / 20, "the loss");
    enter(training);
  }
  enter(baseline);

  const std::vector<double> ms = context.race(contenders);
  for (std::size_t i = 0; const auto& [name, training] : cases) {
    Row row{std::filesystem::path(work.stem).filename().string() + "_" + name,
            x.count * float_bytes,
            ms[i++],
            {{"torchfort_way", ms.back()}}};
    if (work.soak_steps > 0 && context.wants(row.name))
      row.figures = growth_over(context, training, work.soak_steps);
    context.report(row);
  }
}

int run_command(int count, char** arguments) {
  Options options;
  Workload work;
  CLI::App app("Times training steps of a Network, beside TorchScript with libtorch's optimizer.");
  app.add_option("stem", work.stem, "STEM.pt2 is the package, and STEM.pt the same as TorchScript")
      ->required();
  app.add_option("--input", work.input, "the shape of a rank's batch, as in 64,20")
      ->required()
      ->delimiter(',')
      ->check(CLI::PositiveNumber);
  app.add_option("--target", work.target, "that of its targets")
      ->required()
      ->delimiter(',')
      ->check(CLI::PositiveNumber);
  app.add_option("--seconds", options.seconds, "how long the rounds go on");
  app.add_option("--soak", work.soak_steps, "steps over which to measure the growth of memory");
  app.add_option("--only", options.only, "the start of the rows' names, as in mlp_package");
  app.add_option("--json", options.json, "a file for the rows");
  CLI11_PARSE(app, count, arguments);

  MPI_Init(nullptr, nullptr);
  // A rank that throws leaves without MPI_Finalize, so that the launcher ends the others.
  {
    Context context(options);
    race_networks(context, work);
  }
  MPI_Finalize();
  return 0;
}

}  // namespace
}  // namespace lockstep::bench

int main(int count, char** arguments) try {
  return lockstep::bench::run_command(count, arguments);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
