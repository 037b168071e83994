#include <pwd.h>

#include <lockstep/lockstep.h>
#include <lockstep/parse.hpp>

#include <filesystem>
#include <map>

#include "base/settings.hpp"
#include "base/shape.hpp"
#include "base/task.hpp"
#include "base/text.hpp"
#include "support/test.hpp"

TEST_LAUNCHES("serial");

namespace lockstep::test {
namespace {

using namespace detail;

Task count_to(int& count, int limit, const bool& gate) {
  while (count < limit) {
    co_await until([&] { return gate; });
    ++count;
  }
}

Task count_then_throw(int& count, const bool& gate) {
  co_await count_to(count, 2, gate);
  throw Error(ErrorCode::io, "after counting");
}

}  // namespace

BOOST_AUTO_TEST_CASE(settings_take_units_and_ignore_case_and_spaces) {
  const Settings settings = parse_settings(
      {"LOCKSTEP_DEVICE= CPU ", "lockstep_transport=Shm", "LOCKSTEP_TIMEOUT=2 min",
       "LOCKSTEP_GRACE=250ms", "LOCKSTEP_ABORT=Off", "LOCKSTEP_BUCKET=1.5MiB", "LOCKSTEP_PIECE=1kB",
       "LOCKSTEP_CHECK_EVERY=100", "LOCKSTEP_STAGING=2 GB", "LOCKSTEP_TIME_LIMIT=1.5h\r"});
  BOOST_CHECK(settings.device == DeviceKind::cpu);
  BOOST_CHECK(settings.transport == TransportKind::shm);
  BOOST_TEST(settings.timeout == 120);
  BOOST_TEST(settings.grace == 0.25);
  BOOST_TEST(!settings.abort);
  BOOST_TEST(settings.bucket_bytes == 1572864);
  BOOST_TEST(settings.piece_bytes == 960);  // Whole cache lines.
  BOOST_TEST(settings.check_every == 100);
  BOOST_TEST(settings.staging_bytes == 2'000'000'000);
  BOOST_TEST(settings.time_limit == 5400);
  BOOST_TEST(settings.unknown_names.empty());
}

BOOST_AUTO_TEST_CASE(paths_in_settings_keep_their_letters_and_become_absolute) {
  const Settings settings =
      parse_settings({"LOCKSTEP_TRACE=/Mes Données/a=b {}.json", "LOCKSTEP_STOP_FILE=STOP\r"});
  BOOST_TEST(settings.trace == "/Mes Données/a=b {}.json");
  BOOST_TEST(settings.stop_file == std::filesystem::current_path() / "STOP");
}

BOOST_AUTO_TEST_CASE(a_switch_is_not_the_name_of_a_file) {
  const Settings off = parse_settings({"LOCKSTEP_TRACE=Off\r", "LOCKSTEP_STOP_FILE=none"});
  BOOST_TEST(off.trace + off.stop_file == "");
  BOOST_TEST(parse_settings({"LOCKSTEP_TRACE=1"}).trace ==
             std::filesystem::current_path() / "lockstep-trace.json");
}

BOOST_AUTO_TEST_CASE(times_are_spelled_with_units_or_as_in_slurm) {
  const std::map<std::string, double> times = {
      {"90", 90},        {"1e-3", 1e-3},    {" 2 Hours\r", 7200},
      {"5M", 300},       {"90:05", 5405},   {"4:00:01", 14401},
      {"2-12", 216000},  {"1-0:30", 88200}, {"1-01:01:01", 90061},
      {"UNLIMITED", 1e9}};
  for (const auto& [text, seconds] : times) {
    BOOST_TEST(parse_seconds(text) == seconds);
    BOOST_TEST(parse_settings({"LOCKSTEP_TIME_LIMIT=" + text}).time_limit == seconds);
  }
  for (const char* text :
       {"", "-5", "1:", ":30", "1:2:3:4", "1-", "1-2-3", "1:-2", "1h30", "1 5", "inf"}) {
    CHECK_ERROR(parse_seconds(text), invalid_argument, "expected a time");
  }
}

BOOST_AUTO_TEST_CASE(counts_are_exact_and_in_base_10) {
  BOOST_TEST(parse_count("010") == 10);
  BOOST_TEST(parse_count("1E6\r") == 1'000'000);
  BOOST_TEST(parse_count("9223372036854775807") == INT64_MAX);
  BOOST_TEST(parse_settings({"LOCKSTEP_TRACE_EVENTS=1 000"}).trace_events == 1000);
  for (const char* text : {"", "0x10", "1.5", "-1", "1 000", "nan", "9223372036854775808"}) {
    CHECK_ERROR(parse_count(text), invalid_argument, "0 or more");
  }
  CHECK_ERROR(parse_count("9", 1, 8), invalid_argument, "from 1 to 8");
}

BOOST_AUTO_TEST_CASE(a_tilde_is_expanded_as_a_shell_would) {
  const passwd* root = getpwuid(0);
  BOOST_TEST(parse_path(std::string("~") + root->pw_name + "/a~") ==
             std::string(root->pw_dir) + "/a~");
  BOOST_TEST(parse_path("~/run").starts_with("/"));
  BOOST_TEST(parse_path("~draft.h5") == "~draft.h5");
  CHECK_ERROR(parse_path("~no-such-user/run"), invalid_argument, "name of a user");
  CHECK_ERROR(parse_path(" \r"), invalid_argument, "not empty");
}

BOOST_AUTO_TEST_CASE(c_has_the_same_parser) {
  BOOST_TEST(lockstep_parse_seconds("1:30") == 90);
  BOOST_TEST(lockstep_parse_bytes("2 kB") == 2000);
  BOOST_TEST(lockstep_parse_count("7", 1, 7) == 7);
  BOOST_TEST(lockstep_parse_switch("Yes"));
  BOOST_TEST(lockstep_parse_choice("CUDA", "auto|cpu|cuda") == 2);
  BOOST_TEST(lockstep_parse_path("run\r") == "run");
  BOOST_TEST(lockstep_parse_seconds(nullptr) == -1);
  BOOST_TEST(lockstep_last_status() == LOCKSTEP_ERROR_INVALID_ARGUMENT);
}

BOOST_AUTO_TEST_CASE(blank_and_foreign_variables_are_ignored_and_unknown_ones_listed) {
  const Settings settings =
      parse_settings({"LOCKSTEP_TIMEOUT= ", "TIMEOUT=x", "LOCKSTEP", "LOCKSTEP_TIMEOUTS=5"});
  BOOST_TEST(settings.timeout == 600);
  BOOST_CHECK(settings.unknown_names == std::vector<std::string>{"LOCKSTEP_TIMEOUTS"});
}

BOOST_AUTO_TEST_CASE(a_bad_value_is_refused_by_name) {
  for (const std::string_view entry :
       {"LOCKSTEP_DEVICE=tpu", "LOCKSTEP_TRANSPORT=none", "LOCKSTEP_TIMEOUT=0", "LOCKSTEP_GRACE=-1",
        "LOCKSTEP_TIMEOUT=nan", "LOCKSTEP_TIMEOUT=inf", "LOCKSTEP_TIMEOUT=5MiB",
        "LOCKSTEP_BUCKET=1e999", "LOCKSTEP_BUCKET=MiB", "LOCKSTEP_PIECE=63", "LOCKSTEP_FAN_IN=1",
        "LOCKSTEP_ABORT=2", "LOCKSTEP_CHECK_EVERY=1.5", "LOCKSTEP_TIME_LIMIT=1,5h"}) {
    CHECK_ERROR(parse_settings({entry}), invalid_argument, entry.substr(0, entry.find('=') + 1));
  }
  CHECK_ERROR(parse_settings({std::string_view("LOCKSTEP_TIMEOUT=5s\0x", 21)}), invalid_argument,
              "LOCKSTEP_TIMEOUT");
}

BOOST_AUTO_TEST_CASE(names_are_utf8_within_the_limit) {
  for (const char* name : {"fc1.weight", "a/b %", "größe", "重み", "😀"}) {
    BOOST_CHECK_NO_THROW(check_name(name));
  }
  BOOST_CHECK_NO_THROW(check_name(std::string(1024, 'n')));
  CHECK_ERROR(check_name(std::string(1025, 'n')), limit, "1024");
  CHECK_ERROR(check_name(""), invalid_argument, "empty");
  CHECK_ERROR(check_name("gr\xf6sse"), invalid_argument, "UTF-8");
  CHECK_ERROR(check_name("cut\xe2\x82"), invalid_argument, "UTF-8");
  CHECK_ERROR(check_name(std::string_view("a\0b", 3)), invalid_argument, "NUL");
}

BOOST_AUTO_TEST_CASE(shapes_are_counted_without_overflow) {
  constexpr std::int64_t huge = std::int64_t{1} << 40;
  BOOST_TEST(element_count({}) == 1);
  BOOST_TEST(element_count({3, 0, 5}) == 0);
  BOOST_TEST(element_count({100'000, 100'000}) == 10'000'000'000);
  CHECK_ERROR(element_count({2, -1}), invalid_argument, "negative");
  CHECK_ERROR(element_count({huge, huge}), limit, "2^42");
  CHECK_ERROR(element_count(Shape(17, 1)), limit, "17 dimensions");
  BOOST_TEST(describe(bf16, {256, 512}) == "bf16[256,512]");
}

BOOST_AUTO_TEST_CASE(ranks_are_described_in_runs_of_bounded_length) {
  const std::vector<std::string> hosts = {"a", "a", "a", "b", "b", "b"};
  BOOST_TEST(describe_ranks(std::vector{3}, hosts) == "rank 3 (b)");
  BOOST_TEST(describe_ranks(std::vector{0, 1, 2, 5}, hosts) == "ranks 0-2, 5 (a, b)");
  BOOST_TEST(describe_by_rank(std::vector<std::string>{"x", "x", "y", "x", "x", "x"}, hosts) ==
             "x on ranks 0-1, 3-5 (a, b); y on rank 2 (a)");

  std::vector<std::string> distinct(4096);
  for (int rank = 0; std::string & name : distinct) name = std::to_string(rank++);
  BOOST_TEST(describe_by_rank(distinct, distinct).ends_with("; and 4088 more"));
  BOOST_TEST(describe_bytes(3 * gib / 2) == "1.5 GiB");
}

BOOST_AUTO_TEST_CASE(a_task_advances_only_when_polled_and_throws_from_poll) {
  int count = 0;
  bool gate = false;
  Task task = count_then_throw(count, gate);
  BOOST_TEST(!task.poll());
  gate = true;
  BOOST_TEST(count == 0);
  CHECK_ERROR(task.poll(), io, "after counting");
  BOOST_TEST(count == 2);
}

}  // namespace lockstep::test
