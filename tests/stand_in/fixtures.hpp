// What the tests under the stand-in share.
#pragma once

#include <future>
#include <lockstep/lockstep.hpp>

#include "base/access.hpp"
#include "stand_in/cuda/stand_in.hpp"
#include "support/test.hpp"
#include "team/team_state.hpp"

namespace lockstep::stand_in {

inline constexpr std::int64_t mebibyte = 1 << 20;

/// Gives each case a machine on which nothing has been opened, and leaves the device to the
/// library.
struct FreshMachine {
  FreshMachine();
  ~FreshMachine();
  FreshMachine(const FreshMachine&) = delete;
  FreshMachine& operator=(const FreshMachine&) = delete;

  /// Collective. The ranks that give the same colour.
  MPI_Comm split(int colour);

  int local_rank = 0;
  int local_size = 0;

 private:
  std::vector<MPI_Comm> comms_;
};

/// Whether just these GPUs were ever opened, everything has been released, and no call failed.
boost::test_tools::predicate_result leaves_clean(const std::set<int>& gpus);

/// What a team of several ranks, each with its own GPU, picks in this build.
TransportKind best_transport();

/// On the current GPU.
std::shared_ptr<float> allocate_floats(std::int64_t count);
std::shared_ptr<CUstream_st> make_stream();

/// A number on the GPU, with a stream of its own.
struct Number {
  explicit Number(Team& team, float value) : team(team) {
    team.copy(data.get(), &value, sizeof value, stream.get());
  }
  void sum() const { team.allreduce(data.get(), 1, Op::sum, stream.get()); }
  [[nodiscard]] float read() const {
    float value = 0;
    team.copy(&value, data.get(), sizeof value, stream.get());
    return value;
  }

  Team& team;
  std::shared_ptr<CUstream_st> stream = make_stream();
  std::shared_ptr<float> data = allocate_floats(1);
};

inline detail::TeamState& state_of(Team& team) { return *detail::Access::state(team); }

/// Runs `function` on a thread that has never used CUDA.
template <class Function>
auto on_new_thread(Function function) {
  return std::async(std::launch::async, function).get();
}

/// Occupies a stream of the current GPU until it is destroyed.
class LongKernel {
 public:
  explicit LongKernel(Stream stream);

 private:
  std::promise<void> end_;
};

/// A small training job on its own stream: two dense tensors, a table, SGD and checkpoints.
/// Every weight starts at 64, and each step lowers the dense ones and row 3 of the table by 1.
struct Learner {
  Learner(Team& team, const std::string& folder, ReplicaOptions options = {},
          const OptimizerOptions& optimizer_options = {});

  void initialise();
  void step();
  /// Whether every tensor has the values that so many steps give.
  [[nodiscard]] bool has_taken(int steps);

  Team& team;
  std::shared_ptr<CUstream_st> stream = make_stream();
  Replica model;
  Optimizer optimizer;
  Checkpoints checkpoints;
  std::shared_ptr<float> row = allocate_floats(16);  ///< A row's index, and then its gradient.
};

}  // namespace lockstep::stand_in
