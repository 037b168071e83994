#include "array.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

namespace train {

std::string describe_shape(const Array& array) {
  return fmt::format("[{}]", fmt::join(array.shape, ", "));
}

std::string describe_index(const std::vector<std::int64_t>& shape, std::int64_t offset) {
  std::vector<std::int64_t> index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0; offset /= shape[axis]) {
    index[axis] = offset % shape[axis];
  }
  return fmt::format("[{}]", fmt::join(index, ", "));
}

void warn(const std::string& message) { fmt::print(stderr, "warning: {}\n", message); }

std::int64_t element_count(const Array& array, int element_bytes) {
  const std::int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (array.shape.empty()) throw InputError("{} is not an array: it has no dimensions", array.name);
  std::int64_t count = 1;
  for (const std::int64_t extent : array.shape) {
    if (extent == 0) {
      throw InputError("{} is empty: its shape is {}", array.name, describe_shape(array));
    }
    if (extent < 0 || extent > memory / element_bytes / count) {
      throw InputError(
          "{} claims the shape {}, which is more than this machine's {} MiB of memory can hold",
          array.name, describe_shape(array), memory >> 20);
    }
    count *= extent;
  }
  return count;
}

}  // namespace train
