// The optimizer's interface, its memory, and what it refuses.
#include <sys/mman.h>
#include <cmath>
#include <lockstep/optimizer.hpp>
#include <optional>

#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

/// Address space that faults at any access, except where it has been opened.
class ForbiddenMemory {
 public:
  explicit ForbiddenMemory(std::size_t bytes)
      : bytes_(bytes),
        data_(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (data_ == MAP_FAILED) throw std::bad_alloc();
  }
  ~ForbiddenMemory() { munmap(data_, bytes_); }
  ForbiddenMemory(const ForbiddenMemory&) = delete;
  ForbiddenMemory& operator=(const ForbiddenMemory&) = delete;

  [[nodiscard]] float* data() const { return static_cast<float*>(data_); }
  /// Opens the page that starts at this element.
  void open(std::int64_t element) const { mprotect(data() + element, 1, PROT_READ | PROT_WRITE); }

 private:
  std::size_t bytes_;
  void* data_;
};

Verdict groups_are_refused(Replica& model, ErrorCode code, const std::vector<std::string>& phrases,
                           const std::vector<Group>& groups, const OptimizerOptions& options = {}) {
  return refused(code, phrases, [&] { const Optimizer optimizer(model, groups, options); });
}

BOOST_AUTO_TEST_SUITE(optimizers)

BOOST_AUTO_TEST_CASE(groups_have_their_own_rules_and_rates) {
  Replica model(
      world(), {parameter("rest", f32, {3}), parameter("listed", f32, {3}), buffer("b", f32, {3})});
  Optimizer optimizer(model, {{SGD{.lr = 1}}, {SGD{.lr = 10}, {1}}});
  const Tensors tensors(world(), model);
  const auto step = [&] {
    tensors.backward(1);
    optimizer.step();
  };
  step();
  optimizer.set_lr(1, 100);
  BOOST_TEST(optimizer.lr(0) == 1);
  BOOST_TEST(optimizer.lr(1) == 100);
  step();
  optimizer.set_lr(1000);
  step();
  BOOST_TEST(all_are(tensors.values(0), -1002, 1e-3));
  BOOST_TEST(all_are(tensors.values(1), -1110, 1e-3));
  BOOST_TEST(all_are(tensors.values(2), 0));
  BOOST_TEST(all_are(tensors.gradient(0), 0));
  BOOST_TEST(optimizer.steps() == 3);
}

BOOST_AUTO_TEST_CASE(the_whole_reduced_gradient_can_be_read_before_a_sharded_step) {
  Replica model(world(), {parameter("w", f32, {100'000})});
  Optimizer optimizer(model, SGD{.lr = 1}, {.shard = Sharding::on});
  const Tensors tensors(world(), model);
  tensors.backward(rank() + 1);
  model.finish();
  BOOST_TEST(all_are(tensors.gradient(0), rank_total() / size(), 1e-5));
  model.clear();
  tensors.backward(2);
  model.finish();
  optimizer.step();
  BOOST_TEST(all_are(tensors.values(0), -2, 1e-5));
}

BOOST_AUTO_TEST_CASE(a_step_uses_what_the_caller_made_of_the_finished_gradient) {
  Replica model(world(), {parameter("single", f32, {40'000}), parameter("half", f16, {9})},
                {.loss_scale = 8});
  Optimizer optimizer(model, SGD{.lr = 1});
  const Tensors tensors(world(), model);
  tensors.backward(1);
  model.finish();
  store(world(), model.gradient(0), f32, filled(40'000, 5));
  store(world(), model.gradient(1), f16, filled(9, 5));
  optimizer.step();
  for (const TensorId id : {0, 1}) BOOST_TEST(all_are(tensors.values(id), -5));
}

BOOST_AUTO_TEST_CASE(a_frozen_tensor_keeps_its_value_and_drops_what_is_added_to_it) {
  Replica model(world(), {parameter("a", f32, {3}), parameter("b", f32, {4})});
  Optimizer optimizer(model, SGD{.lr = 1, .momentum = 0.5});
  const Tensors tensors(world(), model);
  for (const auto& [frozen, value] : {std::pair{false, -1.0}, {true, -1.0}, {false, -2.5}}) {
    model.freeze(0, frozen);
    tensors.backward(1);
    optimizer.step();
    BOOST_TEST(all_are(tensors.values(0), value, 1e-6));
    BOOST_TEST(all_are({model.gradient_norm()}, frozen ? 2 : std::sqrt(7), 1e-6));
  }
}

BOOST_AUTO_TEST_CASE(a_step_without_weight_or_with_too_little_to_divide_by_updates_nothing) {
  for (const auto& [result, weight] :
       {std::pair(Reduction::sum, 0.0), std::pair(Reduction::mean, 0.0),
        std::pair(Reduction::mean, 1e-44)}) {
    Replica model(world(), {parameter("w", f32, {3})}, {.result = result});
    Optimizer optimizer(model, SGD{.lr = 1, .momentum = 0.5});
    const Tensors tensors(world(), model);
    tensors.backward(1);
    optimizer.step();
    const Numbers before = tensors.values(0);
    tensors.backward(0, {.weight = weight});
    optimizer.step();
    BOOST_TEST(equal(tensors.values(0), before));
    BOOST_TEST(model.skipped_steps() == (weight == 0 ? 0 : 1));
  }
}

BOOST_AUTO_TEST_CASE(sharded_state_is_a_share_and_a_block_or_two) {
  // Sizes that would round badly if each tensor or bucket were cut up by itself.
  std::vector<Tensor> list;
  std::int64_t count = 0;
  for (int i = 0; i < 40; ++i) {
    count +=
        list.emplace_back(parameter(std::to_string(i), bf16, {i % 2 == 0 ? 7 : 50'001})).count();
  }
  Replica model(world(), list, {.bucket_bytes = 300'000});
  // Two moments and a master.
  const std::int64_t whole = 12 * count;
  const std::int64_t slack = 12 * 2 * 16384;
  for (const Sharding shard : {Sharding::off, Sharding::on}) {
    const Optimizer optimizer(model, Adam{}, {.shard = shard});
    const std::int64_t state = held(world(), "optimizer state");
    std::int64_t total = state;
    world().allreduce(&total, 1);
    BOOST_TEST(total >= whole);
    if (shard == Sharding::on) {
      BOOST_TEST(state <= whole / size() + slack);
    } else {
      BOOST_TEST(state >= whole);
    }
    if (size() > 1) BOOST_TEST(optimizer.sharded() == (shard == Sharding::on));
  }
}

BOOST_AUTO_TEST_CASE(after_the_first_a_dense_step_holds_no_new_memory) {
  Replica model(world(), {parameter("a", f32, {50'000}), parameter("b", bf16, {77})});
  Optimizer optimizer(model, AdamW{}, {.clip = 1});
  const Tensors tensors(world(), model);
  std::int64_t before = 0;
  for (int step = 0; step < 3; ++step) {
    if (step == 1) before = held(world());
    tensors.backward(1, {.last = false});
    tensors.backward(1);
    optimizer.step();
  }
  BOOST_TEST(held(world()) == before);
}

BOOST_AUTO_TEST_CASE(a_sparse_step_touches_only_its_rows) {
  if (on_gpu()) return skip("needs the host's page protection");
  constexpr std::int64_t rows = 1LL << 36;
  constexpr std::int64_t far_row = rows - (1 << 16);
  const ForbiddenMemory memory(4 * rows);
  memory.open(0);
  memory.open(far_row);
  Replica model(world(), {table("items", f32, {rows, 1}, 2).at(memory.data())});
  BOOST_TEST(groups_are_refused(model, ErrorCode::out_of_memory, {"optimizer state"}, {{Adam{}}}));
  Optimizer optimizer(model, SGD{.lr = 1}, {.clip = 100});
  model.begin();
  Tensors(world(), model).add_rows(0, {far_row, 0}, {3, 4});
  optimizer.step();
  BOOST_TEST(all_are({memory.data()[far_row]}, -3, 1e-6));
  BOOST_TEST(all_are({memory.data()[0]}, -4, 1e-6));
}

BOOST_AUTO_TEST_CASE(a_step_with_a_row_out_of_range_updates_nothing) {
  const Array values(world(), f32, filled(4, 0));
  Replica model(world(),
                {table("items", f32, {4, 1}, 2).at(values.data()), parameter("w", f32, {2})});
  Optimizer optimizer(model, SGD{.lr = 1});
  const Tensors tensors(world(), model);
  tensors.backward(1);
  tensors.add_rows(0, {0, is_last_rank() ? 4.0 : 1.0}, {1, 1});
  BOOST_TEST(refused(ErrorCode::invalid_argument, {"\"items\"", "4"}, [&] { optimizer.step(); }));
  BOOST_TEST(all_are(values.numbers(), 0));
  BOOST_TEST(all_are(tensors.values(1), 0));
}

BOOST_AUTO_TEST_CASE(drift_is_found_every_so_many_steps) {
  if (size() == 1) return skip("needs 2 ranks");
  Replica model(world(), {parameter("w", f32, {9})}, {.check_every = 3});
  Optimizer optimizer(model, SGD{}, {.shard = Sharding::off});
  const Tensors tensors(world(), model);
  for (int step = 1; step <= 5; ++step) {
    if (step == 4 && is_last_rank()) tensors.fill_values(0, 1);
    tensors.backward(1);
    optimizer.step();
  }
  tensors.backward(1);
  BOOST_TEST(refused(ErrorCode::drift, {"\"w\"", "rank " + std::to_string(size() - 1)},
                     [&] { optimizer.step(); }));
}

BOOST_AUTO_TEST_CASE(rules_and_groups_that_make_no_sense) {
  using enum ErrorCode;
  Replica model(world(),
                {parameter("w", f32, {3}), buffer("b", f32, {3}), table("t", f32, {3, 1}, 1)});
  const auto check = [&](ErrorCode code, const std::string& phrase,
                         const std::vector<Group>& groups) {
    BOOST_TEST(groups_are_refused(model, code, {phrase}, groups));
  };
  const Group lazy{SGD{}, {2}};
  check(invalid_argument, "lr", {{SGD{.lr = -1}}, lazy});
  check(invalid_argument, "lr", {{Adagrad{.lr = std::nan("")}}, lazy});
  check(invalid_argument, "momentum", {{SGD{.nesterov = true}}, lazy});
  check(invalid_argument, "beta2", {{Adam{.beta2 = 1}}, lazy});
  check(invalid_argument, "eps", {{AdamW{.eps = -1}}, lazy});
  check(invalid_argument, "weight_decay", {{Adam{.weight_decay = -1}}, lazy});
  check(invalid_argument, "\"w\"", {lazy});
  check(invalid_argument, "\"t\"", {{SGD{}, {0, 2}}, lazy});
  check(invalid_argument, "\"b\"", {{SGD{}, {0, 1}}, lazy});
  check(invalid_argument, "7", {{SGD{}, {0, 7}}, lazy});
  check(invalid_argument, "group", {{SGD{}}, {SGD{}}});
  check(unsupported, "\"t\"", {{SGD{.momentum = 0.9}}});
  check(unsupported, "\"t\"", {{AdamW{}}});
  BOOST_TEST(groups_are_refused(model, invalid_argument, {"clip"}, {{SGD{}}}, {.clip = -1}));

  Optimizer optimizer(model, SGD{});
  check(invalid_state, "optimizer", {{SGD{}}});
  CHECK_ERROR(optimizer.set_lr(1, 0.1), invalid_argument, "group");
  CHECK_ERROR(optimizer.set_lr(-0.1), invalid_argument, "-0.1");
}

BOOST_AUTO_TEST_CASE(ranks_that_set_up_different_optimizers_are_named) {
  if (size() == 1) return skip("needs 2 ranks");
  Replica model(world(), {parameter("a", f32, {3}), parameter("b", f32, {3})});
  const auto check = [&](const char* phrase, const std::vector<Group>& odd,
                         OptimizerOptions options) {
    const std::vector<Group> usual = {{Adam{}}, {SGD{}, {1}}};
    BOOST_TEST(groups_are_refused(
        model, ErrorCode::mismatch, {phrase, "rank " + std::to_string(size() - 1)},
        is_last_rank() ? odd : usual,
        is_last_rank() ? options : OptimizerOptions{.shard = Sharding::off}));
  };
  check("AdamW", {{AdamW{.weight_decay = 0}}, {SGD{}, {1}}}, {Sharding::off});
  check("lr", {{Adam{.lr = 0.5}}, {SGD{}, {1}}}, {Sharding::off});
  check("group", {{Adam{}}, {SGD{}, {0}}}, {Sharding::off});
  check("clip", {{Adam{}}, {SGD{}, {1}}}, {Sharding::off, 2});
  check("shard", {{Adam{}}, {SGD{}, {1}}}, {Sharding::on});
}

BOOST_AUTO_TEST_CASE(ranks_that_differ_in_a_rate_or_in_what_is_frozen_are_named) {
  if (size() == 1) return skip("needs 2 ranks");
  for (const std::string difference : {"lr 0.5", "frozen"}) {
    Team team = split_world(0);
    Replica model(team, {parameter("a", f32, {3}), parameter("b", f32, {3})});
    Optimizer optimizer(model, SGD{.lr = 1});
    if (is_last_rank()) difference == "frozen" ? model.freeze(0) : optimizer.set_lr(0.5);
    BOOST_TEST(
        refused(ErrorCode::mismatch, {difference, "rank " + std::to_string(size() - 1)}, [&] {
          Tensors(team, model).backward(1);
          optimizer.step();
          team.wait();
        }));
  }
}

BOOST_AUTO_TEST_CASE(a_model_may_have_nothing_to_update) {
  const std::vector<std::vector<Tensor>> models = {
      {},
      {buffer("b", f32, {2})},
      {parameter("empty", bf16, {0})},
      {parameter("frozen", f16, {2}).frozen()},
      {table("no rows", bf16, {0, 4}, 1), table("no columns", f32, {4, 0}, 1)}};
  for (const std::vector<Tensor>& list : models) {
    Replica model(world(), list, {.check_every = 1});
    Optimizer optimizer(model, Adam{}, {.shard = Sharding::on, .clip = 1});
    model.replicate();
    model.begin();
    model.add_loss(3);
    if (list.size() == 2) Tensors(world(), model).add_rows(1, {2}, {});
    optimizer.step();
    BOOST_TEST(model.loss() == 3);
    BOOST_TEST(model.gradient_norm() == 0);
  }
}

BOOST_AUTO_TEST_CASE(a_replica_may_change_its_optimizer_and_be_outlived_by_it) {
  auto model = std::make_unique<Replica>(world(), std::vector{parameter("w", f32, {50'000})});
  const Tensors tensors(world(), *model);
  std::optional<Optimizer> optimizer;
  for (const Sharding shard : {Sharding::on, Sharding::off, Sharding::on}) {
    optimizer.emplace(*model, SGD{.lr = 1, .momentum = 0.9}, OptimizerOptions{.shard = shard});
    tensors.backward(1);
    optimizer->step();
  }
  BOOST_TEST(all_are(tensors.values(0), -3, 1e-6));
  model.reset();
  optimizer->step();
  BOOST_TEST(optimizer->steps() == 2);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
