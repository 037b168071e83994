#include "optimizer/custom/custom_update.hpp"

#include <set>

namespace lockstep::detail::inline optimizer {

CustomUpdate::CustomUpdate(const Model& model, const Groups& groups, const Shard& shard,
                           const std::vector<int>& owners)
    : model_(model), groups_(groups), shard_(shard) {
  model.team.agreement().agree([&] {
    std::vector<PlacedBlock> summed;
    gradients_ = model.device().allocate(plan(owners, summed), "gradients");
    summed_ = {model.device(), summed, "bookkeeping"};
  });
  connect();
}

std::int64_t CustomUpdate::plan(const std::vector<int>& owners, std::vector<PlacedBlock>& summed) {
  const int rank = model_.team.rank();
  const auto extend = [](std::vector<Transfer>& list, const Transfer& next) {
    if (list.empty() || list.back().id != next.id || list.back().peer != next.peer ||
        list.back().first + list.back().count != next.first) {
      list.push_back(next);
    } else {
      list.back().count += next.count;
    }
  };
  std::int64_t end = 0;
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    const Stored& tensor = model_.storage[id];
    if (!groups_.is_custom(id) || tensor.count == 0) continue;
    const int owner = owners.empty() ? rank : owners[id];
    end = round_up(end, Arena::alignment);
    if (owner == rank) owned_.push_back({id, end});
    for (std::int64_t first = 0; first < tensor.count; first += block_elements) {
      const Block& block = model_.layout.block_at(id, first);
      const int summer = owners.empty() ? rank : block.owner;
      if (summer != rank && owner != rank) continue;
      if (summer == rank) summed.push_back({block, end});
      if (owner != rank) extend(for_others_, {id, owner, first, block.count, end});
      if (summer != rank) extend(from_others_, {id, summer, first, block.count, end});
      end += block.count * size_of(wide_type(tensor.spec->type));
    }
  }
  return end;
}

void CustomUpdate::connect() const {
  std::set<int> distinct;
  for (const Transfer& transfer : for_others_) distinct.insert(transfer.peer);
  for (const Transfer& transfer : from_others_) distinct.insert(transfer.peer);
  const std::vector<int> peers(distinct.begin(), distinct.end());
  model_.team.monitor().run(model_.team.transport().connect(peers, peers));
}

void CustomUpdate::take_gradients(const Reduced& reduced, DeviceVerdict verdict,
                                  const Tuning& tuning) const {
  const TakeGradients take{.blocks = summed_.data(),
                           .to = gradients_.get(),
                           .sums = reduced.sums,
                           .unscaled = reduced.state.unscaled,
                           .verdict = verdict.verdict,
                           .used = verdict.used,
                           .max_norm = &tuning.common_on_device()->max_norm};
  model_.kernels().launch(take, summed_.size(), model_.stream());
}

OwnedTensor CustomUpdate::show(const Owned& owned, const TensorState& state,
                               const Tuning& tuning) const {
  OwnedTensor tensor{.id = owned.id,
                     .type = wide_type(model_.storage[owned.id].spec->type),
                     .values = shard_.whole(owned.id, Shard::master),
                     .gradient = gradients_.get() + owned.offset,
                     .slots = {},
                     .step = state.step,
                     .lr = state.exact.step_size,
                     .weight_decay = tuning.rule(state.group).weight_decay};
  for (int slot = 0; slot < std::ssize(groups_.slots_of(owned.id)); ++slot)
    tensor.slots.push_back(shard_.whole(owned.id, Shard::first_slot + slot));
  return tensor;
}

void CustomUpdate::apply(std::span<const TensorState> states, const Tuning& tuning) const {
  const auto is_active = [&](TensorId id) { return states[id].active; };
  exchange(gradients_of(for_others_, is_active), gradients_of(from_others_, is_active));

  std::vector<std::vector<OwnedTensor>> by_group(groups_.rules.size());
  for (const Owned& owned : owned_) {
    const TensorState& state = states[owned.id];
    if (state.active) by_group[state.group].push_back(show(owned, state, tuning));
  }
  const Tracer::Span span(model_.team.tracer(), "custom rule");
  try {
    for (std::size_t group = 0; group < by_group.size(); ++group) {
      if (!by_group[group].empty()) groups_.custom[group].update(by_group[group]);
    }
  } catch (...) {
    // The other ranks cannot go on from a part of an update.
    if (model_.team.size() > 1) model_.team.monitor().give_up(current_error());
    throw;
  }
}

void CustomUpdate::publish(std::span<const TensorState> states, const Mirrors& mirrors) const {
  for (const Owned& owned : owned_) {
    if (!states[owned.id].active) continue;
    const Stored& tensor = model_.storage[owned.id];
    if (is_16_bit_float(tensor.spec->type)) {
      const Convert round{tensor.values, shard_.whole(owned.id, Shard::master), tensor.count,
                          tensor.spec->type, Convert::from_wide};
      model_.kernels().launch(round, jobs_for(tensor.count), model_.stream());
    }
    mirrors.write(tensor.values, tensor.spec->bytes());
  }
  if (mirrors.offsets.empty()) return_values([&](TensorId id) { return states[id].active; });
}

void CustomUpdate::return_all_values() const {
  return_values([](TensorId /*id*/) { return true; });
}

void CustomUpdate::return_values(const Wanted& wanted) const {
  exchange(values_of(from_others_, wanted), values_of(for_others_, wanted));
}

std::vector<Range> CustomUpdate::gradients_of(const std::vector<Transfer>& transfers,
                                              const Wanted& wanted) const {
  std::vector<Range> ranges;
  for (const auto& [id, peer, first, count, offset] : transfers) {
    const std::int64_t size = size_of(wide_type(model_.storage[id].spec->type));
    if (wanted(id)) ranges.push_back({gradients_.get() + offset, count * size, peer});
  }
  return ranges;
}

std::vector<Range> CustomUpdate::values_of(const std::vector<Transfer>& transfers,
                                           const Wanted& wanted) const {
  std::vector<Range> ranges;
  for (const auto& [id, peer, first, count, offset] : transfers) {
    const Stored& tensor = model_.storage[id];
    const std::int64_t size = size_of(tensor.spec->type);
    if (wanted(id)) ranges.push_back({advance(tensor.values, first * size), count * size, peer});
  }
  return ranges;
}

void CustomUpdate::exchange(Ranges sends, Ranges receives) const {
  if (sends.empty() && receives.empty()) return;
  TeamState& team = model_.team;
  team.streams().fork(model_.stream());
  team.monitor().run(
      team.transport().alltoall(sends, receives, team.streams().side(model_.stream())));
  team.streams().join(model_.stream());
}

}  // namespace lockstep::detail::inline optimizer
