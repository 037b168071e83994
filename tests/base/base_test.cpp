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

BOOST_AUTO_TEST_CASE(paths_in_settings_stay_as_written) {
  const Settings settings =
      parse_settings({"LOCKSTEP_TRACE=Mes Données/a=b {}.json", "LOCKSTEP_STOP_FILE=STOP"});
  BOOST_TEST(settings.trace == "Mes Données/a=b {}.json");
  BOOST_TEST(settings.stop_file == "STOP");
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
