#include "samples.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace train {
namespace {

/// BLAS counts in `int`.
constexpr std::int64_t max_extent = std::numeric_limits<std::int32_t>::max();

/// Where each sample's label lies.
struct LabelLayout {
  std::int64_t count = 0;
  std::int64_t width = 1;  ///< More than 1 for one-hot vectors.
  bool samples_last = false;
};

std::int64_t count_along(const Array& inputs, SampleAxis axis) {
  return axis == SampleAxis::first ? inputs.shape.front() : inputs.shape.back();
}

/// A matrix of labels lies as the inputs do, unless it is a single row or column.
LabelLayout layout_of(const Array& labels, const Array& inputs, SampleAxis axis) {
  if (labels.shape.size() == 1) return {labels.shape[0]};
  if (labels.shape.size() > 2) {
    throw InputError("{} has the shape {}: labels must be [N], [N, 1] or one-hot [N, classes]",
                     labels.name, describe_shape(labels));
  }
  const std::int64_t rows = labels.shape[0];
  const std::int64_t columns = labels.shape[1];
  const bool may_be_by_column = rows == 1 || axis == SampleAxis::last;
  if (may_be_by_column && columns == count_along(inputs, axis)) return {columns, rows, true};
  return {rows, columns};
}

std::int32_t class_number(const Array& labels, std::int64_t sample) {
  const float label = labels[sample];
  if (label >= 0 && label < max_classes && label == std::floor(label)) {
    return static_cast<std::int32_t>(label);
  }
  throw InputError("{} gives sample {} the label {}{}: labels must be whole numbers from 0 to {}",
                   labels.name, sample, label, std::isnan(label) ? ", a missing value" : "",
                   max_classes - 1);
}

std::int32_t hot_class(const Array& labels, const LabelLayout& layout, std::int64_t sample) {
  std::int64_t hot = 0;
  std::int64_t zeros = 0;
  const auto at = [&](std::int64_t c) {
    return labels[layout.samples_last ? (c * layout.count) + sample : (sample * layout.width) + c];
  };
  for (std::int64_t c = 0; c < layout.width; ++c) {
    if (at(c) == 0) {
      ++zeros;
    } else {
      hot = c;
    }
  }
  if (zeros != layout.width - 1 || at(hot) != 1 || hot >= max_classes) {
    throw InputError(
        "{} is not one-hot at sample {}: each must have one 1, among its first {} classes, and "
        "otherwise zeros",
        labels.name, sample, std::min<std::int64_t>(layout.width, max_classes));
  }
  return static_cast<std::int32_t>(hot);
}

/// Turns a column-major array, which a file shows with its axes reversed, into a row-major one.
template <class T>
void reverse_axes(std::vector<T>& values, const std::vector<std::int64_t>& shape) {
  const std::vector reversed(shape.rbegin(), shape.rend());
  std::vector<T> result(values.size());
  for (std::int64_t from = 0; from < std::ssize(values); ++from) {
    std::int64_t to = 0;
    std::int64_t rest = from;
    for (const std::int64_t extent : reversed) {
      to = (to * extent) + (rest % extent);
      rest /= extent;
    }
    result[to] = values[from];
  }
  values = std::move(result);
}

void require_finite(const Array& inputs, std::int64_t features) {
  const auto bad = std::ranges::find_if(inputs.floats, [](float x) { return !std::isfinite(x); });
  if (bad == inputs.floats.end()) return;
  const std::int64_t at = bad - inputs.floats.begin();
  throw InputError("{} has {} at sample {}, feature {}{}. Mend or remove that sample.", inputs.name,
                   std::isnan(*bad) ? "a NaN" : "a value too large for f32", at / features,
                   at % features, std::isnan(*bad) ? ", which is a missing value" : "");
}

/// A writer that skips a part of storage that is already allocated leaves no other trace than a run
/// of samples with nothing but the fill value. Such samples may also be real, above all zeros.
void check_blank_samples(const Array& inputs, std::int64_t count, std::int64_t features) {
  if (!inputs.fill || features == 1) return;
  const auto is_blank = [&](std::int64_t sample) {
    std::int64_t feature = 0;
    while (feature < features && inputs[(sample * features) + feature] == *inputs.fill) ++feature;
    return feature == features;
  };
  constexpr std::int64_t suspect_run = 16;
  for (std::int64_t first = 0, end = 0; first < count; first = ++end) {
    while (end < count && is_blank(end)) ++end;
    const bool certain = *inputs.fill != 0 && end - first > 1;
    if (!certain && end - first < suspect_run && end < count) continue;
    const std::string finding = fmt::format(
        "{} has nothing but its fill value, {}, in samples {} to {}. They are missing if they were "
        "never written.",
        inputs.name, *inputs.fill, first, end - 1);
    if (certain) throw InputError("{}", finding);
    warn(finding);
    return;
  }
}

}  // namespace

bool needs_last_axis(const Array& inputs, const Array& labels) {
  const auto fits = [&](SampleAxis axis) {
    return layout_of(labels, inputs, axis).count == count_along(inputs, axis);
  };
  return !fits(SampleAxis::first) && fits(SampleAxis::last);
}

Samples make_samples(Array inputs, const Array& labels, SampleAxis axis) {
  const LabelLayout layout = layout_of(labels, inputs, axis);
  if (layout.count != count_along(inputs, axis)) {
    throw InputError("the counts disagree: {} has {} samples, and {} has {} labels", inputs.name,
                     count_along(inputs, axis), labels.name, layout.count);
  }
  if (axis == SampleAxis::last) {
    reverse_axes(inputs.bytes, inputs.shape);
    reverse_axes(inputs.floats, inputs.shape);
  }
  Samples samples;
  samples.features = (std::ssize(inputs.bytes) + std::ssize(inputs.floats)) / layout.count;
  if (layout.count > max_extent || samples.features > max_extent) {
    throw InputError("{} has more than {} samples or features", inputs.name, max_extent);
  }
  require_finite(inputs, samples.features);
  check_blank_samples(inputs, layout.count, samples.features);
  if (inputs.eight_bit) {
    for (float& value : inputs.floats) value /= 255;
  }
  samples.bytes = std::move(inputs.bytes);
  samples.floats = std::move(inputs.floats);
  samples.labels.resize(layout.count);
  for (std::int64_t i = 0; i < layout.count; ++i) {
    samples.labels[i] = layout.width == 1 ? class_number(labels, i) : hot_class(labels, layout, i);
  }
  return samples;
}

}  // namespace train
