// The same number of gradient rows, for a table and for one ten times as long.
#include <lockstep/optimizer.hpp>

#include <map>
#include <random>

#include "noise.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

constexpr std::int64_t table_width = 64;

std::vector<std::int64_t> random_rows(int rank, std::int64_t count, std::int64_t table_rows) {
  std::mt19937_64 engine(rank);
  std::vector<std::int64_t> rows(count);
  for (std::int64_t& row : rows) row = static_cast<std::int64_t>(engine() % table_rows);
  return rows;
}

class SparseStep {
 public:
  SparseStep(Context& context, std::int64_t table_rows, std::int64_t count)
      : context_(context),
        table_rows_(table_rows),
        count_(count),
        indices_(context.device().array<std::int64_t>(count)),
        values_(context.device().array<float>(count * table_width)),
        replica_(context.team(), {table("table", f32, {table_rows, table_width}, count)},
                 {.stream = context.device().stream(), .result = Reduction::sum}),
        optimizer_(replica_, SGD{}) {
    const int rank = context.team().rank();
    const std::vector<std::int64_t> rows = random_rows(rank, count, table_rows);
    context.team().copy(indices_.get(), rows.data(), count * std::int64_t{sizeof(std::int64_t)},
                        context.device().stream());
    const Noise noise(context.device(), rank);
    noise.fill(values_.get(), count * table_width);
    context.device().wait();
  }

  double time_reduction() {
    const double ms = context_.time([&] { reduce(); });
    replica_.clear();
    return ms;
  }

  double time_step() {
    return context_.time([&] {
      reduce();
      optimizer_.step();
    });
  }

  void check_reduction() {
    const std::map<std::int64_t, double> first_column = summed_first_column();
    reduce();
    const Rows sum = replica_.rows(0);
    bool right = sum.count == std::ssize(first_column);
    for (std::int64_t i = 0; right && i < sum.count; i += sum.count / 100 + 1) {
      const auto row = first_column.find(context_.device().read(sum.indices + i));
      const float* values = static_cast<const float*>(sum.values) + i * table_width;
      right = row != first_column.end() &&
              std::abs(context_.device().read(values) - row->second) < 1e-4;
    }
    replica_.clear();
    context_.check(right, "the sum of rows");
  }

  /// The table starts as zeros, and every step subtracts the same rows.
  void check_steps() {
    const double rate = SGD{}.lr * static_cast<double>(optimizer_.steps());
    const float* table = replica_.values<float>(0);
    bool right = true;
    std::int64_t seen = 0;
    for (const auto& [row, sum] : summed_first_column()) {
      if (seen++ % (count_ / 100 + 1) != 0) continue;
      right &= std::abs(context_.device().read(table + row * table_width) / rate + sum) < 1e-3;
    }
    context_.check(right, "the updated table");
  }

 private:
  [[nodiscard]] std::map<std::int64_t, double> summed_first_column() const {
    std::map<std::int64_t, double> sums;
    for (int rank = 0; rank < context_.team().size(); ++rank) {
      const std::vector<std::int64_t> rows = random_rows(rank, count_, table_rows_);
      for (std::int64_t i = 0; i < count_; ++i) sums[rows[i]] += Noise::at(rank, i * table_width);
    }
    return sums;
  }

  void reduce() {
    replica_.begin({.index = context_.team().rank()});
    replica_.add_rows(0, indices_.get(), values_.get(), count_);
    replica_.ready(0);
    replica_.finish();
  }

  Context& context_;
  std::int64_t table_rows_, count_;
  std::shared_ptr<std::int64_t> indices_;
  std::shared_ptr<float> values_;
  Replica replica_;
  Optimizer optimizer_;
};

}  // namespace

void sparse_suite(Context& context) {
  const std::int64_t count = context.shrunk(100'000), bytes = count * table_width * float_bytes;
  SparseStep small(context, context.shrunk(1'000'000), count);
  SparseStep large(context, context.shrunk(10'000'000), count);
  small.check_reduction();
  large.check_reduction();
  if (context.wants("reduce")) {
    const auto ms = context.race(
        {[&] { return small.time_reduction(); }, [&] { return large.time_reduction(); }});
    context.report({"reduce_1M", bytes, ms[0]});
    context.report({"reduce_10M", bytes, ms[1], {{"table_of_1M", ms[0]}}});
  }
  if (context.wants("step")) {
    const auto ms =
        context.race({[&] { return small.time_step(); }, [&] { return large.time_step(); }});
    small.check_steps();
    large.check_steps();
    context.report({"step_1M", bytes, ms[0]});
    context.report({"step_10M", bytes, ms[1], {{"table_of_1M", ms[0]}}});
  }
}

}  // namespace lockstep::bench
