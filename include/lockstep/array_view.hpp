#pragma once

#include <lockstep/types.hpp>

namespace lockstep {

/// A dense row-major array in host, device or managed memory, which it does not own. A call writes
/// to it only where the call says so.
class ArrayView {
 public:
  /// Views `data`. Local; no wait; no errors.
  ArrayView(const void* data, DType type, Shape shape)
      : data_(const_cast<void*>(data)), type_(type), shape_(std::move(shape)) {}
  /// `ArrayView` for elements of type `T`. Local; no wait; no errors.
  template <class T>
  ArrayView(const T* data, Shape shape) : ArrayView(data, dtype_of<T>(), std::move(shape)) {}

  /// The first element. Local; no wait; no errors.
  [[nodiscard]] void* data() const { return data_; }
  /// The type of the elements. Local; no wait; no errors.
  [[nodiscard]] DType type() const { return type_; }
  /// The extents. Local; no wait; no errors.
  [[nodiscard]] const Shape& shape() const { return shape_; }

 private:
  void* data_;
  DType type_;
  Shape shape_;
};

/// The arrays of one argument, such as a module's inputs.
using ArrayViews = std::vector<ArrayView>;

}  // namespace lockstep
