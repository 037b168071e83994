#include "replica/reducer.hpp"

#include <numeric>

#include "base/clock.hpp"
#include "base/hash.hpp"

namespace lockstep::detail {
namespace {

constexpr double seconds_between_nudges = 50e-6;

std::vector<TensorId> tables_of(const Model& model) {
  std::vector<TensorId> ids;
  for (TensorId id = 0; id < model.storage.size(); ++id) {
    if (model.storage[id].spec->kind == TensorKind::table) ids.push_back(id);
  }
  return ids;
}

/// If a peer is gone, the host can block long before the step's end starts a deadline: while NCCL
/// makes a new connection, or once the GPU's queue is full behind the step's first bucket.
void queue_under_deadline(TeamState& team, Task& bucket, const std::string& call, bool is_first,
                          Stream side) {
  Watchdog& watchdog = team.monitor().watchdog();
  watchdog.guard(call, [&] { bucket.poll(); });
  if (is_first && !team.device().capturing(side)) {
    watchdog.mark(side, team.monitor().calls().latest(), call);
  }
}

/// A rank that is alone sends nothing, and timing that on a GPU would cost more than it takes.
std::optional<Tracer::StreamSpan> communication_span(TeamState& team, const char* name,
                                                     Stream stream) {
  if (team.transport().kind() == TransportKind::none) return {};
  return std::optional<Tracer::StreamSpan>(std::in_place, team.tracer(), name, stream);
}

}  // namespace

Reducer::Reducer(const Model& model)
    : model_(model),
      team_(model.team),
      accounts_(model, tables_of(model)),
      dense_(model, accounts_),
      other_streams_(model.device()),
      overlaps_(model.options.overlap && team_.transport().kind() != TransportKind::none &&
                !dense_.in_shared_memory()),
      only_queues_(team_.transport().queues() && !model.options.reproducible),
      progress_(overlaps_ && !team_.transport().queues() &&
                team_.monitor().mpi_is_multithreaded()) {
  for (const TensorId id : tables_of(model)) tables_.emplace_back(model, id);
  team_.steps().order.enrol(model.number);
}

Reducer::~Reducer() {
  if (open_step_.started && !team_.monitor().failed()) {
    team_.monitor().watchdog().fail(
        {ErrorCode::peer_failed,
         fmt::format("{} destroyed a replica in the middle of a step", team_.monitor().who())});
  }
  close();
  team_.steps().order.withdraw(model_.number);
}

const std::string& Reducer::title() {
  if (!title_.empty()) return title_;
  title_ = fmt::format("replica {}", model_.number);
  if (const auto count = std::ranges::count(model_.frozen, true); count > 0) {
    const std::string flags(model_.frozen.begin(), model_.frozen.end());
    title_ += fmt::format(" with {} frozen tensors (set {:08x})", count, hash_text(flags) >> 32);
  }
  return title_;
}

void Reducer::open() { team_.steps().open.push_back(&open_step_); }

void Reducer::close() {
  std::erase(team_.steps().open, &open_step_);
  open_step_.started = false;
  released_ = counted_ = 0;
}

bool Reducer::release(std::int64_t buckets, Run grains, double weight) {
  if (buckets == 0) return false;
  if (!open_step_.started) {
    // With two steps open, only the order of their `finish` calls is the same on all ranks.
    if (team_.steps().open.size() > 1 || !team_.steps().order.expects(model_.number)) return false;
    grains_ = grains;
    weight_ = weight;
    open_step_.started = true;
    progress_.start(reduce_buckets(fmt::format("the reduction of {}", title())));
  }
  released_ = buckets;
  // Between buckets, a transport that only queues has nothing to advance, and MPI little so soon.
  if (counted_ == buckets && (only_queues_ || progress_.threaded() || now() < next_nudge_))
    return false;
  next_nudge_ = now() + seconds_between_nudges;
  if (!only_queues_ && !progress_.threaded() && !team_.monitor().may_progress_mpi()) return false;
  for (; counted_ < buckets; ++counted_) {
    const Bucket& bucket = model_.layout.buckets()[counted_];
    if (!model_.all_frozen(bucket) && !dense_.waits_for_ledger(bucket))
      ++team_.counters().early_buckets;
  }
  return true;
}

// Planning takes time in proportion to the ranks, and most steps are dealt out like the last.
std::optional<Error> Reducer::plan_for(std::vector<Run> runs) {
  if (runs == runs_) return {};
  try {
    require_disjoint(runs, "grain", team_.monitor().hosts());
  } catch (const Error& error) {
    return error;
  }
  dense_.plan(runs);
  runs_ = std::move(runs);
  return {};
}

Task Reducer::reduce_buckets(std::string first_call) {
  CallLog& calls = team_.monitor().calls();
  calls.record(first_call);
  if (!only_queues_) co_await until([&] { return calls.checked(); });
  co_await dense_.start(grains_, weight_);
  if (model_.options.reproducible) {
    Pending runs = team_.monitor().comm().allgather(bytes_of<Run>({&grains_, 1}));
    co_await runs;
    refusal_ = plan_for(runs.values<Run>());
    if (refusal_) co_return;
  }

  const Stream side = team_.streams().side(model_.stream());
  bool is_first = true;
  std::int64_t index = 0;
  for (const Bucket& bucket : model_.layout.buckets()) {
    co_await until([&] { return released_ > index; });
    ++index;
    if (model_.all_frozen(bucket)) continue;
    team_.streams().fork(model_.stream());
    other_streams_.hold(side);
    const auto span = communication_span(team_, "bucket", side);
    Task reduction = dense_.reduce(bucket, grains_, weight_, side);
    if (team_.transport().kind() == TransportKind::nccl && !dense_.waits_for_ledger(bucket)) {
      queue_under_deadline(team_, reduction, first_call, std::exchange(is_first, false), side);
    }
    co_await reduction;
  }
}

void Reducer::require_finishable(std::string_view call) const {
  team_.monitor().check_collective();
  for (const OpenStep* step : team_.steps().open) {
    if (step == &open_step_ || !step->launched()) continue;
    fail(ErrorCode::invalid_state,
         "{} came while another replica of the team was already reducing, since it had been the "
         "next to finish before. Keep to one order, or turn that replica's overlap off.",
         call);
  }
  if (!model_.device().capturing(model_.stream())) return;
  if (!tables_.empty() || !team_.transport().queues()) {
    fail(ErrorCode::unsupported,
         "a step cannot be captured in a graph with tables or with the staged MPI transport, since "
         "both wait for the stream");
  }
}

void Reducer::meet(std::string_view call) {
  team_.collectives().meet(call, team_.transport().queues() ? CallLog::max_unchecked : 0);
}

void Reducer::finish(Goal goal, std::string_view call, Run grains, double weight) {
  Monitor& monitor = team_.monitor();
  const Stream stream = model_.stream();
  std::optional<Task> buckets = progress_.take();
  team_.steps().order.finished(model_.number);
  accounts_.restate_frozen();
  const std::shared_ptr<void> on_exit(nullptr, [this](void*) { close(); });
  if (!buckets) {
    grains_ = grains;
    weight_ = weight;
    // Where some ranks may have started without the others, the start is a call of its own.
    buckets =
        reduce_buckets(overlaps_ ? fmt::format("the reduction of {}", title()) : std::string(call));
  }
  released_ = std::ssize(model_.layout.buckets());
  monitor.run(std::move(*buckets));
  if (overlaps_) {
    meet(call);
  } else {
    monitor.wait([&] { return monitor.calls().checked(CallLog::max_unchecked); });
  }
  if (refusal_) throw *std::exchange(refusal_, {});

  team_.streams().fork(stream);
  {
    const Stream side = team_.streams().side(stream);
    const auto span = communication_span(team_, dense_.in_shared_memory() ? "sum" : "norm", side);
    monitor.run(dense_.complete(goal, grains_, side));
  }
  team_.streams().join(stream);
  if (!tables_.empty()) reduce_tables(goal);
  accounts_.assess();

  if (team_.transport().kind() == TransportKind::none) return;
  for (const Bucket& bucket : model_.layout.buckets()) {
    if (model_.all_frozen(bucket)) continue;
    ++team_.counters().buckets;
    team_.counters().reduced_bytes += dense_.wire_bytes(bucket);
  }
}

void Reducer::reduce_tables(Goal goal) {
  const Tracer::Span span(team_.tracer(), "tables");
  std::vector<std::int64_t> added;
  added.reserve(tables_.size());
  for (const TableSum& table : tables_) added.push_back(table.added());
  Monitor& monitor = team_.monitor();
  const auto all =
      monitor.wait(monitor.comm().allgather(bytes_of<std::int64_t>(added))).values<std::int64_t>();

  std::vector<int> order(team_.size());
  std::iota(order.begin(), order.end(), 0);
  if (model_.options.reproducible) order = ranks_in_index_order(runs_);
  std::vector<std::int64_t> counts(team_.size());
  for (std::size_t index = 0; index < tables_.size(); ++index) {
    for (int rank = 0; rank < team_.size(); ++rank)
      counts[rank] = all[(rank * added.size()) + index];
    tables_[index].reduce(counts, order);
    tables_[index].measure(accounts_.scaling(),
                           goal == Goal::gradients || dense_.unscales_on_arrival(),
                           accounts_.table_square(static_cast<std::int64_t>(index)));
  }
}

}  // namespace lockstep::detail
