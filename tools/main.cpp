// The `lockstep` command: its arguments and its exit status.
#include <CLI/CLI.hpp>

#include <lockstep/diagnostics.hpp>
#include <lockstep/error.hpp>
#include <lockstep/exchange.hpp>
#include <lockstep/parse.hpp>

#include <cstdlib>
#include <iostream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../examples/train/flags.hpp"
#include "bench/bench.hpp"
#include "commands.hpp"
#include "doctor/doctor.hpp"

namespace lockstep::tools {
namespace {

constexpr int wrong_usage = 2;

/// A required path, which the command's callback reads from the result.
std::shared_ptr<const std::string> require_path(CLI::App& command, const std::string& name,
                                                const std::string& help) {
  const auto path = std::make_shared<std::string>();
  flags::add_path(command, name, *path, "", help)->required();
  return path;
}

// Each `add_` function declares one subcommand, whose callback runs it and sets `status`.

void add_doctor(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand(
      "doctor", "Under mpirun or srun: show placement and versions, and try every kind of step");
  const auto options = std::make_shared<DoctorOptions>();
  command->add_flag("--json", options->json, "Print JSON");
  flags::add(*command, "--dir,DIR", "DIR", "The folder for the job's checkpoints, to try a save in",
             [=](const std::string& text) { options->folder = parse_path(text); });
  flags::add(*command, "--checkpoint-size", "SIZE", "Of the job's checkpoints [the newest in DIR]",
             [=](const std::string& text) { options->checkpoint_bytes = parse_bytes(text); });
  flags::add(*command, "--size", "SIZE", "Of the test model [64MiB]",
             [=](const std::string& text) { options->model_bytes = parse_bytes(text); });
  command->callback([=, &status] { status = doctor(*options); });
}

void add_inspect(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand("inspect", "Describe a checkpoint, or a folder of them");
  const auto path = require_path(*command, "PATH", "A file or a folder");
  const CLI::Option* json = command->add_flag("--json")->description("Print JSON");
  command->callback([=, &status] { status = inspect(*path, json->count() > 0); });
}

void add_verify(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand("verify", "Exit with 0 only if every checksum holds");
  const auto path = require_path(*command, "PATH", "A checkpoint, or a folder");
  command->callback([=, &status] { status = verify(*path); });
}

void add_diff(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand(
      "diff", "List the arrays that differ, and by how much; exit with 0 if none do");
  const auto a = require_path(*command, "A", "A checkpoint, or a folder's newest");
  const auto b = require_path(*command, "B", "Likewise");
  const auto only = std::make_shared<std::vector<std::string>>();
  flags::add(*command, "--only", "PATH",
             "Compare this array or group, such as /parameters; repeatable",
             [=](const std::string& text) { only->push_back(text); })
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  command->callback([=, &status] { status = diff(*a, *b, *only); });
}

void add_export(CLI::App& app) {
  CLI::App* command = app.add_subcommand("export", "Write a checkpoint's model as safetensors");
  const auto from = require_path(*command, "CHECKPOINT", "A checkpoint, or a folder's newest");
  const auto to = require_path(*command, "OUTPUT", "NAME.safetensors, or a folder");
  const auto options = std::make_shared<ExportOptions>();
  const auto group = std::make_shared<std::string>();
  flags::add_choice(*command, "--type", options->type,
                    {{"unchanged", ExportType::unchanged},
                     {"f16", ExportType::f16},
                     {"bf16", ExportType::bf16},
                     {"f32", ExportType::f32},
                     {"f64", ExportType::f64}},
                    "Of the floating-point tensors [unchanged]");
  flags::add(*command, "--shard-size", "SIZE", "Write files of at most this size, and an index",
             [=](const std::string& text) { options->shard_bytes = parse_bytes(text); });
  flags::add(*command, "--group", "PREFIX", "The prefix that the model was tracked under",
             [=](const std::string& text) { options->group = (*group = text).c_str(); });
  command->add_flag("--ema", options->ema, "Write the moving average in place of the parameters");
  command->callback([=] { export_checkpoint(CheckpointFile(*from), *to, *options); });
}

void add_rewind(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand(
      "rewind", "Set later checkpoints aside, so that the next job resumes from STEP");
  const auto folder = require_path(*command, "DIR", "A folder of checkpoints");
  const auto step = std::make_shared<std::int64_t>();
  flags::add(*command, "STEP", "", "A step that the folder holds", [=](const std::string& text) {
    *step = parse_count(text);
  })->required();
  command->callback([=, &status] { status = rewind(*folder, *step); });
}

void add_blame(CLI::App& app, int& status) {
  CLI::App* command =
      app.add_subcommand("blame", "Print each host that a failure report names, and the cause");
  const auto path = require_path(*command, "REPORT", "The file that LOCKSTEP_FAILURE_REPORT named");
  command->callback([=, &status] { status = blame(*path); });
}

void add_bench(CLI::App& app) {
  CLI::App* command = app.add_subcommand("bench", "Time the library against its baselines");
  const auto options = std::make_shared<bench::Options>();
  std::vector<std::pair<std::string, std::string>> suites;
  for (const std::string& name : bench::suite_names()) suites.emplace_back(name, name);
  flags::add_choice(*command, "SUITE", options->suite, suites, "")->required();
  flags::add_path(*command, "--json", options->json, "FILE", "Write the results to this file");
  flags::add(*command, "--only", "TEXT", "Run the cases whose names start with this",
             [=](const std::string& text) { options->only = text; });
  flags::add_choice(
      *command, "--device", options->device,
      {{"auto", DeviceKind::automatic}, {"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}},
      "[auto: a GPU if there is one]");
  flags::add(*command, "--dir", "DIR", "Where to write temporary checkpoints",
             [=](const std::string& text) {
               options->folder = parse_path(text);
               const std::string problem = CLI::ExistingDirectory(options->folder);
               if (!problem.empty()) throw CLI::ValidationError(problem);
             });
  flags::add(*command, "--seconds", "TIME", "How long each case's rounds go on [1s]",
             [=](const std::string& text) {
               options->seconds = parse_seconds(text);
               if (options->seconds > 3600) throw CLI::ValidationError("expected at most 1h");
             });
  flags::add_count(*command, "--shrink", options->shrink, "Divide the sizes by this", 1, 1'000'000);
  command->add_flag("--thread-multiple", options->thread_multiple, "Ask for MPI_THREAD_MULTIPLE");
  command->callback([=] { bench::run(*options); });
}

int run(int argc, char** argv) {
  CLI::App app("Tools for Lockstep, data-parallel training for MPI programs", "lockstep");
  app.set_version_flag("--version", [] { return "lockstep " + versions().lockstep; });
  app.ignore_case()->option_defaults()->ignore_case();
  app.require_subcommand(1);
  app.failure_message(CLI::FailureMessage::help);

  int status = EXIT_SUCCESS;
  add_doctor(app, status);
  add_inspect(app, status);
  add_verify(app, status);
  add_diff(app, status);
  add_export(app);
  add_rewind(app, status);
  add_blame(app, status);
  add_bench(app);
  try {
    flags::parse(app, argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : wrong_usage;
  }
  return status;
}

}  // namespace
}  // namespace lockstep::tools

int main(int argc, char** argv) {
  try {
    return lockstep::tools::run(argc, argv);
  } catch (const lockstep::Error& error) {
    std::cerr << error.what() + std::string("\n");
  } catch (const std::exception& error) {
    std::cerr << "lockstep: " + std::string(error.what()) + "\n";
  }
  return EXIT_FAILURE;
}
