// What every test program includes. Its main function is in main.cpp.
#pragma once

#include <mpi.h>

#include <boost/test/unit_test.hpp>
#include <filesystem>
#include <lockstep/error.hpp>
#include <string>
#include <string_view>

/// States, once in a program, how the runner launches it: for example "shm:2,3 mpi:3 nccl:2".
///
///   serial       one process, and no MPI
///   cpu:N,...    CPU ranks, on the transport that the library picks
///   shm:N,...    CPU ranks with LOCKSTEP_TRANSPORT=shm; mpi:N,... likewise
///   two-hosts:N  CPU ranks dealt in turn to two hosts
///   nccl:N,...   GPU ranks on NCCL
///   staged:N,... GPU ranks with LOCKSTEP_TRANSPORT=mpi
///   cuda:N,...   GPU ranks, on the transport that the library picks
///   threads      asks for MPI_THREAD_MULTIPLE, and is run under ThreadSanitizer too
///   large        runs only under `lockstep-test --large`
///   timeout:S    the seconds that one case may take, if not 120
#define TEST_LAUNCHES(text) const char* const lockstep::test::launches = text

/// Checks that `statement` throws an `Error` with this code, whose message contains `text`.
#define CHECK_ERROR(statement, error_code, text) \
  BOOST_TEST(::lockstep::test::throws([&] { statement; }, ::lockstep::ErrorCode::error_code, text))

namespace lockstep::test {

extern const char* const launches;

/// This process's place in MPI_COMM_WORLD; 0 of 1 in a serial program.
int rank();
int size();

/// Whether this launch is on GPU ranks.
bool on_gpu();

/// Counts the current case as skipped: `if (size() < 3) return skip("needs 3 ranks");`
void skip(std::string_view reason);

/// An empty folder for the current case, the same on all ranks. It is removed after the case.
std::filesystem::path scratch();

template <class Function>
boost::test_tools::predicate_result throws(Function function, ErrorCode code,
                                           std::string_view text) {
  boost::test_tools::predicate_result result(false);
  try {
    function();
    result.message() << "nothing was thrown";
  } catch (const Error& error) {
    result = error.code() == code && std::string_view(error.what()).find(text) != std::string::npos;
    result.message() << "got code " << static_cast<int>(error.code()) << ", " << error.what();
  }
  return result;
}

}  // namespace lockstep::test
