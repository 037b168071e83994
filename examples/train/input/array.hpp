// An array as a file holds it, before it is taken as samples or as labels.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace train {

struct Array {
  std::string name;  ///< How messages speak of it.
  std::vector<std::int64_t> shape;
  /// The elements, row-major: unsigned 8-bit integers in `bytes`, and all others in `floats`.
  std::vector<std::uint8_t> bytes;
  std::vector<float> floats;
  bool eight_bit = false;     ///< Whether the file has 8-bit integers, signed or not.
  std::optional<float> fill;  ///< What an element that was never written reads as.

  [[nodiscard]] bool empty() const { return bytes.empty() && floats.empty(); }
  [[nodiscard]] float operator[](std::int64_t index) const {
    return bytes.empty() ? floats[index] : static_cast<float>(bytes[index]);
  }
};

/// What an array is meant to hold.
enum class Content : int { inputs, labels };

class InputError : public std::runtime_error {
 public:
  template <class... Args>
  explicit InputError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// Such as "[60000, 28, 28]".
std::string describe_shape(const Array& array);

/// Such as "[9, 1, 2]", for the element at `offset` in row-major order.
std::string describe_index(const std::vector<std::int64_t>& shape, std::int64_t offset);

/// For input that is suspect, but may be what the user meant.
void warn(const std::string& message);

/// Refuses an array that is empty, or that could not fit in this machine's memory.
std::int64_t element_count(const Array& array, int element_bytes);

}  // namespace train
