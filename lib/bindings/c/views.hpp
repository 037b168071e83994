// Arrays and grains between C and C++.
#pragma once

#include <lockstep/array_view.hpp>

#include "base/shape.hpp"
#include "bindings/c/call.hpp"

namespace lockstep::detail::c {

/// A record that cannot be read becomes an array of a negative size. The C++ call then refuses it
/// in its own way, which reaches the other ranks.
inline ArrayView view_of(const lockstep_array_view* array) {
  if (array == nullptr || array->dimensions < 0 || array->dimensions > max_dimensions ||
      (array->dimensions > 0 && array->shape == nullptr)) {
    return {nullptr, f32, {-1}};
  }
  return {array->data, DType{array->type}, shape_of(array->dimensions, array->shape)};
}

inline ArrayViews views_of(const lockstep_array_view* arrays, int count) {
  if (count < 0 || (count > 0 && arrays == nullptr)) return {view_of(nullptr)};
  ArrayViews views;
  views.reserve(count);
  for (int i = 0; i < count; ++i) views.push_back(view_of(&arrays[i]));
  return views;
}

/// Null stands for a rank's only grain.
inline Grain grain_of(const lockstep_grain* grain) {
  if (grain == nullptr) return {};
  return {grain->index, grain->weight, grain->last, grain->seed, grain->samples, grain->count};
}

inline void copy_grains(const std::vector<Grain>& grains, std::vector<lockstep_grain>& records) {
  records.clear();
  for (const auto& [index, weight, last, seed, samples, count] : grains)
    records.push_back({index, weight, last, seed, samples, count});
}

}  // namespace lockstep::detail::c
