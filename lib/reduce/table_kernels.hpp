// Kernels that merge the row-sparse gradients of a table.
#pragma once

#include "device/key_groups.hpp"
#include "reduce/gradient_kernels.hpp"

namespace lockstep::detail::inline reduce {

inline constexpr std::int64_t rows_a_job = 32;

/// Copies row numbers that count from `first_row`, so that they count from 0.
struct ShiftRows {
  static constexpr int spread = 8;
  std::int64_t* to;
  const std::int64_t* from;
  std::int64_t count;
  std::int64_t first_row;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Stretch part(job, count);
    // Unsigned, since a wrong row may be any number at all.
    const auto shift = [first = first_row](std::int64_t& out, const std::int64_t& in) {
      out = static_cast<std::int64_t>(static_cast<std::uint64_t>(in) - first);
    };
    threads.map(part.count, shift, to + part.first, from + part.first);
  }
};
LOCKSTEP_KERNEL(ShiftRows);

/// Appends one rank's rows to a list. A row out of range is listed as `table_rows`, which sorts
/// last.
struct ListRows {
  std::int64_t* rows;
  std::int64_t* places;
  const std::int64_t* given;
  std::int64_t first_place;
  std::int64_t count;
  std::int64_t table_rows;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Stretch part(job, count);
    threads.each(part.count, [&](std::int64_t offset) {
      const std::int64_t i = part.first + offset;
      rows[i] = given[i] >= 0 && given[i] < table_rows ? given[i] : table_rows;
      places[i] = first_place + i;
    });
  }
};
LOCKSTEP_KERNEL(ListRows);

/// Sums the values of each distinct row, in the order of the list.
struct SumRows {
  void* merged;
  const void* values;
  KeyGroups list;
  std::int64_t listed;
  std::int64_t distinct;
  std::int64_t width;
  DType type;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Stretch part(job, distinct, rows_a_job);
    with_wide_type(type, [&]<class W>() {
      threads.rows(part.count, [&](std::int64_t offset, const auto& row_threads) {
        const std::int64_t row = part.first + offset;
        const std::int64_t end = row + 1 < distinct ? list.starts[row + 1] : listed;
        W* const sum = as<W>(merged) + (row * width);
        set_to_zero(row_threads, width, sum);
        for (std::int64_t i = list.starts[row]; i < end; ++i) {
          row_threads.map(
              width, [](W& a, const W& b) { a += b; }, sum,
              as_const<W>(values) + (list.sorted_places[i] * width));
        }
      });
    });
  }
};
LOCKSTEP_KERNEL(SumRows);

/// The squared norm of merged rows, one stretch a job.
struct RowNorms {
  void* merged;
  std::int64_t count;
  DType type;
  double* squares;
  Scaling scaling;
  bool unscales;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Stretch part(job, count);
    with_wide_type(type, [&]<class W>() {
      W* const sums = as<W>(merged) + part.first;
      const double square = squared_norm(threads, part.count, {sums, dtype_of<W>()}, scaling,
                                         unscales ? sums : nullptr);
      if (threads.leads()) squares[job] = square;
    });
  }
};
LOCKSTEP_KERNEL(RowNorms);

/// Adds up an array. One job.
struct Total {
  double* total;
  const double* terms;
  std::int64_t count;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t /*job*/) const {
    const double sum = threads.sum(count, [](double term) { return term; }, terms);
    if (threads.leads()) *total = sum;
  }
};
LOCKSTEP_KERNEL(Total);

}  // namespace lockstep::detail::inline reduce
