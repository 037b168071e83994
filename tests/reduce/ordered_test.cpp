// Sums by slices on more ranks than a test could launch: one process plays them all.
#include <cmath>
#include <deque>
#include <map>

#include "reduce/ordered/reduce_scatter.hpp"
#include "support/dice.hpp"
#include "support/test.hpp"

TEST_LAUNCHES("serial");

namespace lockstep::test {
namespace {

using namespace detail;

struct Traffic {
  std::int64_t messages = 0;
  std::int64_t bytes = 0;
};

struct Letter {
  Range range;
  int* unfinished;
};
/// Sends that wait for their receives, by sender and receiver.
using Mail = std::map<std::pair<int, int>, std::deque<Letter>>;

/// Buffers nothing, as NCCL does not, so a wrong order of exchanges never finishes.
class PlayedTransport final : public Transport {
 public:
  PlayedTransport(Device& device, Mail& mail, int rank)
      : Transport(device), mail_(mail), rank_(rank) {}

  [[nodiscard]] TransportKind kind() const override { return TransportKind::mpi; }
  Task allreduce(Ranges /*ranges*/, DType /*type*/, Op /*op*/, Stream /*stream*/) override {
    throw std::logic_error("allreduce");
  }
  Task reduce_scatter(Ranges /*parts*/, DType /*type*/, Op /*op*/, Stream /*stream*/) override {
    throw std::logic_error("reduce_scatter");
  }
  Task broadcast(Ranges /*ranges*/, Stream /*stream*/) override {
    throw std::logic_error("broadcast");
  }

  Task alltoall(Ranges sends, Ranges receives, Stream /*stream*/) override {
    int unfinished = static_cast<int>(sends.size());
    for (const Range& range : sends) {
      mail_[{rank_, range.rank}].push_back({range, &unfinished});
      count(range);
    }
    for (const Range& range : receives) {
      std::deque<Letter>& letters = mail_[{range.rank, rank_}];
      co_await until([&] { return !letters.empty(); });
      if (letters.front().range.bytes != range.bytes) throw std::logic_error("sizes differ");
      std::memcpy(range.data, letters.front().range.data, range.bytes);
      --*letters.front().unfinished;
      letters.pop_front();
      count(range);
    }
    co_await until([&] { return unfinished == 0; });
  }

  /// In both directions.
  [[nodiscard]] Traffic traffic() const { return traffic_; }

 private:
  void count(const Range& range) {
    ++traffic_.messages;
    traffic_.bytes += range.bytes;
  }

  Mail& mail_;
  int rank_;
  Traffic traffic_;
};

struct Job {
  std::vector<Run> runs;  ///< One a rank.
  int fan_in = 16;
  int owners = 1;
  int slice_length = 4;
  std::int64_t scratch_bytes = 2048;
  bool by_rank = false;

  [[nodiscard]] int ranks() const { return static_cast<int>(runs.size()); }
  [[nodiscard]] int length() const { return owners * slice_length; }
};

/// Of wild size, so that another order of additions gives other bits.
float term(std::int64_t index, int element) {
  Dice dice(index, element);
  const double fraction = dice.uniform(-1, 1);
  return static_cast<float>(std::ldexp(fraction, dice.between(-20, 20)));
}

/// The tree as its definition has it: pairs, then pairs of pairs.
float tree_sum(const Job& job, int element) {
  std::map<std::int64_t, float> level;
  for (const Run run : job.runs) {
    for (auto index = run.first; index < run.first + run.count; ++index) {
      level[index] = term(index, element);
    }
  }
  while (level.size() > 1) {
    std::map<std::int64_t, float> above;
    for (const auto& [index, value] : level) above[index / 2] += value;
    level = std::move(above);
  }
  return level.begin()->second;
}

class Player {
 public:
  Player(const Job& job, Device& device, Mail& mail, int rank)
      : job_(job),
        rank_(rank),
        transport_(device, mail, rank),
        plan_(job.by_rank ? SumPlan::by_rank(job.ranks(), rank, job.fan_in)
                          : SumPlan::by_index(job.runs, rank, job.fan_in)),
        arrays_(job.runs[rank].count + 1, std::vector<float>(job.length())),
        scratch_(job.scratch_bytes) {
    sums_.home = as<std::byte>(arrays_[0].data());
    for (auto& slot : std::span(arrays_).subspan(1))
      sums_.slots.push_back(as<std::byte>(slot.data()));
    add_own_terms();
  }

  Task run() {
    std::vector<Range> slices;
    slices.reserve(job_.owners);
    const std::int64_t bytes = job_.slice_length * size_of(f32);
    // The last ranks own them, so that owners are not always the first terms.
    for (int slice = 0; slice < job_.owners; ++slice) {
      slices.push_back({sums_.home + (slice * bytes), bytes, job_.ranks() - job_.owners + slice,
                        false, slice % 500 != 3});
    }
    const OrderedReduceScatter sum{transport_, host_kernels(), scratch_, rank_};
    co_await sum.run(plan_, plan_.nodes, sums_, slices, f32, nullptr);
    co_await doubling_allgather(transport_, slices, rank_, job_.ranks());
  }

  [[nodiscard]] const std::vector<float>& result() const { return arrays_[0]; }
  [[nodiscard]] Traffic traffic() const { return transport_.traffic(); }

 private:
  void add_own_terms() {
    const Run run = job_.runs[rank_];
    for (std::int64_t done = 1; done <= run.count; ++done) {
      for (int i = 0; i < job_.length(); ++i) {
        arrays_[0][i] =
            job_.by_rank ? static_cast<float>(rank_ + i) : term(run.first + done - 1, i);
      }
      const Run so_far{run.first, done};
      const std::vector<Addition> additions = done < run.count
                                                  ? sums_.merge_and_store(so_far, sums_.home)
                                                  : sums_.merge_last(so_far, sums_.home);
      host_kernels().add(additions, job_.length(), f32, nullptr);
    }
  }

  const Job& job_;
  int rank_;
  PlayedTransport transport_;
  SumPlan plan_;
  std::vector<std::vector<float>> arrays_;
  std::vector<std::byte> scratch_;
  PartialSums sums_;
};

struct Cost {
  Traffic busiest;
  int turns = 0;  ///< How often every rank had to be polled: the length of the longest chain.
};

/// Checks every rank's result.
Cost play(const Job& job) {
  const std::unique_ptr<Device> host = open_host();
  Mail mail;
  std::deque<Player> players;
  std::vector<Task> tasks;
  tasks.reserve(job.ranks());
  for (int rank = 0; rank < job.ranks(); ++rank) {
    tasks.push_back(players.emplace_back(job, *host, mail, rank).run());
  }
  Cost cost;
  // From the last rank down, so that a chain from the first rank up takes a turn for each link.
  for (bool done = false; !done; ++cost.turns) {
    if (cost.turns > 10'000) throw std::logic_error("deadlock");
    done = true;
    for (int rank = job.ranks(); rank-- > 0;) done = tasks[rank].poll() && done;
  }

  std::vector<float> expected(job.length());
  const int ranks = job.ranks();
  for (int i = 0; i < job.length(); ++i) {
    const int plain_sum = (ranks * (ranks - 1) / 2) + (ranks * i);
    expected[i] = job.by_rank ? static_cast<float>(plain_sum) : tree_sum(job, i);
  }
  BOOST_TEST(std::ranges::count(players, expected, &Player::result) == ranks);
  for (const Player& player : players) {
    cost.busiest.messages = std::max(cost.busiest.messages, player.traffic().messages);
    cost.busiest.bytes = std::max(cost.busiest.bytes, player.traffic().bytes);
  }
  return cost;
}

Job even_job(int ranks, int grains, bool by_rank) {
  Job job{.owners = ranks, .slice_length = 1, .scratch_bytes = 32'768, .by_rank = by_rank};
  for (int rank = 0; rank < ranks; ++rank)
    job.runs.push_back({std::int64_t{rank} * grains, grains});
  return job;
}

BOOST_AUTO_TEST_SUITE(relay)

BOOST_AUTO_TEST_CASE(any_runs_in_any_order_give_the_bits_of_the_tree) {
  for (int seed = 0; seed < 150; ++seed) {
    Dice dice(seed);
    Job job{.fan_in = dice.pick({2, 3, 4, 16}), .slice_length = dice.pick({1, 4, 19})};
    const int ranks = dice.between(1, 40);
    job.owners = dice.between(1, ranks);
    const int most_grains = dice.pick({1, 3, 11});
    for (std::int64_t next = 0; job.ranks() < ranks; next += job.runs.back().count) {
      if (dice.chance(0.1)) next += dice.pick({1, 5, 1 << 20});
      job.runs.push_back({next, dice.between(job.runs.empty() ? 1 : 0, most_grains)});
    }
    if (dice.chance(0.5)) dice.shuffle(job.runs);
    BOOST_TEST_INFO("seed " << seed);
    play(job);
  }
}

BOOST_AUTO_TEST_CASE(a_plain_sum_has_every_rank_once) {
  for (int ranks = 1; ranks <= 40; ++ranks) {
    for (const int fan_in : {2, 3, 16}) {
      Job job = even_job(ranks, 1, true);
      job.fan_in = fan_in;
      job.owners = std::min(ranks, 7);
      BOOST_TEST_INFO(ranks << " ranks, fan-in " << fan_in);
      play(job);
    }
  }
}

// Every rank owns a slice. In a stage, on the way up and on the way down, a rank may send a message
// for each branch and receive one; uneven branches can double that.
BOOST_AUTO_TEST_CASE(a_thousand_ranks_take_three_stages_and_no_rank_carries_much) {
  constexpr int stages = 3;
  for (const Job& job :
       {even_job(1025, 1, true), even_job(1000, 1, false), even_job(1000, 3, false)}) {
    const Cost cost = play(job);
    BOOST_TEST(cost.busiest.messages <= stages * 8 * job.fan_in);
    BOOST_TEST(cost.busiest.bytes <= 8 * job.length() * size_of(f32));
    BOOST_TEST(cost.turns <= 8 * stages);
  }
}

BOOST_AUTO_TEST_CASE(with_one_node_an_owner_hears_from_every_rank) {
  Job job = even_job(200, 1, true);
  job.fan_in = 200;
  BOOST_TEST(play(job).busiest.messages >= 2 * 199);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
