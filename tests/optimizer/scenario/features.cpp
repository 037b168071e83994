#include "optimizer/scenario/features.hpp"

namespace lockstep::test {
namespace {

/// Long enough for every rank to have a shard, and a multiple of nothing.
constexpr std::int64_t long_count = 40'003;
constexpr Adam adam{.lr = 0.05};

std::vector<TensorCase> dense(DType type, bool wide_gradient = false) {
  return {{.type = type, .shape = {7, 5}, .wide_gradient = wide_gradient},
          {.type = type, .shape = {long_count}, .wide_gradient = wide_gradient},
          {.type = type, .shape = {3}, .wide_gradient = wide_gradient}};
}

/// With the library's padding on NCCL, these fill twelve pages, which divide among 2, 3 or 4 ranks.
std::vector<TensorCase> whole_pages(DType type) {
  return {{.type = type, .shape = {(5 * 16'384) + 100}},
          {.type = type, .shape = {16'000}},
          {.type = type, .shape = {6, 16'384}}};
}

std::vector<TensorCase> tables() {
  return {{.shape = {50, 7}, .table = true},
          {.shape = {9}},
          {.type = f64, .shape = {4, 2, 3}, .table = true, .use_rate = 0.3},
          {.type = bf16, .shape = {30, 8}, .table = true, .wide_gradient = true}};
}

std::vector<TensorCase> untidy() {
  return {{.shape = {0}},
          {.type = f64, .shape = {}},
          {.shape = {301}, .adopted = true},
          {.type = bf16, .shape = {33}, .adopted = true},
          {.shape = {19}, .uses = 2},
          {.shape = {long_count}, .use_rate = 0.3},
          {.shape = {5}, .use_rate = 0},
          {.shape = {6}, .frozen_until = 3}};
}

}  // namespace

std::map<std::string, Scenario> features() {
  using enum Sharding;
  const std::vector<TensorCase> plain = dense(f32);
  const ReplicaOptions scaled{.loss_scale = 64, .loss_scale_interval = 3};
  const ReplicaOptions feedback{.compress = Compression::bf16, .error_feedback = true};
  std::map<std::string, Scenario> all = {
      {"SGD", {.tensors = plain, .rules = {SGD{.lr = 0.1}}, .steps = 20}},
      {"momentum", {.tensors = plain, .rules = {SGD{0.1, 0.9, false, 0.01}}, .optimizer = {off}}},
      {"Nesterov", {.tensors = dense(f64), .rules = {SGD{0.1, 0.9, true, 0.01}}}},
      {"Adam", {.tensors = plain, .rules = {Adam{}}, .optimizer = {off}, .steps = 20}},
      {"AdamW", {.tensors = dense(f64), .rules = {AdamW{}}, .steps = 20}},
      // With a short memory the second moment often falls, so that its maximum differs from it.
      {"AMSGrad",
       {.tensors = plain,
        .rules = {Adam{.lr = 0.05, .beta2 = 0.5, .amsgrad = true}},
        .optimizer = {off},
        .steps = 8}},
      {"sharded AMSGradW",
       {.tensors = dense(bf16, true),
        .rules = {AdamW{.lr = 0.05, .beta2 = 0.5, .amsgrad = true}},
        .optimizer = {on}}},
      {"Adagrad", {.tensors = plain, .rules = {Adagrad{}}}},
      {"groups and rates",
       {.tensors = {{.shape = {40}, .group = 1}, {.shape = {41}}, {.shape = {42}, .group = 1}},
        .rules = {Adam{.lr = 0.05, .weight_decay = 0.01}, SGD{0.1, 0.5}},
        .rate_decay = 0.7}},
      {"clipping", {.tensors = plain, .optimizer = {off, 1}}},
      {"sharded clipping", {.tensors = plain, .optimizer = {on, 1}}},
      {"sharding", {.tensors = plain, .rules = {adam}, .optimizer = {on}}},
      {"bf16", {.tensors = dense(bf16), .rules = {adam}, .optimizer = {off}}},
      {"sharded bf16", {.tensors = dense(bf16, true), .rules = {adam}, .optimizer = {on}}},
      {"handed over",
       {.tensors = dense(bf16),
        .rules = {adam},
        .replica = {.grain = Reduction::mean},
        .hand_over_rate = 1}},
      {"pages",
       {.tensors = whole_pages(f32),
        .replica = {.bucket_bytes = 300'000},
        .optimizer = {on, 1},
        .steps = 2,
        .most_grains = 3}},
      {"pages of bf16",
       {.tensors = whole_pages(bf16),
        .replica = {.bucket_bytes = 300'000},
        .optimizer = {on},
        .steps = 2,
        .most_grains = 3,
        .explicit_finish = true}},
      {"f16", {.tensors = dense(f16), .replica = scaled, .poisoned_step = 0}},
      {"f16 with f32 gradients", {.tensors = dense(f16, true), .rules = {adam}}},
      {"a skipped step",
       {.tensors = plain, .rules = {adam}, .poisoned_step = 1, .poisoned_tensor = 1}},
      {"lazy SGD", {.tensors = tables()}},
      {"lazy Adagrad", {.tensors = tables(), .rules = {Adagrad{}}, .optimizer = {on, 1}}},
      {"lazy Adam", {.tensors = tables(), .rules = {Adam{.eps = 0.01}}, .poisoned_step = 1}},
      {"fp16 on the wire", {.tensors = plain, .replica = {.compress = Compression::fp16}}},
      {"error feedback", {.tensors = plain, .replica = feedback, .optimizer = {off}}},
      {"sharded error feedback", {.tensors = plain, .replica = feedback, .optimizer = {on}}},
      {"reproducible", {.tensors = plain, .rules = {adam}, .replica = {.reproducible = true}}},
      {"idle steps", {.tensors = plain, .rules = {adam}, .fewest_grains = 0, .most_grains = 1}},
      {"untidy",
       {.tensors = untidy(),
        .rules = {AdamW{.lr = 0.05, .weight_decay = 0.5}},
        .replica = {.bucket_bytes = 1024},
        .shuffled = true}},
  };
  for (std::uint64_t seed = 0; auto& [name, scenario] : all) scenario.seed = ++seed;
  return all;
}

}  // namespace lockstep::test
