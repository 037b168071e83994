#include "test_model.hpp"

#include <algorithm>
#include <string>

namespace lockstep::tools {

// An odd length, so that no slice or vector divides a tensor evenly.
TestModel::TestModel(std::int64_t model_bytes)
    : elements((model_bytes / tensors / size_of(f32)) | 1) {}

std::vector<Tensor> TestModel::parameters() const {
  std::vector<Tensor> all;
  all.reserve(tensors);
  for (int id = 0; id < tensors; ++id) {
    all.push_back(parameter("doctor" + std::to_string(id), f32, {elements}));
  }
  return all;
}

bool TestModel::holds(Team& team, const void* tensor, const float* expected) const {
  std::vector<float> found(elements);
  team.copy(found.data(), tensor, tensor_bytes());
  return std::equal(found.begin(), found.end(), expected);
}

std::vector<int> ranks_where(Team& team, bool condition) {
  const std::int32_t mine = condition ? 1 : 0;
  std::vector<std::int32_t> all(team.size());
  team.allgather(&mine, all.data(), 1);
  std::vector<int> ranks;
  for (int rank = 0; rank < team.size(); ++rank) {
    if (all[rank] != 0) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace lockstep::tools
