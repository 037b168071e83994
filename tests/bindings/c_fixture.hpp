#pragma once

#include <lockstep/lockstep.h>

#include <array>
#include <tuple>

#include "support/test.hpp"

#define OK(call) BOOST_TEST_REQUIRE((call) == LOCKSTEP_OK, #call ": " << lockstep_last_message())

/// Checks the status that `call` leaves, and that its message contains `text`.
#define FAILS(call, status, text) \
  BOOST_TEST(((void)(call), ::lockstep::test::left(LOCKSTEP_ERROR_##status, text)))

namespace lockstep::test {

inline boost::test_tools::predicate_result left(lockstep_status status, std::string_view text) {
  const std::string_view message = lockstep_last_message();
  boost::test_tools::predicate_result result(lockstep_last_status() == status &&
                                             message.find(text) != std::string::npos);
  result.message() << "got status " << lockstep_last_status() << ", " << message;
  return result;
}

/// One handle of each kind, over a model of a parameter, a table and a buffer, saved at step 0.
struct Handles {
  enum { weight_id, table_id, buffer_id };

  std::string folder = scratch();
  std::array<double, 6> weights = {1, 2, 3, 4, 5, 6};
  lockstep_team* team = nullptr;
  lockstep_replica* model = nullptr;
  lockstep_snapshots* snapshots = nullptr;
  lockstep_optimizer* optimizer = nullptr;
  lockstep_replica* fitted = nullptr;  ///< That of `lbfgs`.
  lockstep_lbfgs* lbfgs = nullptr;
  lockstep_sampler* sampler = nullptr;
  lockstep_reservoir* reservoir = nullptr;
  lockstep_statistics* statistics = nullptr;
  lockstep_stop* stop = nullptr;
  lockstep_checkpoints* checkpoints = nullptr;
  lockstep_checkpoint_file* file = nullptr;

  Handles() {
    OK(lockstep_team_create(MPI_COMM_WORLD, nullptr, &team));
    const std::int64_t shape[] = {3, 2};
    lockstep_tensor tensors[] = {lockstep_parameter("fc/weight", LOCKSTEP_F64, 2, shape),
                                 lockstep_table("table", LOCKSTEP_F32, 2, shape, 4),
                                 lockstep_buffer("mean", LOCKSTEP_F32, 0, nullptr)};
    tensors[weight_id].values = weights.data();
    OK(lockstep_replica_create(team, tensors, 3, nullptr, &model));
    OK(lockstep_snapshots_create(model, 2, &snapshots));

    const int tables[] = {table_id};
    lockstep_group groups[] = {lockstep_sgd(0.5), lockstep_sgd(0.25)};
    groups[1].tensors = tables;
    groups[1].count = 1;
    OK(lockstep_optimizer_create(model, groups, 2, nullptr, &optimizer));
    const lockstep_tensor unknown = lockstep_parameter("x", LOCKSTEP_F64, 0, nullptr);
    OK(lockstep_replica_create(team, &unknown, 1, nullptr, &fitted));
    OK(lockstep_lbfgs_create(fitted, nullptr, &lbfgs));
    lockstep_sampler_options batches = lockstep_sampler_defaults(10, 7);
    batches.grain = 2;
    batches.shuffle = false;
    OK(lockstep_sampler_create(team, &batches, &sampler));
    const lockstep_sample_field field = {"x", LOCKSTEP_F32, 2, shape};
    const lockstep_reservoir_options sizes = lockstep_reservoir_defaults(9, 3);
    OK(lockstep_reservoir_create(team, &field, 1, &sizes, &reservoir));
    OK(lockstep_statistics_create(team, 2, nullptr, &statistics));
    OK(lockstep_stop_create(team, nullptr, &stop));

    OK(lockstep_checkpoints_create(team, folder.c_str(), nullptr, &checkpoints));
    OK(lockstep_checkpoints_track_replica(checkpoints, nullptr, model));
    OK(lockstep_checkpoints_track_optimizer(checkpoints, nullptr, optimizer));
    OK(lockstep_checkpoints_track_sampler(checkpoints, "data", sampler));
    OK(lockstep_checkpoints_save(checkpoints, 0));
    OK(lockstep_checkpoints_wait(checkpoints));
    OK(lockstep_checkpoint_file_create(folder.c_str(), &file));
  }

  /// Parents first, which the API allows.
  ~Handles() {
    lockstep_team_destroy(&team);
    lockstep_replica_destroy(&model);
    lockstep_snapshots_destroy(&snapshots);
    lockstep_optimizer_destroy(&optimizer);
    lockstep_replica_destroy(&fitted);
    lockstep_lbfgs_destroy(&lbfgs);
    lockstep_sampler_destroy(&sampler);
    lockstep_reservoir_destroy(&reservoir);
    lockstep_statistics_destroy(&statistics);
    lockstep_stop_destroy(&stop);
    lockstep_checkpoints_destroy(&checkpoints);
    lockstep_checkpoint_file_destroy(&file);
  }

  Handles(const Handles&) = delete;
  Handles& operator=(const Handles&) = delete;

  template <class Handle>
  [[nodiscard]] Handle* of_kind() const {
    return std::get<std::remove_const_t<Handle>*>(std::tuple(team, model, snapshots, optimizer,
                                                             lbfgs, sampler, reservoir, statistics,
                                                             stop, checkpoints, file));
  }
};

}  // namespace lockstep::test
