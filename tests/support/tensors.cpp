#include "support/tensors.hpp"

#include <algorithm>
#include <stdexcept>

namespace lockstep::test {

Numbers Tensors::values(TensorId id) const {
  const Tensor& tensor = model_->tensor(id);
  return load(*team_, model_->values(id), tensor.type(), tensor.count(), model_->stream());
}

Numbers Tensors::gradient(TensorId id) const {
  const Tensor& tensor = model_->tensor(id);
  return load(*team_, model_->gradient(id), tensor.gradient_type(), tensor.count(),
              model_->stream());
}

double Tensors::loss_scale() const {
  return load(*team_, model_->loss_scale(), f32, 1, model_->stream()).front();
}

void Tensors::set_values(TensorId id, const Numbers& numbers) const {
  store(*team_, model_->values(id), model_->tensor(id).type(), numbers, model_->stream());
}

void Tensors::fill_values(TensorId id, double number) const {
  set_values(id, filled(model_->tensor(id).count(), number));
}

void Tensors::add(TensorId id, const Numbers& gradient) const {
  Numbers sum = scaled(gradient);
  std::ranges::transform(sum, this->gradient(id), sum.begin(), std::plus{});
  store(*team_, model_->gradient(id), model_->tensor(id).gradient_type(), sum, model_->stream());
}

void Tensors::supply(TensorId id, double number) const {
  add(id, filled(model_->tensor(id).count(), number));
  model_->ready(id);
}

void Tensors::backward(double number, const Grain& grain) const {
  model_->begin(grain);
  for (TensorId id = model_->size() - 1; id >= 0; --id) {
    if (model_->tensor(id).kind() == TensorKind::parameter) supply(id, number);
  }
}

void Tensors::add_rows(TensorId id, const Numbers& indices, const Numbers& values) const {
  const Array index_array(*team_, i64, indices);
  const Array value_array(*team_, model_->tensor(id).gradient_type(), scaled(values));
  model_->add_rows(id, static_cast<const std::int64_t*>(index_array.data()), value_array.data(),
                   index_array.count());
  // Reading waits for the stream, which must be done with the arrays before they go.
  if (index_array.numbers(model_->stream()) != indices) {
    throw std::logic_error("add_rows changed the caller's indices");
  }
}

Numbers Tensors::scaled(Numbers numbers) const {
  const double scale = loss_scale();
  for (double& number : numbers) number *= scale;
  return numbers;
}

}  // namespace lockstep::test
