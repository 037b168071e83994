#pragma once

#include "reduce/reducer.hpp"
#include "reduce/table_kernels.hpp"

namespace lockstep::detail::inline reduce {

/// The row-sparse gradient of one table. Every rank gets every rank's list of rows and merges them
/// in one order, so memory and time follow the rows of a step, never the table.
class TableSum {
 public:
  static constexpr std::string_view purpose = "sparse gradients";

  /// Reserves its arrays in `exchanged`, which ranks send each other, and in `own`. `host_numbers`
  /// is pinned memory for two numbers.
  TableSum(const Model& model, TensorId id, Arena& exchanged, Arena& own,
           std::int64_t* host_numbers);
  TableSum(const TableSum&) = delete;
  TableSum& operator=(const TableSum&) = delete;
  /// Call it after both arenas are placed. `shared` says whether peers can address `exchanged`.
  void set_up(bool shared);

  [[nodiscard]] TensorId id() const { return id_; }
  /// Rows beyond a declared number are only counted, for `reduce` to refuse on every rank.
  void add(const std::int64_t* indices, const void* values, std::int64_t count,
           std::int64_t first_row, double factor);
  /// The rows that this rank has added.
  [[nodiscard]] std::int64_t added() const { return added_; }

  /// Collective. `counts` has each rank's `added`, and `order` lists the ranks whose rows to merge.
  /// Waits for the replica's stream. Throws on every rank for a row too many or out of range.
  void reduce(std::span<const std::int64_t> counts, std::span<const int> order);
  /// Leaves the squared norm of the merged rows in `square`, and may then unscale them.
  void take_norm(bool unscales, double* square);
  [[nodiscard]] Rows rows() const { return {distinct_, list_.distinct_keys, merged_}; }
  /// The values of `rows`.
  [[nodiscard]] void* merged() const { return merged_; }
  void clear() {
    added_ = distinct_ = 0;
    overflow_.clear();
  }

 private:
  /// Rows that came after this rank's room was full, in a table that may grow.
  struct Overflow {
    DeviceArray<std::int64_t> indices;
    Memory values;
  };

  void lay_out(Arena& exchanged, Arena& own);
  /// Collective. Makes room for that many rows a rank, and moves this rank's rows there.
  void grow(std::int64_t rows);
  [[nodiscard]] std::int64_t capacity() const { return room_ * model_.team.size(); }
  void allgather(std::span<const std::int64_t> counts);
  std::int64_t list_rows(std::span<const std::int64_t> counts, std::span<const int> order);
  void group(std::int64_t listed);
  [[noreturn]] void refuse_row(std::int64_t listed);
  [[nodiscard]] std::int64_t read(const std::int64_t* number);
  [[nodiscard]] std::int64_t row_bytes() const { return width_ * size_of(type_); }

  const Model& model_;
  TensorId id_;
  const TensorSpec& spec_;
  DType type_;
  std::int64_t width_;
  std::int64_t room_;  ///< In rows, for each rank.
  /// With `room_` places for each rank, of which this rank fills its own.
  void *indices_ = nullptr, *values_ = nullptr;
  bool shared_ = false;
  void *lists_ = nullptr, *workspace_ = nullptr, *merged_ = nullptr, *squares_ = nullptr;
  std::size_t workspace_bytes_ = 0;
  KeyGroups list_{};
  std::int64_t* host_numbers_;
  std::int64_t added_ = 0;
  std::int64_t distinct_ = 0;
  std::vector<Overflow> overflow_;
  Allocation grown_exchanged_;  ///< These two take the place of the arenas once it has grown.
  Memory grown_own_;
};

}  // namespace lockstep::detail::inline reduce
