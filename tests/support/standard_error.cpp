#include "support/standard_error.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>

#include "support/test.hpp"

namespace lockstep::test {

std::string standard_error_of(const std::function<void()>& action) {
  const std::string path = scratch() / ("stderr-" + std::to_string(rank()));
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  const int original = dup(STDERR_FILENO);
  const std::shared_ptr<void> put_back(nullptr, [&](void*) {
    dup2(original, STDERR_FILENO);
    close(original);
    close(file);
  });
  dup2(file, STDERR_FILENO);
  action();
  std::ifstream written(path);
  return {std::istreambuf_iterator<char>(written), {}};
}

}  // namespace lockstep::test
