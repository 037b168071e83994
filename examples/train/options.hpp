// The command line.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "network.hpp"

namespace train {

enum class ExitStatus : int { done = 0, error = 1, usage = 2, stopped = 75 };

enum class RuleName : int { adamw, adam, amsgrad, sgd };
enum class ScheduleName : int { constant, linear, cosine };

/// `main` answers this flag before it starts MPI, so that scripts can ask before they launch.
inline constexpr const char* libraries_flag = "--libraries";

struct Options {
  std::string data;
  std::int64_t epochs = 10;
  std::optional<std::int64_t> steps;  ///< Takes the place of `epochs`.
  std::uint64_t seed = 0;
  bool drop_last = false;
  NetworkOptions network;

  RuleName rule = RuleName::adamw;
  double lr = 1e-3;
  ScheduleName schedule = ScheduleName::constant;
  std::int64_t warmup = 0;
  ls::OptimizerOptions optimizer;

  std::string checkpoint_dir;
  std::int64_t checkpoint_every = 0;
  std::int64_t keep = 3;
  std::string init_from;

  ls::DeviceKind device = ls::DeviceKind::automatic;
  double timeout = 0;
  double time_limit = 0;
  std::optional<std::string> trace;  ///< Empty if it is switched off.
};

/// The options, or the status to exit with after --help or wrong usage. Prints only if `speak`.
std::variant<Options, ExitStatus> parse_command_line(int argc, char** argv, bool speak);

}  // namespace train
