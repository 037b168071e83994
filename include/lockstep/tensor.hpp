#pragma once

#include <lockstep/types.hpp>

#include <string>

namespace lockstep {

namespace detail {
inline namespace model {
struct TensorSpec;
}
}  // namespace detail

/// A tensor's place in the list that its replica was made from.
using TensorId = int;

/// What a replica does with a tensor. The function of each name describes it.
enum class TensorKind : int { parameter, buffer, table, rank_state };

/// The description of one tensor, which a `Replica` checks. Each modifier returns a changed copy.
class LOCKSTEP_API Tensor {
 public:
  /// Usually made by `parameter`, `buffer`, `table` or `rank_state`. Local; no wait; no errors.
  Tensor(TensorKind kind, std::string name, DType type, Shape shape, std::int64_t max_rows = 0);

  /// Adopts the caller's memory, in place. It must be on the team's device and outlive the replica.
  /// Local; no wait; no errors.
  [[nodiscard]] Tensor at(void* values) const;
  /// Adopts a parameter's gradient memory, which the replica zeroes. Local; no wait; no errors.
  [[nodiscard]] Tensor gradient_at(void* gradient) const;
  /// Gives a 16-bit tensor f32 gradients. By default they have the tensor's own type.
  /// Local; no wait; no errors.
  [[nodiscard]] Tensor gradient_as(DType type) const;
  /// Starts frozen: see `Replica::freeze`. Local; no wait; no errors.
  [[nodiscard]] Tensor frozen() const;
  /// How many times a grain calls `ready` for it, as for tied weights. By default once.
  /// Local; no wait; no errors.
  [[nodiscard]] Tensor uses(int times) const;

  /// What the replica does with it. Local; no wait; no errors.
  [[nodiscard]] TensorKind kind() const;
  /// Its name, as in a checkpoint. Local; no wait; no errors.
  [[nodiscard]] const std::string& name() const;
  /// The type of its values. Local; no wait; no errors.
  [[nodiscard]] DType type() const;
  /// The type of its gradient. Local; no wait; no errors.
  [[nodiscard]] DType gradient_type() const;
  /// Its extents. Local; no wait; no errors.
  [[nodiscard]] const Shape& shape() const;
  /// The number of elements. Local; no wait; fails here: invalid_argument, limit.
  [[nodiscard]] std::int64_t count() const;

 private:
  friend struct detail::Access;
  template <class Change>
  Tensor with(Change change) const;
  std::shared_ptr<const detail::TensorSpec> state_;
};

/// Replicated and trained, with a dense gradient. Local; no wait; no errors.
inline Tensor parameter(std::string name, DType type, Shape shape) {
  return {TensorKind::parameter, std::move(name), type, std::move(shape)};
}

/// Replicated and saved, never trained. Local; no wait; no errors.
inline Tensor buffer(std::string name, DType type, Shape shape) {
  return {TensorKind::buffer, std::move(name), type, std::move(shape)};
}

/// Replicated and trained, with a gradient of at most `max_rows` rows a rank and a step. With 0
/// there is no limit, and the memory for the rows grows as the steps need it.
/// Local; no wait; no errors.
inline Tensor table(std::string name, DType type, Shape shape, std::int64_t max_rows) {
  return {TensorKind::table, std::move(name), type, std::move(shape), max_rows};
}

/// Saved for each rank, never replicated. Local; no wait; no errors.
inline Tensor rank_state(std::string name, DType type, Shape shape) {
  return {TensorKind::rank_state, std::move(name), type, std::move(shape)};
}

}  // namespace lockstep
