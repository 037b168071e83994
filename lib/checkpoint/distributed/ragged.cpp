#include "checkpoint/distributed/ragged.hpp"

#include <numeric>

#include "base/error.hpp"

namespace lockstep::detail::inline checkpoint {

std::string group_of(Dealing dealing) {
  return dealing == Dealing::evenly ? "arrays" : "rank_bytes";
}

std::string row_counts_path(const std::string& name, Dealing dealing) {
  return (dealing == Dealing::evenly ? "/row_counts/" : "/byte_counts/") + encode_name(name);
}

Resizable fixed_storage(const std::string& name, void* data, std::int64_t capacity,
                        std::int64_t row_elements, std::int64_t& count) {
  require(capacity == 0 || data != nullptr, "the array \"{}\" is a null pointer", name);
  const auto size = [=, &count] {
    require(count >= 0 && count <= capacity,
            "the count of \"{}\" is {}, but it has room for {} rows", name, count, capacity);
    return count * row_elements;
  };
  const auto reserve = [=](std::int64_t elements) {
    if (elements / row_elements <= capacity) return data;
    fail(ErrorCode::mismatch,
         "a rank is to get {} rows of \"{}\", but has room for {}. Allocate as many as peek_rows "
         "says before tracking them.",
         elements / row_elements, name, capacity);
  };
  return {size, reserve, [=, &count](std::int64_t elements) { count = elements / row_elements; }};
}

std::int64_t rows_held(const RaggedArray& array, std::string_view what) {
  const std::int64_t elements = array.storage.size();
  require(elements % array.row_elements == 0,
          "{} has {} elements, which is not a whole number of rows of {}", what, elements,
          array.row_elements);
  return elements / array.row_elements;
}

Decomposition cut_into_rows(const Shape& global, std::span<const std::int64_t> counts,
                            std::int64_t width) {
  std::vector<IndexBox> boxes;
  IndexBox box = {Shape(global.size()), global};
  for (const std::int64_t count : counts) {
    box.count[0] = count;
    boxes.push_back(box);
    box.first[0] += count;
  }
  return {global, std::move(boxes), width};
}

std::optional<ElementRange> rows_to_restore(Dealing dealing, std::span<const std::int64_t> counts,
                                            std::int64_t total, int rank, int ranks) {
  if (dealing == Dealing::evenly && std::ssize(counts) != ranks) {
    const auto start = [&](std::int64_t of) {
      return (total / ranks * of) + std::min(of, total % ranks);
    };
    return ElementRange{start(rank), start(rank + 1)};
  }
  if (rank >= std::ssize(counts)) return {};
  const std::int64_t first = std::reduce(counts.begin(), counts.begin() + rank);
  return ElementRange{first, first + counts[rank]};
}

}  // namespace lockstep::detail::inline checkpoint
