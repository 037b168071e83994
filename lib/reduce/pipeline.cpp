#include "reduce/pipeline.hpp"

#include <numeric>

#include "base/clock.hpp"

namespace lockstep::detail::inline reduce {
namespace {

constexpr double seconds_between_nudges = 50e-6;

/// A rank that is alone sends nothing, and timing that on a GPU would cost more than it takes.
std::optional<Tracer::StreamSpan> communication_span(TeamState& team, const char* name,
                                                     Stream stream) {
  if (team.transport().kind() == TransportKind::none) return {};
  return std::optional<Tracer::StreamSpan>(std::in_place, team.tracer(), name, stream);
}

const char* span_name(ReduceMethod method) {
  constexpr std::array names = {"reduce: allreduce", "reduce: partitioned",
                                "reduce: shared_memory"};
  return names.at(static_cast<std::size_t>(method));
}

}  // namespace

Pipeline::Pipeline(const Model& model, SumMemory& sums, Accumulator& accumulator, Tables& tables)
    : model_(model),
      team_(model.team),
      sums_(sums),
      accumulator_(accumulator),
      tables_(tables),
      norms_(model, std::ssize(tables.all())),
      reducers_({model, accumulator, sums, norms_}),
      other_streams_(model.device()),
      order_(SumPlan::by_rank(team_.size(), team_.rank(), team_.settings().fan_in,
                              team_.topology().node_of_rank)),
      check_(team_.transport().queues() ? CallLog::Check::later : CallLog::Check::now),
      overlaps_(model.options.overlap && team_.transport().kind() != TransportKind::none &&
                method() != ReduceMethod::shared_memory),
      only_queues_(team_.transport().queues() && !model.options.reproducible) {
  team_.agreement().agree([&] {
    progress_.emplace(overlaps_ && !team_.transport().queues() &&
                      team_.monitor().mpi_is_multithreaded());
  });
  team_.steps().order.add(model.number);
}

Pipeline::~Pipeline() {
  if (launched_ && !team_.monitor().failed()) {
    team_.monitor().watchdog().fail(
        {ErrorCode::peer_failed,
         fmt::format("{} destroyed a replica in the middle of a step", team_.monitor().who())});
  }
  progress_.reset();
  close();
  team_.steps().order.remove(model_.number);
}

void Pipeline::close() {
  std::erase(team_.steps().open, static_cast<OpenStep*>(this));
  accumulator_.handed_over().forget();
  planned_ = launched_ = false;
  released_ = sent_ = counted_ = 0;
}

// With overlap, a rank may launch its first bucket from `ready` while another waits until `finish`.
// Both must log the same call, so it gets a name that is independent of the caller.
std::string Pipeline::overlapped_call() const { return "the reduction of " + model_.title(); }

bool Pipeline::release(std::int64_t buckets, const Contribution& own) {
  if (buckets == 0) return false;
  // With two steps open, only the order of their `finish` calls is the same on all ranks.
  if (!launched_ && (team_.steps().open.size() > 1 || !team_.steps().order.expects(model_.number)))
    return false;
  // Buckets must not go into a graph that has captured only the backward pass.
  if (buckets > released_ && !own.captured && model_.device().capturing(model_.stream()))
    return false;
  if (!launched_) {
    launched_ = true;
    progress_->start(launch(own, overlapped_call(), CallLog::Check::with_next));
  }
  released_ = buckets;
  // If no new bucket is complete, NCCL and the progress thread need no nudge, and MPI seldom does.
  const bool by_itself = only_queues_ || progress_->threaded();
  if (counted_ == buckets && (by_itself || now() < next_nudge_)) return false;
  next_nudge_ = now() + seconds_between_nudges;
  if (!by_itself && !team_.monitor().may_progress_mpi()) return false;
  for (; counted_ < buckets; ++counted_) {
    const Bucket& bucket = model_.layout.buckets()[counted_];
    if (!model_.all_frozen(bucket) && !reducers_.choose().defers(bucket))
      ++team_.counters().early_buckets;
  }
  return true;
}

// Planning takes time in proportion to the ranks, and most steps divide their grains as the last
// did.
std::optional<Error> Pipeline::plan_order(std::vector<Run> runs) {
  if (runs == runs_) return {};
  try {
    require_disjoint(runs, "grain", team_.monitor().hosts());
  } catch (const Error& error) {
    return error;
  }
  order_ =
      SumPlan::by_index(runs, team_.rank(), team_.settings().fan_in, team_.topology().node_of_rank);
  runs_ = std::move(runs);
  return {};
}

Task Pipeline::launch(const Contribution& own, std::string_view call, CallLog::Check when_queued) {
  team_.monitor().calls().record(call, only_queues_ ? when_queued : CallLog::Check::now);
  return reduce_buckets(own);
}

Task Pipeline::reduce_buckets(Contribution own) {
  CallLog& calls = team_.monitor().calls();
  if (!only_queues_) co_await until([&] { return calls.checked(); });
  if (model_.options.reproducible) {
    Pending runs = team_.monitor().comm().allgather(bytes_of<Run>({&own.grains, 1}));
    co_await runs;
    refusal_ = plan_order(runs.values<Run>());
  }
  planned_ = true;
  if (refusal_) {
    sent_ = std::ssize(model_.layout.buckets());
    co_return;
  }

  co_await reducers_.settle(own);
  Reducer& reducer = reducers_.choose();
  const ReducePlan settled = plan(own);
  co_await reducer.start(settled);
  const Stream side = team_.streams().side(model_.stream());
  bool has_deadline = false;
  for (const Bucket& bucket : model_.layout.buckets()) {
    co_await until([&] { return released_ > sent_; });
    if (!model_.all_frozen(bucket)) {
      team_.streams().fork(model_.stream());
      other_streams_.hold(side);
      const auto span = communication_span(team_, "bucket", side);
      reducer.load(bucket, own, side);
      co_await reducer.reduce(bucket, settled, side);
      sums_.keep(bucket, side);
      // If a peer is gone, a full GPU queue can block the host long before the step ends.
      if (!reducer.defers(bucket) && !std::exchange(has_deadline, true))
        team_.streams().start_deadline();
    }
    ++sent_;
  }
}

// A rank that made another call would never join the next bucket, so waiting for the buckets first
// would turn a mismatch into a timeout.
void Pipeline::compare_beside_buckets(std::string_view call, CallLog::Check check,
                                      const std::function<bool()>& advance) {
  Monitor& monitor = team_.monitor();
  monitor.wait([&] { return advance(), planned_.load(); });
  monitor.calls().record_beside_transport(call, check);
  monitor.wait([&] {
    const bool checked = monitor.calls().checked(CallLog::backlog_for(check));
    return advance() && checked;
  });
}

// The comparison cannot be left for later, even on NCCL: the caller's collective would pair with
// another rank's bucket.
void Pipeline::flush(std::string_view call) {
  const auto advance = [this] { return progress_->advance(), sent_ >= released_; };
  team_.monitor().calls().mark_mid_step();
  compare_beside_buckets(fmt::format("{} after {} buckets of replica {}{}", call, released_.load(),
                                     model_.number, CallLog::mid_step_mark),
                         CallLog::Check::now, advance);
}

void Pipeline::require_finishable(std::string_view call) const {
  team_.monitor().check_collective();
  for (const OpenStep* step : team_.steps().open) {
    if (step == this || !step->launched()) continue;
    fail(ErrorCode::invalid_state,
         "{} came while another replica of the team was already reducing, since it had been the "
         "next to finish before. Keep to one order, or turn that replica's overlap off.",
         call);
  }
  if (!model_.device().capturing(model_.stream())) return;
  if (!tables_.all().empty() || !team_.transport().queues()) {
    fail(ErrorCode::unsupported,
         "a step cannot be captured in a graph with tables or with the staged MPI transport, since "
         "both wait for the stream");
  }
}

Reduced Pipeline::finish(const Contribution& own, Goal goal, std::string_view call) {
  const Tracer::Span span(team_.tracer(), "finish");
  const double start = now();
  std::optional<Task> buckets = progress_->take();
  team_.steps().order.finished(model_.number);
  const std::shared_ptr<void> on_exit(nullptr, [this](void*) { close(); });
  try {
    const bool skips = can_skip_reduction(own, goal);
    if (!skips) finish_buckets(std::move(buckets), own, call);
    const Reduced reduced = skips ? skip_reduction(own, goal, call) : complete(own, goal);
    team_.counters().exposed_seconds += now() - start;
    return reduced;
  } catch (const Error&) {
    if (team_.monitor().failed()) throw;
    const Range statistics = sums_.ranges(model_.layout.statistics()).front();
    model_.device().zero(statistics.data, statistics.bytes, model_.stream());
    clear();
    throw;
  }
}

void Pipeline::finish_buckets(std::optional<Task> task, const Contribution& own,
                              std::string_view call) {
  if (!task) task = launch(own, overlaps_ ? overlapped_call() : std::string(call), check_);
  released_ = std::ssize(model_.layout.buckets());
  if (overlaps_) {
    compare_beside_buckets(call, check_, [&] { return task->poll(); });
  } else {
    Monitor& monitor = team_.monitor();
    monitor.wait(
        [&] { return task->poll() && monitor.calls().checked(CallLog::backlog_for(check_)); });
  }
  if (refusal_) throw *std::exchange(refusal_, {});
}

bool Pipeline::can_skip_reduction(const Contribution& own, Goal goal) const {
  const bool would_lose_precision =
      goal == Goal::gradients && expects_updates_ && model_.layout.staged().size() > 0;
  return team_.transport().kind() == TransportKind::none && accumulator_.is_all_in_gradients(own) &&
         !would_lose_precision;
}

Reduced Pipeline::skip_reduction(const Contribution& own, Goal goal, std::string_view call) {
  const Tracer::Span named(team_.tracer(), span_name(method()));
  team_.monitor().calls().record(call, check_);
  const Sums sums = accumulator_.in_gradients(own, model_.stream());
  model_.launch_on_blocks(norms_.kernel(0, sums, goal), model_.stream());
  return with_tables(unscales(goal) ? Sums{} : sums,
                     {.unscaled = unscales(goal), .others_cleared = true});
}

Reduced Pipeline::complete(const Contribution& own, Goal goal) {
  Reducer& reducer = reducers_.choose();
  const Tracer::Span named(team_.tracer(), span_name(reducer.method()));
  const ReducePlan settled = plan(own);
  if (goal == Goal::gradients && sums_.keeper() != any_owner) goal = Goal::shard_of_gradients;
  team_.streams().fork(model_.stream());
  {
    const Stream side = team_.streams().side(model_.stream());
    const auto span = communication_span(
        team_, reducer.method() == ReduceMethod::shared_memory ? "sum" : "norm", side);
    reducer.load(model_.layout.statistics(), own, side);
    team_.monitor().run(reducer.complete(goal, settled, side));
    if (unscales(goal)) expose(goal, side);
  }
  team_.streams().join(model_.stream());

  for (const Bucket& bucket : model_.layout.buckets()) {
    if (team_.transport().kind() == TransportKind::none || model_.all_frozen(bucket)) continue;
    ++team_.counters().buckets;
    team_.counters().reduced_bytes += reducer.bytes_sent(bucket);
  }
  return with_tables(sums_.results(), reducer.state_after(goal));
}

void Pipeline::expose(Goal goal, Stream stream) {
  if (const Sums results = sums_.results(); results.place != Sums::Place::gradients) {
    const ExposeSums kernel{model_.blocks.data(), results, model_.frozen.on_device(),
                            sums_.keeper()};
    model_.kernels().launch(kernel, model_.layout.staged().size(), stream);
  }
  if (!is_sharded(goal)) return;
  for (const Bucket& bucket : model_.layout.buckets()) {
    if (model_.all_frozen(bucket)) continue;
    const std::vector<Range> slices = model_.layout.slices(bucket, {Layout::Array::gradients});
    team_.monitor().run(team_.transport().allgather(slices, stream));
  }
}

Reduced Pipeline::with_tables(const Sums& sums, SumState state) {
  if (!tables_.all().empty()) {
    std::vector<int> ranks(team_.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    if (model_.options.reproducible && team_.size() > 1) ranks = ranks_in_index_order(runs_);
    tables_.reduce(ranks, state.unscaled, norms_.data() + model_.blocks.size());
  }
  return {norms_.data(), sums, state};
}

Reduced Pipeline::take_back(Reduced finished) {
  finished.state.others_cleared = false;
  if (finished.sums.place == Sums::Place::gradients) return finished;
  // An optimizer that was made in the meantime may have moved the sums. They are then zero, so all
  // is taken from the gradients.
  finished.sums = sums_.results();
  if (finished.sums.place == Sums::Place::gradients) return finished;
  model_.kernels().launch(TakeBackSums{model_.blocks.data(), finished.sums, sums_.keeper()},
                          model_.layout.staged().size(), model_.stream());
  return finished;
}

void Pipeline::clear() {
  model_.launch_on_blocks(ClearGradients{model_.blocks.data()}, model_.stream());
  tables_.clear();
}

}  // namespace lockstep::detail::inline reduce
