#pragma once

#include <mpi.h>

#include <functional>

namespace lockstep::detail::inline transport {

/// Runs an action at the start of `MPI_Finalize`, while MPI still works, unless it is destroyed
/// first. The newest hook runs first. What the action throws becomes a warning.
class FinalizeHook {
 public:
  explicit FinalizeHook(std::function<void()> action);
  ~FinalizeHook();
  FinalizeHook(const FinalizeHook&) = delete;
  FinalizeHook& operator=(const FinalizeHook&) = delete;

  /// Lets the hook outlive this object, with `action` in place of its own. It makes no MPI call.
  void bequeath(std::function<void()> action);

 private:
  struct Attribute;
  static int run(MPI_Comm comm, int key, void* value, void* extra);

  int key_ = MPI_KEYVAL_INVALID;
  Attribute* attribute_;  ///< Owned by MPI. Null once it has run or has been bequeathed.
};

}  // namespace lockstep::detail::inline transport
