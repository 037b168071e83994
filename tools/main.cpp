// The `lockstep` command: its arguments and its exit status.
#include <CLI/CLI.hpp>

#include <lockstep/diagnostics.hpp>
#include <lockstep/error.hpp>

#include <cstdlib>
#include <iostream>
#include <map>
#include <memory>
#include <string>

#include "bench/bench.hpp"
#include "commands.hpp"

namespace lockstep::tools {
namespace {

constexpr int wrong_usage = 2;

// Each `add_` function declares one subcommand, whose callback runs it and sets `status`.

void add_doctor(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand(
      "doctor", "Under mpirun or srun: show placement and versions, and test a collective");
  const CLI::Option* json = command->add_flag("--json")->description("Print JSON");
  command->callback([=, &status] { status = doctor(json->count() > 0); });
}

void add_inspect(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand("inspect", "Describe a checkpoint, or a folder of them");
  const CLI::Option* path = command->add_option("PATH", "A file or a folder")->required();
  const CLI::Option* json = command->add_flag("--json")->description("Print JSON");
  command->callback([=, &status] { status = inspect(path->as<std::string>(), json->count() > 0); });
}

void add_verify(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand("verify", "Exit with 0 only if every checksum holds");
  const CLI::Option* path = command->add_option("PATH", "A checkpoint, or a folder")->required();
  command->callback([=, &status] { status = verify(path->as<std::string>()); });
}

void add_diff(CLI::App& app, int& status) {
  CLI::App* command = app.add_subcommand(
      "diff", "Exit with 0 only if parameters, buffers and optimizer state are bit-identical");
  const CLI::Option* a = command->add_option("A", "A checkpoint, or a folder's newest")->required();
  const CLI::Option* b = command->add_option("B", "Likewise")->required();
  command->callback([=, &status] { status = diff(a->as<std::string>(), b->as<std::string>()); });
}

void add_bench(CLI::App& app) {
  CLI::App* command = app.add_subcommand("bench", "Time the library against its baselines");
  const auto options = std::make_shared<bench::Options>();
  const std::map<std::string, DeviceKind> devices{
      {"auto", DeviceKind::automatic}, {"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}};
  command->add_option("SUITE", options->suite)
      ->required()
      ->check(CLI::IsMember(bench::suite_names()));
  command->add_option("--json", options->json, "Write the results to this file");
  command->add_option("--only", options->only, "Run the cases whose names start with this");
  const CLI::Option* device =
      command->add_option("--device")->default_val("auto")->check(CLI::IsMember(devices));
  command->add_option("--dir", options->folder, "Where to write temporary checkpoints")
      ->check(CLI::ExistingDirectory);
  command->add_option("--seconds", options->seconds, "How long each case's rounds go on")
      ->capture_default_str()
      ->check(CLI::Range(0.0, 3600.0));
  command->add_option("--shrink", options->shrink, "Divide the sizes by this")
      ->check(CLI::Range(1, 1'000'000));
  command->add_flag("--thread-multiple", options->thread_multiple, "Ask for MPI_THREAD_MULTIPLE");
  command->callback([=] {
    options->device = devices.at(device->as<std::string>());
    bench::run(*options);
  });
}

int run(int argc, char** argv) {
  CLI::App app("Tools for Lockstep, data-parallel training for MPI programs", "lockstep");
  app.set_version_flag("--version", [] { return "lockstep " + versions().lockstep; });
  app.require_subcommand(1);
  app.failure_message(CLI::FailureMessage::help);

  int status = EXIT_SUCCESS;
  add_doctor(app, status);
  add_inspect(app, status);
  add_verify(app, status);
  add_diff(app, status);
  add_bench(app);
  try {
    app.parse(argc, argv);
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
