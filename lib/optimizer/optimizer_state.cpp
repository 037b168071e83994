#include "optimizer/optimizer_state.hpp"

#include <fmt/format.h>

#include "base/access.hpp"
#include "base/floating_point.hpp"
#include "base/hash.hpp"
#include "optimizer/attachment.hpp"
#include "optimizer/custom/owners.hpp"

namespace lockstep::detail::inline optimizer {
namespace {

/// Returns whether the optimizer is sharded. This comes before its state is allocated, since
/// sharding frees some of the reduction's memory.
bool arrange_reduction(const Model& model, Pipeline& pipeline, const Groups& groups,
                       Sharding wanted) {
  Reducers& reducers = pipeline.reducers();
  const bool is_faster =
      reducers.favour_sharding() || (groups.any_custom() && model.team.size() > 1);
  reducers.set_sharded(wanted == Sharding::automatic ? is_faster : wanted == Sharding::on);
  pipeline.expect_updates();
  return reducers.sharded();
}

/// Takes about a block's worth of pieces from the front of `rest`. Small tensors then share a
/// launch, and their new values are still in cache when they are copied to the peers.
std::span<const DensePiece> take_batch(std::span<const DensePiece>& rest) {
  constexpr std::size_t most = 64;
  std::size_t size = 0;
  for (std::int64_t elements = 0; size < std::min(most, rest.size()) && elements < block_elements;)
    elements += rest[size++].piece.count;
  return std::exchange(rest, rest.subspan(size)).first(size);
}

}  // namespace

OptimizerState::OptimizerState(std::shared_ptr<ReplicaState> replica,
                               const std::vector<Group>& groups, const OptimizerOptions& options)
    : replica_(std::move(replica)),
      model_(enter_construction(*replica_, "making an Optimizer")),
      groups_(model_, groups, options),
      decay_(options.ema),
      sharded_(arrange_reduction(model_, replica_->pipeline(), groups_, options.shard)),
      owners_(sharded_ ? deal_out_tensors(model_, groups_) : std::vector<int>()),
      shard_(model_, groups_, owners_, decay_ > 0),
      tuning_(model_, groups_, options),
      states_(model_, groups_) {
  if (sharded_) distribution_.emplace(model_);
  if (groups_.any_custom()) custom_.emplace(model_, groups_, shard_, owners_);
  model_.team.agreement().agree([&] {
    const auto has_master = [&](TensorId id) {
      return is_16_bit_float(model_.storage[id].spec->type);
    };
    mastered_ = {model_.device(), shard_.pieces(has_master), "bookkeeping"};
    if (decay_ > 0) average_.emplace(model_, groups_, shard_, states_.data());
    late_reads_.emplace(model_);
    align_masters(MasterFlow::from_values);
  });
  replica_->set_masters(this);
  replica_->judge().set_norm_limit(options.skip_above);
}

OptimizerState::~OptimizerState() {
  replica_->set_masters(nullptr);
  replica_->judge().set_norm_limit(0);
}

std::string OptimizerState::describe_call(std::string_view name) const {
  return fmt::format("{}({}, {})", name, model_.title(), tuning_.describe());
}

void OptimizerState::require_steppable() const {
  require_trained_values("optimizer.step");
  if (custom_ && model_.device().capturing(stream())) {
    fail(ErrorCode::unsupported,
         "a step with a custom rule cannot be captured in a graph, since it waits for the stream");
  }
}

// A whole step. Each stage hands the next a plain value, and none calls back.
void OptimizerState::step() {
  const Tracer::Span span(model_.team.tracer(), "step");
  const std::string call = describe_call("optimizer.step");
  require_steppable();
  if (replica_->finished()) return step_after_verdict(call);
  replica_->start_step(call);

  const Contribution own = replica_->grains().accumulate();
  const Reduced reduced =
      replica_->pipeline().finish(own, sharded_ ? Goal::shard : Goal::sums, call);
  const DeviceVerdict verdict = replica_->judge().decide(reduced);
  update(reduced, verdict);
  distribute();

  replica_->end_step();
}

// `Replica::finish` or `assess` has run the first three stages, and has counted the step.
void OptimizerState::step_after_verdict(const std::string& call) {
  const Reduced reduced = replica_->take_reduced(call);
  update(reduced, replica_->judge().latest());
  distribute();
}

void OptimizerState::step_with(std::span<const GivenGradient> gradients) {
  const Tracer::Span span(model_.team.tracer(), "step");
  require_steppable();
  if (model_.device().capturing(stream()))
    fail(ErrorCode::unsupported, "a step from PyTorch's gradients cannot be captured in a graph");
  std::vector<TensorId> ids;
  std::vector<GivenGradient> tables;
  for (const GivenGradient& gradient : gradients) {
    ids.push_back(gradient.id);
    if (!model_.at(gradient.id).spec->dense()) tables.push_back(gradient);
  }
  const std::string call =
      fmt::format("{} on {} gradients (set {:08x})", describe_call("optimizer.step"), ids.size(),
                  hash_text(bytes_of<TensorId>(ids)) >> 32);
  replica_->grains().require_between_steps("optimizer.step");
  replica_->announce(ReplicaEvent::access);
  replica_->pipeline().compare(call);
  if (!given_) given_.emplace(model_, replica_->tables(), sharded_);
  apply(given_->reduced(), tables, given_->judge(gradients));
  distribute();
}

void OptimizerState::skip() {
  replica_->discard(describe_call("optimizer.skip"));
  count_step();
}

void OptimizerState::update(const Reduced& reduced, DeviceVerdict verdict) {
  std::vector<GivenGradient> tables;
  for (const TableSum& table : replica_->tables().all())
    tables.push_back({table.id(), table.merged(), table.rows().indices, table.rows().count});
  replica_->tables().clear();
  apply(reduced, tables, verdict);
}

void OptimizerState::apply(const Reduced& reduced, std::span<const GivenGradient> tables,
                           DeviceVerdict verdict) {
  late_reads_->fence();
  const Tracer::StreamSpan span(model_.team.tracer(), "update", stream());
  const PrepareUpdate prepare{.states = states_.data(),
                              .state_count = states_.size(),
                              .tensors = model_.storage.size(),
                              .groups = tuning_.rules_on_device(),
                              .common = tuning_.common_on_device(),
                              .verdict = verdict.verdict,
                              .used = verdict.used,
                              .blend = average_ ? add_by_default(1, -decay_) : 0,
                              .unscaled = reduced.state.unscaled};
  model_.kernels().launch(prepare, jobs_for(prepare.state_count, PrepareUpdate::tensors_a_job),
                          stream());
  for (const Shard::Run& run : shard_.runs()) update_blocks(run, reduced.sums);
  if (sharded_) clear_others_gradients(model_, reduced);
  if (average_) average_->before_update();
  for (const GivenGradient& table : tables) update_table(table);
  update_custom(reduced, verdict);
  if (average_) average_->after_update();
}

void OptimizerState::update_blocks(const Shard::Run& run, const Sums& sums) {
  const auto blocks = std::span(shard_.blocks()).subspan(run.blocks.first, run.blocks.size());
  const auto& [head, head_block] = blocks.front();
  const DType sum_type = sums.is_wide(head_block) ? wide_type(head.type) : head_block.type;
  const auto launch = [&, type = head.type](const DensePiece* first, std::int64_t count) {
    with_update(run.rule, type, sum_type, [&]<class K>() {
      model_.kernels().launch(K{first, states_.data(), sums, average_.has_value()}, count,
                              stream());
    });
  };
  if (!distribution_ || distribution_->mirrors().offsets.empty())
    return launch(shard_.device_blocks().data() + run.blocks.first, run.blocks.size());

  model_.kernels().for_jobs(
      std::ssize(blocks), blocks_a_chunk, [&](std::int64_t first, std::int64_t end) {
        for (auto rest = blocks.subspan(first, end - first); !rest.empty();) {
          const auto batch = take_batch(rest);
          launch(batch.data(), std::ssize(batch));
          for (const auto& [piece, block] : batch) {
            if (states_.data()[piece.tensor].active)
              distribution_->mirrors().write(piece.values, piece.count * size_of(piece.type));
          }
        }
      });
}

void OptimizerState::update_table(const GivenGradient& gradient) {
  const UpdateRows update{shard_.table(gradient.id),
                          gradient.values,
                          states_.data(),
                          gradient.rows,
                          gradient.row_count,
                          model_.storage[gradient.id].spec->width()};
  model_.kernels().launch(update, jobs_for(gradient.row_count, rows_a_job), stream());
}

void OptimizerState::update_custom(const Reduced& reduced, DeviceVerdict verdict) {
  if (!custom_) return;
  custom_->take_gradients(reduced, verdict, tuning_);
  const std::span<const TensorState> fetched = states_.fetch();
  // The caller's rule may ask for something that fetches them again.
  const std::vector<TensorState> states(fetched.begin(), fetched.end());
  custom_->apply(states, tuning_);
  custom_->publish(states, distribution_ ? distribution_->mirrors() : Mirrors());
}

void OptimizerState::distribute() {
  if (distribution_) distribution_->distribute();
  count_step();
}

void OptimizerState::count_step() {
  if (!model_.device().capturing(stream())) ++steps_;
  replica_->updated();
}

void OptimizerState::replayed() {
  if (model_.device().capturing(stream())) {
    fail(ErrorCode::invalid_state, "replayed belongs after a graph's launch, not in its capture");
  }
  model_.team.collectives().require_no_open_step("replayed");
  if (using_average()) {
    // The graph has trained the average already.
    const Error error(ErrorCode::invalid_state,
                      "a graph took a step while the replica held the average. Call "
                      "use_average(false) before the launch.");
    model_.team.monitor().give_up(error);
    throw Error(error);
  }
  replica_->count_replay(describe_call("optimizer.replayed"));
  ++steps_;
  replica_->end_step();
}

double OptimizerState::scheduled_rate(int group) {
  const double lr = tuning_.rule(group).lr;
  const std::int64_t done = updates();
  const DefaultArithmetic scope;
  return tuning_.schedule().rate(lr, done);
}

bool OptimizerState::reduce_on_plateau(double score, Sized<PlateauOptions> given) {
  model_.team.collectives().enter(fmt::format("reduce_on_plateau(replica {})", model_.number));
  Agreement& agreement = model_.team.agreement();
  PlateauOptions options;
  agreement.agree([&] { Plateau::check(options = unpack(given)); });
  agreement.require_same(
      "the arguments of reduce_on_plateau",
      fmt::format("score {}, factor {}, patience {}, threshold {}, cooldown {}, min_lr {}", score,
                  options.factor, options.patience, options.threshold, options.cooldown,
                  options.min_lr),
      "Every rank must pass the same, so sum the score over the ranks first.");
  return plateau_.reached(score, options) && tuning_.reduce_rates(options.factor, options.min_lr);
}

}  // namespace lockstep::detail::inline optimizer
