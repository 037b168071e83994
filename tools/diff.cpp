// `lockstep diff`.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/checkpoint_file.hpp>
#include <lockstep/error.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <set>
#include <span>

#include "array_text.hpp"
#include "commands.hpp"

namespace lockstep::tools {
namespace {

/// It holds every 64-bit integer exactly, so that two which differ never seem equal.
using Number = long double;

template <class T>
T load_unaligned(const std::byte* element) {
  T value{};
  std::memcpy(&value, element, sizeof value);
  return value;
}

Number f16_value(std::uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  const Number sign = (bits & 0x8000) != 0 ? -1 : 1;
  if (exponent == 31) return fraction == 0 ? sign * INFINITY : NAN;
  return sign *
         (exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25));
}

Number element_value(const std::byte* element, DType type) {
  switch (type) {
    case f16:
      return f16_value(load_unaligned<std::uint16_t>(element));
    case bf16:
      return std::bit_cast<float>(std::uint32_t{load_unaligned<std::uint16_t>(element)} << 16);
    case f32:
      return load_unaligned<float>(element);
    case f64:
      return load_unaligned<double>(element);
    case i8:
      return load_unaligned<std::int8_t>(element);
    case u8:
      return load_unaligned<std::uint8_t>(element);
    case i16:
      return load_unaligned<std::int16_t>(element);
    case u16:
      return load_unaligned<std::uint16_t>(element);
    case i32:
      return load_unaligned<std::int32_t>(element);
    case u32:
      return load_unaligned<std::uint32_t>(element);
    case i64:
      return load_unaligned<std::int64_t>(element);
    case u64:
      break;
  }
  return load_unaligned<std::uint64_t>(element);
}

/// Such as "[1,2]", for an element's place in row-major order.
std::string index_text(std::int64_t element, const Shape& shape) {
  Shape index(shape.size());
  for (auto axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    index[axis] = element % shape[axis];
    element /= shape[axis];
  }
  return fmt::format("[{}]", fmt::join(index, ","));
}

/// Sums up the elements of an array whose bits differ between two files.
class ElementDifferences {
 public:
  void add(std::int64_t element, Number a, Number b) {
    if (count_++ == 0) first_ = element;
    if (!std::isfinite(a) || !std::isfinite(b)) {
      ++not_finite_;
      return;
    }
    const Number distance = std::abs(a - b);
    if (distance > largest_) {
      largest_ = distance;
      largest_at_ = element;
    }
    if (distance > 0)
      largest_relative_ =
          std::max(largest_relative_, distance / std::max(std::abs(a), std::abs(b)));
  }

  /// Empty if there are none.
  [[nodiscard]] std::string describe(const ArrayInfo& array) const {
    if (count_ == 0) return {};
    std::string text =
        fmt::format("{} of {} elements differ, first at {}", count_, elements(array), first_);
    if (largest_ > 0) {
      text += fmt::format("; by up to {:.3g}{}, and {:.3g} relative", largest_,
                          array.shape.empty() ? "" : " at " + index_text(largest_at_, array.shape),
                          largest_relative_);
    } else if (count_ > not_finite_) {
      text += fmt::format("; {} only in the sign of zero", count_ - not_finite_);
    }
    if (not_finite_ > 0) text += fmt::format("; {} with a NaN or an infinity", not_finite_);
    return text;
  }

 private:
  std::int64_t count_ = 0;
  std::int64_t first_ = 0;
  std::int64_t not_finite_ = 0;
  Number largest_ = 0;
  std::int64_t largest_at_ = 0;
  Number largest_relative_ = 0;
};

/// How the contents of two arrays of one type and shape differ; empty if they do not.
std::string compare_contents(const CheckpointFile& a, const CheckpointFile& b,
                             const ArrayInfo& array) {
  const std::int64_t total = elements(array);
  const std::int64_t width = size_of(array.type);
  const std::int64_t piece = std::min<std::int64_t>(total, 1 << 18);
  std::vector<std::byte> from_a(piece * width);
  std::vector<std::byte> from_b(piece * width);
  ElementDifferences differences;
  for (std::int64_t first = 0; first < total; first += piece) {
    const std::int64_t count = std::min(piece, total - first);
    a.read(array.path, from_a.data(), first, count);
    b.read(array.path, from_b.data(), first, count);
    if (std::memcmp(from_a.data(), from_b.data(), count * width) == 0) continue;
    for (std::int64_t i = 0; i < count; ++i) {
      const std::byte* in_a = &from_a[i * width];
      const std::byte* in_b = &from_b[i * width];
      if (std::memcmp(in_a, in_b, width) != 0)
        differences.add(first + i, element_value(in_a, array.type),
                        element_value(in_b, array.type));
    }
  }
  return differences.describe(array);
}

std::string compare_array(const CheckpointFile& a, const CheckpointFile& b,
                          const std::string& path) {
  const ArrayInfo* in_a = a.find(path);
  const ArrayInfo* in_b = b.find(path);
  if (in_a == nullptr) return "only in " + b.path();
  if (in_b == nullptr) return "only in " + a.path();
  if (in_a->type != in_b->type || in_a->shape != in_b->shape) {
    return fmt::format("{} against {}", type_and_shape(*in_a), type_and_shape(*in_b));
  }
  return compare_contents(a, b, *in_a);
}

/// Whether `path` is one of `groups`, or lies in one. Slashes around a group's name are optional.
template <class Groups>
bool is_within(const std::string& path, const Groups& groups) {
  return std::ranges::any_of(groups, [&](std::string group) {
    if (!group.starts_with('/')) group.insert(0, 1, '/');
    if (!group.ends_with('/')) group += '/';
    return (path + '/').starts_with(group);
  });
}

/// Why two runs with the same results may still differ in this array; empty if they may not.
std::string_view excuse(const CheckpointFile& a, const CheckpointFile& b, const std::string& path) {
  constexpr std::array per_rank = {"byte_counts", "error_feedback", "rank_bytes", "rank_state",
                                   "row_counts"};
  // The other groups are the library's records, which come and go with its options and releases.
  constexpr std::array results = {"arrays",     "buffers",    "optimizer", "parameters",
                                  "rank_bytes", "rank_state", "sampler",   "text"};
  if (a.ranks() != b.ranks() && is_within(path, per_rank)) return "the teams differ in size";
  const bool in_both = a.find(path) != nullptr && b.find(path) != nullptr;
  return in_both || is_within(path, results) ? "" : "it is bookkeeping";
}

std::set<std::string> paths_to_compare(const CheckpointFile& a, const CheckpointFile& b,
                                       const std::vector<std::string>& only) {
  std::set<std::string> paths;
  for (const CheckpointFile* file : {&a, &b}) {
    for (const ArrayInfo& array : file->arrays()) {
      if (only.empty() || is_within(array.path, only)) paths.insert(array.path);
    }
  }
  for (const std::string& group : only) {
    const auto in_group = [&](const auto& path) { return is_within(path, std::span(&group, 1)); };
    if (std::ranges::none_of(paths, in_group)) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("neither checkpoint has an array or a group \"{}\"", group));
    }
  }
  return paths;
}

}  // namespace

int diff(const std::string& first, const std::string& second,
         const std::vector<std::string>& only) {
  const CheckpointFile a(first);
  const CheckpointFile b(second);
  int identical = 0;
  int differing = 0;
  for (const std::string& path : paths_to_compare(a, b, only)) {
    const std::string difference = compare_array(a, b, path);
    if (difference.empty()) {
      ++identical;
    } else if (const std::string_view reason = excuse(a, b, path); !reason.empty()) {
      fmt::print("{}: {} (not counted, since {})\n", path, difference, reason);
    } else {
      fmt::print("{}: {}\n", path, difference);
      ++differing;
    }
  }
  if (differing > 0) {
    fmt::print("{} of {} arrays differ\n", differing, identical + differing);
    return EXIT_FAILURE;
  }
  fmt::print("identical: {} arrays\n", identical);
  return EXIT_SUCCESS;
}

}  // namespace lockstep::tools
