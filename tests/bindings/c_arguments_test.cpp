// Null and wrong arguments to the C API.
#include <set>
#include <thread>

#include "bindings/c_fixture.hpp"
#include "bindings/c_functions.hpp"

namespace lockstep::test {
namespace {

/// Null for a pointer, and -1 for a number.
template <class T>
T nonsense() {
  if constexpr (std::is_signed_v<T>) return -1;
  return {};
}

template <class Result, class Handle, class... Rest>
void expect_handle_checked(const Handles& h, const char* name,
                           Result (*function)(Handle*, Rest...)) {
  BOOST_TEST_CONTEXT(name) {
    const Result result = function(nullptr, nonsense<Rest>()...);
    BOOST_TEST(left(LOCKSTEP_ERROR_INVALID_ARGUMENT, name));
    if constexpr (std::is_same_v<Result, int>) {
      BOOST_TEST((result == -1 || result == LOCKSTEP_ERROR_INVALID_ARGUMENT));
    } else {
      BOOST_TEST((result == nonsense<Result>()));
    }
    void* other =
        h.of_kind<Handle>() == static_cast<void*>(h.stop) ? static_cast<void*>(h.team) : h.stop;
    FAILS(function(static_cast<Handle*>(other), nonsense<Rest>()...), INVALID_ARGUMENT, name);
  }
}

template <class Result, class Handle, class... Rest>
void expect_arguments_checked(const Handles& h, const char* name,
                              Result (*function)(Handle*, Rest...)) {
  static const std::set<std::string_view> take_null = {
      "lockstep_team_fail",         "lockstep_replica_begin",
      "lockstep_replica_on_update", "lockstep_checkpoints_restore",
      "lockstep_checkpoints_poll",  "lockstep_checkpoints_on_commit"};
  if (sizeof...(Rest) == 0 || take_null.contains(name)) return;
  function(h.of_kind<Handle>(), nonsense<Rest>()...);
  const lockstep_status status = lockstep_last_status();
  BOOST_TEST((status == LOCKSTEP_ERROR_INVALID_ARGUMENT || status == LOCKSTEP_ERROR_INVALID_STATE),
             name << " left status " << status << ", " << lockstep_last_message());
}

BOOST_FIXTURE_TEST_SUITE(c_arguments, Handles)

BOOST_AUTO_TEST_CASE(every_function_refuses_a_null_or_foreign_handle){
#define CHECK_HANDLE(name) expect_handle_checked(*this, "lockstep_" #name, lockstep_##name);
    EACH_C_FUNCTION(CHECK_HANDLE)}

BOOST_AUTO_TEST_CASE(every_function_refuses_nonsense_and_leaves_the_team_whole) {
#define CHECK_ARGUMENTS(name) expect_arguments_checked(*this, "lockstep_" #name, lockstep_##name);
  EACH_C_FUNCTION(CHECK_ARGUMENTS)
  OK(lockstep_replica_check_identical(model));
}

BOOST_AUTO_TEST_CASE(functions_without_a_handle_refuse_nonsense) {
  lockstep_team* made = team;
  FAILS(lockstep_team_create(MPI_COMM_NULL, nullptr, &made), INVALID_ARGUMENT, "MPI_COMM_NULL");
  BOOST_TEST(made == nullptr);
  OK(lockstep_team_destroy(&made));
  FAILS(lockstep_team_create(MPI_Comm{}, nullptr, &made), INVALID_ARGUMENT, "MPI_COMM_NULL");
  FAILS(lockstep_team_create(MPI_COMM_WORLD, nullptr, nullptr), INVALID_ARGUMENT, "null");
  FAILS(lockstep_team_destroy(nullptr), INVALID_ARGUMENT, "null");
  FAILS(lockstep_team_destroy(reinterpret_cast<lockstep_team**>(&model)), INVALID_ARGUMENT,
        "not a team");
  FAILS(lockstep_checkpoint_file_create(folder.c_str(), nullptr), INVALID_ARGUMENT, "null");
  FAILS(lockstep_rewind_folder(nullptr, 0), INVALID_ARGUMENT, "null");
  FAILS(lockstep_encode_name(nullptr), INVALID_ARGUMENT, "null");
  FAILS(lockstep_list_checkpoints(nullptr), INVALID_ARGUMENT, "null");
  FAILS(lockstep_raise(LOCKSTEP_OK, "fine"), INVALID_ARGUMENT, "not the status of a failure");
  FAILS(lockstep_raise(LOCKSTEP_ERROR_IO, "100% {full}"), IO, "lockstep: 100% {full}");
  for (const int value : {-1, 99}) {
    FAILS(lockstep_dtype_size(value), INVALID_ARGUMENT, "");
    FAILS(lockstep_dtype_name(value), INVALID_ARGUMENT, "");
    FAILS(lockstep_device_name(value), INVALID_ARGUMENT, "");
    FAILS(lockstep_transport_name(value), INVALID_ARGUMENT, "");
    FAILS(lockstep_reason_name(value), INVALID_ARGUMENT, "");
  }
}

BOOST_AUTO_TEST_CASE(one_bad_argument_among_good_ones_is_found) {
  double x = 0;
  FAILS(lockstep_team_allreduce(team, nullptr, 1, LOCKSTEP_F64, LOCKSTEP_OP_SUM, nullptr),
        INVALID_ARGUMENT, "null");
  FAILS(lockstep_team_allreduce(team, &x, 1, 99, LOCKSTEP_OP_SUM, nullptr), INVALID_ARGUMENT, "99");
  FAILS(lockstep_team_allreduce(team, &x, 1, LOCKSTEP_F64, 99, nullptr), INVALID_ARGUMENT, "99");
  FAILS(lockstep_team_broadcast(team, &x, 1, LOCKSTEP_F64, 99, nullptr), INVALID_ARGUMENT, "99");
  FAILS(lockstep_team_allgather(team, &x, nullptr, 1, LOCKSTEP_F64, nullptr), INVALID_ARGUMENT,
        "null");
  FAILS(lockstep_team_ordered_sum(team, &x, rank(), 1, nullptr, 1, LOCKSTEP_F64, nullptr),
        INVALID_ARGUMENT, "null");
  FAILS(lockstep_team_copy(team, &x, nullptr, 8, nullptr), INVALID_ARGUMENT, "null");
  FAILS(lockstep_team_end_patience(team), INVALID_STATE, "no patience");
  FAILS(lockstep_replica_values(model, 3), INVALID_ARGUMENT, "3");
  FAILS(lockstep_optimizer_lr(optimizer, 2), INVALID_ARGUMENT, "2");
  FAILS(lockstep_checkpoints_track_array(checkpoints, "x", nullptr, LOCKSTEP_F64, 0, nullptr,
                                         nullptr),
        INVALID_ARGUMENT, "null");
  FAILS(lockstep_checkpoints_track_array(checkpoints, "x", &x, LOCKSTEP_F64, 1, nullptr, nullptr),
        INVALID_ARGUMENT, "shape");
  FAILS(lockstep_checkpoints_track_array(checkpoints, "x", &x, LOCKSTEP_F64, 17, nullptr, nullptr),
        LIMIT, "17");
  FAILS(lockstep_checkpoint_file_read(file, "/buffers/mean", nullptr, 0, 1), INVALID_ARGUMENT,
        "null");
  OK(lockstep_replica_begin(model, nullptr));
  FAILS(lockstep_replica_add_rows(model, table_id, nullptr, &x, 1, 0), INVALID_ARGUMENT, "null");
  OK(lockstep_optimizer_step(optimizer));
}

BOOST_AUTO_TEST_CASE(a_bad_description_on_one_rank_fails_on_all) {
  using Spoil = void (*)(lockstep_tensor&);
  const Spoil spoils[] = {[](auto& t) { t.name = nullptr; },  [](auto& t) { t.shape = nullptr; },
                          [](auto& t) { t.dimensions = -1; }, [](auto& t) { t.kind = 99; },
                          [](auto& t) { t.type = 99; },       [](auto& t) { t.gradient_type = 99; },
                          [](auto& t) { t.uses = 0; },        [](auto& t) { t = {}; }};
  for (const Spoil spoil : spoils) {
    const std::int64_t length = 3;
    lockstep_tensor tensor = lockstep_parameter("w", LOCKSTEP_F32, 1, &length);
    if (rank() == size() - 1) spoil(tensor);
    lockstep_replica* made = model;
    FAILS(lockstep_replica_create(team, &tensor, 1, nullptr, &made), INVALID_ARGUMENT, "");
    BOOST_TEST(made == nullptr);
  }
  lockstep_group rule = lockstep_adam(0.1);
  rule.momentum = rank() == 0 ? 0.9 : 0;
  lockstep_optimizer* made = nullptr;
  FAILS(lockstep_optimizer_create(model, &rule, 1, nullptr, &made), INVALID_ARGUMENT,
        "Adam has no momentum");
}

BOOST_AUTO_TEST_CASE(a_null_result_on_one_rank_leaves_none_waiting) {
  const bool careless = rank() == size() - 1;
  const lockstep_status expected = careless ? LOCKSTEP_ERROR_INVALID_ARGUMENT : LOCKSTEP_OK;
  int slowest = 0;
  const lockstep_array_info* first = nullptr;
  bool flag = false;
  BOOST_TEST(lockstep_team_slowest_rank(team, careless ? nullptr : &slowest) == expected);
  BOOST_TEST(lockstep_checkpoints_peek(checkpoints, careless ? nullptr : &first) == expected);
  BOOST_TEST(lockstep_stop_requested(stop, careless ? nullptr : &flag) == expected);
  OK(lockstep_stop_requested(stop, &flag));
  weights = {};
  OK(lockstep_checkpoints_restore(checkpoints, careless ? nullptr : &flag));
  BOOST_TEST(weights[5] == 6);
}

BOOST_AUTO_TEST_CASE(a_failure_leaves_no_result_that_looks_good) {
  std::int64_t version = 3;
  int id = 2;
  bool idle = true;
  FAILS(lockstep_snapshots_read(snapshots, nullptr, nullptr, &version), INVALID_ARGUMENT, "null");
  FAILS(lockstep_replica_nonfinite_tensor(nullptr, &id), INVALID_ARGUMENT, "null");
  FAILS(lockstep_replica_idle(nullptr, &idle), INVALID_ARGUMENT, "null");
  BOOST_TEST((version == -1 && id == -1 && !idle));
}

BOOST_AUTO_TEST_CASE(bad_team_options_on_one_rank_fail_on_all) {
  lockstep_team_options options = lockstep_team_defaults();
  if (rank() == size() - 1) options = {};
  lockstep_team* made = nullptr;
  FAILS(lockstep_team_create(MPI_COMM_WORLD, &options, &made), INVALID_ARGUMENT,
        "lockstep_team_defaults()");
}

BOOST_AUTO_TEST_CASE(structs_of_older_and_newer_headers_are_told_apart) {
  lockstep_sampler_options options = lockstep_sampler_defaults(10, 5);
  lockstep_sampler* made = nullptr;
  options.size = offsetof(lockstep_sampler_options, grain);
  options.grain = -1;  // Not the caller's, so not read.
  OK(lockstep_sampler_create(team, &options, &made));
  BOOST_TEST(lockstep_sampler_batches_per_epoch(made) == 2);
  OK(lockstep_sampler_destroy(&made));
  options.size = sizeof options + 8;
  FAILS(lockstep_sampler_create(team, &options, &made), UNSUPPORTED, "as new as the headers");
}

BOOST_AUTO_TEST_CASE(each_thread_has_its_own_message) {
  FAILS(lockstep_replica_find(model, "absent"), INVALID_ARGUMENT, "absent");
  std::string elsewhere;
  std::thread([&] {
    elsewhere = lockstep_last_message();
    lockstep_team_rank(nullptr);
  }).join();
  BOOST_TEST(elsewhere.empty());
  BOOST_TEST(left(LOCKSTEP_ERROR_INVALID_ARGUMENT, "absent"));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
