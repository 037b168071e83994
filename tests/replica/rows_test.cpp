// Row-sparse gradients as a caller without an optimizer sees them.
#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {
namespace {

Numbers row_indices(const Rows& rows) { return load(world(), rows.indices, i64, rows.count); }

BOOST_AUTO_TEST_SUITE(rows)

BOOST_AUTO_TEST_CASE(duplicates_merge_across_calls_grains_and_ranks) {
  for (const DType type : {f32, f64, bf16}) {
    Replica model(world(), {table("items", type, {100, 2}, 4)}, {.result = Reduction::sum});
    const Tensors tensors(world(), model);
    model.begin({.index = 2 * rank(), .last = false});
    tensors.add_rows(0, {99, 0}, {1, 2, 3, 4});
    tensors.add_rows(0, {99}, {10, 20});
    model.begin({.index = 2 * rank() + 1});
    tensors.add_rows(0, {50.0 - rank()}, {1.0 * rank(), 1});
    model.finish();

    Numbers indices = {0};
    Numbers values = {3.0 * size(), 4.0 * size()};
    for (int owner = size() - 1; owner >= 0; --owner) {
      indices.push_back(50 - owner);
      values.insert(values.end(), {1.0 * owner, 1});
    }
    indices.push_back(99);
    values.insert(values.end(), {11.0 * size(), 22.0 * size()});
    const Rows merged = model.rows(0);
    BOOST_TEST(equal(row_indices(merged), indices));
    BOOST_TEST(
        equal(load(world(), merged.values, type == f64 ? f64 : f32, 2 * merged.count), values));
  }
}

BOOST_AUTO_TEST_CASE(a_table_with_no_limit_grows_in_the_middle_of_a_step) {
  Replica model(world(), {table("items", f32, {1000, 1}, 0)}, {.result = Reduction::sum});
  const Tensors tensors(world(), model);
  for (const std::int64_t count : {5, 3, 6, 900}) {
    const Numbers rows = tabulate(count, [](auto i) { return i; });
    model.begin();
    tensors.add_rows(0, {0}, {1});
    for (int call = 0; call < 2 && is_last_rank(); ++call) tensors.add_rows(0, rows, rows);
    model.finish();
    BOOST_TEST(equal(row_indices(model.rows(0)), rows));
    BOOST_TEST(equal(load(world(), model.rows(0).values, f32, count),
                     tabulate(count, [](auto i) { return i == 0 ? size() : 2 * i; })));
    model.clear();
  }
}

BOOST_AUTO_TEST_CASE(lists_may_be_empty_on_some_ranks_or_on_all) {
  Replica model(world(), {table("items", f32, {10, 1}, 4)});
  const Tensors tensors(world(), model);
  model.begin();
  if (is_last_rank()) tensors.add_rows(0, {4}, {2.0 * size()});
  model.finish();
  BOOST_TEST(equal(row_indices(model.rows(0)), {4}));
  BOOST_TEST(all_are(load(world(), model.rows(0).values, f32, 1), 2, 1e-6));
  BOOST_TEST(all_are({model.gradient_norm()}, 2, 1e-6));
  model.clear();

  model.begin();
  model.add_rows(0, nullptr, nullptr, 0);
  model.finish();
  BOOST_TEST(model.rows(0).count == 0);
  BOOST_TEST(model.gradient_norm() == 0);
}

BOOST_AUTO_TEST_CASE(long_lists_merge_too) {
  constexpr std::int64_t count = 5000;
  Replica model(world(), {table("items", f32, {count, 1}, 2 * count)}, {.result = Reduction::sum});
  const Numbers indices =
      tabulate(2 * count, [](std::int64_t i) { return (i * 37 + rank()) % count; });
  model.begin();
  Tensors(world(), model).add_rows(0, indices, indices);
  model.finish();
  const Rows merged = model.rows(0);
  BOOST_TEST(equal(row_indices(merged), tabulate(count, std::identity{})));
  BOOST_TEST(equal(load(world(), merged.values, f32, merged.count),
                   tabulate(count, [](std::int64_t row) { return 2 * size() * row; })));
}

BOOST_AUTO_TEST_CASE(memory_does_not_follow_the_size_of_the_table) {
  const auto overhead = [](std::int64_t rows) {
    Replica model(world(), {table("items", f32, {rows, 4}, 8)});
    model.begin();
    Tensors(world(), model).add_rows(0, {1}, filled(4, 1));
    model.finish();
    return held(world()) - held(world(), "values") - held(world(), "transport");
  };
  BOOST_TEST(overhead(1'000'000) <= overhead(100) + 4096);
}

BOOST_AUTO_TEST_CASE(a_row_out_of_range_is_an_error_on_all_ranks) {
  for (const double row : {10.0, -1.0, 0x1p32}) {
    Replica model(world(), {table("items", f32, {10, 1}, 4)});
    model.begin();
    Tensors(world(), model).add_rows(0, {3, is_last_rank() ? row : 4}, {1, 1});
    BOOST_TEST(refused(ErrorCode::invalid_argument,
                       {"\"items\"", std::to_string(static_cast<std::int64_t>(row))}, [&] {
                         model.finish();
                         (void)model.rows(0);
                       }));
  }
}

BOOST_AUTO_TEST_CASE(more_rows_than_declared_discard_the_step_on_all_ranks) {
  Replica model(world(), {table("items", f32, {10, 1}, 3)});
  const Tensors tensors(world(), model);
  model.begin();
  tensors.add_rows(0, {1, 2}, {1, 1});
  if (is_last_rank()) tensors.add_rows(0, {3, 4}, {1, 1});
  BOOST_TEST(refused(ErrorCode::limit,
                     {"\"items\"", "4 rows", "rank " + std::to_string(size() - 1)},
                     [&] { model.finish(); }));

  model.begin();
  tensors.add_rows(0, {5}, {1});
  model.finish();
  BOOST_TEST(equal(row_indices(model.rows(0)), {5}));
  BOOST_TEST(model.weight() == size());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
