// The table of bytes held and bytes sent in docs/precision.md, against the team's own accounts and
// against what reaches MPI.
#include <lockstep/optimizer.hpp>

#include <array>
#include <utility>

#include "support/checks.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

TEST_LAUNCHES("cpu:1 shm:3 mpi:2,3 two-hosts:4,6 cuda:1 nccl:2,3");

namespace {

/// What this rank has sent, by the receiver's rank in MPI_COMM_WORLD.
std::vector<std::int64_t> sent;

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag,
                         MPI_Comm comm, MPI_Request* request) {
  if (!sent.empty()) {
    MPI_Group group = MPI_GROUP_NULL, everyone = MPI_GROUP_NULL;
    int receiver = 0, element = 0;
    MPI_Comm_group(comm, &group);
    MPI_Comm_group(MPI_COMM_WORLD, &everyone);
    MPI_Group_translate_ranks(group, 1, &to, everyone, &receiver);
    MPI_Group_free(&group);
    MPI_Group_free(&everyone);
    MPI_Type_size(type, &element);
    sent[static_cast<std::size_t>(receiver)] += std::int64_t{count} * element;
  }
  return PMPI_Isend(data, count, type, to, tag, comm, request);
}

namespace lockstep::test {
namespace {

/// Whole pages for any of the teams, so that padding does not count.
constexpr std::int64_t parameters = std::int64_t{16'384} * 96;

/// A row of the table, in bytes a parameter under AdamW.
struct Mode {
  const char* name;
  DType type;
  ReplicaOptions options;
  Sharding shard;
  double held;     ///< By every rank, on a team of several,
  double divided;  ///< and this much more, divided by the ranks.
  double reduced;  ///< `Counters::reduced_bytes`.
  double sent;     ///< By every rank, times (N - 1) / N.
  int grains = 1;
};

constexpr ReplicaOptions exact{}, means{.grain = Reduction::mean},
    compressed{.compress = Compression::bf16};
constexpr ReplicaOptions in_place{.grain = Reduction::mean, .accumulation = Accumulation::in_place};
constexpr ReplicaOptions both{.compress = Compression::bf16,
                              .accumulation = Accumulation::in_place};
constexpr Sharding whole = Sharding::off, sharded = Sharding::on;

constexpr std::array modes = {
    Mode{"f32", f32, means, whole, 16, 0, 4, 8},
    Mode{"f32 sharded", f32, means, sharded, 8, 8, 4, 8},
    Mode{"f32 compressed", f32, compressed, whole, 16, 0, 2, 4},
    Mode{"f32 compressed sharded", f32, compressed, sharded, 8, 8, 2, 6},
    Mode{"bf16", bf16, means, whole, 20, 0, 4, 8},
    Mode{"bf16 sharded", bf16, means, sharded, 4, 16, 4, 6},
    Mode{"bf16 compressed", bf16, compressed, whole, 20, 0, 2, 4},
    Mode{"bf16 compressed sharded", bf16, compressed, sharded, 4, 16, 2, 4},
    Mode{"bf16 in place", bf16, in_place, whole, 16, 0, 2, 4, 3},
    Mode{"bf16 in place sharded", bf16, in_place, sharded, 4, 12, 2, 4, 3},
    Mode{"bf16 in place compressed", bf16, both, whole, 16, 0, 2, 4, 3},
    Mode{"bf16 in place compressed sharded", bf16, both, sharded, 4, 16, 2, 4, 3},
    Mode{"f32 sums in grains", f32, exact, whole, 16, 0, 4, 8, 3},
    Mode{"f32 means in grains", f32, means, whole, 20, 0, 4, 8, 3},
    Mode{"bf16 in grains", bf16, means, whole, 20, 0, 4, 8, 3},
    Mode{"bf16 in grains sharded", bf16, means, sharded, 8, 16, 4, 6, 3},
};

struct Costs {
  double held, reduced, sent, sent_to_other_hosts;  ///< Each is a mean over the ranks.
};

/// Leaves out the buffers whose size does not depend on the model's.
double held_by(Team& team) {
  std::int64_t bytes = 0;
  for (const MemoryUse& use : team.memory()) {
    if (use.purpose == "transport" || use.purpose == "reduction" || use.purpose == "compression")
      continue;
    bytes += on_gpu() ? use.device_bytes : use.host_bytes;
  }
  return static_cast<double>(bytes);
}

using Ending = std::function<void(Replica&, Optimizer&)>;
void plain_step(Replica& /*model*/, Optimizer& optimizer) { optimizer.step(); }

Costs measure(Team& team, const Mode& mode, const Ending& end_step = plain_step) {
  const double held_before = held_by(team);
  const std::int64_t reduced_before = team.counters().reduced_bytes;
  Replica model(team, {parameter("w", mode.type, {parameters})}, mode.options);
  Optimizer optimizer(model, AdamW{}, {.shard = mode.shard});
  sent.assign(static_cast<std::size_t>(size()), 0);
  for (int grain = 0; grain < mode.grains; ++grain) {
    model.begin({.index = (team.rank() * mode.grains) + grain,
                 .weight = 3,
                 .last = grain + 1 == mode.grains});
    model.ready(0);
  }
  end_step(model, optimizer);

  std::array<double, 4> totals = {
      held_by(team) - held_before,
      static_cast<double>(team.counters().reduced_bytes - reduced_before)};
  for (int receiver = 0; const std::int64_t bytes : std::exchange(sent, {})) {
    totals[2] += static_cast<double>(bytes);
    // The ranks of the world are dealt to two hosts in turn.
    if (receiver++ % 2 != rank() % 2) totals[3] += static_cast<double>(bytes);
  }
  team.allreduce(totals.data(), std::ssize(totals));
  for (double& total : totals) total /= static_cast<double>(parameters * size());
  return {totals[0], totals[1], totals[2], totals[3]};
}

Verdict within_2_percent(double actual, double expected) {
  return near({actual}, {expected}, 0.02 * expected);
}

BOOST_AUTO_TEST_CASE(each_mode_holds_and_sends_what_the_manual_says) {
  Team& team = world();
  for (const Mode& mode : modes) {
    BOOST_TEST_CONTEXT(mode.name) {
      const Costs costs = measure(team, mode);
      if (size() == 1) {
        const bool has_partial_sums = mode.grains > 1 &&
                                      mode.options.accumulation == Accumulation::exact &&
                                      (mode.type == bf16 || mode.options.grain == Reduction::mean);
        BOOST_TEST(within_2_percent(costs.held, has_partial_sums ? 20 : 16));
        continue;
      }
      BOOST_TEST(within_2_percent(costs.held, mode.held + (mode.divided / size())));
      BOOST_TEST(costs.reduced == mode.reduced);
      if (team.transport() == TransportKind::mpi && team.nodes() == 1)
        BOOST_TEST(within_2_percent(costs.sent, mode.sent * (size() - 1) / size()));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_step_that_is_assessed_or_skipped_sends_no_more_than_a_plain_one) {
  if (size() == 1 || world().transport() != TransportKind::mpi)
    return skip("counts what MPI sends");
  const auto assessed = [](bool skips) {
    return [skips](Replica& model, Optimizer& optimizer) {
      model.assess();
      skips ? optimizer.skip() : optimizer.step();
    };
  };
  for (const Mode& mode : {modes[1], modes[4], modes[9]}) {
    BOOST_TEST_CONTEXT(mode.name) {
      const Costs plain = measure(world(), mode);
      const Costs taken = measure(world(), mode, assessed(false));
      BOOST_TEST(near({taken.sent, taken.held}, {plain.sent, plain.held}, 1e-3));
      BOOST_TEST(measure(world(), mode, assessed(true)).sent <=
                 (mode.shard == sharded ? 0.51 : 1.001) * plain.sent);
    }
  }
}

BOOST_AUTO_TEST_CASE(no_more_crosses_between_nodes_than_in_a_ring) {
  if (world().nodes() == 1) return skip("needs two hosts");
  MPI_Comm by_host = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, 0, rank() % 2, &by_host);
  Team team(by_host);
  MPI_Comm_free(&by_host);
  // In a ring of f32, one rank of each host sends its 8 (N - 1) / N bytes to the other host.
  const double ring = 2 * 8.0 * (size() - 1) / size() / size();
  for (const Mode& mode : modes) {
    BOOST_TEST_INFO(mode.name);
    const bool shrinks =
        mode.options.compress != Compression::none && !(mode.type == f32 && mode.shard == sharded);
    BOOST_TEST(measure(team, mode).sent_to_other_hosts <= (shrinks ? 0.8 : 1.1) * ring);
  }
  for (const int grains : {1, 2}) {
    BOOST_TEST_INFO("reproducible, with " << grains << " grains");
    const Mode mode{"", f32, {.reproducible = true}, whole, 0, 0, 0, 0, grains};
    BOOST_TEST(measure(team, mode).sent_to_other_hosts <= 1.11 * ring);
  }
}

}  // namespace
}  // namespace lockstep::test
