#pragma once

namespace lockstep::detail::inline job {

/// Notes the arrival of a signal, and still calls the handler that the host program had for it.
/// Several objects may watch one signal. The last one's destructor puts the host's handler back.
///
/// A launcher may hold a signal back by starting the process with it blocked. The first watch then
/// lets it in, and its handler stays for good, so that it cannot kill a process that is ending.
class SignalWatch {
 public:
  explicit SignalWatch(int signal);
  ~SignalWatch();
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;

  /// Whether the signal has come since this object was made.
  [[nodiscard]] bool arrived() const;

 private:
  int signal_;
  unsigned arrivals_before_ = 0;
};

}  // namespace lockstep::detail::inline job
