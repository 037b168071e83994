#pragma once

#include <lockstep/export.h>

#include <stdexcept>
#include <string>

namespace lockstep {

/// The numbers are part of the ABI, and are the C API's status codes.
enum class ErrorCode : int {
  invalid_argument = 1,  ///< A bad argument, option or LOCKSTEP_* variable.
  invalid_state = 2,     ///< A call that is not allowed at this point of a step, or on this thread.
  mismatch = 3,          ///< Ranks disagree, or a checkpoint does not fit the model.
  limit = 4,             ///< Past a documented limit.
  out_of_memory = 5,
  device = 6,       ///< CUDA failed, or no suitable GPU can be bound.
  transport = 7,    ///< MPI, NCCL or shared memory failed.
  timeout = 8,      ///< A deadline passed.
  peer_failed = 9,  ///< Another rank gave up or left.
  io = 10,
  corrupt = 11,      ///< A file is proven to be damaged.
  unsupported = 12,  ///< Not in this build or version, or options that do not compose.
  not_finite = 13,   ///< Too many steps in a row had a NaN or an infinity.
  drift = 14,        ///< Replicas are no longer identical.
  internal = 15,
};

/// The one exception type. `what()` starts with "lockstep: ".
class LOCKSTEP_API Error : public std::runtime_error {
 public:
  /// Puts the prefix before `message`. Local; no wait; no errors.
  Error(ErrorCode code, const std::string& message);

  /// The kind of failure. Local; no wait; no errors.
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }
  /// `what()` without its prefix. Local; no wait; no errors.
  [[nodiscard]] const char* message() const noexcept;

 private:
  ErrorCode code_;
};

}  // namespace lockstep
