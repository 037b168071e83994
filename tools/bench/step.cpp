// Whole steps of lockstep-train's network: sampling, both passes, the reduction and AdamW.
#include <lockstep/sampler.hpp>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <random>

#include "../../examples/blas/blas.hpp"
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

/// A training on a team of its own, which writes a trace when it ends unless `trace` is null.
struct Side {
  Side(Context& context, const train::Dataset& data, const train::NetworkOptions& options,
       const char* trace)
      : team(MPI_COMM_WORLD, {.device = context.team().device(), .trace = trace}),
        training(context, team, data, options) {}

  Team team;
  Training training;
};

// The library times every step on the GPU until a credit of spans is spent, which a long job does
// in its first second. The credit also grows in the other side's turns, so slower steps never
// spend it.
void spend_gpu_span_credit(Training& traced, double step_ms) {
  constexpr double credit = 1000, earned_a_ms = 1;
  const double earned_a_step = earned_a_ms * step_ms;
  if (2 * earned_a_step < 1) traced.time(static_cast<std::int64_t>(credit / (1 - earned_a_step)));
}

/// Rank 0's spans after its last barrier. A step has one of each, unless it goes untimed on a GPU.
struct RacedSpans {
  int host_steps = 0;
  int device_updates = 0;
};

RacedSpans read_raced_spans(const std::string& path) {
  const auto trace = nlohmann::json::parse(std::ifstream(path));
  std::map<std::string, std::vector<double>> starts;
  for (const auto& event : trace.at("traceEvents")) {
    if (event.at("ph") != "X" || event.at("pid") != 0) continue;
    starts[event.at("name").get<std::string>()].push_back(event.at("ts").get<double>());
  }
  if (starts["barrier"].empty()) return {};
  const double race_start = std::ranges::max(starts["barrier"]);
  const auto raced = [&](const std::string& name) {
    return static_cast<int>(
        std::ranges::count_if(starts[name], [&](double start) { return start > race_start; }));
  };
  return {raced("step"), raced("update")};
}

constexpr int trace_pairs = 5;

Row race_fresh_pair(Context& context, const train::Dataset& data,
                    const train::NetworkOptions& options, bool traced_first) {
  const Scratch scratch(context);
  const std::string path = scratch / "trace.json";
  Row row;
  {
    Side first(context, data, options, traced_first ? path.c_str() : nullptr);
    Side second(context, data, options, traced_first ? nullptr : path.c_str());
    Side& traced = traced_first ? first : second;
    // Many short turns and one BLAS thread, or the noise would hide a difference of a percent.
    blas::limit_threads(1);
    const std::int64_t steps = context.on_gpu() ? 25 : 5;
    if (context.on_gpu()) {
      // The first steps load kernels, which takes long enough to earn credit back.
      first.training.time(steps);
      second.training.time(steps);
      spend_gpu_span_credit(traced.training, traced.training.time(steps));
    }
    traced.team.barrier();  // Marks the start of the race in the trace.
    const auto ms = context.race(
        {[&] { return first.training.time(steps); }, [&] { return second.training.time(steps); }},
        1.0 / trace_pairs);
    first.training.check();
    second.training.check();
    row.bytes = traced.training.bytes();
    row.ms = ms[traced_first ? 0 : 1];
    row.baselines["untraced"] = ms[traced_first ? 1 : 0];
  }

  const bool reads = context.team().rank() == 0;
  const RacedSpans spans = reads ? read_raced_spans(path) : RacedSpans{};
  context.check(!reads || spans.host_steps > 0, "the trace of the host");
  context.check(!reads || spans.device_updates > 0, "the trace of the device");
  if (reads && context.on_gpu()) {
    row.figures["timed_gpu_share"] = static_cast<double>(spans.device_updates) / spans.host_steps;
  }
  return row;
}

// Two trainings differ by a few percent with no trace at all, so one pair would say little.
void race_tracing(Context& context, const std::string& name, const train::Dataset& data,
                  const train::NetworkOptions& options) {
  if (!context.wants(name)) return;
  std::vector<Row> pairs(trace_pairs);
  for (int pair = 0; pair < trace_pairs; ++pair) {
    pairs[pair] = race_fresh_pair(context, data, options, /*traced_first=*/pair % 2 == 0);
  }
  const auto ratio = [](const Row& row) { return row.baselines.at("untraced") / row.ms; };
  std::ranges::sort(pairs, {}, ratio);
  Row row = pairs[trace_pairs / 2];
  row.name = name;
  row.figures["lowest_ratio"] = ratio(pairs.front());
  row.figures["highest_ratio"] = ratio(pairs.back());
  context.report(row);
}

}  // namespace

void step_suite(Context& context) {
  const train::Dataset data = noisy_images(context);
  Training training(context, context.team(), data);
  if (!context.on_gpu()) context.note("BLAS: " + blas::describe());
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
