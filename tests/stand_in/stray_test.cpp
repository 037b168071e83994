// Faults planted in a job that is otherwise sound, to show that the stand-in catches each.
#include <unistd.h>

#include "stand_in/fixtures.hpp"

namespace lockstep::stand_in {

BOOST_FIXTURE_TEST_SUITE(planted, FreshMachine)

BOOST_AUTO_TEST_CASE(a_helper_thread_that_never_chose_a_gpu) {
  {
    const Team team(MPI_COMM_WORLD);
    on_new_thread([] { make_stream(); });
    BOOST_TEST(team.audit().empty() == (local_rank == 0));
  }
  BOOST_TEST(record().contexts == std::set({0, local_rank}));
  BOOST_TEST(static_cast<bool>(leaves_clean({local_rank})) == (local_rank == 0));
}

BOOST_AUTO_TEST_CASE(an_allocation_that_is_never_freed) {
  cudaSetDevice(local_rank);
  const auto memory = allocate_floats(1);
  BOOST_TEST(!leaves_clean({local_rank}));
}

BOOST_AUTO_TEST_CASE(a_free_that_waits_for_another_stream) {
  const auto stream = make_stream();
  std::future<void> freed;
  {
    const LongKernel kernel(stream.get());
    freed = std::async(std::launch::async, [] { allocate_floats(1); });
    BOOST_TEST((freed.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout));
  }
  freed.get();
  BOOST_TEST(record().waits == std::vector<std::string>{"cudaFree"});
}

BOOST_AUTO_TEST_CASE(a_copy_past_the_end) {
  const auto memory = allocate_floats(2);
  const std::array<float, 3> three{};
  BOOST_TEST(cudaMemcpyAsync(memory.get(), three.data(), sizeof three, cudaMemcpyDefault) ==
             cudaErrorInvalidValue);
  BOOST_TEST(record().failed_calls.size() == 1U);
}

BOOST_AUTO_TEST_CASE(memory_read_by_the_host_or_another_gpu) {
  if (!protects_memory()) return test::skip("this CPU has no protection keys");
  cudaSetDevice(1);
  const auto memory = allocate_floats(1);
  // A system call reports the fault that would end the process.
  const auto can_read = [&] {
    std::array<int, 2> ends{};
    const bool good = pipe(ends.data()) == 0 && write(ends[1], memory.get(), 1) == 1;
    for (const int end : ends) close(end);
    return good;
  };
  BOOST_TEST(!can_read());
  for (const int gpu : {2, 1}) {
    bool read = false;
    cudaSetDevice(gpu);
    launch(nullptr, [&] { read = can_read(); });
    cudaDeviceSynchronize();
    BOOST_TEST(read == (gpu == 1));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace lockstep::stand_in
