#include "scratch.hpp"

#include <cerrno>
#include <cstdlib>
#include <system_error>

namespace lockstep::bench {

Scratch::Scratch(Context& context) : owner_(context.team().rank() == 0) {
  const std::string& parent = context.options().folder;
  std::string path = std::filesystem::path(parent) / "lockstep-bench-XXXXXX";
  int error = owner_ && mkdtemp(path.data()) == nullptr ? errno : 0;
  MPI_Bcast(&error, 1, MPI_INT, 0, MPI_COMM_WORLD);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot make a folder in " + parent);
  }
  MPI_Bcast(path.data(), static_cast<int>(path.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  path_ = path;
}

Scratch::~Scratch() {
  std::error_code ignored;
  if (owner_) std::filesystem::remove_all(path_, ignored);
}

}  // namespace lockstep::bench
