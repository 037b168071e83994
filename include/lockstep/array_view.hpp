#pragma once

#include <lockstep/types.hpp>

namespace lockstep {

/// A dense row-major array in host, device or managed memory, which it does not own. A call writes
/// to it only where the call says so.
class ArrayView {
 public:
  ArrayView(const void* data, DType type, Shape shape)
      : data_(const_cast<void*>(data)), type_(type), shape_(std::move(shape)) {}
  template <class T>
  ArrayView(const T* data, Shape shape) : ArrayView(data, dtype_of<T>(), std::move(shape)) {}

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }

 private:
  void* data_;
  DType type_;
  Shape shape_;
};

using ArrayViews = std::vector<ArrayView>;

}  // namespace lockstep
