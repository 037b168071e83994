#pragma once

#include "../dataset.hpp"
#include "array.hpp"

namespace train {

inline constexpr std::int32_t max_classes = 100'000;

/// The axis of the inputs along which samples run. It is the last when MATLAB or Fortran has saved
/// x(sample, ...).
enum class SampleAxis : int { first, last };

/// Whether the labels fit the inputs' last axis and not their first.
bool needs_last_axis(const Array& inputs, const Array& labels);

/// Pairs inputs with labels, which are class numbers or one-hot vectors, and checks both.
Samples make_samples(Array inputs, const Array& labels, SampleAxis axis);

}  // namespace train
