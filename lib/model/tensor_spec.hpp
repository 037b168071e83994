// What stands behind a `Tensor`, and the checks on a replica's list of them.
#pragma once

#include <lockstep/replica.hpp>

#include <optional>

#include "base/shape.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail::inline model {

struct TensorSpec {
  TensorKind kind;
  std::string name;
  DType type;
  Shape shape;
  std::int64_t max_rows;
  DType gradient_type;
  std::optional<void*> values = {};    ///< Set if they are adopted.
  std::optional<void*> gradient = {};  ///< Likewise.
  bool frozen = false;
  int uses = 1;

  [[nodiscard]] bool dense() const { return kind == TensorKind::parameter; }
  [[nodiscard]] bool trained() const { return dense() || kind == TensorKind::table; }
  [[nodiscard]] std::int64_t count() const { return element_count(shape); }
  [[nodiscard]] std::int64_t bytes() const { return count() * size_of(type); }
  /// The elements in one row of a table.
  [[nodiscard]] std::int64_t width() const {
    return element_count({shape.begin() + 1, shape.end()});
  }
};

/// Collective. Throws on every rank unless all list the same valid tensors and options. Returns the
/// options with their defaults filled in.
ReplicaOptions agree_on_model(TeamState& team, const std::vector<Tensor>& tensors,
                              ReplicaOptions options);

}  // namespace lockstep::detail::inline model
