// What only the layers above a team ask of a transport: lists of ranges, exchanges, shared memory.
#include "base/access.hpp"
#include "device/numbers.hpp"
#include "support/array.hpp"
#include "support/checks.hpp"
#include "support/dice.hpp"
#include "support/test.hpp"
#include "support/world.hpp"
#include "team/team_state.hpp"
#include "team/variable.hpp"
#include "transport/staged/staged_transport.hpp"

namespace lockstep::test {
namespace {

using detail::Range;
using detail::Transport;

double value_at(int rank, std::int64_t index) {
  return static_cast<double>(index % 997 * 8 + rank);
}

/// Random ranges of f32, with gaps between them, in memory that the transport allocated or did not.
class Scattered {
 public:
  Scattered(Team& team, int seed, bool allocated) : team_(team) {
    Dice dice(seed);
    for (int left = dice.between(1, 24); left > 0; --left) {
      const std::int64_t count = dice.between(0, dice.pick({1, 40, 3000, 40'000}));
      spans_.push_back({total_, count, dice.between(0, size() - 1)});
      total_ += count + dice.between(1, 3);
    }
    if (allocated) {
      auto allocation = detail::Access::state(team)->allocate(4 * total_, "test");
      shared_ = allocation.shared;
      memory_ = std::move(allocation.memory);
      BOOST_CHECK(all_are(load(team, memory_.get(), f32, total_), 0));
    } else {
      memory_ = allocate(team, 4 * total_);
    }
    store(team, memory_.get(), f32, untouched());
  }

  [[nodiscard]] bool shared() const { return shared_; }

  [[nodiscard]] std::vector<Range> ranges() const {
    std::vector<Range> result(spans_.size());
    std::ranges::transform(spans_, result.begin(), [&](const Span& span) {
      return Range{detail::advance(memory_.get(), 4 * span.first), 4 * span.count, span.root,
                   shared_};
    });
    return result;
  }

  /// Whether the ranges hold `formula(root, index)`, and the gaps what they held before.
  template <class Formula>
  [[nodiscard]] Verdict holds(Formula formula) const {
    Numbers expected = untouched();
    for (const auto& [first, count, root] : spans_) {
      for (std::int64_t i = first; i < first + count; ++i) expected[i] = formula(root, i);
    }
    return equal(load(team_, memory_.get(), f32, total_), expected);
  }

 private:
  struct Span {
    std::int64_t first, count;
    int root;
  };

  [[nodiscard]] Numbers untouched() const {
    return tabulate(total_, [](std::int64_t i) { return value_at(rank(), i); });
  }

  Team& team_;
  std::vector<Span> spans_;
  std::int64_t total_ = 0;
  std::shared_ptr<void> memory_;
  bool shared_ = false;
};

void check_lists(Team& team, Transport& transport, int seed, bool allocated) {
  detail::Monitor& monitor = detail::Access::state(team)->monitor();
  const Scattered summed(team, seed, allocated);
  BOOST_TEST(summed.shared() == (allocated && team.transport() == TransportKind::shm));
  monitor.run(transport.allreduce(summed.ranges(), f32, Op::sum, nullptr));
  BOOST_CHECK(summed.holds([](int /*root*/, std::int64_t i) {
    return size() * (value_at(0, i) + value_at(size() - 1, i)) / 2;
  }));

  const Scattered spread(team, seed, allocated);
  monitor.run(transport.broadcast(spread.ranges(), nullptr));
  BOOST_CHECK(spread.holds(value_at));
}

/// An element that was finished twice, not at all, or before its last term, has another value.
void check_finish(Team& team, int seed, bool allocated) {
  detail::TeamState& state = *detail::Access::state(team);
  const detail::Finish finish = [](std::byte* data, std::int64_t bytes) {
    for (float& sum : std::span(detail::as<float>(data), bytes / 4)) sum = (2 * sum) + 1;
  };
  const Scattered summed(team, seed, allocated);
  state.monitor().run(state.transport().sum_and_finish(summed.ranges(), f32, finish));
  BOOST_CHECK(summed.holds([](int /*root*/, std::int64_t i) {
    return (size() * (value_at(0, i) + value_at(size() - 1, i))) + 1;
  }));
}

/// Each pair of ranks swaps two messages, whose lengths differ with the direction and may be 0.
void check_exchange(Team& team, Transport& transport, int seed) {
  const auto message = [seed](int from, int to, int number) {
    Dice dice(seed, from, to, number);
    return tabulate(dice.between(0, dice.pick({0, 10, 5000})),
                    [&](auto) { return dice.uniform(); });
  };
  std::vector<Array> outgoing, incoming;
  std::vector<Range> sends, receives;
  std::vector<Numbers> expected;
  for (const int number : {0, 1}) {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      const Array& out = outgoing.emplace_back(team, f64, message(rank(), peer, number));
      sends.push_back({out.data(), 8 * out.count(), peer});
      expected.push_back(message(peer, rank(), number));
      const Array& in = incoming.emplace_back(team, f64, filled(std::ssize(expected.back()), -1));
      receives.push_back({in.data(), 8 * in.count(), peer});
    }
  }
  detail::Access::state(team)->monitor().run(transport.alltoall(sends, receives, nullptr));
  for (std::size_t i = 0; i < incoming.size(); ++i) {
    BOOST_CHECK(equal(incoming[i].numbers(), expected[i]));
  }
}

void check_transport(Team& team, Transport& transport) {
  for (int seed = 0; seed < 4; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    check_lists(team, transport, seed, seed % 2 == 0);
    check_exchange(team, transport, seed);
  }
}

}  // namespace

BOOST_AUTO_TEST_CASE(lists_of_ranges_match_a_plain_reference) {
  for (const char* bytes : {"1MiB", "8000"}) {
    const ScopedVariable piece("LOCKSTEP_PIECE", bytes);
    Team team(MPI_COMM_WORLD);
    check_transport(team, detail::Access::state(team)->transport());
    for (int seed = 0; !on_gpu() && size() > 1 && seed < 8; ++seed) {
      BOOST_TEST_INFO("seed " << seed);
      check_finish(team, seed, seed % 2 == 0);
    }
  }
}

// On the host the copies are plain ones, so this shows the batching and not the stream order.
BOOST_AUTO_TEST_CASE(the_staged_transport_batches_rightly_on_any_device) {
  Team team(MPI_COMM_WORLD);
  detail::TeamState& state = *detail::Access::state(team);
  const auto staged =
      detail::make_staged_transport(state.device(), state.transport(detail::Space::host),
                                    {.rank = rank(), .size = size(), .piece_bytes = 12'800});
  check_transport(team, *staged);
}

BOOST_AUTO_TEST_CASE(a_large_allocation_is_zeroed_summed_and_accounted_for) {
  constexpr std::int64_t count = 1 << 20;
  Team team(MPI_COMM_WORLD);
  detail::TeamState& state = *detail::Access::state(team);
  detail::Allocation allocation = state.allocate(4 * count, "test");
  void* const data = allocation.memory.get();
  BOOST_CHECK(all_are(load(team, data, f32, count), 0));
  store(team, data, f32, filled(count, 2));
  const Range range{data, 4 * count, 0, allocation.shared};
  state.monitor().run(state.transport().allreduce({&range, 1}, f32, Op::sum, nullptr));
  BOOST_CHECK(all_are(load(team, data, f32, count), 2 * size()));

  BOOST_TEST(held(team, "test") == 4 * count);
  BOOST_TEST(held(team, "transport") <= 32 * detail::mib);
  allocation.memory.reset();
  BOOST_TEST(held(team, "test") == 0);
}

}  // namespace lockstep::test
