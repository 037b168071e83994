// The C API reaches the C++ one with its arguments intact.
#include <cmath>
#include <lockstep/lockstep.hpp>
#include <numeric>
#include <utility>
#include <vector>

#include "bindings/c_fixture.hpp"

TEST_LAUNCHES("cpu:1,3");

namespace lockstep::test {
namespace {

/// Sample `s` adds `s + 1` to the loss and to each weight's gradient, and 1 to row 2 of the table.
void run_grains(const Handles& h) {
  const lockstep_grain* grains = nullptr;
  std::int64_t count = 0;
  OK(lockstep_sampler_next(h.sampler, &grains, &count));
  for (const lockstep_grain* grain = grains; grain != grains + count; ++grain) {
    OK(lockstep_replica_begin(h.model, grain));
    BOOST_TEST(lockstep_replica_in_grain(h.model));
    double total = 0;
    for (std::int64_t i = 0; i < grain->count; ++i) total += grain->samples[i] + 1;
    auto* gradient = static_cast<double*>(lockstep_replica_gradient(h.model, Handles::weight_id));
    for (int i = 0; i < 6; ++i) gradient[i] += total;
    const std::int64_t row = 2;
    const std::vector<float> values(2, static_cast<float>(grain->count));
    OK(lockstep_replica_add_rows(h.model, Handles::table_id, &row, values.data(), 1, 0));
    OK(lockstep_replica_add_loss(h.model, total));
    OK(lockstep_replica_ready(h.model, Handles::weight_id));
  }
}

/// The result of a function that has one output.
template <class Handle, class Given, class Value>
Value output(lockstep_status (*function)(Handle*, Value*), Given* handle) {
  Value value{};
  OK(function(handle, &value));
  return value;
}

BOOST_AUTO_TEST_CASE(c_defaults_are_those_of_cpp) {
  const auto team = lockstep_team_defaults();
  BOOST_TEST(
      (team.gpu == TeamOptions{}.gpu && team.abort_when_stuck == TeamOptions{}.abort_when_stuck));
  const auto replica = lockstep_replica_defaults();
  const ReplicaOptions cpp;
  BOOST_TEST((Reduction{replica.grain} == cpp.grain && Reduction{replica.result} == cpp.result &&
              replica.overlap == cpp.overlap && replica.max_skipped == cpp.max_skipped &&
              replica.loss_scale_interval == cpp.loss_scale_interval));
  const auto adamw = lockstep_adamw(1);
  BOOST_TEST((adamw.beta1 == AdamW{}.beta1 && adamw.beta2 == AdamW{}.beta2 &&
              adamw.eps == AdamW{}.eps && adamw.weight_decay == AdamW{}.weight_decay));
  BOOST_TEST(lockstep_adam(1).weight_decay == Adam{}.weight_decay);
  BOOST_TEST(lockstep_adagrad(1).eps == Adagrad{}.eps);
  BOOST_TEST(lockstep_sampler_defaults(1, 1).shuffle == SamplerOptions{}.shuffle);
  BOOST_TEST(lockstep_stop_defaults().signal == StopOptions{}.signal);
  BOOST_TEST(lockstep_checkpoint_defaults().keep == CheckpointOptions{}.keep);
  BOOST_TEST(lockstep_load_defaults().strict == LoadOptions{}.strict);
  BOOST_TEST(lockstep_versions()->hdf5 == versions().hdf5);
}

BOOST_FIXTURE_TEST_SUITE(c_api, Handles)

BOOST_AUTO_TEST_CASE(collectives) {
  BOOST_TEST((lockstep_team_rank(team) == rank() && lockstep_team_local_size(team) == size()));
  int number = rank();
  std::vector<int> all(size());
  OK(lockstep_team_allgather(team, &number, all.data(), 1, LOCKSTEP_I32, nullptr));
  OK(lockstep_team_allreduce(team, &number, 1, LOCKSTEP_I32, LOCKSTEP_OP_MAX, nullptr));
  BOOST_TEST((all.back() == size() - 1 && number == size() - 1));
  number = 10 * rank();
  OK(lockstep_team_broadcast(team, &number, 1, LOCKSTEP_I32, size() - 1, nullptr));
  BOOST_TEST(number == 10 * (size() - 1));

  const double terms[] = {1, 2};
  double sum = 0;
  OK(lockstep_team_begin_patience(team, 100));
  OK(lockstep_team_ordered_sum(team, terms, 2 * rank(), 2, &sum, 1, LOCKSTEP_F64, nullptr));
  OK(lockstep_team_end_patience(team));
  BOOST_TEST(sum == 3 * size());
}

BOOST_AUTO_TEST_CASE(collectives_on_uneven_parts) {
  // Rank r's part has r + 1 elements.
  std::vector<std::int64_t> counts(size());
  std::iota(counts.begin(), counts.end(), 1);
  std::vector<int> owners;
  for (int r = 0; r < size(); ++r) owners.insert(owners.end(), r + 1, r);

  std::vector<int> data = owners;
  OK(lockstep_team_reduce_scatter(team, data.data(), counts.data(), LOCKSTEP_I32, LOCKSTEP_OP_SUM,
                                  nullptr));
  OK(lockstep_team_allgatherv(team, data.data(), counts.data(), LOCKSTEP_I32, nullptr));
  for (std::size_t i = 0; i < data.size(); ++i) BOOST_TEST(data[i] == size() * owners[i]);

  const std::vector<std::int64_t> mine(size(), rank() + 1);
  const std::vector<int> sent(static_cast<std::size_t>(size()) * (rank() + 1), rank());
  OK(lockstep_team_alltoall(team, sent.data(), mine.data(), data.data(), counts.data(),
                            LOCKSTEP_I32, nullptr));
  BOOST_TEST(data == owners, boost::test_tools::per_element());
}

BOOST_AUTO_TEST_CASE(amsgrad_divides_by_the_largest_gradient_so_far) {
  OK(lockstep_optimizer_destroy(&optimizer));
  OK(lockstep_checkpoints_destroy(&checkpoints));
  const int dense[] = {weight_id};
  lockstep_group groups[] = {lockstep_adam(1), lockstep_sgd(1)};
  groups[0].beta1 = groups[0].beta2 = 0;
  groups[0].amsgrad = true;
  groups[0].tensors = dense;
  groups[0].count = 1;
  OK(lockstep_optimizer_create(model, groups, 2, nullptr, &optimizer));
  for (const double gradient : {4, 1}) {
    OK(lockstep_replica_begin(model, nullptr));
    *static_cast<double*>(lockstep_replica_gradient(model, weight_id)) = gradient;
    OK(lockstep_replica_ready(model, weight_id));
    OK(lockstep_optimizer_step(optimizer));
  }
  BOOST_TEST(weights[0] == 1 - 1 - 0.25, boost::test_tools::tolerance(1e-6));
}

BOOST_AUTO_TEST_CASE(gradients_are_handed_over_and_added_in_place) {
  BOOST_TEST(lockstep_team_threads(team) >= 1);
  const lockstep_tensor tensor = lockstep_parameter("w", LOCKSTEP_BF16, 0, nullptr);
  lockstep_replica_options options = lockstep_replica_defaults();
  options.result = LOCKSTEP_SUM;
  options.accumulation = LOCKSTEP_ACCUMULATE_IN_PLACE;
  lockstep_replica* narrow = nullptr;
  OK(lockstep_replica_create(team, &tensor, 1, &options, &narrow));
  // In bf16 these are 256 and 1, and 257 rounds to 256.
  std::uint16_t large = 0x4380, small = 0x3f80;
  for (int i = 0; i < 3 && rank() == 0; ++i) {
    const lockstep_grain grain = {i, 1, i == 2, 0, nullptr, 0};
    OK(lockstep_replica_begin(narrow, &grain));
    OK(i == 0 ? lockstep_replica_hand_over(narrow, 0, &large)
              : lockstep_replica_hand_over_on(narrow, 0, &small, nullptr));
  }
  OK(lockstep_replica_finish(narrow));
  BOOST_TEST(*static_cast<std::uint16_t*>(lockstep_replica_gradient(narrow, 0)) == 0x4380);
  OK(lockstep_replica_destroy(&narrow));
}

BOOST_AUTO_TEST_CASE(an_observer_can_refuse_a_step) {
  const auto refuse_once = [](lockstep_event /*event*/, void* refuses) -> lockstep_status {
    if (!std::exchange(*static_cast<bool*>(refuses), false)) return LOCKSTEP_OK;
    return lockstep_raise(LOCKSTEP_ERROR_INVALID_STATE, "a tensor has moved");
  };
  bool refuses = true;
  OK(lockstep_replica_observe(model, refuse_once, &refuses));
  FAILS(lockstep_optimizer_step(optimizer), INVALID_STATE, "a tensor has moved");
  OK(lockstep_optimizer_step(optimizer));
  const std::string method = lockstep_reduce_method_name(lockstep_replica_reduce_method(model));
  BOOST_TEST(method == (size() == 1 ? "allreduce" : "shared_memory"));
}

BOOST_AUTO_TEST_CASE(a_step_gives_the_mean_over_the_batch) {
  int updates = 0;
  OK(lockstep_replica_on_update(model, [](void* count) { ++*static_cast<int*>(count); }, &updates));
  OK(lockstep_optimizer_set_group_lr(optimizer, 1, 2));
  run_grains(*this);
  OK(lockstep_replica_finish(model));
  BOOST_TEST(output(lockstep_replica_weight, model) == 7);
  BOOST_TEST(output(lockstep_replica_loss, model) == 4, boost::test_tools::tolerance(1e-12));
  BOOST_TEST(output(lockstep_replica_gradient_norm, model) == std::sqrt(6 * 16 + 2),
             boost::test_tools::tolerance(1e-6));
  BOOST_TEST(output(lockstep_replica_nonfinite_tensor, model) == -1);
  const std::int64_t* indices = nullptr;
  const void* rows = nullptr;
  std::int64_t count = 0;
  OK(lockstep_replica_rows(model, table_id, &indices, &rows, &count));
  BOOST_TEST((count == 1 && indices[0] == 2));

  OK(lockstep_optimizer_step(optimizer));
  OK(lockstep_replica_on_update(model, nullptr, nullptr));
  BOOST_TEST(weights[5] == 6 - 0.5 * 4, boost::test_tools::tolerance(1e-12));
  BOOST_TEST(static_cast<float*>(lockstep_replica_values(model, table_id))[5] == -2.0F,
             boost::test_tools::tolerance(1e-6F));
  BOOST_TEST((updates == 1 && lockstep_team_counters(team)->steps == 1));
  std::int64_t held = 0;
  for (const auto* use = lockstep_team_memory(team); use != nullptr; use = use->next)
    held += use->host_bytes + use->device_bytes;
  BOOST_TEST(held > 0);
}

BOOST_AUTO_TEST_CASE(checkpoints_bring_everything_back) {
  int mine = rank();
  OK(lockstep_checkpoints_track_rank_array(checkpoints, "mine", &mine, LOCKSTEP_I32, 0, nullptr,
                                           nullptr));
  OK(lockstep_checkpoints_set_text(checkpoints, "note", "h\xC3\xA9llo"));
  OK(lockstep_checkpoints_save(checkpoints, 5));
  OK(lockstep_checkpoints_wait(checkpoints));
  run_grains(*this);
  OK(lockstep_optimizer_step(optimizer));
  OK(lockstep_checkpoints_set_text(checkpoints, "note", ""));
  mine = -1;

  BOOST_TEST(output(lockstep_checkpoints_restore, checkpoints));
  BOOST_TEST((weights[5] == 6 && mine == rank() && lockstep_sampler_batches(sampler) == 0));
  BOOST_TEST(lockstep_checkpoints_text(checkpoints, "note") == "h\xC3\xA9llo");
  BOOST_TEST(lockstep_checkpoints_restored_ranks(checkpoints) == size());
  const char* const* paths = lockstep_list_checkpoints(folder.c_str());
  BOOST_TEST((paths[1] == folder + "/step-000000005.h5" && paths[2] == nullptr));

  weights = {};
  bool missing[] = {true, true, true};
  OK(lockstep_replica_load(model, paths[0], nullptr, missing));
  BOOST_TEST((weights[5] == 6 && !missing[weight_id] && !missing[buffer_id]));
}

BOOST_AUTO_TEST_CASE(a_model_and_a_checkpoint_are_exported) {
  lockstep_export_options options = lockstep_export_defaults();
  options.type = LOCKSTEP_EXPORT_BF16;
  options.shard_bytes = 1;
  weights[5] = 257;
  OK(lockstep_replica_export(model, (folder + "/live").c_str(), &options));
  OK(lockstep_replica_load(model, (folder + "/live/model.safetensors.index.json").c_str(), nullptr,
                           nullptr));
  BOOST_TEST(weights[5] == 256);

  const std::string saved = folder + "/saved.safetensors";
  if (rank() == 0) OK(lockstep_checkpoint_file_export(file, saved.c_str(), nullptr));
  OK(lockstep_replica_load(model, saved.c_str(), nullptr, nullptr));
  BOOST_TEST(weights[5] == 6);
  options.ema = true;
  FAILS(lockstep_checkpoint_file_export(file, saved.c_str(), &options), MISMATCH, "average");
  options.group = "critic";
  FAILS(lockstep_checkpoint_file_export(file, saved.c_str(), &options), MISMATCH, "critic");
}

BOOST_AUTO_TEST_CASE(a_block_rows_and_bytes_come_back) {
  std::array<int, 4> block = {-1, rank(), -1, -1};
  const std::int64_t shape = 4, global = size(), first = rank(), one = 1;
  const lockstep_subdomain place = {sizeof place, &global, &first, &one, &one};
  FAILS(lockstep_checkpoints_track_distributed(checkpoints, "u", block.data(), LOCKSTEP_I32, 1,
                                               &shape, rank() == size() - 1 ? nullptr : &place,
                                               nullptr),
        INVALID_ARGUMENT, "subdomain");
  OK(lockstep_checkpoints_track_distributed(checkpoints, "u", block.data(), LOCKSTEP_I32, 1, &shape,
                                            &place, nullptr));
  std::array<int, 4> rows = {1, 2, 3, 4};
  std::int64_t count = 2;
  OK(lockstep_checkpoints_track_rows(checkpoints, "rows", rows.data(), LOCKSTEP_I32, 1, &shape,
                                     &count, nullptr));
  OK(lockstep_checkpoints_set_rank_bytes(checkpoints, "bytes", "a\0b", 3));
  OK(lockstep_checkpoints_save(checkpoints, 1));
  block = rows = {};
  count = 0;
  OK(lockstep_checkpoints_set_rank_bytes(checkpoints, "bytes", nullptr, 0));

  OK(lockstep_checkpoints_restore(checkpoints, nullptr));
  BOOST_CHECK(
      (block == std::array{0, rank(), 0, 0} && rows == std::array{1, 2, 0, 0} && count == 2));
  const char* bytes = lockstep_checkpoints_rank_bytes(checkpoints, "bytes", &count);
  BOOST_TEST(std::string(bytes, count) == std::string("a\0b", 3));
  OK(lockstep_checkpoints_untrack(checkpoints, "bytes"));
  FAILS(lockstep_checkpoints_rank_bytes(checkpoints, "bytes", &count), INVALID_ARGUMENT,
        "no bytes");
}

BOOST_AUTO_TEST_CASE(a_file_is_read_without_the_team) {
  const std::string path = std::string("/parameters/") + lockstep_encode_name("fc/weight");
  const lockstep_array_info* array = lockstep_checkpoint_file_find(file, path.c_str());
  BOOST_TEST_REQUIRE(array != nullptr);
  BOOST_TEST((array->path == path && array->type == LOCKSTEP_F64 && array->shape[0] == 3));
  double last[2] = {};
  OK(lockstep_checkpoint_file_read(file, path.c_str(), last, 4, 2));
  BOOST_TEST((last[1] == 6 && lockstep_checkpoint_file_ranks(file) == size()));
  BOOST_TEST(lockstep_checkpoint_file_find(file, "/absent") == nullptr);
  OK(lockstep_last_status());
}

BOOST_AUTO_TEST_CASE(snapshots_and_stop_requests) {
  bool published = false;
  std::int64_t version = 0;
  std::vector<double> copy(lockstep_snapshots_bytes(snapshots) / sizeof(double) + 1);
  OK(lockstep_snapshots_publish(snapshots, 8, &published));
  OK(lockstep_snapshots_read(snapshots, copy.data(), nullptr, &version));
  BOOST_TEST((version == 8 && copy[lockstep_snapshots_offset(snapshots, weight_id) / 8 + 5] == 6));

  if (rank() == size() - 1) OK(lockstep_stop_request(stop));
  (void)output(lockstep_stop_requested, stop);
  BOOST_TEST(output(lockstep_stop_requested, stop));
  BOOST_TEST(lockstep_stop_reason(stop) == LOCKSTEP_REASON_CALLER);
}

BOOST_AUTO_TEST_CASE(a_rank_that_gives_up_releases_the_others) {
  if (size() == 1) return skip("needs 2 ranks");
  OK(lockstep_team_barrier(team));
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank() == 0) {
    OK(lockstep_team_fail(team, "no input"));
  } else {
    FAILS(lockstep_team_barrier(team), PEER_FAILED, "no input");
  }
}

BOOST_AUTO_TEST_CASE(the_end_of_patience_reports_a_rank_that_gave_up) {
  if (size() == 1) return skip("needs 2 ranks");
  OK(lockstep_team_begin_patience(team, 100));
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank() == 0) {
    OK(lockstep_team_fail(team, "no input"));
  } else {
    FAILS(lockstep_team_end_patience(team), PEER_FAILED, "no input");
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
