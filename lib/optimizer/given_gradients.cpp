#include "optimizer/given_gradients.hpp"

namespace lockstep::detail::inline optimizer {

GivenGradients::GivenGradients(const Model& model, const Tables& tables, bool sharded)
    : model_(model),
      goal_(sharded ? Goal::shard : Goal::sums),
      norms_(model, std::ssize(tables.all())) {
  model.team.agreement().agree([&] {
    Device& device = model.device();
    addresses_ = {device, std::ssize(model.storage.parameters()), "bookkeeping"};
    flags_ = {device, std::int64_t{2} * model.storage.size(), "bookkeeping"};
    verdict_ = {device, 1, "bookkeeping"};
  });
}

void GivenGradients::publish(std::span<const GivenGradient> gradients) {
  const Storage& storage = model_.storage;
  // A tensor with no gradient gets an address too, since the update would otherwise clear its own.
  std::vector<void*> addresses;
  addresses.reserve(storage.parameters().size());
  for (const TensorId id : storage.parameters()) addresses.push_back(storage[id].gradient);
  std::vector<std::uint8_t> flags(flags_.size());
  std::fill(flags.begin() + storage.size(), flags.end(), 1);
  for (const GivenGradient& given : gradients) {
    if (model_.frozen[given.id]) continue;
    std::swap(flags[given.id], flags[storage.size() + given.id]);
    if (const int place = storage[given.id].parameter; place >= 0) addresses[place] = given.values;
  }

  Launcher& kernels = model_.kernels();
  if (addresses != host_addresses_) {
    kernels.write(static_cast<void*>(addresses_.data()), static_cast<const void*>(addresses.data()),
                  addresses_.bytes(), model_.stream());
    host_addresses_ = std::move(addresses);
  }
  if (flags != host_flags_) {
    kernels.write(flags_.data(), flags.data(), flags_.bytes(), model_.stream());
    host_flags_ = std::move(flags);
  }
}

void GivenGradients::take_norms_of_blocks() {
  BlockNorms kernel = norms_.kernel(0, reduced().sums, goal_);
  kernel.frozen = flags_.data() + model_.storage.size();
  model_.launch_on_blocks(kernel, model_.stream());
  if (!is_sharded(goal_)) return;
  // Only a block's owner has a term that is not zero, so the sums are exact.
  TeamState& team = model_.team;
  const Stream side = team.streams().side(model_.stream());
  team.streams().fork(model_.stream());
  team.monitor().run(norms_.allreduce(side));
  team.streams().join(model_.stream());
}

void GivenGradients::take_norm_of_rows(const GivenGradient& table, double* square) {
  const TensorSpec& spec = *model_.storage[table.id].spec;
  const std::int64_t count = table.row_count * spec.width();
  const std::int64_t jobs = jobs_for(count);
  if (jobs > row_squares_.size()) row_squares_ = {model_.device(), 2 * jobs, "bookkeeping"};
  const RowNorms norms{table.values,     count, wide_type(spec.type), row_squares_.data(),
                       model_.scaling(), false};
  model_.kernels().launch(norms, jobs, model_.stream());
  model_.kernels().launch(Total{square, row_squares_.data(), jobs}, 1, model_.stream());
}

DeviceVerdict GivenGradients::judge(std::span<const GivenGradient> gradients) {
  publish(gradients);
  take_norms_of_blocks();
  std::int64_t count = model_.blocks.size();
  for (const GivenGradient& given : gradients) {
    if (!model_.storage[given.id].spec->dense() && !model_.frozen[given.id])
      take_norm_of_rows(given, norms_.data() + count++);
  }
  model_.kernels().launch(JudgeGiven{norms_.data(), count, verdict_.data()}, 1, model_.stream());
  return {verdict_.data(), flags_.data()};
}

}  // namespace lockstep::detail::inline optimizer
