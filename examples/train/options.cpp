#include "options.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <charconv>
#include <limits>
#include <memory>

#include "flags.hpp"

namespace train {
namespace {

using flags::add_choice;
using flags::add_count;
using flags::add_path;

/// Without a fixed grain, the grains would follow the number of ranks.
constexpr std::int64_t reproducible_grain = 32;

[[noreturn]] void refuse(const std::string& text, const std::string& expected) {
  throw CLI::ValidationError("\"" + text + "\" is not valid: expected " + expected);
}

template <class Number>
bool read_number(const std::string& text, Number& value) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size();
}

void add_real(CLI::App& app, const std::string& flag, double& value, const std::string& kind,
              const std::string& help, double least) {
  flags::add(app, flag, kind, help, [=, &value](const std::string& text) {
    const bool valid = read_number(text, value) && value >= least && value <= 1e30;
    if (!valid) refuse(text, least > 0 ? "a positive number" : "a number from 0");
  });
}

void add_time(CLI::App& app, const std::string& flag, double& seconds, const std::string& help) {
  flags::add(app, flag, "SECONDS", help, [&seconds](const std::string& text) {
    seconds = ls::parse_seconds(text);
    if (seconds == 0) refuse(text, "a time of more than 0");
  });
}

/// A trace is a path or a switch, as in LOCKSTEP_TRACE. Empty if it is switched off.
std::string trace_file(const std::string& text) {
  try {
    return ls::parse_switch(text) ? "lockstep-trace.json" : "";
  } catch (const ls::Error&) {
    return ls::parse_path(text);
  }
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
  app.add_flag("--drop-last", options.drop_last, "Leave out an epoch's last batch if it is short");
  add_count(app, "--grain", network.grain, "Samples in a micro-batch [a rank's share]", 1);
  flags::add(
      app, "--hidden", "N,N", "Widths of the hidden layers [512,256]",
      [&network, given = std::make_shared<std::vector<std::int64_t>>()](const std::string& text) {
        given->push_back(ls::parse_count(text, 1, std::numeric_limits<std::int32_t>::max()));
        network.hidden = *given;
      })
      ->expected(1, -1)
      ->allow_extra_args()
      ->delimiter(',')
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  flags::add(app, "--seed", "N", "For the first parameters and the shuffle [0]",
             [&options](const std::string& text) {
               // A seed may use all 64 bits, which a count cannot.
               if (!read_number(text, options.seed)) options.seed = ls::parse_count(text);
             });
  add_choice(app, "--optimizer", options.rule,
             {{"adamw", RuleName::adamw},
              {"adam", RuleName::adam},
              {"amsgrad", RuleName::amsgrad},
              {"sgd", RuleName::sgd}},
             "With PyTorch's defaults [adamw]");
  add_real(app, "--lr", options.lr, "RATE", "The learning rate [1e-3]", 0);
  add_choice(app, "--schedule", options.schedule,
             {{"constant", ScheduleName::constant},
              {"linear", ScheduleName::linear},
              {"cosine", ScheduleName::cosine}},
             "How the rate falls, to 0 at the last step [constant]");
  add_count(app, "--warmup", options.warmup, "Steps over which the rate first rises [0]", 0);
  add_real(app, "--clip", options.optimizer.clip, "NORM", "The largest norm of the gradient",
           1e-30);
  add_real(app, "--skip-above", options.optimizer.skip_above, "NORM",
           "Skip a step whose gradient has a larger norm", 1e-30);
  flags::add(app, "--ema", "DECAY", "Keep a moving average of the parameters, and score it too",
             [&decay = options.optimizer.ema](const std::string& text) {
               if (!read_number(text, decay) || !(decay >= 0 && decay < 1))
                 refuse(text, "a number from 0 to below 1, such as 0.999");
             });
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
           "Start from the parameters in a checkpoint, an HDF5 file or safetensors");
  add_time(app, "--timeout", options.timeout, "The longest wait for a rank [10min]");
  add_time(app, "--time-limit", options.time_limit,
           "Save and stop within this time, such as 90, 1.5h or 4:00:00");
  flags::add(app, "--trace", "FILE", "Write a trace for Perfetto",
             [&options](const std::string& text) { options.trace = trace_file(text); });
}

void settle(Options& options) {
  NetworkOptions& network = options.network;
  if (network.replica.reproducible && network.replica.compress != ls::Compression::none) {
    throw CLI::ExcludesError("--reproducible", "--compress");
  }
  if (network.replica.reproducible && network.grain == 0) network.grain = reproducible_grain;
  // A replayed step would leave no spans.
  network.graph = options.trace.value_or("").empty();
}

}  // namespace

std::variant<Options, ExitStatus> parse_command_line(int argc, char** argv, bool speak) {
  CLI::App app("Trains a ReLU network to classify, on all ranks of an MPI job.", "lockstep-train");
  app.footer("Exit status: 0 done, 75 stopped early with a checkpoint, 2 wrong usage, 1 an error.");
  app.set_version_flag("--version", "lockstep-train " + ls::versions().lockstep);
  app.option_defaults()->ignore_case();
  app.add_flag(libraries_flag)
      ->description("Name the MPI and the BLAS kernels, without starting MPI");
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
    flags::parse(app, argc, argv);
    settle(options);
    return options;
  } catch (const CLI::ParseError& error) {
    if (speak) app.exit(error);
    return error.get_exit_code() == 0 ? ExitStatus::done : ExitStatus::usage;
  }
}

}  // namespace train
