#include "console.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace train {
namespace {

using namespace std::chrono_literals;

/// Where a process's standard output goes, or nothing if that cannot be told.
std::string output_of(pid_t process) {
  std::error_code unknown;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/fd/1", process), unknown).string();
}

pid_t parent_of(pid_t process) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  std::string word;
  while (status >> word && word != "PPid:") continue;
  pid_t parent = 0;
  status >> parent;
  return parent;
}

std::string name_of(pid_t process) {
  std::string name;
  std::ifstream(fmt::format("/proc/{}/comm", process)) >> name;
  return name;
}

/// The nearest ancestor that writes elsewhere, which under a launcher is what reads our output.
pid_t reader_of_output() {
  const std::string own = output_of(getpid());
  pid_t ancestor = getppid();
  while (ancestor > 1 && output_of(ancestor) == own) ancestor = parent_of(ancestor);
  return ancestor;
}

bool writes_to_terminal(pid_t process) {
  const std::string output = output_of(process);
  return output.starts_with("/dev/pts/") || output.starts_with("/dev/tty");
}

/// Open MPI gives a rank a pseudo-terminal even in a batch job, and MPICH a pipe to its proxy even
/// on a terminal. Under either it is the launcher's own output that tells.
bool output_is_terminal() {
  const char* kind = std::getenv("TERM");
  if (kind == nullptr || kind == std::string_view("dumb")) return false;
  const pid_t reader = reader_of_output();
  if (name_of(reader) == "hydra_pmi_proxy") {
    return output_of(getpid()).starts_with("pipe:") && writes_to_terminal(parent_of(reader));
  }
  if (isatty(STDOUT_FILENO) == 0) return false;
  return std::getenv("OMPI_COMM_WORLD_RANK") == nullptr || writes_to_terminal(reader);
}

void write_now(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

Console::Console(bool speaks) : speaks_(speaks), on_terminal_(speaks && output_is_terminal()) {}

Console::~Console() { erase_bar(); }

void Console::line(std::string_view text) {
  erase_bar();
  if (speaks_) write_now(fmt::format("{}\n", text));
}

bool Console::bar_is_due() const {
  return on_terminal_ && std::chrono::steady_clock::now() >= next_bar_;
}

void Console::bar(double fraction, std::string_view caption) {
  constexpr int width = 30;
  fraction = std::min(fraction, 1.0);
  const std::string filled(static_cast<std::size_t>(fraction * width), '#');
  write_now(fmt::format("\r[{:.<{}}] {:3.0f}% {}\x1b[K", filled, width, 100 * fraction, caption));
  bar_shown_ = true;
  next_bar_ = std::chrono::steady_clock::now() + 100ms;
}

void Console::erase_bar() {
  if (bar_shown_) write_now("\r\x1b[K");
  bar_shown_ = false;
}

}  // namespace train
