// What is saved comes back: on any ranks, from any memory, under any name.
#include <fmt/format.h>

#include "checkpoint/fixtures.hpp"
#include "support/dice.hpp"
#include "support/test.hpp"

TEST_LAUNCHES("cpu:1,3 two-hosts:4 nccl:2 staged:2");

namespace lockstep::test {
namespace {

using detail::Distribution;

/// Sizes on both sides of a page and of a block, in every type, memory and distribution.
Item random_item(Team& team, int seed, bool with_rank_state) {
  Dice dice(seed);
  Item item(team);
  const std::vector<Memory> memories = memories_of(team);
  for (int i = 0, arrays = dice.between(1, 12); i < arrays; ++i) {
    const auto type = static_cast<DType>(dice.between(0, static_cast<int>(u64)));
    const auto near = dice.pick<std::int64_t>({1, 1000, 4096, 30'000, block, 5 * block});
    const std::int64_t count =
        std::max<std::int64_t>(near / size_of(type) + dice.between(-1, 1), 0);
    const auto shape = dice.pick<Shape>({{}, {count}, {count}, {count}, {3, count, 1}});
    const auto distribution = static_cast<Distribution>(dice.between(0, with_rank_state ? 2 : 1));
    item.add({"optimizer", fmt::format("t{}", 7 * i % 12), "sum", type, shape, distribution},
             memories[dice.between(0, static_cast<int>(memories.size()) - 1)]);
  }
  return item;
}

BOOST_AUTO_TEST_SUITE(round_trips)

BOOST_AUTO_TEST_CASE(random_arrays_come_back) {
  for (int seed = 0; seed < (on_gpu() ? 6 : 20); ++seed) {
    BOOST_TEST_CONTEXT("seed " << seed) {
      Item item = random_item(world(), seed, true);
      const auto staging = Dice(seed, 1).pick<std::int64_t>({0, 1, 3 * block});
      Checkpoints checkpoints(world(), scratch() / std::to_string(seed),
                              {.staging_bytes = staging});
      checkpoints.track(item);
      BOOST_TEST(!checkpoints.restore());
      for (const int step : {1, 2}) {  // The second reuses the layout and the staging memory.
        item.fill(step);
        checkpoints.save(step);
      }
      item.fill(3);
      BOOST_TEST(checkpoints.restore());
      BOOST_TEST(item.holds(2));
      BOOST_TEST(checkpoints.step() == 2);
    }
  }
}

BOOST_AUTO_TEST_CASE(any_number_of_ranks_reads_what_any_other_wrote) {
  constexpr int seeds = 4;
  // Each team restores what the one before it saved.
  for (int step = 0; const int ranks : {size(), std::max(size() - 1, 1), 1, size()}) {
    on_first_ranks(ranks, [&](Team& team) {
      for (int seed = 0; seed < seeds; ++seed) {
        Item item = random_item(team, 100 + seed, false);
        item.fill(99);
        Checkpoints checkpoints(team, scratch() / std::to_string(seed));
        checkpoints.track(item);
        BOOST_TEST(checkpoints.restore() == (step > 0));
        if (step > 0) BOOST_TEST(item.holds(step));
        item.fill(step + 1);
        checkpoints.save(step + 1);
      }
    });
    ++step;
  }
}

BOOST_AUTO_TEST_CASE(sharded_and_replicated_runs_read_each_other) {
  for (int step = 0;
       const auto kind : {Distribution::sharded, Distribution::replicated, Distribution::sharded}) {
    Item item(world());
    item.add({"optimizer", "w", "exp_avg", f32, {300, 301}, kind});
    item.add({"optimizer", "b", "exp_avg", f32, {7}, kind});
    item.fill(99);
    Checkpoints checkpoints(world(), folder());
    checkpoints.track(item);
    if (checkpoints.restore()) BOOST_TEST(item.holds(step));
    item.fill(++step);
    checkpoints.save(step);
  }
  BOOST_TEST(listing().size() == 3U);
}

BOOST_AUTO_TEST_CASE(rank_state_follows_the_rank_number_and_new_ranks_keep_theirs) {
  const int fewer = std::max(size() - 1, 1);
  for (int step = 0, before = 0; const int ranks : {fewer, size(), fewer}) {
    on_first_ranks(ranks, [&](Team& team) {
      const Blob stream(team, block + 24);
      stream.fill(-1);
      Checkpoints checkpoints(team, folder());
      checkpoints.track_rank_array("random", stream.data(), u64, {stream.bytes() / 8});
      checkpoints.restore();
      BOOST_TEST(checkpoints.restored_ranks() == before);
      BOOST_TEST(stream.holds(team.rank() < before ? (10 * step) + team.rank() : -1));
      stream.fill((10 * (step + 1)) + team.rank());
      checkpoints.save(step + 1);
    });
    ++step;
    before = ranks;
  }
}

BOOST_AUTO_TEST_CASE(values_and_text_of_any_length) {
  double best = 0;
  std::string notes;
  Checkpoints checkpoints(world(), folder());
  checkpoints.track_value("best", best);
  checkpoints.track_text("notes", notes);
  for (int step = 0; const std::string& text :
                     {std::string("naïve\0text", 11), std::string(), std::string(300'000, 'x')}) {
    best = 0.5 + step;
    notes = text;
    checkpoints.save(++step);
    best = -1;
    notes = std::string(3 + rank(), '?');
    BOOST_TEST(checkpoints.restore());
    BOOST_TEST(best == step - 0.5);
    BOOST_TEST((notes == text));
  }
}

BOOST_AUTO_TEST_CASE(any_name_and_prefix) {
  const std::vector<std::string> names = {".",   "..", "a/b",    "a%2Fb", "/",
                                          "%2E", " ",  "权重\n", "step",  std::string(1024, '/')};
  std::vector<Item> items;
  Checkpoints checkpoints(world(), folder());
  for (const std::string& prefix : names) {
    Item& item = items.emplace_back(world());
    for (const std::string& name : names) item.add({"parameters", name, "", f32, {3}});
    item.fill(static_cast<int>(items.size()));
    checkpoints.track_under(prefix, item);
  }
  checkpoints.save(0);
  for (const Item& item : items) item.fill(0);
  BOOST_TEST(checkpoints.restore());
  for (int seed = 0; const Item& item : items) BOOST_TEST(item.holds(++seed));
  BOOST_TEST(CheckpointFile(folder()).find("/parameters/a%2Fb/%2E") != nullptr);
}

BOOST_AUTO_TEST_CASE(shapes_can_be_read_before_anything_is_tracked) {
  {
    Run run(world());
    BOOST_TEST(run.checkpoints.peek().empty());
    run.save(4);
  }
  Checkpoints checkpoints(world(), folder());
  const std::vector<ArrayInfo> arrays = checkpoints.peek();
  BOOST_TEST_REQUIRE(arrays.size() == 1U);
  BOOST_TEST(arrays[0].path == "/arrays/weights");
  const Blob weights(world(), arrays[0].shape.at(0));
  checkpoints.track_array("weights", weights.data(), arrays[0].type, arrays[0].shape);
  BOOST_TEST(checkpoints.restore());
  BOOST_TEST(weights.holds(4));
}

BOOST_AUTO_TEST_CASE(parameters_are_converted_between_float_widths) {
  const Numbers exact = tabulate(70'001, [](auto i) { return (i % 2001 - 1000) / 7.0; });
  const auto track = [](Checkpoints& checkpoints, const Array& values, DType type) {
    Item item(world());
    item.state().saved = {{.group = "parameters",
                           .name = "w",
                           .type = type,
                           .shape = {values.count()},
                           .extents = {{0, values.count(), values.data()}}}};
    checkpoints.track(item);
  };
  for (const DType from : {f32, bf16}) {
    const std::string place = scratch() / name_of(from);
    const Array saved(world(), from, exact);
    Checkpoints saving(world(), place);
    track(saving, saved, from);
    saving.save(0);
    saving.wait();
    for (const DType to : {f16, bf16, f32, f64}) {
      const Array loaded(world(), to, filled(saved.count(), 0));
      Checkpoints loading(world(), place, {.read_only = true});
      track(loading, loaded, to);
      loading.restore();
      BOOST_TEST(equal(loaded.numbers(), tabulate(saved.count(), [&](auto i) {
                         return round_to(to, round_to(from, exact[i]));
                       })));
    }
  }
}

BOOST_AUTO_TEST_CASE(untracked_groups_and_optional_arrays_are_no_mismatch) {
  const detail::SavedArray weight = {"parameters", "w", "", f32, {5}};
  {
    Item model(world()), optimizer(world()), other(world());
    model.add(weight).add({.group = "loss_scale", .name = "scale", .optional = true}).fill(1);
    optimizer.add({"optimizer", "w", "sum", f32, {5}}).fill(1);
    other.add({"parameters", "v", "", f32, {6}}).fill(1);
    Checkpoints checkpoints(world(), folder());
    checkpoints.track(model, optimizer);
    checkpoints.track_under("critic", other);
    checkpoints.save(1);
  }
  Item model(world()), residual(world());
  model.add(weight).fill(2);
  residual.add({.group = "residual", .name = "w", .optional = true}).fill(2);
  Checkpoints checkpoints(world(), folder());
  checkpoints.track(model, residual);
  BOOST_TEST(checkpoints.restore());
  BOOST_TEST(model.holds(1));
  BOOST_TEST(residual.holds(2));
}

BOOST_AUTO_TEST_CASE(replicas_hear_of_a_restore_before_optimizers) {
  Item optimizer(world()), first(world()), second(world());
  optimizer.add({"optimizer", "a", "sum"}).fill(1);
  first.add({"parameters", "a"}).fill(1);
  second.add({"buffers", "b"}).fill(1);
  std::string order;
  optimizer.state().on_restored = [&] { order += "optimizer"; };
  first.state().on_restored = [&] { order += "first "; };
  second.state().on_restored = [&] { order += "second "; };
  Checkpoints checkpoints(world(), folder());
  checkpoints.track(optimizer, first, second);
  checkpoints.save(1);
  checkpoints.restore();
  BOOST_TEST(order == "first second optimizer");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
