// The ways in and out of an optimizer's state: the values behind masters and averages, the caller's
// reads and writes, and checkpoints.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "optimizer/optimizer_state.hpp"

namespace lockstep::detail::inline optimizer {
namespace {

std::string describe_slot(const SavedArray& slot) {
  return fmt::format("the slot {} of \"{}\"", slot.slot, slot.name);
}

/// Whether a slot of the library's rules is one of which they take the root.
bool holds_squares(std::string_view slot) { return slot.ends_with("_sq") || slot == "sum"; }

}  // namespace

void OptimizerState::align_masters(MasterFlow flow) {
  model_.kernels().launch(AlignMasters{mastered_.data(), flow}, mastered_.size(), stream());
}

void OptimizerState::spread_masters() {
  align_masters(MasterFlow::to_values);
  if (custom_) custom_->return_all_values();
  if (distribution_) distribution_->allgather_all();
}

// Ranks whose values differed may have kept different masters, and would then drift apart.
void OptimizerState::broadcast(int root) {
  const std::vector<Range> masters = shard_.replicated_masters(root);
  if (masters.empty()) return;
  model_.team.collectives().run(
      "the broadcast of masters", model_.device().space(), stream(),
      [&](Stream on) { return model_.team.transport().broadcast(masters, on); });
}

// A checkpoint gives every rank the values that have no master.
void OptimizerState::restore_values() {
  const auto has_master = [&](TensorId id) {
    return is_16_bit_float(model_.storage[id].spec->type);
  };
  std::ranges::any_of(model_.storage.parameters(), has_master)
      ? spread_masters()
      : align_masters(MasterFlow::to_values);
}

void OptimizerState::substitute(TensorId id, SavedArray& array) const {
  if (is_16_bit_float(array.type)) shard_.describe(id, Shard::master, array);
}

void OptimizerState::require_trained_values(std::string_view call) const {
  if (!using_average()) return;
  fail(ErrorCode::invalid_state,
       "{} came while the replica held the average. Call use_average(false) first.", call);
}

void OptimizerState::use_average(bool use) {
  model_.team.collectives().enter(fmt::format("use_average(replica {}, {})", model_.number, use));
  if (!average_) {
    fail(ErrorCode::invalid_state, "the optimizer keeps no average. Make it with the option ema.");
  }
  if (use == average_->swapped()) return;
  replica_->announce(ReplicaEvent::access);
  late_reads_->fence();
  average_->swap();
  spread_masters();
  replica_->updated();
}

std::vector<SavedArray> OptimizerState::slots(TensorId id) const {
  const TensorSpec& spec = *model_.at(id).spec;
  std::vector<SavedArray> slots;
  if (!spec.trained()) return slots;
  const auto add = [&](std::string_view name, int array) {
    SavedArray& slot = slots.emplace_back(SavedArray{
        .group = "optimizer", .name = spec.name, .slot = std::string(name), .shape = spec.shape});
    shard_.describe(id, array, slot);
  };
  if (is_16_bit_float(spec.type)) add(master_slot, Shard::master);
  slots.push_back({.group = "optimizer",
                   .name = spec.name,
                   .slot = std::string(step_slot),
                   .type = i64,
                   .extents = {{0, 1, &states_.data()[id].step}}});
  for (int array = Shard::first_slot; const std::string& name : groups_.slots_of(id))
    add(name, array++);
  if (average_) add(average_slot, Shard::average);
  return slots;
}

std::vector<std::string> OptimizerState::slot_names(TensorId id) const {
  std::vector<std::string> names;
  for (const SavedArray& slot : slots(id)) names.push_back(slot.slot);
  return names;
}

void* OptimizerState::whole_slot(TensorId id, std::string_view name) {
  late_reads_->fence();
  if (average_ && name == average_slot) average_->follow();
  for (const SavedArray& slot : slots(id)) {
    if (slot.slot == name && slot.extents.size() == 1 &&
        slot.extents.front().count == element_count(slot.shape))
      return slot.extents.front().data;
  }
  return nullptr;
}

SavedArray OptimizerState::enter_slot_call(std::string_view call, TensorId id,
                                           const std::string& name, const CallersArray& given) {
  TeamState& team = model_.team;
  team.collectives().enter(fmt::format("{}(replica {})", call, model_.number));
  SavedArray slot;
  team.agreement().agree([&] {
    require_trained_values(call);
    const std::vector<SavedArray> all = slots(id);
    require(!all.empty(), "\"{}\" is not trained, so it has no slots", model_.name(id));
    const auto found = std::ranges::find(all, name, &SavedArray::slot);
    require(found != all.end(), "\"{}\" has no slot \"{}\". It has {}.", model_.name(id), name,
            fmt::join(slot_names(id), ", "));
    slot = *found;
    require_fit(given, slot, describe_slot(slot));
    if (given.data != nullptr) std::ignore = model_.device().space_of(given.data, "the array");
  });
  team.agreement().require_same(fmt::format("the arguments of {}", call), describe_slot(slot),
                                "Every rank must name the same slot.");
  late_reads_->fence();
  if (average_ && name == average_slot) average_->follow();
  return slot;
}

void OptimizerState::read_slot(TensorId id, const std::string& name, void* to, std::int64_t count,
                               DType type) {
  gather_whole(model_, enter_slot_call("read_slot", id, name, {to, count, type}), to);
}

void OptimizerState::write_slot(TensorId id, const std::string& name, const CallersArray& from) {
  const SavedArray slot = enter_slot_call("write_slot", id, name, from);
  const std::string what = describe_slot(slot);
  const bool may_be_negative = name != step_slot && (groups_.is_custom(id) || !holds_squares(name));
  check_everywhere(model_, {&from, 1}, what, [&](std::int64_t index, std::span<const double> one) {
    require(std::isfinite(one[0]) && (may_be_negative || one[0] >= 0),
            "{} cannot hold {}, as its element {} would", what, one[0], index);
  });
  if (name == master_slot) replica_->announce(ReplicaEvent::access);
  keep_part(model_, slot, from.data);
  if (name == average_slot) {
    states_.edit([](std::span<TensorState> states) {
      for (TensorState& state : states) state.run.averaging = 1;
    });
  } else if (name == master_slot) {
    spread_masters();
    replica_->updated();
  }
}

void OptimizerState::set_steps(std::int64_t steps) {
  TeamState& team = model_.team;
  team.collectives().enter(fmt::format("set_steps(replica {})", model_.number));
  team.agreement().require_same("the argument of set_steps", fmt::to_string(steps),
                                "Every rank must pass the same.");
  require(steps >= 0, "the number of steps must not be negative, but is {}", steps);
  states_.edit([&](std::span<TensorState> states) {
    for (TensorState& state : states) state.run.updates = steps;
  });
  replica_->judge().set_steps(steps);
  steps_ = steps;
}

std::vector<SavedArray> OptimizerState::arrays() {
  late_reads_->fence();  // A restore may follow.
  if (average_ && !average_->swapped()) average_->follow();
  std::vector<SavedArray> arrays = {required_array("schedule", "steps", &steps_)};
  RunProgress& run = states_.data()->run;
  arrays.push_back(optional_array("progress", "updates", &run.updates));
  arrays.back().if_missing = [this] { restored_without_progress_ = true; };
  arrays.push_back(optional_array("progress", "averaging", &run.averaging));
  tuning_.add_saved_arrays(arrays);
  plateau_.add_saved_arrays(arrays);
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    for (SavedArray& slot : slots(id)) {
      if (slot.slot == master_slot) continue;  // The replica saves it, in place of the values.
      if (slot.slot != step_slot) slot.late = &*late_reads_;
      if (slot.slot == average_slot) {
        slot.optional = true;
        slot.if_missing = [this] { restored_without_average_ = true; };
      }
      arrays.push_back(std::move(slot));
    }
  }
  return arrays;
}

void OptimizerState::check_before_save() { require_trained_values("a save of the optimizer"); }

void OptimizerState::restored() {
  tuning_.restored();
  if (average_) average_->restored();
  states_.edit([&](std::span<TensorState> states) {
    RunProgress run = states.front().run;
    // A file from before there were schedules has only the tensors' own counts.
    if (std::exchange(restored_without_progress_, false))
      run.updates = std::ranges::max(states, {}, &TensorState::step).step;
    if (std::exchange(restored_without_average_, false) || !average_) run.averaging = 0;
    for (TensorState& state : states) state.run = run;
  });
}

}  // namespace lockstep::detail::inline optimizer
