#include "base/thread.hpp"

#include <pthread.h>

#include <cfenv>
#include <csignal>
#include <memory>
#include <system_error>

#include "base/error.hpp"

namespace lockstep::detail::inline base {

std::thread start_thread(std::string_view purpose, std::function<void()> work) {
  // A new thread inherits the mask, so it is set here: no signal can reach the thread early.
  sigset_t blocked;
  sigfillset(&blocked);
  // Blocking a fault would only hide it from the host's crash handler.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, fault);
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  const std::shared_ptr<void> restore(
      nullptr, [&](void*) { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  try {
    return std::thread([work = std::move(work)] {
      std::fesetenv(FE_DFL_ENV);
      work();
    });
  } catch (const std::system_error& error) {
    fail(ErrorCode::limit,
         "cannot start a thread for {}: {}. Check ulimit -u and -v, and the job's limit on tasks.",
         purpose, error.what());
  }
}

}  // namespace lockstep::detail::inline base
