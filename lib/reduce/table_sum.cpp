#include "reduce/table_sum.hpp"

#include <numeric>

#include "base/text.hpp"

namespace lockstep::detail::inline reduce {

TableSum::TableSum(const Model& model, TensorId id, Arena& exchanged, Arena& own,
                   std::int64_t* host_numbers)
    : model_(model),
      id_(id),
      spec_(*model.storage[id].spec),
      type_(wide_type(spec_.type)),
      width_(spec_.width()),
      room_(std::max<std::int64_t>(spec_.max_rows, 1)),
      host_numbers_(host_numbers) {
  lay_out(exchanged, own);
}

void TableSum::lay_out(Arena& exchanged, Arena& own) {
  workspace_bytes_ = model_.kernels().grouping_workspace(capacity());
  exchanged.add(indices_, capacity() * size_of(i64));
  exchanged.add(values_, std::max(capacity() * row_bytes(), size_of(type_)));
  own.add(lists_, ((6 * capacity()) + 1) * size_of(i64));
  own.add(workspace_, static_cast<std::int64_t>(workspace_bytes_));
  own.add(merged_, capacity() * row_bytes());
  own.add(squares_, jobs_for(capacity() * width_) * size_of(f64));
}

void TableSum::set_up(bool shared) {
  shared_ = shared;
  const auto column = [&](int index) { return as<std::int64_t>(lists_) + (index * capacity()); };
  list_ = {column(0), column(1), column(2), column(3), column(4), column(5), column(6)};
  if (model_.device().space() == Space::host) return;
  // These load the sort's code, which would otherwise wait for the whole GPU in the first step.
  group(1);
  group(capacity());
}

void TableSum::add(const std::int64_t* indices, const void* values, std::int64_t count,
                   std::int64_t first_row, double factor) {
  const std::int64_t place = (model_.team.rank() * room_) + added_;
  const bool fits = count <= room_ - added_;
  if (!fits && spec_.max_rows == 0) {
    Device& device = model_.device();
    overflow_.push_back({{device, count, purpose}, device.allocate(count * row_bytes(), purpose)});
  }
  added_ += std::min(count, Run::max_index - added_);
  if (!fits && spec_.max_rows > 0) return;
  Launcher& kernels = model_.kernels();
  const ShiftRows shift{fits ? as<std::int64_t>(indices_) + place : overflow_.back().indices.data(),
                        indices, count, first_row};
  kernels.launch(shift, jobs_for(count), model_.stream());
  const Convert convert{
      fits ? advance(values_, place * row_bytes()) : overflow_.back().values.get(),
      values,
      count * width_,
      spec_.gradient_type,
      Convert::to_wide,
      factor};
  kernels.launch(convert, jobs_for(convert.count), model_.stream());
}

void TableSum::grow(std::int64_t rows) {
  TeamState& team = model_.team;
  const std::int64_t old_place = team.rank() * room_;
  const void* const old_indices = as<std::int64_t>(indices_) + old_place;
  const void* const old_values = advance(values_, old_place * row_bytes());
  std::int64_t in_place = added_;
  for (const Overflow& part : overflow_) in_place -= part.indices.size();

  Arena exchanged;
  Arena own;
  Allocation new_exchanged;
  Memory new_own;
  const std::int64_t old_room = std::exchange(room_, rows);
  try {
    lay_out(exchanged, own);
    new_exchanged = team.allocate(exchanged.bytes(), purpose);
    team.agreement().agree([&] { new_own = model_.device().allocate(own.bytes(), purpose); });
  } catch (const Error&) {
    room_ = old_room;
    workspace_bytes_ = model_.kernels().grouping_workspace(capacity());
    throw;
  }
  exchanged.place(new_exchanged.memory);
  own.place(new_own);
  set_up(new_exchanged.shared);

  std::int64_t place = team.rank() * room_;
  const auto append = [&](const void* indices, const void* values, std::int64_t count) {
    model_.device().copy(as<std::int64_t>(indices_) + place, indices, count * size_of(i64),
                         model_.stream());
    model_.device().copy(advance(values_, place * row_bytes()), values, count * row_bytes(),
                         model_.stream());
    place += count;
  };
  append(old_indices, old_values, in_place);
  for (const Overflow& part : overflow_)
    append(part.indices.data(), part.values.get(), part.indices.size());
  team.streams().wait_for(model_.stream());
  overflow_.clear();
  grown_exchanged_ = std::move(new_exchanged);
  grown_own_ = std::move(new_own);
}

void TableSum::reduce(std::span<const std::int64_t> counts, std::span<const int> order) {
  if (const std::int64_t most = std::ranges::max(counts); most > room_ && spec_.max_rows == 0)
    grow(most + (most / 2));
  for (const int rank : order) {
    if (counts[rank] <= room_) continue;
    fail(ErrorCode::limit,
         "{} added {} rows to the table \"{}\" in one step, but it declares at most {}. Raise its "
         "max_rows. The step was discarded.",
         describe_ranks({&rank, 1}, model_.team.monitor().hosts()), counts[rank], spec_.name,
         spec_.max_rows);
  }
  distinct_ = 0;
  if (std::ranges::max(counts) == 0) return;
  allgather(counts);
  const std::int64_t listed = list_rows(counts, order);
  group(listed);

  model_.device().copy(host_numbers_ + 1, list_.sorted_keys + listed - 1, size_of(i64),
                       model_.stream());
  const std::int64_t distinct = read(list_.distinct);
  if (host_numbers_[1] == spec_.shape[0]) refuse_row(listed);
  distinct_ = distinct;
  const SumRows sum{merged_, values_, list_, listed, distinct_, width_, type_};
  model_.kernels().launch(sum, jobs_for(distinct_, rows_a_job), model_.stream());
}

void TableSum::allgather(std::span<const std::int64_t> counts) {
  TeamState& team = model_.team;
  std::vector<Range> ranges;
  // Where most of the room is used, sending the rest along costs less than a message for each rank.
  const bool follows = 2 * std::reduce(counts.begin(), counts.end()) >= capacity();
  const auto add = [&](void* array, std::int64_t bytes_a_row) {
    const std::size_t first = ranges.size();
    for (int rank = 0; rank < team.size(); ++rank) {
      if (counts[rank] * bytes_a_row == 0) continue;
      ranges.push_back({advance(array, rank * room_ * bytes_a_row), counts[rank] * bytes_a_row,
                        rank, shared_, follows && ranges.size() > first});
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
    const std::int64_t first = rank * room_;
    const ListRows list{.rows = list_.keys + listed,
                        .places = list_.places + listed,
                        .given = as<std::int64_t>(indices_) + first,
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
  model_.kernels().group_by_key(list_, listed, bits, {as<std::byte>(workspace_), workspace_bytes_},
                                model_.stream());
}

std::int64_t TableSum::read(const std::int64_t* number) {
  model_.device().copy(host_numbers_, number, sizeof *number, model_.stream());
  model_.team.streams().wait_for(model_.stream());
  return *host_numbers_;
}

void TableSum::refuse_row(std::int64_t listed) {
  const std::int64_t place = read(list_.sorted_places + listed - 1);
  const auto rank = static_cast<int>(place / room_);
  fail(ErrorCode::invalid_argument,
       "{} added row {} (counting from 0) to the table \"{}\", which is out of range: it has {} "
       "rows. The step was discarded.",
       describe_ranks({&rank, 1}, model_.team.monitor().hosts()),
       read(as<std::int64_t>(indices_) + place), spec_.name, spec_.shape[0]);
}

void TableSum::take_norm(bool unscales, double* square) {
  const RowNorms norms{merged_, distinct_ * width_, type_, as<double>(squares_), model_.scaling(),
                       unscales};
  const std::int64_t jobs = jobs_for(norms.count);
  model_.kernels().launch(norms, jobs, model_.stream());
  model_.kernels().launch(Total{square, as<double>(squares_), jobs}, 1, model_.stream());
}

}  // namespace lockstep::detail::inline reduce
