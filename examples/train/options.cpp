#include "options.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <charconv>
#include <limits>

namespace train {
namespace {

/// Without a fixed grain, the grains would follow the number of ranks.
constexpr std::int64_t reproducible_grain = 32;
constexpr std::int64_t max_size = std::numeric_limits<std::int32_t>::max();

/// Reads a number in base 10. CLI11 alone would take 010 for 8, and lets a NaN pass for positive.
template <class T>
CLI::Validator number(T least, T most, const std::string& expected) {
  const auto check = [=](std::string& text) -> std::string {
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    const bool in_range = value >= least && value <= most;
    if (error != std::errc{} || end != text.data() + text.size() || !in_range) {
      return "expected " + expected + ", not \"" + text + "\"";
    }
    if (std::is_integral_v<T>) text = std::to_string(value);
    return {};
  };
  return {check, ""};
}

template <class T>
CLI::Option* add_count(CLI::App& app, const std::string& flag, T& value, const std::string& help,
                       std::int64_t least, std::int64_t most = std::int64_t{1} << 60) {
  std::string expected = "a whole number from " + std::to_string(least);
  if (most == max_size) expected += " to " + std::to_string(most);
  return app.add_option(flag, value, help)
      ->type_name("N")
      ->transform(number(least, most, expected));
}

CLI::Option* add_positive(CLI::App& app, const std::string& flag, double& value,
                          const std::string& unit, const std::string& help) {
  return app.add_option(flag, value, help)
      ->type_name(unit)
      ->check(number(1e-30, 1e30, "a positive number"));
}

CLI::Option* add_path(CLI::App& app, const std::string& flag, std::string& value,
                      const std::string& kind, const std::string& help) {
  // An unset variable in a batch script must not turn checkpoints off in silence.
  return app.add_option(flag, value, help)->type_name(kind)->check([](const std::string& text) {
    return std::string(text.empty() ? "the path is empty" : "");
  });
}

template <class T>
void add_choice(CLI::App& app, const std::string& flag, T& value,
                const std::vector<std::pair<std::string, T>>& choices, const std::string& help) {
  std::string names;
  for (const auto& choice : choices) names += (names.empty() ? "" : "|") + choice.first;
  const auto choose = [=, &value](const std::string& text) {
    for (const auto& [name, meaning] : choices) {
      if (name != text) continue;
      value = meaning;
      return;
    }
    throw CLI::ValidationError(flag, "expected " + names + ", not \"" + text + "\"");
  };
  app.add_option_function<std::string>(flag, choose, help)->type_name(names);
}

void add_training(CLI::App& app, Options& options) {
  NetworkOptions& network = options.network;
  app.option_defaults()->group("Training");
  add_path(app, "--data", options.data, "PATH",
           "A folder of four IDX files, or an HDF5 file with /train/x and /train/y")
      ->required();
  auto* epochs =
      add_count(app, "--epochs", options.epochs, "Epochs, counted across resumes [10]", 0);
  add_count(app, "--steps", options.steps, "Steps, counted across resumes", 0)->excludes(epochs);
  add_count(app, "--batch", network.batch, "Samples in a step, over all ranks [256]", 1);
  add_count(app, "--grain", network.grain, "Samples in a micro-batch [a rank's share]", 1);
  add_count(app, "--hidden", network.hidden, "Widths of the hidden layers [512,256]", 1, max_size)
      ->type_name("N,N")
      ->delimiter(',')
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  app.add_option("--seed", options.seed, "For the first parameters and the shuffle [0]")
      ->type_name("N")
      ->transform(number<std::uint64_t>(0, -1, "a whole number from 0"));
  add_choice(app, "--optimizer", options.rule,
             {{"adamw", RuleName::adamw}, {"adam", RuleName::adam}, {"sgd", RuleName::sgd}},
             "With PyTorch's defaults [adamw]");
  app.add_option("--lr", options.lr, "The learning rate [1e-3]")
      ->type_name("RATE")
      ->check(number(0.0, 1e30, "a number from 0"));
  add_positive(app, "--clip", options.optimizer.clip, "NORM", "The largest norm of the gradient");
}

void add_modes(CLI::App& app, Options& options) {
  using ls::Compression;
  using ls::DeviceKind;
  NetworkOptions& network = options.network;
  app.option_defaults()->group("Modes");
  add_choice(
      app, "--device", options.device,
      {{"auto", DeviceKind::automatic}, {"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}},
      "[auto: a GPU if there is one]");
  add_choice(app, "--precision", network.precision,
             {{"fp32", ls::f32}, {"bf16", ls::bf16}, {"fp16", ls::f16}},
             "Of parameters and activations [fp32]");
  add_choice(
      app, "--compress", network.replica.compress,
      {{"none", Compression::none}, {"bf16", Compression::bf16}, {"fp16", Compression::fp16}},
      "Of gradients between ranks [none]");
  app.add_flag_callback(
      "--shard", [&] { options.optimizer.shard = ls::Sharding::on; },
      "Split the optimizer's state among the ranks");
  app.add_flag("--reproducible", network.replica.reproducible,
               "The same bits on any number of ranks; --grain is then 32 unless given");
}

void add_job(CLI::App& app, Options& options) {
  app.option_defaults()->group("The job");
  auto* folder = add_path(app, "--checkpoint-dir", options.checkpoint_dir, "DIR",
                          "Resume from this folder, and save to it at the end");
  add_count(app, "--checkpoint-every", options.checkpoint_every, "Also save every N steps", 0)
      ->needs(folder);
  add_count(app, "--keep", options.keep, "Checkpoints to keep, or 0 for all [3]", 0);
  add_path(app, "--init-from", options.init_from, "FILE",
           "Start from the parameters in a checkpoint or an HDF5 file");
  add_positive(app, "--timeout", options.timeout, "SECONDS", "The longest wait for a rank [600]");
  add_positive(app, "--time-limit", options.time_limit, "SECONDS",
               "Save and stop within this time");
  add_path(app, "--trace", options.trace, "FILE", "Write a trace for Perfetto");
}

void settle(Options& options) {
  NetworkOptions& network = options.network;
  if (network.replica.reproducible && network.replica.compress != ls::Compression::none) {
    throw CLI::ExcludesError("--reproducible", "--compress");
  }
  if (network.replica.reproducible && network.grain == 0) network.grain = reproducible_grain;
  // A replayed step would leave no spans.
  network.graph = options.trace.empty();
}

}  // namespace

std::variant<Options, ExitStatus> parse_command_line(int argc, char** argv, bool speak) {
  CLI::App app("Trains a ReLU network to classify, on all ranks of an MPI job.", "lockstep-train");
  app.footer("Exit status: 0 done, 75 stopped early with a checkpoint, 2 wrong usage, 1 an error.");
  app.set_version_flag("--version", "lockstep-train " + ls::versions().lockstep);
  app.get_formatter()->column_width(34);
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.failure_message([](const CLI::App* /*app*/, const CLI::Error& error) {
    return "lockstep-train: " + std::string(error.what()) + ". See lockstep-train --help.\n";
  });
  Options options;
  add_training(app, options);
  add_modes(app, options);
  add_job(app, options);
  try {
    app.parse(argc, argv);
    settle(options);
    return options;
  } catch (const CLI::ParseError& error) {
    if (speak) app.exit(error);
    return error.get_exit_code() == 0 ? ExitStatus::done : ExitStatus::usage;
  }
}

}  // namespace train
