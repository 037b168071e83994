#include "optimizer/optimizer_state.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/hash.hpp"

namespace lockstep::detail::inline optimizer {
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

/// Returns whether the optimizer is sharded. This comes before its state is allocated, since
/// sharding frees some of the reduction's memory.
bool arrange_reduction(Pipeline& pipeline, Sharding wanted) {
  Reducers& reducers = pipeline.reducers();
  reducers.set_sharded(wanted == Sharding::automatic ? reducers.favour_sharding()
                                                     : wanted == Sharding::on);
  pipeline.expect_updates();
  return reducers.sharded();
}

}  // namespace

OptimizerState::OptimizerState(std::shared_ptr<ReplicaState> replica,
                               const std::vector<Group>& groups, const OptimizerOptions& options)
    : replica_(std::move(replica)),
      model_(enter_construction(*replica_)),
      groups_(model_, groups, options),
      max_norm_(options.clip),
      sharded_(arrange_reduction(replica_->pipeline(), options.shard)),
      shard_(model_, groups_, sharded_),
      saved_settings_(groups_.settings()) {
  std::vector<TensorState> states;
  states.reserve(model_.storage.size());
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    states.push_back({.group = groups_.group_of[id], .lazy = !model_.storage[id].spec->dense()});
  }
  for (const Hyperparameters& rule : groups_.rules) rates_.push_back(rule.lr);
  if (sharded_) distribution_.emplace(model_);
  model_.team.agreement().agree([&] {
    rules_ = {model_.device(), groups_.rules, "bookkeeping"};
    states_ = {model_.device(), states, "bookkeeping"};
    late_reads_.emplace(model_);
    align_masters(MasterFlow::from_values);
  });
  replica_->set_masters(this);
}

OptimizerState::~OptimizerState() { replica_->set_masters(nullptr); }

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
  if (group) check_group(*group);
  const int count = group ? 1 : static_cast<int>(rates_.size());
  std::fill_n(rates_.begin() + group.value_or(0), count, lr);
  write_rates(group.value_or(0), count);
}

void OptimizerState::write_rates(int first, int count) {
  for (int group = first; group < first + count; ++group) groups_.rules[group].lr = rates_[group];
  model_.kernels().write(rules_.data() + first, &groups_.rules[first],
                         count * std::int64_t{sizeof(Hyperparameters)}, stream());
}

std::string OptimizerState::describe_call(std::string_view name) const {
  constexpr std::size_t max_shown = 4;
  if (rates_.size() <= max_shown) {
    return fmt::format("{}({}, lr {})", name, model_.title(), fmt::join(rates_, " and "));
  }
  return fmt::format("{}({}, lr hashed to {:x})", name, model_.title(),
                     hash_text(bytes_of<double>(rates_)));
}

// A whole step. Each stage hands the next a plain value, and none calls back.
void OptimizerState::step() {
  const Tracer::Span span(model_.team.tracer(), "step");
  const std::string call = describe_call("optimizer.step");
  if (replica_->finished()) return step_after_finish(call);
  replica_->start_step(call);

  const Contribution own = replica_->grains().accumulate();
  const Reduced reduced =
      replica_->pipeline().finish(own, sharded_ ? Goal::shard : Goal::sums, call);
  const DeviceVerdict verdict = replica_->judge().decide(reduced);
  update(reduced, verdict);
  distribute();

  replica_->end_step();
}

// `Replica::finish` has run the first three stages, and has counted the step.
void OptimizerState::step_after_finish(const std::string& call) {
  const Reduced reduced = replica_->take_back(call + " after finish");
  update(reduced, replica_->judge().latest());
  distribute();
}

void OptimizerState::update(const Reduced& reduced, DeviceVerdict verdict) {
  late_reads_->fence();
  const Tracer::StreamSpan span(model_.team.tracer(), "update", stream());
  const PrepareUpdate prepare{.states = states_.data(),
                              .tensors = states_.size(),
                              .groups = rules_.data(),
                              .verdict = verdict.verdict,
                              .used = verdict.used,
                              .max_norm = max_norm_,
                              .unscaled = reduced.state.unscaled};
  model_.kernels().launch(prepare, jobs_for(prepare.tensors, PrepareUpdate::tensors_a_job),
                          stream());
  for (const Shard::Run& run : shard_.runs()) update_blocks(run, reduced.sums);
  if (sharded_ && !reduced.state.others_cleared) {
    model_.launch_on_blocks(ClearGradients{model_.blocks.data(), reduced.sums, model_.team.rank()},
                            stream());
  }
  for (const TableSum& table : reduced.tables->all()) {
    const Rows rows = table.rows();
    const UpdateRows update{shard_.table(table.id()),
                            table.merged(),
                            states_.data(),
                            rows.indices,
                            rows.count,
                            model_.storage[table.id()].spec->width()};
    model_.kernels().launch(update, jobs_for(rows.count, rows_a_job), stream());
  }
  reduced.tables->clear();
}

void OptimizerState::update_blocks(const Shard::Run& run, const Sums& sums) {
  const auto blocks = std::span(shard_.blocks()).subspan(run.blocks.first, run.blocks.size());
  const auto& [head, head_block] = blocks.front();
  const DType sum_type = sums.is_wide(head_block) ? wide_type(head.type) : head_block.type;
  const auto launch = [&, type = head.type](const DensePiece* first, std::int64_t count) {
    with_update(run.rule, type, sum_type, [&]<class K>() {
      model_.kernels().launch(K{first, states_.data(), sums}, count, stream());
    });
  };
  if (!distribution_ || distribution_->mirrors().offsets.empty())
    return launch(shard_.device_blocks().data() + run.blocks.first, run.blocks.size());

  model_.kernels().for_jobs(
      std::ssize(blocks), blocks_a_chunk, [&](std::int64_t first, std::int64_t end) {
        for (const DensePiece& block : blocks.subspan(first, end - first)) {
          launch(&block, 1);
          const Piece& piece = block.piece;
          if (!states_.data()[piece.tensor].active) continue;
          distribution_->mirrors().write(piece.values, piece.count * size_of(piece.type));
        }
      });
}

void OptimizerState::distribute() {
  if (distribution_) distribution_->distribute();
  if (!model_.device().capturing(stream())) ++steps_;
  replica_->updated();
}

void OptimizerState::replayed() {
  if (model_.device().capturing(stream())) {
    fail(ErrorCode::invalid_state, "replayed belongs after a graph's launch, not in its capture");
  }
  model_.team.collectives().require_no_open_step("replayed");
  replica_->count_replay(describe_call("optimizer.replayed"));
  ++steps_;
  replica_->end_step();
}

void OptimizerState::align_masters(MasterFlow flow) {
  const DeviceArray<Piece>& pieces = shard_.mastered();
  model_.kernels().launch(AlignMasters{pieces.data(), flow}, pieces.size(), stream());
}

// Ranks whose values differed may have kept different masters, and would then drift apart.
void OptimizerState::broadcast(int root) {
  const std::vector<Range> masters = shard_.replicated_masters(root);
  if (masters.empty()) return;
  model_.team.collectives().run(
      "the broadcast of masters", model_.device().space(), stream(),
      [&](Stream on) { return model_.team.transport().broadcast(masters, on); });
}

void OptimizerState::restore_values() {
  align_masters(MasterFlow::to_values);
  const auto has_master = [&](TensorId id) {
    return is_16_bit_float(model_.storage[id].spec->type);
  };
  if (distribution_ && std::ranges::any_of(model_.storage.parameters(), has_master)) {
    distribution_->allgather_all();
  }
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
                      .extents = {{0, 1, &states_.data()[id].step}}});
    int array = Shard::first_slot;
    for (const char* slot : AllRules::slots(groups_.rule_of(id))) {
      arrays.push_back(
          {.group = "optimizer", .name = spec.name, .slot = slot, .shape = spec.shape});
      shard_.describe(id, array++, arrays.back());
      arrays.back().late = &*late_reads_;
    }
  }
  return arrays;
}

void OptimizerState::restored() {
  std::ranges::copy(groups_.settings(), saved_settings_.begin());
  write_rates(0, static_cast<int>(rates_.size()));
}

}  // namespace lockstep::detail::inline optimizer
