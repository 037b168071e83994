#pragma once

#include "../dataset.hpp"
#include "array.hpp"

namespace train {

inline constexpr std::int32_t max_classes = 100'000;

/// Pairs inputs with labels, and checks both. Samples run along the inputs' first axis, or else
/// along their last, as when MATLAB or Fortran has saved x(sample, ...). Labels are class numbers
/// or one-hot vectors.
Samples make_samples(Array inputs, const Array& labels);

}  // namespace train
