// What a save notices in the values: numbers that are not finite, and copies that differ by rank.
#include <cmath>
#include <limits>

#include "checkpoint/fixtures.hpp"
#include "checkpoint/format/finite.hpp"
#include "support/tensors.hpp"

namespace lockstep::test {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

std::vector<std::int64_t> saved_steps() {
  std::vector<std::int64_t> steps;
  MPI_Barrier(MPI_COMM_WORLD);
  for (const std::string& path : list_checkpoints(folder()))
    steps.push_back(CheckpointFile(path).step());
  MPI_Barrier(MPI_COMM_WORLD);
  return steps;
}

/// One job of a run. Its mask is never finite, as an attention mask is not.
struct Training {
  static constexpr std::int64_t count = 3 * block / 4;

  explicit Training(std::int64_t keep) : checkpoints(world(), folder(), {.keep = keep}) {
    Tensors(world(), model).fill_values(1, -infinity);
    checkpoints.track(model);
    checkpoints.track_value("energy", energy);
  }

  /// Saves with `last` in the last element, which the last rank writes. Returns the warnings.
  std::string commit(int step, double last) {
    Numbers values = filled(count, 1);
    values.back() = last;
    Tensors(world(), model).set_values(0, values);
    return standard_error_of([&] { checkpoints.save(step), checkpoints.wait(); });
  }

  Replica model{world(), {parameter("w", f32, {count}), buffer("mask", bf16, {3})}};
  double energy = 0;
  Checkpoints checkpoints;
};

using Steps = std::vector<std::int64_t>;

BOOST_AUTO_TEST_SUITE(divergence)

BOOST_AUTO_TEST_CASE(the_scan_is_exact_for_every_type_and_position) {
  for (const auto& [type, largest] : {std::pair(f16, 65504.0),
                                      {bf16, 0x1.fep127},
                                      {f32, 0x1.fffffep127},
                                      {f64, std::numeric_limits<double>::max()}}) {
    for (const double value : {largest, -largest, infinity, -infinity, std::nan("")}) {
      for (int place = 0; place < 7; ++place) {
        Numbers numbers = filled(7, -largest);
        numbers[place] = value;
        const Array array(world(), type, numbers);
        Bytes bytes(7 * size_of(type));
        world().copy(bytes.data(), array.data(), std::ssize(bytes));
        BOOST_TEST(detail::all_finite(bytes.data(), std::ssize(bytes), type) ==
                   std::isfinite(value));
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(the_last_finite_checkpoint_stays_until_the_run_recovers) {
  Training run(2);
  for (const int step : {1, 2, 3}) BOOST_TEST(run.commit(step, 1) == "");
  const std::string said = run.commit(4, std::nan(""));
  if (rank() == 0) BOOST_TEST(mentions(said, {"step 4", "not finite", "/parameters/w", "Step 3"}));
  for (const int step : {5, 6, 7}) BOOST_TEST(run.commit(step, infinity) == "");
  BOOST_TEST(saved_steps() == (Steps{3, 6, 7}));
  run.commit(8, 1);
  BOOST_TEST(saved_steps() == (Steps{7, 8}));
}

BOOST_AUTO_TEST_CASE(it_stays_across_restarts_and_a_restore_names_it) {
  Training(1).commit(1, 1);
  for (const int step : {2, 3, 4}) {
    Training run(1);
    const std::string said = standard_error_of([&] { run.checkpoints.restore(); });
    BOOST_TEST(run.checkpoints.step() == step - 1);
    BOOST_TEST(said.empty() == (rank() > 0 || step == 2));
    if (!said.empty())
      BOOST_TEST(mentions(said, {"not finite", "/parameters/w", "Step 1", "lockstep rewind"}));
    run.commit(step, infinity);
    BOOST_TEST(saved_steps() == (Steps{1, step}));
  }
}

BOOST_AUTO_TEST_CASE(an_array_that_went_first_does_not_cost_the_last_good_parameters) {
  Training run(1);
  run.commit(1, 1);
  run.energy = infinity;
  for (const int step : {2, 3}) run.commit(step, 1);
  for (const int step : {4, 5}) run.commit(step, infinity);
  BOOST_TEST(saved_steps() == (Steps{1, 3, 5}));
}

BOOST_AUTO_TEST_CASE(saving_the_same_step_again_does_not_replace_it) {
  Training run(1);
  run.commit(1, 1);
  Tensors(world(), run.model).fill_values(0, infinity);
  run.checkpoints.save(1);
  CHECK_ERROR(run.checkpoints.wait(), not_finite, "/parameters/w");
  run.checkpoints.restore();
  BOOST_TEST(all_are(Tensors(world(), run.model).values(0), 1));
}

BOOST_AUTO_TEST_SUITE_END()
BOOST_AUTO_TEST_SUITE(differing_copies)

BOOST_AUTO_TEST_CASE(up_to_one_block_rank_0_is_saved_with_one_warning) {
  // The large array comes first, so that an even split would give the others to the last rank.
  const Blob same(world(), 9 * block), largest(world(), block), tiny(world(), 5);
  int value = rank();
  std::string text(3, static_cast<char>('a' + rank()));
  same.fill(1);
  Checkpoints checkpoints(world(), folder());
  checkpoints.track_array("same", same.data(), u8, {same.bytes()});
  for (const Blob* blob : {&largest, &tiny}) {
    blob->fill(rank());
    checkpoints.track_array(std::to_string(blob->bytes()), blob->data(), u8, {blob->bytes()});
  }
  checkpoints.track_value("value", value);
  checkpoints.track_text("text", text);
  const std::string said = standard_error_of([&] { checkpoints.save(1), checkpoints.wait(); });
  if (rank() == 0 && size() > 1) {
    BOOST_TEST(mentions(
        said, {"/arrays/65536 ", "/arrays/5 ", "/arrays/value", "/text/text", "track_rank_array"}));
  }
  BOOST_TEST(!mentions(said, {"/arrays/same"}));
  BOOST_TEST(standard_error_of([&] { checkpoints.save(2), checkpoints.wait(); }) == "");
  checkpoints.restore();
  BOOST_TEST((largest.holds(0) && tiny.holds(0) && value == 0 && text == "aaa"));
}

BOOST_AUTO_TEST_CASE(one_differing_byte_in_anything_larger_is_refused) {
  if (size() == 1) return skip("needs 2 ranks");
  for (const Memory memory : memories_of(world())) {
    for (const std::int64_t bytes : {block + 1, 7 * block}) {
      const Blob field(world(), bytes, memory);
      Checkpoints checkpoints(world(), folder(), {.staging_bytes = 2 * block});
      checkpoints.track_array("field", field.data(), u8, {bytes});
      field.fill(1);
      checkpoints.save(1);
      for (const std::int64_t place : {std::int64_t{0}, bytes / 2, bytes - 1}) {
        field.fill(1);
        const std::byte other = ~noise(1, 1, place)[0];
        if (is_last_rank()) world().copy(static_cast<std::byte*>(field.data()) + place, &other, 1);
        checkpoints.save(2);
        BOOST_TEST(
            refused(ErrorCode::mismatch,
                    {"/arrays/field", "rank " + std::to_string(size() - 1), "track_rank_array"},
                    [&] { checkpoints.wait(); }));
      }
      BOOST_TEST(listing() == Names{"step-000000001.h5"});
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
