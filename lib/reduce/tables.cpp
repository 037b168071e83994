#include "reduce/tables.hpp"

namespace lockstep::detail::inline reduce {

Tables::Tables(const Model& model) : model_(model) {
  constexpr std::string_view purpose = TableSum::purpose;
  if (std::ranges::count(model.tensors, TensorKind::table, &Tensor::kind) == 0) return;
  Agreement& agreement = model.team.agreement();
  Arena exchanged;
  Arena own;
  agreement.agree([&] {
    host_numbers_ = model.device().allocate_pinned(2 * size_of(i64), purpose);
    for (TensorId id = 0; id < model.storage.size(); ++id) {
      if (model.storage[id].spec->kind != TensorKind::table) continue;
      sums_.emplace_back(model, id, exchanged, own, data_of<std::int64_t>(host_numbers_));
    }
  });
  exchanged_ = model.team.allocate(exchanged.bytes(), purpose);
  agreement.agree([&] {
    own_ = model.device().allocate(own.bytes(), purpose);
    exchanged.place(exchanged_.memory);
    own.place(own_);
    for (TableSum& table : sums_) table.set_up(exchanged_.shared);
    model.team.streams().wait_for(model.stream());
  });
}

TableSum& Tables::at(TensorId id) {
  const TensorSpec& spec = *model_.at(id).spec;
  require(spec.kind == TensorKind::table, "\"{}\" is not a table", spec.name);
  return *std::ranges::lower_bound(sums_, id, {}, &TableSum::id);
}

void Tables::reduce(std::span<const int> order, bool unscales, double* squares) {
  TeamState& team = model_.team;
  const Tracer::Span span(team.tracer(), "tables");
  std::vector<std::int64_t> added(sums_.size());
  std::ranges::transform(sums_, added.begin(), &TableSum::added);
  const auto all = team.agreement().allgather_values<std::int64_t>(added);
  std::vector<std::int64_t> counts(team.size());
  for (std::size_t index = 0; index < sums_.size(); ++index) {
    for (int rank = 0; rank < team.size(); ++rank)
      counts[rank] = all[(rank * added.size()) + index];
    sums_[index].reduce(counts, order);
    sums_[index].take_norm(unscales, squares + index);
  }
}

void Tables::clear() {
  for (TableSum& table : sums_) table.clear();
}

}  // namespace lockstep::detail::inline reduce
