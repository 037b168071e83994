#include "transport/mpi/finalize_hook.hpp"

#include "base/error.hpp"
#include "transport/mpi/comm.hpp"

namespace lockstep::detail::inline transport {

// MPI deletes the attributes of MPI_COMM_SELF first thing in MPI_Finalize, the newest first.
struct FinalizeHook::Attribute {
  std::function<void()> action;
  FinalizeHook* hook;
};

FinalizeHook::FinalizeHook(std::function<void()> action)
    : attribute_(new Attribute{std::move(action), this}) {
  check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, run, &key_, nullptr),
            "MPI_Comm_create_keyval");
  check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key_, attribute_), "MPI_Comm_set_attr");
}

FinalizeHook::~FinalizeHook() {
  if (attribute_ == nullptr) return;
  bequeath({});
  // Off the thread that may call MPI, the empty attribute is simply left for MPI_Finalize.
  int level = 0;
  int is_main = 0;
  MPI_Query_thread(&level);
  MPI_Is_thread_main(&is_main);
  if (is_main != 0 || level == MPI_THREAD_MULTIPLE) {
    MPI_Comm_delete_attr(MPI_COMM_SELF, key_);
    MPI_Comm_free_keyval(&key_);
  }
}

void FinalizeHook::bequeath(std::function<void()> action) {
  if (attribute_ != nullptr) *std::exchange(attribute_, nullptr) = {std::move(action), nullptr};
}

int FinalizeHook::run(MPI_Comm /*comm*/, int /*key*/, void* value, void* /*extra*/) {
  const std::unique_ptr<Attribute> attribute(static_cast<Attribute*>(value));
  if (attribute->hook != nullptr) attribute->hook->attribute_ = nullptr;
  if (attribute->action) warn_on_error(attribute->action);
  return MPI_SUCCESS;
}

}  // namespace lockstep::detail::inline transport
