#include "base/access.hpp"
#include "model/tensor_spec.hpp"

namespace lockstep {

using detail::Access;
using detail::TensorSpec;

Tensor::Tensor(TensorKind kind, std::string name, DType type, Shape shape, std::int64_t max_rows)
    : state_(std::make_shared<TensorSpec>(
          TensorSpec{kind, std::move(name), type, std::move(shape), max_rows, type})) {}

template <class Change>
Tensor Tensor::with(Change change) const {
  auto spec = std::make_shared<TensorSpec>(*Access::state(*this));
  change(*spec);
  Tensor changed = *this;
  changed.state_ = std::move(spec);
  return changed;
}

Tensor Tensor::at(void* values) const {
  return with([&](TensorSpec& spec) { spec.values = values; });
}
Tensor Tensor::gradient_at(void* gradient) const {
  return with([&](TensorSpec& spec) { spec.gradient = gradient; });
}
Tensor Tensor::gradient_as(DType type) const {
  return with([&](TensorSpec& spec) { spec.gradient_type = type; });
}
Tensor Tensor::frozen() const {
  return with([](TensorSpec& spec) { spec.frozen = true; });
}
Tensor Tensor::uses(int times) const {
  return with([&](TensorSpec& spec) { spec.uses = times; });
}

TensorKind Tensor::kind() const { return Access::state(*this)->kind; }
const std::string& Tensor::name() const { return Access::state(*this)->name; }
DType Tensor::type() const { return Access::state(*this)->type; }
DType Tensor::gradient_type() const { return Access::state(*this)->gradient_type; }
const Shape& Tensor::shape() const { return Access::state(*this)->shape; }
std::int64_t Tensor::count() const { return Access::state(*this)->count(); }

}  // namespace lockstep
