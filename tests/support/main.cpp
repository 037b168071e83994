// The main function of every test program: MPI, a hang watchdog, and one verdict for all ranks.
#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <boost/test/results_collector.hpp>
#include <boost/test/tree/observer.hpp>
#include <ostream>
#include <streambuf>
#include <utility>

#include "base/teardown.hpp"
#include "support/test.hpp"
#include "support/watchdog.hpp"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
namespace ut = boost::unit_test;
using namespace std::chrono_literals;

/// Ordered so that the worst of the ranks' outcomes is their maximum.
enum Outcome : int { passed, skipped, failed };

bool declares(std::string_view word) {
  return fmt::format(" {} ", launches).find(fmt::format(" {} ", word)) != std::string::npos;
}

std::chrono::seconds case_timeout() {
  constexpr std::string_view key = "timeout:";
  const std::string text = launches;
  const std::size_t at = text.find(key);
  return at == std::string::npos ? 120s
                                 : std::chrono::seconds(std::stoi(text.substr(at + key.size())));
}

/// Writes whole lines to stderr, each behind its rank, so that ranks do not garble each other.
class RankedLines : public std::streambuf {
  int overflow(int character) override {
    if (character != '\n') {
      line_ += static_cast<char>(character);
    } else if (!line_.empty()) {
      fmt::print(stderr, "[rank {}] {}\n", rank(), std::exchange(line_, {}));
    }
    return character;
  }

  std::string line_;
};

/// Keeps the ranks in the same case, and counts a case as failed if it failed on any of them.
class Referee : public ut::test_observer {
 public:
  void start(int* argc, char*** argv) {
    watchdog_.set(case_timeout(), "hang in MPI_Init");
    if (!declares("serial")) join_world(argc, argv);
    long owner = getpid();
    if (mpi_is_up()) MPI_Bcast(&owner, 1, MPI_LONG, 0, comm_);
    scratch_root_ = fs::temp_directory_path() / fmt::format("lockstep-test-{}", owner);
  }

  int finish() {
    watchdog_.set(case_timeout(), fmt::format("[rank {}] hang after the last case", rank_));
    if (rank_ == 0) {
      fs::remove_all(scratch_root_);
      fmt::print("{} passed, {} failed, {} skipped\n", counts_[passed], counts_[failed],
                 counts_[skipped]);
      std::fflush(stdout);
    }
    if (mpi_is_up()) {
      MPI_Comm_free(&comm_);
      MPI_Finalize();
    }
    return counts_[failed] == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] fs::path scratch() const { return scratch_root_ / std::to_string(case_number_); }

  void skip(std::string_view name, std::string_view reason) {
    skipping_ = true;
    if (rank_ == 0) fmt::print("skipped {}: {}\n", name, reason);
  }

  /// Boost 1.74 reads a flag that is not yet initialised if an observer starts ahead of its own at
  /// 0.
  int priority() override { return 1; }

  void test_unit_start(const ut::test_unit& unit) override {
    if (unit.p_type != ut::TUT_CASE) return;
    skipping_ = false;
    ++case_number_;
    watchdog_.set(case_timeout(), fmt::format("[rank {}] hang in {}", rank_, unit.full_name()));
  }

  void test_unit_finish(const ut::test_unit& unit, unsigned long /*elapsed*/) override {
    if (unit.p_type != ut::TUT_CASE) return;
    const bool good = ut::results_collector.results(unit.p_id).passed();
    // A rank that failed may have left the others in a collective: do not wait long for them.
    if (!good) {
      watchdog_.set(15s, fmt::format("[rank {}] {} failed here, and other ranks are still in it",
                                     rank_, unit.full_name()));
    }
    const Outcome unless_failed = skipping_ ? skipped : passed;
    ++counts_[worst(good ? unless_failed : failed)];
    std::error_code ignored;
    if (rank_ == 0) fs::remove_all(scratch(), ignored);
  }

  void test_unit_skipped(const ut::test_unit& unit, ut::const_string reason) override {
    if (unit.p_run_status != ut::test_unit::RS_ENABLED) return;  // Not selected by --run_test.
    skip(unit.full_name(), {reason.begin(), reason.size()});
    ++counts_[skipped];
  }

 private:
  void join_world(int* argc, char*** argv) {
    int provided = 0;
    MPI_Init_thread(argc, argv, declares("threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED,
                    &provided);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm_);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
  }

  /// A program's last case may finalise MPI itself.
  [[nodiscard]] bool mpi_is_up() const {
    int finalized = 0;
    MPI_Finalized(&finalized);
    return comm_ != MPI_COMM_NULL && finalized == 0;
  }

  [[nodiscard]] int worst(int outcome) const {
    if (mpi_is_up()) MPI_Allreduce(MPI_IN_PLACE, &outcome, 1, MPI_INT, MPI_MAX, comm_);
    return outcome;
  }

  Watchdog watchdog_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  fs::path scratch_root_;
  int case_number_ = 0;
  bool skipping_ = false;
  std::array<int, 3> counts_{};
};

Referee& referee() {
  static Referee instance;
  return instance;
}

bool set_up_boost() {
  static RankedLines lines;
  static std::ostream log(&lines);
  ut::unit_test_log.set_stream(log);
  ut::framework::register_observer(referee());
  return true;
}

}  // namespace

int rank() { return referee().rank(); }
int size() { return referee().size(); }

bool on_gpu() {
  const char* device = std::getenv("LOCKSTEP_DEVICE");
  return device != nullptr && std::string_view(device) == "cuda";
}

void skip(std::string_view reason) {
  referee().skip(ut::framework::current_test_case().full_name(), reason);
}

fs::path scratch() {
  fs::path folder = referee().scratch();
  fs::create_directories(folder);
  return folder;
}

}  // namespace lockstep::test

int main(int argc, char** argv) {
  namespace test = lockstep::test;
  if (argc == 2 && std::string_view(argv[1]) == "--launches") {
    fmt::print("{}\n", test::launches);
    return EXIT_SUCCESS;
  }
  // Signals belong to the tests and to the sanitizers, and the report to the referee.
  setenv("BOOST_TEST_CATCH_SYSTEM_ERRORS", "no", 0);
  setenv("BOOST_TEST_REPORT_LEVEL", "no", 0);
  setenv("BOOST_TEST_COLOR_OUTPUT", "no", 0);

  test::referee().start(&argc, &argv);
  const int boost_status = boost::unit_test::unit_test_main(test::set_up_boost, argc, argv);
  const int status = test::referee().finish();
  lockstep::detail::forgive_teardown_errors();  // Some cases make destructors fail.
  return boost_status == 0 ? status : EXIT_FAILURE;
}
