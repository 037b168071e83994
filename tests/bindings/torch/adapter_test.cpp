// Usage: torch-adapter-test FOLDER [CASE]. One translation unit, since each takes a minute to
// compile.
#include <mpi.h>

#include "bindings/torch/gan_cases.hpp"
#include "bindings/torch/habit_cases.hpp"
#include "bindings/torch/layout_cases.hpp"

namespace lockstep::torch_test {
namespace {

void wrapping_replicates_in_place(const Fixture& f) {
  const auto make = [&](int seed) {
    auto net = f.make(perceptron, seed);
    net->register_buffer("mean", f.random({3, 2}, seed).t());
    net->register_buffer("mask", f.random({9}, seed) > 0);
    net->register_buffer("count", torch::full({}, seed, at::device(f.device).dtype(at::kLong)));
    return net;
  };
  const auto net = make(f.team.rank()), root = make(0);
  const void* address = net->parameters().front().data_ptr();
  const TorchReplica model(f.team, *net);
  EXPECT(same_parameters(*root, *net));
  for (const auto& item : root->named_buffers())
    EXPECT(item->equal(net->named_buffers()[item.key()]));
  EXPECT(model.values(model.find("first.weight")) == address);
  EXPECT(model.tensor(model.find("mask")).kind() == TensorKind::buffer);
}

void any_split_gives_the_whole_batchs_gradient(const Fixture& f) {
  // One uneven grain a rank; several; and ranks with none.
  for (const std::int64_t grain : {0, 2, 7}) {
    f.expect_same_training(*f.make(perceptron, f.team.rank()), *f.make(perceptron),
                           f.random({7, 4}), grain);
  }
}

void summed_losses_and_every_zero_grad_work(const Fixture& f) {
  const auto net = f.make(perceptron), reference = f.make(perceptron);
  const at::Tensor inputs = f.random({7, 4});
  TorchReplica model(f.team, *net, {.loss = Reduction::sum});
  Sampler sampler = f.dealer(inputs);
  auto optimizer = torch_rule(model.parameters()), alone = torch_rule(reference->parameters());
  for (const bool to_none : {true, false, true, false}) {
    optimizer.zero_grad();
    for (const Grain& grain : sampler.next()) {
      model.begin(grain);
      net->zero_grad(to_none);
      model.backward(grain.count * loss_of(*net, f.part(inputs, grain)));
    }
    model.finish();
    nn::utils::clip_grad_norm_(model.parameters(), 0.1);
    optimizer.step();
    net->zero_grad(to_none);
    model.clear();

    reference->zero_grad(true);
    loss_of(*reference, inputs).backward();
    EXPECT(nn::utils::clip_grad_norm_(reference->parameters(), 0.1) > 0.1);
    alone.step();
    EXPECT(same_parameters(*reference, *net));
  }
}

void buckets_leave_during_the_backward_pass(const Fixture& f) {
  if (f.team.transport() == TransportKind::none || f.team.transport() == TransportKind::shm) {
    throw Skipped{"needs MPI or NCCL between ranks"};
  }
  if (f.device.is_cuda() && f.team.transport() == TransportKind::mpi)
    throw Skipped{"autograd's thread for the GPU may not call MPI"};
  const std::int64_t before = f.team.counters().early_buckets;
  std::int64_t at_first_layer = 0;
  const auto net = f.make([&](Net& empty) {
    nn::Linear first = empty.register_module("first", nn::Linear(4, 256));
    auto rest = empty.register_module(
        "rest", nn::Sequential(nn::Linear(256, 256), nn::Linear(256, 256), nn::Linear(256, 256)));
    empty.forward = [&, first, rest](const at::Tensor& x) mutable {
      const at::Tensor hidden = first(x);
      hidden.register_hook(
          [&](const at::Tensor&) { at_first_layer = f.team.counters().early_buckets; });
      return rest->forward(hidden);
    };
  });
  TorchReplica model(f.team, *net, {.replica = {.bucket_bytes = 1 << 18}});
  model.begin();
  model.backward(loss_of(*net, f.random({2, 4})));
  model.finish();
  model.clear();
  EXPECT(at_first_layer > before);
}

void unused_parameters_are_left_alone(const Fixture& f) {
  const auto design = [](Net& net) {
    nn::Linear always = net.register_module("always", nn::Linear(4, 4));
    nn::Linear seldom = net.register_module("seldom", nn::Linear(4, 4));
    net.register_module("never", nn::Linear(4, 4));
    net.forward = [=](const at::Tensor& x) mutable {
      const at::Tensor marked = x.narrow(1, 0, 1) == 1;
      return marked.any().item<bool>() ? always(x) + marked * seldom(x) : always(x);
    };
  };
  const at::Tensor inputs = f.random({7, 4});
  inputs[3][0] = 1;
  f.expect_same_training(*f.make(design), *f.make(design), inputs);
}

void a_frozen_parameter_can_be_thawed(const Fixture& f) {
  const auto net = f.make(perceptron), reference = f.make(perceptron);
  const at::Tensor inputs = f.random({7, 4}), weight = net->parameters().front();
  weight.set_requires_grad(false);
  TorchReplica model(f.team, *net);
  Optimizer optimizer(model, rule);
  Sampler sampler = f.dealer(inputs);
  auto alone = torch_rule(reference->parameters());
  weight.set_requires_grad(true);
  EXPECT_ERROR(model.begin(), invalid_state, "\"first.weight\" requires a gradient, but is frozen");
  for (const bool frozen : {true, false, false, true}) {
    model.freeze(0, frozen);
    reference->parameters().front().set_requires_grad(!frozen);
    f.run_grains(model, *net, sampler, inputs);
    optimizer.step();
    step_alone(*reference, alone, inputs);
    EXPECT(same_parameters(*reference, *net));
  }
}

void half_precision_is_scaled_and_unscaled(const Fixture& f) {
  Net net;
  const at::Tensor weight =
      net.register_parameter("weight", torch::zeros({4}, at::device(f.device).dtype(at::kHalf)));
  TorchReplica model(f.team, net);
  // A gradient of 2^-26 is zero in f16 unless it is scaled.
  Optimizer optimizer(model, SGD{.lr = 1 << 20});
  const auto loss = [&] { return weight.to(at::kFloat).sum() / (1 << 26); };
  model.begin();
  model.accumulate(loss());
  model.scaled(loss()).backward();
  model.backward(loss());
  optimizer.step();
  EXPECT(weight.to(at::kFloat).eq(-3.0 / 64).all().item<bool>());
}

void a_nan_on_one_rank_skips_torchs_optimizer_on_all(const Fixture& f) {
  const auto net = f.make(perceptron);
  TorchReplica model(f.team, *net);
  auto optimizer = torch_rule(model.parameters());
  model.begin({.index = f.team.rank()});
  model.backward(loss_of(*net, f.random({2, 4})) * (f.team.rank() == 0 ? NAN : 1));
  model.finish();
  optimizer.step();
  model.clear();
  EXPECT(model.skipped_steps() == 1 && same_parameters(*f.make(perceptron), *net));
}

void torchs_optimizer_resumes_from_a_checkpoint(const Fixture& f) {
  const auto reference = f.make(perceptron);
  const at::Tensor inputs = f.random({7, 4});
  auto alone = torch_rule(reference->parameters());
  for (const int run : {0, 1}) {
    const auto net = f.make(perceptron, run);
    TorchReplica model(f.team, *net);
    Sampler sampler = f.dealer(inputs);
    auto optimizer = torch_rule(model.parameters());
    std::string state;
    Checkpoints checkpoints(f.team, f.folder);
    checkpoints.track(model);
    checkpoints.track_text("sgd", state);
    if (checkpoints.restore()) deserialize(f.team, optimizer, state);
    f.run_grains(model, *net, sampler, inputs);
    model.finish();
    optimizer.step();
    model.clear();
    state = serialize(f.team, optimizer);
    checkpoints.save(run);
    checkpoints.wait();
    step_alone(*reference, alone, inputs);
    EXPECT(same_parameters(*reference, *net));
  }
}

void training_follows_torchs_stream(const Fixture& f) {
  if (f.device.is_cpu()) throw Skipped{"needs a GPU"};
  const auto outside = f.make(perceptron);
  TorchReplica on_default_stream(f.team, *outside);
  const c10::StreamGuard guard(
      c10::impl::VirtualGuardImpl(f.device.type()).getStreamFromGlobalPool(f.device));
  EXPECT_ERROR(on_default_stream.begin(), invalid_state, "current stream");

  // Gradients arrive milliseconds after their hooks run, so work on any other stream misses them.
  const at::Tensor ballast = f.random({4096, 4096});
  const auto slow = [&](Net& net) {
    perceptron(net);
    net.forward = [&, quick = net.forward](const at::Tensor& x) {
      return quick(x) + 0 * ballast.mm(ballast).sum();
    };
  };
  f.expect_same_training(*f.make(slow), *f.make(perceptron), f.random({7, 4}));
}

void misuse_is_explained(const Fixture& f) {
  const auto net = f.make(perceptron);
  const at::Tensor inputs = f.random({2, 4});
  TorchReplica model(f.team, *net);
  Optimizer optimizer(model, rule);
  EXPECT_ERROR(model.backward(loss_of(*net, inputs)), invalid_state, "Call begin() first");
  model.begin();
  EXPECT_ERROR(model.backward(net->forward(inputs)), invalid_argument, "one number");
  EXPECT_ERROR(model.backward(inputs.sum()), invalid_argument, "requires a gradient");
  const at::Tensor stale = loss_of(*net, inputs);
  model.backward(loss_of(*net, inputs));
  EXPECT_ERROR(model.backward(stale), invalid_state, "accumulate()");
  optimizer.step();

  std::string complaint;
  try {
    stale.backward();
  } catch (const std::exception& error) {
    complaint = error.what();
  }
  EXPECT(complaint.find("modified by an inplace operation") != std::string::npos);
  net->to(at::kFloat);
  EXPECT_ERROR(model.begin(), invalid_state, "\"first.weight\" has moved");
}

void a_misplaced_module_fails_on_every_rank(const Fixture& f) {
  const auto net = f.make(perceptron);
  const int last = f.team.size() - 1;
  net->register_buffer("stray", torch::empty({2}, f.team.rank() == last ? at::kMeta : f.device));
  EXPECT_ERROR(TorchReplica(f.team, *net), invalid_argument, c10::str("on rank ", last));
}

void torchs_own_error_on_one_rank_fails_on_every_rank(const Fixture& f) {
  const int last = f.team.size() - 1;
  const auto net = [&] {
    const c10::InferenceMode untrainable(f.team.rank() == last);
    return f.make(perceptron);
  }();
  EXPECT_ERROR(TorchReplica(f.team, *net), invalid_argument, "Inference tensors");

  struct Unsavable : torch::optim::SGD {
    using torch::optim::SGD::SGD;
    void save(torch::serialize::OutputArchive& /*archive*/) const override {
      throw std::bad_alloc();
    }
  };
  EXPECT_ERROR(serialize(f.team, Unsavable(f.make(perceptron)->parameters(), 0.1)), out_of_memory,
               "on rank 0");
}

void an_unwrapped_module_is_ordinary_again(const Fixture& f) {
  const auto net = f.make(perceptron), reference = f.make(perceptron);
  const at::Tensor inputs = f.random({2, 4});
  const at::Tensor loss = loss_of(*reference, inputs);
  at::Tensor pending;
  {
    TorchReplica model(f.team, *net);
    model.begin();
    model.backward(loss_of(*net, inputs));
    model.finish();
    pending = loss_of(*net, inputs);
  }
  pending.backward();
  loss.backward();
  EXPECT(agree(net->parameters().front().grad(), reference->parameters().front().grad()));
}

#define CASE(name) {#name, name}
const std::pair<const char*, void (*)(const Fixture&)> cases[] = {
    CASE(wrapping_replicates_in_place),
    CASE(any_split_gives_the_whole_batchs_gradient),
    CASE(summed_losses_and_every_zero_grad_work),
    CASE(buckets_leave_during_the_backward_pass),
    CASE(unused_parameters_are_left_alone),
    CASE(a_frozen_parameter_can_be_thawed),
    CASE(half_precision_is_scaled_and_unscaled),
    CASE(a_nan_on_one_rank_skips_torchs_optimizer_on_all),
    CASE(torchs_optimizer_resumes_from_a_checkpoint),
    CASE(training_follows_torchs_stream),
    CASE(misuse_is_explained),
    CASE(a_misplaced_module_fails_on_every_rank),
    CASE(torchs_own_error_on_one_rank_fails_on_every_rank),
    CASE(an_unwrapped_module_is_ordinary_again),
    CASE(tied_weights_are_one_tensor),
    CASE(channels_last_weights_keep_their_layout),
    CASE(channels_last_weights_are_saved_row_major),
    CASE(flattened_gru_weights_stay_flat),
    CASE(complex_scalar_and_empty_parameters_train),
    CASE(overlapping_parameters_are_refused),
    CASE(gradients_are_handed_over_unless_the_program_adds_to_them),
    CASE(moved_tensors_are_refused_before_their_memory_is_used),
    CASE(zero_grad_discards_a_plain_pass_that_another_follows),
    CASE(nested_passes_reach_this_replica_and_no_other),
    CASE(gradients_are_edited_only_after_finish),
    CASE(a_loop_without_begin_is_refused),
    CASE(every_pass_carries_the_right_loss_scale),
    CASE(a_schedulers_changes_are_serialized),
    CASE(the_module_follows_freezing_that_it_was_not_told_of),
    CASE(a_restore_thaws_what_the_saved_run_thawed),
    CASE(writes_to_16_bit_parameters_reach_their_masters),
    CASE(lazily_conjugated_and_negated_parameters_train),
    CASE(on_update_is_the_programs_own),
    CASE(gan_resumes_from_one_checkpoint),
    CASE(gan_with_both_grains_open_does_not_leak),
    CASE(gan_with_torchs_own_passes_does_not_leak),
};

void run(const std::filesystem::path& folder, std::string_view only) {
  Team team(MPI_COMM_WORLD);
  if (team.rank() == 0) std::printf("libtorch %s, %s\n", TORCH_VERSION, name_of(team.transport()));
  for (const auto& [name, body] : cases) {
    if (!only.empty() && name != only) continue;
    std::string verdict = "passed";
    try {
      body({team, folder / name});
    } catch (const Skipped& skipped) {
      verdict = c10::str("skipped (", skipped.reason, ")");
    } catch (const std::exception& error) {
      std::fprintf(stderr, "FAILED %s on rank %d: %s\n", name, team.rank(), error.what());
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
    team.barrier();
    if (team.rank() == 0) std::printf("%s: %s\n", name, verdict.c_str());
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace lockstep::torch_test

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  lockstep::torch_test::run(argv[1], argc > 2 ? argv[2] : "");
  MPI_Finalize();
  return 0;
}
