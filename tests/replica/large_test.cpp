// Tensors of more than 2^31 elements, on a card that has no room for a copy.
#include <lockstep/optimizer.hpp>

#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

TEST_LAUNCHES("shm:2 mpi:2 nccl:2 staged:2 large timeout:600");

namespace lockstep::test {
namespace {

constexpr std::int64_t gibibyte = 1 << 30;

/// The ends, both sides of the 31- and 32-bit limits in bytes and elements, and a spread between.
std::vector<std::int64_t> probes(std::int64_t count) {
  std::vector<std::int64_t> places = {count - 1};
  for (std::int64_t limit = 1 << 29; limit < count; limit *= 2)
    places.insert(places.end(), {limit - 1, limit});
  for (std::int64_t place = 0; place < count; place += count / 13) places.push_back(place);
  return places;
}

double mark(std::int64_t place) { return static_cast<double>(1 + place % 251); }

void write_marks(void* data, DType type, std::int64_t count) {
  for (const std::int64_t place : probes(count)) {
    store(world(), static_cast<std::byte*>(data) + place * size_of(type), type, {mark(place)});
  }
}

Verdict has_marks(const void* data, DType type, std::int64_t count, double factor = 1) {
  Numbers actual;
  Numbers expected;
  for (const std::int64_t place : probes(count)) {
    const void* element = static_cast<const std::byte*>(data) + place * size_of(type);
    actual.push_back(load(world(), element, type, 1).front());
    expected.push_back(factor * mark(place));
  }
  return equal(actual, expected);
}

/// Collective. Leaves 1 GiB free on each GPU, be it shared or not.
std::shared_ptr<void> fill_the_card() {
  std::shared_ptr<void> filler;
  for (int turn = 0; turn < size() && on_gpu(); ++turn) {
    world().barrier();
    const std::int64_t spare = world().free_bytes() - gibibyte;
    if (turn == rank() && spare > 0) filler = allocate(world(), spare);
  }
  world().barrier();
  return filler;
}

BOOST_AUTO_TEST_SUITE(large)

BOOST_AUTO_TEST_CASE(replication_needs_no_spare_memory) {
  for (const std::int64_t count : {2'000'000'000LL, 2'750'000'000LL}) {
    const Array tiny(world(), f32, {rank() + 1.0});
    const std::shared_ptr<void> huge = allocate(world(), 4 * count);
    if (rank() == 0) write_marks(huge.get(), f32, count);
    std::shared_ptr<void> filler = fill_the_card();
    const std::int64_t free_before = world().free_bytes();
    const std::int64_t held_before = held(world());

    Replica model(world(), {buffer("tiny", f32, {}).at(tiny.data()),
                            buffer("huge", f32, {count}).at(huge.get())});
    model.replicate();
    BOOST_TEST(all_are(tiny.numbers(), 1));
    BOOST_TEST(has_marks(huge.get(), f32, count));
    BOOST_TEST(held(world()) - held_before <= 32 << 20);
    if (on_gpu()) BOOST_TEST(free_before - world().free_bytes() <= size() * (32 << 20));
    // On a shared GPU, no rank may allocate again until every rank's filler is gone.
    filler.reset();
    world().barrier();
  }
}

BOOST_AUTO_TEST_CASE(a_step_reaches_every_element) {
  constexpr std::int64_t count = 2 * gibibyte + 100'001;
  Replica model(world(), {parameter("huge", f32, {count})}, {.result = Reduction::sum});
  Optimizer optimizer(model, SGD{.lr = 1}, {.shard = Sharding::off});
  model.begin();
  write_marks(model.gradient(0), f32, count);
  model.ready(0);
  optimizer.step();
  BOOST_TEST(has_marks(model.values(0), f32, count, -size()));
  BOOST_TEST(has_marks(model.gradient(0), f32, count, 0));
  BOOST_CHECK_NO_THROW(model.check_identical());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
