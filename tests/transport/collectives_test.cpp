// A team's collectives, on whichever transport the launch asks for.
#include <algorithm>
#include <cmath>

#include "base/shape.hpp"
#include "support/array.hpp"
#include "support/checks.hpp"
#include "support/dice.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"
#include "team/variable.hpp"

TEST_LAUNCHES("cpu:1 shm:1,2,3,4,5 mpi:1,2,3,4,5 two-hosts:2,3,5 cuda:1 nccl:1,2,3 staged:2,3");

namespace lockstep::test {
namespace {

/// Whole numbers whose sums over 8 ranks are exact in every type.
Numbers contribution(int rank, DType type, std::int64_t count) {
  const bool is_unsigned = type == u8 || type == u16 || type == u32 || type == u64;
  Dice dice(rank, count);
  return tabulate(count, [&](std::int64_t) { return dice.between(is_unsigned ? 0 : -15, 15); });
}

Numbers plain_reduction(Op op, DType type, std::int64_t count) {
  Numbers result = contribution(0, type, count);
  for (int other = 1; other < size(); ++other) {
    std::ranges::transform(result, contribution(other, type, count), result.begin(),
                           [op](double a, double b) {
                             if (op == Op::sum) return a + b;
                             return op == Op::min ? std::min(a, b) : std::max(a, b);
                           });
  }
  return result;
}

void check_allreduce(Team& team, Op op, DType type, std::int64_t count, Memory memory) {
  const Array array(team, type, contribution(rank(), type, count), memory);
  team.allreduce(array.data(), count, type, op);
  BOOST_CHECK(equal(array.numbers(), plain_reduction(op, type, count)));
}

void check_broadcast(Team& team, int root, DType type, std::int64_t count, Memory memory) {
  const Array array(team, type, contribution(rank(), type, count), memory);
  team.broadcast(array.data(), count, type, root);
  BOOST_CHECK(equal(array.numbers(), contribution(root, type, count)));
}

void check_allgather(Team& team, DType type, std::int64_t count, Memory from, Memory to) {
  Numbers expected;
  for (int other = 0; other < size(); ++other) {
    std::ranges::copy(contribution(other, type, count), std::back_inserter(expected));
  }
  const Array mine(team, type, contribution(rank(), type, count), from);
  const Array all(team, type, filled(count * size(), 99), to);
  team.allgather(mine.data(), all.data(), count, type);
  BOOST_CHECK(equal(all.numbers(), expected));

  const Array in_place(team, type, filled(count * size(), 99), to);
  store(team, in_place.data(count * rank()), type, contribution(rank(), type, count));
  team.allgather(in_place.data(count * rank()), in_place.data(), count, type);
  BOOST_CHECK(equal(in_place.numbers(), expected));
}

void check_every_type(Team& team, std::int64_t count) {
  for (const DType type : {f16, bf16, f32, f64, i8, u8, i16, u16, i32, u32, i64, u64}) {
    BOOST_TEST_INFO_SCOPE(name_of(type) << "[" << count << "]");
    if (team.transport() == TransportKind::nccl && (type == i16 || type == u16)) {
      CHECK_ERROR(check_allreduce(team, Op::sum, type, count, Memory::device), unsupported,
                  "NCCL cannot reduce");
    } else {
      for (const Op op : {Op::sum, Op::min, Op::max}) {
        check_allreduce(team, op, type, count, Memory::device);
      }
    }
    check_broadcast(team, static_cast<int>(type) % size(), type, count, Memory::device);
    check_allgather(team, type, count, Memory::device, Memory::device);
  }
}

/// Sums that round, so that any difference in the order of the terms shows.
Numbers inexact_sum(Team& team, DType type) {
  constexpr std::int64_t count = 20'011;
  Dice dice(rank());
  const Array array(team, type, tabulate(count, [&](auto) { return dice.uniform(-1, 1) / 3; }));
  team.allreduce(array.data(), count, type);
  return array.numbers();
}

}  // namespace

BOOST_AUTO_TEST_CASE(collectives_match_a_plain_reference) {
  Team team(MPI_COMM_WORLD);
  std::string expected = std::getenv("LOCKSTEP_TRANSPORT");
  if (expected == "auto" && size() == 1) expected = "none";
  if (expected == "auto") expected = team.nodes() == size() ? "mpi" : "shm";
  BOOST_TEST(name_of(team.transport()) == expected);
  BOOST_TEST((team.device() == DeviceKind::cuda) == on_gpu());

  check_every_type(team, 1031);
  for (const Memory memory : memories_of(team)) {
    for (const std::int64_t count : {0, 1, 4097, 600'001}) {
      BOOST_TEST_INFO_SCOPE(count << " elements in memory " << static_cast<int>(memory));
      check_allreduce(team, Op::sum, f32, count, memory);
      check_broadcast(team, size() - 1, f32, count, memory);
      check_allgather(team, f32, count / 4, memory, memory);
    }
    check_allgather(team, i32, 7, memory, Memory::host);
    check_allgather(team, i32, 7, memory, Memory::device);
  }
}

BOOST_AUTO_TEST_CASE(small_pieces_split_every_collective) {
  const ScopedVariable piece("LOCKSTEP_PIECE", "192");
  Team team(MPI_COMM_WORLD);
  check_every_type(team, 211);
  Dice dice(7);
  for (int trial = 0; trial < 10; ++trial) {
    check_allreduce(team, Op::sum, dice.pick({u8, bf16, f64}), dice.between(1, 900), Memory::host);
  }
}

BOOST_AUTO_TEST_CASE(every_rank_gets_the_same_bits_whatever_the_piece) {
  const ScopedVariable piece("LOCKSTEP_PIECE", "4KiB");
  Team in_pieces(MPI_COMM_WORLD);
  const ScopedVariable whole("LOCKSTEP_PIECE", "1MiB");
  Team team(MPI_COMM_WORLD);
  for (const DType type : {bf16, f32, f64}) {
    const Numbers mine = inexact_sum(team, type);
    Numbers first = mine;
    MPI_Bcast(first.data(), static_cast<int>(first.size()), MPI_DOUBLE, 0, MPI_COMM_WORLD);
    BOOST_CHECK(equal(mine, first));
    BOOST_CHECK(equal(inexact_sum(in_pieces, type), mine));
  }
}

BOOST_AUTO_TEST_CASE(gpu_collectives_follow_their_stream_and_replay_in_a_graph) {
  if (!on_gpu()) return skip("needs a GPU");
  constexpr std::int64_t count = 1000;
  Team team(MPI_COMM_WORLD);
  const auto stream = make_stream(team);
  const Array one(team, f32, {1});
  const Array array(team, f32, filled(count, 0));
  const auto add_and_sum = [&] {
    gpu::add_scaled(static_cast<float*>(array.data()), count, 1, static_cast<float*>(one.data()),
                    stream.get());
    team.allreduce(array.data(), count, f32, Op::sum, stream.get());
  };
  const auto delay = gpu::spin(stream.get(), 0.1);
  add_and_sum();
  double expected = size();
  BOOST_CHECK(all_are(array.numbers(stream.get()), expected));

  if (team.transport() == TransportKind::mpi) return;
  const auto replay = gpu::capture(stream.get(), add_and_sum);
  for (int turn = 0; turn < 3; ++turn) {
    replay();
    expected = (expected + 1) * size();
  }
  BOOST_CHECK(all_are(array.numbers(stream.get()), expected));
  team.wait();
}

}  // namespace lockstep::test
