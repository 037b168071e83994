// Cases that pass, skip, fail and hang on purpose, for test_runner.py.
#include <unistd.h>

#include <fstream>

#include "support/test.hpp"

namespace test = lockstep::test;

TEST_LAUNCHES("cpu:1,3 two-hosts:2 nccl:2 timeout:3");

BOOST_AUTO_TEST_CASE(ranks_share_an_empty_scratch_folder) {
  std::ofstream(test::scratch() / std::to_string(test::rank())) << "here";
  MPI_Barrier(MPI_COMM_WORLD);
  BOOST_TEST(std::distance(std::filesystem::directory_iterator(test::scratch()), {}) ==
             test::size());
  CHECK_ERROR(throw lockstep::Error(lockstep::ErrorCode::io, "no disk"), io, "disk");
}

BOOST_AUTO_TEST_CASE(skips) { test::skip("on purpose"); }

BOOST_AUTO_TEST_CASE(fails_on_rank_two, *boost::unit_test::disabled()) {
  BOOST_TEST(test::rank() != 2);
}

BOOST_AUTO_TEST_CASE(expects_another_error, *boost::unit_test::disabled()) {
  CHECK_ERROR(throw lockstep::Error(lockstep::ErrorCode::io, "no disk"), io, "memory");
}

BOOST_AUTO_TEST_CASE(hangs_on_rank_one, *boost::unit_test::disabled()) {
  while (test::rank() == 1) pause();
}

BOOST_AUTO_TEST_CASE(crashes, *boost::unit_test::disabled()) { std::_Exit(3); }
