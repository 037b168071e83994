// The library's kernels, and the interface that runs them on either kind of device.
#pragma once

#include <span>
#include <variant>

#include "device/kernels/arrays.hpp"
#include "device/kernels/compression.hpp"
#include "device/kernels/ledger_digits.hpp"
#include "device/kernels/update.hpp"

namespace lockstep::detail {

using Kernel = std::variant<Write, Convert, Add, Fingerprint, Tally, RecodeLedger, Assess, Fold,
                            Expose, Withdraw, Clear, Measure, Compress, Expand, ShiftRows, ListRows,
                            SumRows, MeasureRows, Total, Plan, Update, UpdateRows, AlignMasters>;

/// Everything is ordered on the given stream; nothing allocates, or waits for the device.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Runs jobs 0 to `jobs` - 1, in any order.
  virtual void launch(const Kernel& kernel, std::int64_t jobs, Stream stream) = 0;

  /// The bytes that `group_rows` needs for lists of up to `count` rows.
  [[nodiscard]] virtual std::int64_t grouping_workspace(std::int64_t count) = 0;
  /// Sorts a list by its rows, which have `bits` bits, keeping the order of equal ones; then finds
  /// the distinct rows. It may overwrite the unsorted list. On a GPU the first short list and the
  /// first long one load code, which waits for the device: rehearse both in set-up.
  virtual void group_rows(const RowList& list, std::int64_t count, int bits,
                          std::span<std::byte> workspace, Stream stream) = 0;

  /// Copies a few bytes from the host, which may reuse them at once, even in a captured graph.
  void write(void* to, const void* from, std::int64_t bytes, Stream stream);
  /// Makes any number of additions, in order, on arrays of `count` elements.
  void add(std::span<const Addition> additions, std::int64_t count, DType type, Stream stream);
};

}  // namespace lockstep::detail
