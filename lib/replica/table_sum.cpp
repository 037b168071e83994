#include "replica/table_sum.hpp"

#include <numeric>

#include "base/text.hpp"
#include "reduce/sum_tree.hpp"

namespace lockstep::detail {
namespace {
constexpr std::string_view rows_purpose = "sparse gradients";
}

TableSum::TableSum(const Model& model, TensorId id)
    : model_(model),
      id_(id),
      spec_(*model.storage[id].spec),
      type_(wide_type(spec_.type)),
      width_(spec_.width()),
      capacity_(spec_.max_rows * model.team.size()),
      indices_(model.team.allocate(capacity_ * size_of(i64), rows_purpose)),
      values_(
          model.team.allocate(std::max(capacity_ * row_bytes(), size_of(type_)), rows_purpose)) {
  model.team.agreement().agree([&] {
    allocate_own_memory();
    if (model.device().space() == Space::device) rehearse();
  });
}

void TableSum::allocate_own_memory() {
  Device& device = model_.device();
  list_memory_ = {device, (6 * capacity_) + 1, rows_purpose};
  const auto column = [&](int index) { return list_memory_.data() + (index * capacity_); };
  list_ = {column(0), column(1), column(2), column(3), column(4), column(5), column(6)};
  workspace_ = {device, model_.kernels().grouping_workspace(capacity_), rows_purpose};
  merged_ = device.allocate(capacity_ * row_bytes(), rows_purpose);
  squares_ = {device, jobs_for(capacity_ * width_), rows_purpose};
  host_numbers_ = device.allocate_pinned(2 * size_of(i64), rows_purpose);
}

void TableSum::rehearse() {
  group(1);
  group(capacity_);
  model_.team.streams().wait_for(model_.stream());
}

void TableSum::add(const std::int64_t* indices, const void* values, std::int64_t count,
                   std::int64_t first_row, double factor) {
  const std::int64_t place = (model_.team.rank() * spec_.max_rows) + added_;
  added_ += std::min(count, Run::max_index - added_);
  if (added_ > spec_.max_rows) return;
  Kernels& kernels = model_.kernels();
  const ShiftRows shift{data_of<std::int64_t>(indices_.memory) + place, indices, count, first_row};
  kernels.launch(shift, jobs_for(count), model_.stream());
  const Convert convert{values_.memory.get() + (place * row_bytes()),
                        values,
                        count * width_,
                        spec_.gradient_type,
                        Convert::to_wide,
                        factor};
  kernels.launch(convert, jobs_for(convert.count), model_.stream());
}

void TableSum::reduce(std::span<const std::int64_t> counts, std::span<const int> order) {
  for (const int rank : order) {
    if (counts[rank] <= spec_.max_rows) continue;
    fail(ErrorCode::limit,
         "{} added {} rows to the table \"{}\" in one step, but it declares at most {}. Raise its "
         "max_rows. The step was discarded.",
         describe_ranks({&rank, 1}, model_.team.monitor().hosts()), counts[rank], spec_.name,
         spec_.max_rows);
  }
  distinct_ = 0;
  if (std::ranges::max(counts) == 0) return;
  share(counts);
  const std::int64_t listed = list_rows(counts, order);
  group(listed);

  auto* const numbers = data_of<std::int64_t>(host_numbers_);
  model_.device().copy(numbers + 1, list_.sorted_rows + listed - 1, size_of(i64), model_.stream());
  const std::int64_t distinct = read(list_.distinct);
  if (numbers[1] == spec_.shape[0]) refuse_row(listed);
  distinct_ = distinct;
  const SumRows sum{merged_.get(), values_.memory.get(), list_, listed, distinct_, width_, type_};
  model_.kernels().launch(sum, jobs_for(distinct_, rows_a_job), model_.stream());
}

void TableSum::share(std::span<const std::int64_t> counts) {
  TeamState& team = model_.team;
  std::vector<Range> ranges;
  // Where most of the room is used, sending the rest along costs less than a message for each rank.
  const bool follows =
      2 * std::reduce(counts.begin(), counts.end()) >= team.size() * spec_.max_rows;
  const auto add = [&](const Allocation& array, std::int64_t bytes_a_row) {
    const std::size_t first = ranges.size();
    for (int rank = 0; rank < team.size(); ++rank) {
      if (counts[rank] * bytes_a_row == 0) continue;
      ranges.push_back({array.memory.get() + (rank * spec_.max_rows * bytes_a_row),
                        counts[rank] * bytes_a_row, rank, array.shared,
                        follows && ranges.size() > first});
    }
  };
  add(indices_, size_of(i64));
  add(values_, row_bytes());
  team.counters().reduced_bytes += added_ * (size_of(i64) + row_bytes());
  const Stream stream = model_.stream();
  team.streams().fork(stream);
  team.monitor().run(team.transport().allgather(ranges, team.streams().side(stream)));
  team.streams().join(stream);
}

std::int64_t TableSum::list_rows(std::span<const std::int64_t> counts, std::span<const int> order) {
  std::int64_t listed = 0;
  for (const int rank : order) {
    const std::int64_t first = rank * spec_.max_rows;
    const ListRows list{.rows = list_.rows + listed,
                        .places = list_.places + listed,
                        .given = data_of<std::int64_t>(indices_.memory) + first,
                        .first_place = first,
                        .count = counts[rank],
                        .table_rows = spec_.shape[0]};
    model_.kernels().launch(list, jobs_for(list.count), model_.stream());
    listed += list.count;
  }
  return listed;
}

void TableSum::group(std::int64_t listed) {
  const auto bits =
      static_cast<int>(std::bit_width(static_cast<std::uint64_t>(spec_.shape[0]) | 1));
  model_.kernels().group_rows(list_, listed, bits, workspace_.span(), model_.stream());
}

std::int64_t TableSum::read(const std::int64_t* number) {
  model_.device().copy(host_numbers_.get(), number, sizeof *number, model_.stream());
  model_.team.streams().wait_for(model_.stream());
  return *data_of<std::int64_t>(host_numbers_);
}

void TableSum::refuse_row(std::int64_t listed) {
  const std::int64_t place = read(list_.sorted_places + listed - 1);
  const auto rank = static_cast<int>(place / spec_.max_rows);
  fail(ErrorCode::invalid_argument,
       "{} added row {} (counting from 0) to the table \"{}\", which is out of range: it has {} "
       "rows. The step was discarded.",
       describe_ranks({&rank, 1}, model_.team.monitor().hosts()),
       read(data_of<std::int64_t>(indices_.memory) + place), spec_.name, spec_.shape[0]);
}

void TableSum::measure(const Scaling& scaling, bool unscales, double* square) {
  const MeasureRows measure{merged_.get(), distinct_ * width_, type_, squares_.data(), scaling,
                            unscales};
  const std::int64_t jobs = jobs_for(measure.count);
  model_.kernels().launch(measure, jobs, model_.stream());
  model_.kernels().launch(Total{square, squares_.data(), jobs}, 1, model_.stream());
}

}  // namespace lockstep::detail
