#include "optimizer/optimizer_state.hpp"

#include <fmt/format.h>

#include "base/hash.hpp"
#include "device/host/copy_past_cache.hpp"

namespace lockstep::detail {
namespace {

const Model& enter_construction(ReplicaState& replica) {
  const Model& model = replica.model();
  model.team.collectives().enter(fmt::format("making an Optimizer for replica {}", model.number));
  model.team.agreement().agree([&] {
    if (replica.masters() == nullptr) return;
    fail(ErrorCode::invalid_state,
         "the replica already has an optimizer. Give one optimizer several groups instead.");
  });
  return model;
}

Task all_arrive(SharedMemory& memory) { co_await memory.barrier(); }

}  // namespace

OptimizerState::OptimizerState(std::shared_ptr<ReplicaState> replica,
                               const std::vector<Group>& groups, const OptimizerOptions& options)
    : replica_(std::move(replica)),
      model_(enter_construction(*replica_)),
      groups_(model_, groups, options),
      max_norm_(options.clip),
      sharded_(options.shard == Sharding::automatic ? replica_->reducer().dense().in_shared_memory()
                                                    : options.shard == Sharding::on),
      shard_(model_, groups_, sharded_),
      saved_settings_(groups_.settings()) {
  std::vector<Member> members;
  members.reserve(model_.storage.size());
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    members.push_back({.group = groups_.group_of[id], .lazy = !model_.storage[id].spec->dense()});
  }
  for (const Hyperparameters& rule : groups_.rules) rates_.push_back(rule.lr);
  for (const Bucket& bucket : model_.layout.buckets()) {
    if (sharded_) value_slices_.push_back(model_.layout.value_slices(bucket));
  }
  model_.team.agreement().agree([&] {
    rules_ = {model_.device(), groups_.rules, "bookkeeping"};
    members_ = {model_.device(), members, "bookkeeping"};
    late_reads_.emplace(model_);
    follow_values(MasterFlow::from_values);
  });
  replica_->reducer().dense().set_sharded(sharded_);
  replica_->set_masters(this);
}

OptimizerState::~OptimizerState() {
  replica_->set_masters(nullptr);
  replica_->reducer().dense().set_sharded(false);
}

void OptimizerState::check_group(int group) const {
  require(group >= 0 && group < std::ssize(rates_), "there is no group {}: the optimizer has {}",
          group, rates_.size());
}

double OptimizerState::rate(int group) const {
  check_group(group);
  return rates_[group];
}

void OptimizerState::set_rate(std::optional<int> group, double lr) {
  check_rate(lr);
  if (group) {
    check_group(*group);
    rates_[*group] = lr;
  } else {
    std::ranges::fill(rates_, lr);
  }
  write_rules();
}

void OptimizerState::write_rules() {
  for (std::size_t group = 0; group < rates_.size(); ++group)
    groups_.rules[group].lr = rates_[group];
  model_.kernels().write(rules_.data(), groups_.rules.data(), rules_.bytes(), stream());
}

std::string OptimizerState::describe_call(std::string_view name) {
  constexpr std::size_t max_shown = 4;
  const std::string& replica = replica_->reducer().title();
  if (rates_.size() <= max_shown) {
    return fmt::format("{}({}, lr {})", name, replica, fmt::join(rates_, " and "));
  }
  return fmt::format("{}({}, lr hashed to {:x})", name, replica,
                     hash_text(bytes_of<double>(rates_)));
}

void OptimizerState::step() {
  const Tracer::Span span(model_.team.tracer(), "step");
  Step& step = replica_->step();
  const std::string call = describe_call("optimizer.step");
  if (step.phase() != Step::Phase::finished) {
    replica_->take_step([&] {
      step.finish(sharded_ ? Goal::shard : Goal::sums, call);
      update(replica_->reducer().dense().unscales_on_arrival());
    });
    return;
  }
  replica_->reducer().require_finishable(call);
  replica_->reducer().meet(call + " after finish");
  if (model_.has_staged_gradients)
    model_.launch_on_blocks(Withdraw{model_.blocks.data()}, stream());
  update(true);
}

void OptimizerState::update(bool unscaled) {
  TeamState& team = model_.team;
  Kernels& kernels = model_.kernels();
  Reducer& reducer = replica_->reducer();
  const bool hands_out =
      sharded_ && team.shared_memory() != nullptr && model_.storage.values_shared();
  late_reads_->fence();
  {
    const Tracer::StreamSpan span(team.tracer(), "update", stream());
    const Plan plan{.members = members_.data(),
                    .tensors = members_.size(),
                    .groups = rules_.data(),
                    .verdict = reducer.accounts().verdict(),
                    .used = reducer.accounts().used(),
                    .max_norm = max_norm_,
                    .unscaled = unscaled};
    kernels.launch(plan, jobs_for(plan.tensors, Plan::tensors_a_job), stream());
    if (hands_out) {
      update_and_hand_out(*team.shared_memory());
    } else {
      const DeviceArray<Piece>& blocks = shard_.device_blocks();
      kernels.launch(Update{blocks.data(), members_.data()}, blocks.size(), stream());
    }
    for (const TableSum& table : reducer.tables()) {
      const Rows rows = table.rows();
      UpdateRows update{shard_.table(table.id()), members_.data(), rows.indices, rows.count,
                        model_.storage[table.id()].spec->width()};
      update.table.sum = table.merged();
      kernels.launch(update, jobs_for(rows.count, rows_a_job), stream());
    }
    replica_->step().consumed();
  }
  if (hands_out) {
    team.monitor().run(all_arrive(*team.shared_memory()));
  } else if (sharded_) {
    share_values(false);
  }
  if (!model_.device().capturing(stream())) ++steps_;
  replica_->updated();
}

// Each block goes to the peers while it is still in this rank's cache. They are all inside the
// step.
void OptimizerState::update_and_hand_out(SharedMemory& memory) {
  constexpr std::int64_t last_level_cache = 32 * mib;
  const bool stays_in_cache = model_.storage.sums().bytes * memory.size() < last_level_cache;
  for (const Piece& block : shard_.blocks()) {
    model_.kernels().launch(Update{&block, members_.data()}, 1, nullptr);
    if (!members_.data()[block.tensor].active) continue;
    const std::int64_t bytes = block.count * size_of(block.type);
    for (int step = 1; step < memory.size(); ++step) {
      std::byte* const to = memory.peer((memory.rank() + step) % memory.size(), block.values);
      stays_in_cache ? void(std::memcpy(to, block.values, bytes))
                     : copy_past_cache(to, block.values, bytes);
    }
  }
}

void OptimizerState::share_values(bool frozen_too) {
  TeamState& team = model_.team;
  const Stream side = team.streams().side(stream());
  team.streams().fork(stream());
  {
    const Tracer::StreamSpan span(team.tracer(), "values", side);
    for (std::size_t index = 0; index < value_slices_.size(); ++index) {
      if (!frozen_too && model_.all_frozen(model_.layout.buckets()[index])) continue;
      team.monitor().run(team.transport().allgather(value_slices_[index], side));
    }
  }
  team.streams().join(stream());
}

void OptimizerState::replayed() {
  TeamState& team = model_.team;
  if (model_.device().capturing(stream())) {
    fail(ErrorCode::invalid_state, "replayed belongs after a graph's launch, not in its capture");
  }
  team.collectives().require_no_open_step("replayed");
  replica_->take_step([&] {
    replica_->reducer().meet(describe_call("optimizer.replayed"));
    // This puts the graph's collectives under the deadline, and ahead of any commit.
    team.streams().fork(stream());
    team.streams().join(stream());
    replica_->reducer().accounts().replayed();
    ++steps_;
  });
}

void OptimizerState::follow_values(MasterFlow flow) {
  const DeviceArray<Piece>& pieces = shard_.mastered();
  model_.kernels().launch(AlignMasters{pieces.data(), flow}, pieces.size(), stream());
}

void OptimizerState::restore_values() {
  follow_values(MasterFlow::to_values);
  const auto has_master = [&](TensorId id) {
    return is_16_bit_float(model_.storage[id].spec->type);
  };
  if (sharded_ && std::ranges::any_of(model_.storage.parameters(), has_master)) share_values(true);
}

void OptimizerState::substitute(TensorId id, SavedArray& array) const {
  if (is_16_bit_float(array.type)) shard_.describe(id, Shard::master, array);
}

std::vector<SavedArray> OptimizerState::arrays() {
  late_reads_->fence();  // A restore may follow.
  const auto groups = std::ssize(rates_);
  std::vector<SavedArray> arrays = {
      {.group = "schedule", .name = "steps", .type = i64, .extents = {{0, 1, &steps_}}},
      {.group = "schedule",
       .name = "lr",
       .type = f64,
       .shape = {groups},
       .extents = {{0, groups, rates_.data()}}}};
  constexpr std::int64_t columns = std::tuple_size_v<Groups::Settings>;
  arrays.push_back({.group = "hyperparameters",
                    .name = "groups",
                    .type = f64,
                    .shape = {groups, columns},
                    .extents = {{0, groups * columns, saved_settings_.data()}},
                    .optional = true,
                    .vet = [this](const void* saved) { groups_.warn_of_changes(saved); }});
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    const TensorSpec& spec = *model_.storage[id].spec;
    if (!spec.trained()) continue;
    arrays.push_back({.group = "optimizer",
                      .name = spec.name,
                      .slot = "step",
                      .type = i64,
                      .extents = {{0, 1, &members_.data()[id].step}}});
    int array = Shard::first_moment;
    for (const char* slot : moments_of(groups_.rule_of(id).method)) {
      arrays.push_back(
          {.group = "optimizer", .name = spec.name, .slot = slot, .shape = spec.shape});
      shard_.describe(id, static_cast<Shard::Array>(array++), arrays.back());
      arrays.back().late = &*late_reads_;
    }
  }
  return arrays;
}

void OptimizerState::restored() {
  std::ranges::copy(groups_.settings(), saved_settings_.begin());
  write_rules();
}

}  // namespace lockstep::detail
