#include "job/signal_watch.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include "base/error.hpp"

namespace lockstep::detail::inline job {
namespace {

using Action = struct sigaction;

struct Slot {
  std::atomic<unsigned> arrivals = 0;
  Action host_action{};
  pid_t installer = 0;
  int watches = 0;
  bool installed = false;
};

static_assert(std::atomic<unsigned>::is_always_lock_free, "a signal handler uses it");

std::array<Slot, NSIG> slots;
std::mutex slots_mutex;

/// The signals that were blocked before the program could block any for its own ends.
const sigset_t blocked_at_start = []() noexcept {
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, nullptr, &mask);
  return mask;
}();

bool was_held_back(int signal) { return sigismember(&blocked_at_start, signal) == 1; }

void unblock(int signal) {
  sigset_t mask;
  sigemptyset(&mask);
  sigaddset(&mask, signal);
  pthread_sigmask(SIG_UNBLOCK, &mask, nullptr);
}

void on_signal(int signal, siginfo_t* info, void* context) {
  Slot& slot = slots[signal];
  ++slot.arrivals;
  const Action& host = slot.host_action;
  // A forked child inherits this handler. It outlives a warning to the whole job, but its parent
  // must still be able to end it.
  if (host.sa_handler == SIG_DFL && getpid() != slot.installer && info != nullptr &&
      info->si_pid == getppid()) {
    sigaction(signal, &host, nullptr);
    raise(signal);
  }
  if (host.sa_handler == SIG_DFL || host.sa_handler == SIG_IGN) return;
  if ((host.sa_flags & SA_SIGINFO) != 0) {
    host.sa_sigaction(signal, info, context);
  } else {
    host.sa_handler(signal);
  }
}

bool install(int signal, Slot& slot) {
  if (sigaction(signal, nullptr, &slot.host_action) != 0) return false;
  slot.installer = getpid();
  Action action{};
  action.sa_sigaction = on_signal;
  action.sa_mask = slot.host_action.sa_mask;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
  return sigaction(signal, &action, nullptr) == 0;
}

/// If the host has installed another handler since, that one may call ours, so both stay in place.
bool uninstall(int signal, const Slot& slot) {
  Action current{};
  sigaction(signal, nullptr, &current);
  return current.sa_sigaction == on_signal && sigaction(signal, &slot.host_action, nullptr) == 0;
}

bool has_no_handler(int signal) {
  Action current{};
  sigaction(signal, nullptr, &current);
  return current.sa_handler == SIG_DFL || current.sa_handler == SIG_IGN;
}

}  // namespace

SignalWatch::SignalWatch(int signal) : signal_(signal) {
  require(signal > 0 && signal < NSIG, "{} is not a signal", signal);
  const std::scoped_lock lock(slots_mutex);
  Slot& slot = slots[signal];
  arrivals_before_ = slot.arrivals;
  // Installing over a handler that chains to ours would make the two call each other for ever.
  if (!slot.installed || has_no_handler(signal)) slot.installed = install(signal, slot);
  require(slot.installed, "signal {} cannot be caught: choose another, such as SIGUSR1", signal);
  ++slot.watches;
  if (was_held_back(signal)) unblock(signal);
}

SignalWatch::~SignalWatch() {
  const std::scoped_lock lock(slots_mutex);
  Slot& slot = slots[signal_];
  if (--slot.watches == 0 && !was_held_back(signal_) && uninstall(signal_, slot))
    slot.installed = false;
}

bool SignalWatch::arrived() const { return slots[signal_].arrivals != arrivals_before_; }

}  // namespace lockstep::detail::inline job
