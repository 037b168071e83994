// `lockstep rewind`.
#include <fmt/format.h>

#include <lockstep/checkpoints.hpp>

#include <cstdlib>

#include "commands.hpp"

namespace lockstep::tools {

int rewind(const std::string& folder, std::int64_t step) {
  rewind_folder(folder, step);
  fmt::print("{}: the next job resumes from step {}\n", folder, step);
  return EXIT_SUCCESS;
}

}  // namespace lockstep::tools
