// Exports of a live replica, and what happens around them. test_exchange.py checks the format.
#include <lockstep/lockstep.hpp>

#include <cerrno>
#include <cmath>
#include <filesystem>
#include <thread>

#include "checkpoint/exchange/export_files.hpp"
#include "checkpoint/file_calls.hpp"
#include "checkpoint/fixtures.hpp"
#include "support/tensors.hpp"

namespace lockstep::test {
namespace {

/// Two tensors, which are two shards if each gets its own file.
struct Pair {
  void export_filled(double value, const std::string& path, const ExportOptions& options = {}) {
    for (const TensorId id : {0, 1}) tensors.fill_values(id, value);
    export_parameters(world(), model, path, options);
  }
  bool loads_as(double value, const std::string& path) {
    for (const TensorId id : {0, 1}) tensors.fill_values(id, -1);
    load_parameters(world(), model, path);
    return all_are(tensors.values(0), value) && all_are(tensors.values(1), value);
  }

  Replica model{world(), {parameter("a", f32, {40'000}), parameter("b", f32, {40'000})}};
  Tensors tensors{world(), model};
};

BOOST_AUTO_TEST_SUITE(exchange)

BOOST_AUTO_TEST_CASE(an_export_follows_a_sharded_update_and_has_rank_0s_buffers) {
  Replica model(world(), {parameter("w", bf16, {50'000}), buffer("mean", f32, {3}),
                          rank_state("random", u32, {2})});
  Optimizer optimizer(model, SGD{.lr = 0.5}, {.shard = Sharding::on});
  const Tensors tensors(world(), model);
  tensors.fill_values(1, 7 + rank());
  tensors.backward(3, {.index = rank()});
  optimizer.step();
  export_parameters(world(), model, folder());

  Replica copy(world(), {parameter("w", f32, {50'000}), buffer("mean", f32, {3})});
  BOOST_TEST(standard_error_of([&] { load_parameters(world(), copy, folder()); }).empty());
  BOOST_TEST(all_are(Tensors(world(), copy).values(0), -1.5));
  BOOST_TEST(all_are(Tensors(world(), copy).values(1), 7));
}

BOOST_FIXTURE_TEST_CASE(bad_arguments_are_refused_on_every_rank, Pair) {
  CHECK_ERROR(export_filled(1, folder(), {.shard_bytes = -1}), invalid_argument, "negative");
  CHECK_ERROR(export_filled(1, folder(), {.type = ExportType{9}}), invalid_argument, "9");
  CHECK_ERROR(export_filled(1, folder(), {.ema = true}), invalid_argument, "checkpoint");
  CHECK_ERROR(export_filled(1, ""), invalid_argument, "empty");
  CHECK_ERROR(export_filled(1e5, folder(), {.type = ExportType::f16}), not_finite,
              "too large for f16");
  BOOST_TEST(listing().empty());
  Replica reserved(world(), {buffer("__metadata__", u8, {1})});
  CHECK_ERROR(export_parameters(world(), reserved, folder()), invalid_argument, "__metadata__");

  export_filled(INFINITY, folder(), {.type = ExportType::f16});
  load_parameters(world(), model, folder());
  BOOST_TEST(std::isinf(tensors.values(1).back()));
}

BOOST_FIXTURE_TEST_CASE(a_failed_write_leaves_the_earlier_export_and_the_team, Pair) {
  export_filled(1, folder(), {.shard_bytes = 1});
  const Names before = listing();
  for (const std::string failing : {"pwrite", "fsync"}) {
    const Intercept disk([&](const FileCall& call) {
      return call.name == failing && call.path.find("00002-of") != std::string::npos ? EIO : 0;
    });
    CHECK_ERROR(export_filled(2, folder(), {.shard_bytes = 1}), io, "Input/output error");
  }
  BOOST_TEST(listing() == before);
  BOOST_TEST(loads_as(1, folder()));
}

BOOST_FIXTURE_TEST_CASE(ranks_never_mix_an_export_with_the_one_that_replaces_it, Pair) {
  const std::string path = folder() + "/current.safetensors";
  const std::string next = folder() + "/next.safetensors";
  export_filled(1, path);
  export_filled(2, next);
  bool replaced = false;
  const InterceptOpen replacement([&](const std::string& opened) {
    if (rank() != world().size() - 1 || opened != path || std::exchange(replaced, true)) return 0;
    std::this_thread::sleep_for(
        std::chrono::milliseconds(100));  // The other ranks open the old file meanwhile.
    std::filesystem::rename(next, path);
    return 0;
  });
  BOOST_TEST(loads_as(2, path));
}

BOOST_AUTO_TEST_CASE(of_two_exports_at_once_the_earlier_fails) {
  on_root([] {
    detail::ExportFiles earlier(folder(), 1);
    earlier.create(earlier.entry_name()).finish();
    detail::ExportFiles later(folder(), 1);
    later.create(later.entry_name()).write("later", 5, 0);
    later.commit();
    CHECK_ERROR(earlier.commit(), io, "a later export");
    BOOST_TEST(std::filesystem::file_size(folder() + "/model.safetensors") == 5);
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
