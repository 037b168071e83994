#include "step/readiness.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::detail::inline step {

Readiness::Readiness(const Model& model) : model_(model), has_gradient_(model.storage.size()) {
  for (TensorId id = 0; id < model.storage.size(); ++id)
    uses_.push_back(model.storage[id].spec->uses);
  remaining_ = uses_;
}

void Readiness::start_step() { std::ranges::fill(has_gradient_, 0); }

void Readiness::start_grain() {
  remaining_ = uses_;
  bucket_ = 0;
  tensor_ = 0;
}

void Readiness::mark_ready(TensorId id) {
  if (remaining_[id] == 0) {
    fail(
        ErrorCode::invalid_state,
        "\"{}\" was made ready {} times in one grain, but declares {}. Register a tied weight with "
        "uses(n), and call begin for each grain.",
        model_.name(id), uses_[id] + 1, uses_[id]);
  }
  --remaining_[id];
  note_gradient(id);
}

std::int64_t Readiness::complete_buckets() {
  const std::vector<Bucket>& buckets = model_.layout.buckets();
  for (; bucket_ < std::ssize(buckets); ++bucket_, tensor_ = 0) {
    for (const auto& tensors = buckets[bucket_].tensors; tensor_ < tensors.size(); ++tensor_) {
      if (awaited(tensors[tensor_])) return bucket_;
    }
  }
  return bucket_;
}

std::string Readiness::describe_missing() const {
  constexpr std::size_t max_names = 8;
  std::vector<std::string_view> names;
  for (const TensorId id : model_.storage.parameters()) {
    if (awaited(id)) names.emplace_back(model_.name(id));
  }
  if (names.empty()) return "Every gradient is ready, but the step has not been finished.";
  const std::size_t shown = std::min(names.size(), max_names);
  return fmt::format("Not ready: \"{}\"{}.", fmt::join(std::span(names).first(shown), "\", \""),
                     shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "");
}

}  // namespace lockstep::detail::inline step
