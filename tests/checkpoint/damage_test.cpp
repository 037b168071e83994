// Files that are damaged, unreadable, or of another model.
#include <hdf5.h>

#include <lockstep/sampler.hpp>

#include <cerrno>
#include <fstream>

#include "checkpoint/file_calls.hpp"
#include "checkpoint/fixtures.hpp"
#include "support/test.hpp"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

/// All that a reader can learn from a file.
std::string everything_in(const std::string& path) {
  const CheckpointFile file(path);
  file.verify();
  std::string all = std::to_string(file.step()) + " " + std::to_string(file.ranks()) +
                    file.library_version() + file.created();
  for (const ArrayInfo& array : file.arrays()) {
    std::int64_t count = 1;
    all += array.path + name_of(array.type);
    for (const std::int64_t extent : array.shape) all += " " + std::to_string(count *= extent);
    std::string data(count * size_of(array.type), '\0');
    file.read(array.path, data.data(), 0, count);
    all += data;
  }
  return all;
}

/// Saves a small file with every kind of HDF5 structure, and returns this rank's own copy of it.
std::string varied_file() {
  Item item(world());
  // More than 8 links move a group's index to a heap and a B-tree.
  for (int i = 0; i < 9; ++i) item.add({"parameters", std::to_string(i), "", bf16, {i % 3, 2}});
  item.add({"optimizer", "0", "sum", f32, {1100}}).fill(1);
  Checkpoints checkpoints(world(), folder());
  checkpoints.track(item);
  checkpoints.save(1);
  checkpoints.wait();
  const std::string copy = scratch() / std::to_string(rank());
  fs::copy_file(file_of(1), copy);
  return copy;
}

BOOST_AUTO_TEST_SUITE(damaged_files)

BOOST_AUTO_TEST_CASE(restore_falls_back_and_sets_the_damaged_files_aside) {
  Run run(world());
  for (const int step : {1, 2, 3}) run.commit(step);
  damage_weights(2);
  on_root([] { fs::resize_file(file_of(3), 3 * block); });
  const std::string said = standard_error_of([&] { run.checkpoints.restore(); });
  BOOST_TEST(run.checkpoints.step() == 1);
  BOOST_TEST(run.weights.holds(1));
  if (rank() == 0) {
    BOOST_TEST(mentions(said, {file_of(3), "truncated", file_of(2) + ".damaged",
                               "/arrays/weights do not match their checksum", "Step 1"}));
  }

  run.commit(2);
  damage_weights(2);
  standard_error_of([&] { run.checkpoints.restore(); });
  BOOST_TEST(listing() == (Names{"step-000000001.h5", "step-000000002.h5.damaged",
                                 "step-000000002.h5.damaged.2", "step-000000003.h5.damaged"}));
}

BOOST_AUTO_TEST_CASE(a_reader_falls_back_and_renames_nothing) {
  Run run(world());
  for (const int step : {1, 2}) run.commit(step);
  damage_weights(2);
  Run reader(world(), {.read_only = true});
  standard_error_of([&] { reader.checkpoints.restore(); });
  BOOST_TEST(reader.weights.holds(1));
  BOOST_TEST(listing() == (Names{"step-000000001.h5", "step-000000002.h5"}));
}

BOOST_AUTO_TEST_CASE(with_no_good_checkpoint_every_attempt_fails_and_changes_nothing) {
  Run run(world());
  std::string notes = "saved";
  run.checkpoints.track_text("notes", notes);
  run.commit(1);
  damage_weights(1);
  on_root([] { std::ofstream(file_of(2)).flush(); });
  run.weights.fill(7);
  notes = "current";
  for (int attempt = 0; attempt < 2; ++attempt) {
    BOOST_TEST(refused(ErrorCode::corrupt, {"no checkpoint in", file_of(1), file_of(2)},
                       [&] { run.checkpoints.restore(); }));
  }
  BOOST_TEST(run.weights.holds(7));
  BOOST_TEST(notes == "current");
}

BOOST_AUTO_TEST_CASE(an_io_error_at_any_read_is_not_taken_for_damage) {
  for (const int step : {1, 2}) Run(world()).commit(step);
  const Names before = listing();
  for (const int victim : {0, size() - 1}) {
    int halfway = 0;
    for (int reads = 0, restored = 0; restored == 0; ++reads) {
      Team team = split_world(0);
      Run run(team);
      const Intercept flaky([&, left = reads](const FileCall& call) mutable {
        const bool counts = rank() == victim && call.name == "pread" && call.on_checkpoint();
        return counts && left-- == 0 ? EIO : 0;
      });
      try {
        restored = run.checkpoints.restore() ? 1 : 0;
        BOOST_TEST(run.weights.holds(2));
      } catch (const Error& error) {
        BOOST_TEST(mentions(error.what(), {file_of(2), "Input/output error"}));
        if (mentions(error.what(), {"stopped halfway"})) {
          ++halfway;
          BOOST_CHECK_THROW(team.barrier(), Error);
        } else {
          BOOST_TEST((error.code() == ErrorCode::io));
          BOOST_TEST(run.weights.holds(0));
        }
      }
    }
    BOOST_TEST(halfway > 0);
  }
  BOOST_TEST(listing() == before);
}

BOOST_AUTO_TEST_CASE(a_flipped_bit_in_any_byte_is_caught_or_harmless) {
  const std::string path = varied_file();
  const std::string original = everything_in(path);
  std::int64_t caught = 0;
  for (auto byte = std::int64_t{rank()}; byte < std::int64_t(fs::file_size(path)); byte += size()) {
    const int bit = static_cast<int>(byte * 5 / 3 % 8);
    flip_bit(path, byte, bit);
    try {
      BOOST_TEST((everything_in(path) == original), "misread after a flip in byte " << byte);
    } catch (const Error& error) {
      BOOST_TEST((error.code() == ErrorCode::corrupt), "byte " << byte << ": " << error.what());
      ++caught;
    }
    flip_bit(path, byte, bit);
  }
  world().allreduce(&caught, 1);
  BOOST_TEST(caught > 4400 + 2000);  // The large array, and the metadata.
}

BOOST_AUTO_TEST_CASE(a_file_cut_anywhere_is_caught) {
  const std::string path = varied_file();
  for (auto bytes = std::int64_t(fs::file_size(path)) - 1 - rank(); bytes >= 0; bytes -= 97) {
    fs::resize_file(path, bytes);
    BOOST_TEST(refused(ErrorCode::corrupt, {path}, [&] { everything_in(path); }));
  }
}

BOOST_AUTO_TEST_SUITE_END()
BOOST_AUTO_TEST_SUITE(other_models)

BOOST_AUTO_TEST_CASE(the_differences_are_listed_and_nothing_is_touched) {
  {
    Item item(world());
    item.add({"parameters", "same", "", f32, {9}}).add({"parameters", "wider", "", f32, {2, 3}});
    item.add({"buffers", "gone", "", f32, {4}}).add({"optimizer", "same", "sum", f32, {9}});
    item.add({"optimizer", "same", "step", i64}).fill(1);
    Checkpoints checkpoints(world(), folder());
    checkpoints.track(item);
    checkpoints.save(1);
  }
  Item item(world());
  item.add({"parameters", "same", "", f32, {9}}).add({"parameters", "wider", "", f32, {3, 2}});
  item.add({"parameters", "new"}).add({"optimizer", "same", "step", i32}).fill(2);
  Checkpoints checkpoints(world(), folder());
  checkpoints.track(item);
  BOOST_TEST(refused(ErrorCode::mismatch,
                     {file_of(1), "/parameters/wider is f32[2,3] in the file, and f32[3,2] here",
                      "/parameters/new is not in the file", "/buffers/gone is only in the file",
                      "/optimizer/same/sum is only in the file", "step is i64[] in the file"},
                     [&] { checkpoints.restore(); }));
  BOOST_TEST(item.holds(2));
  BOOST_TEST(listing() == Names{"step-000000001.h5"});
}

BOOST_AUTO_TEST_CASE(a_sampler_of_other_data_refuses_before_anything_is_touched) {
  {
    Sampler sampler(world(), {.samples = 100, .batch = 10});
    Run run(world());
    run.checkpoints.track(sampler);
    run.save(1);
  }
  Sampler sampler(world(), {.samples = 90, .batch = 10});
  Run run(world());
  run.checkpoints.track(sampler);
  BOOST_TEST(refused(ErrorCode::mismatch, {file_of(1), "100 samples"},
                     [&] { run.checkpoints.restore(); }));
  BOOST_TEST(run.weights.holds(0));
  world().barrier();
}

BOOST_AUTO_TEST_SUITE_END()
BOOST_AUTO_TEST_SUITE(reading)

BOOST_AUTO_TEST_CASE(any_range_of_an_array) {
  Run run(world());
  run.commit(1);
  const CheckpointFile file(folder());
  const std::int64_t end = run.weights.bytes();
  const auto marks = {std::int64_t{0}, block - 1, block, (2 * block) + 1, end - 7, end};
  for (const std::int64_t first : marks) {
    for (const std::int64_t last : marks) {
      if (last < first) continue;
      Bytes found(last - first);
      file.read("/arrays/weights", found.data(), first, last - first);
      BOOST_TEST((found == noise(1, last - first, first)));
    }
  }
  std::byte one{};
  CHECK_ERROR(file.read("/arrays/weights", &one, end, 1), invalid_argument, "which has 524388");
  CHECK_ERROR(file.read("/arrays/other", &one, 0, 1), invalid_argument, "has no array");
}

BOOST_AUTO_TEST_CASE(the_host_program_keeps_its_own_use_of_hdf5) {
  H5E_auto2_t original = nullptr;
  void* original_data = nullptr;
  H5Eget_auto2(H5E_DEFAULT, &original, &original_data);
  int complaints = 0;
  const H5E_auto2_t count = [](hid_t, void* counter) { return ++*static_cast<int*>(counter), 0; };
  H5Eset_auto2(H5E_DEFAULT, count, &complaints);

  Run run(world());
  run.commit(1);
  run.save(2);
  const hid_t held_open = H5Fopen(file_of(1).c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
  BOOST_TEST(H5Lexists(held_open, "arrays", H5P_DEFAULT) > 0);
  run.checkpoints.wait();
  on_root([] { fs::resize_file(file_of(2), 100); });
  standard_error_of([&] { run.checkpoints.restore(); });
  BOOST_TEST(run.weights.holds(1));
  BOOST_TEST(complaints == 0);

  BOOST_TEST(H5Fget_obj_count(H5F_OBJ_ALL, H5F_OBJ_FILE | H5F_OBJ_DATASET) == 1);
  H5Fclose(held_open);
  H5Fclose(held_open);
  BOOST_TEST(complaints == 1);
  H5Eset_auto2(H5E_DEFAULT, original, original_data);
}

BOOST_AUTO_TEST_CASE(the_host_program_may_close_hdf5_between_any_two_calls) {
  Run run(world());
  for (const int step : {1, 2}) {
    H5close();
    run.save(step);
    H5close();
    run.checkpoints.wait();
    const CheckpointFile file(folder());
    H5close();
    file.verify();
    run.weights.fill(0);
    BOOST_TEST((run.checkpoints.restore() && run.weights.holds(step)));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
