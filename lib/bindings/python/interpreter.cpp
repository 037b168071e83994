// Calls into the Python interpreter, from places where a callback made by ctypes would not do: one
// would lose a KeyboardInterrupt, and must not outlive the interpreter.
#include <thread>

#include "base/access.hpp"
#include "base/clock.hpp"
#include "bindings/c/handles.hpp"
#include "bindings/python/glue.h"
#include "team/team_state.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

namespace {

lockstep_python_functions python;

template <class Result, class... Arguments>
Result call_python(void* function, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

class HoldingGil {
 public:
  HoldingGil() : state_(call_python<int>(python.PyGILState_Ensure)) {}
  ~HoldingGil() { call_python<void>(python.PyGILState_Release, state_); }
  HoldingGil(const HoldingGil&) = delete;
  HoldingGil& operator=(const HoldingGil&) = delete;

 private:
  int state_;
};

/// What a signal handler has raised: its type, value and traceback.
thread_local std::array<void*, 3> interrupt = {};

bool is_interrupted() {
  const HoldingGil gil;
  if (call_python<int>(python.PyErr_CheckSignals) == 0) return false;
  auto& [type, value, traceback] = interrupt;
  call_python<void>(python.PyErr_Fetch, &type, &value, &traceback);
  return true;
}

/// DLPack's DLManagedTensor, followed by the shape that it points at.
struct ManagedTensor {
  void* data;
  std::int32_t device_type, device_id;
  std::int32_t dimensions;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
  void* owner;
  void (*deleter)(ManagedTensor*);
  std::array<std::int64_t, detail::max_dimensions> extents;
};

void delete_managed_tensor(ManagedTensor* tensor) {
  const std::unique_ptr<ManagedTensor> owned(tensor);
  if (call_python<int>(python.Py_IsInitialized) == 0) return;
  const HoldingGil gil;
  call_python<void>(python.Py_DecRef, tensor->owner);
}

}  // namespace

lockstep_status lockstep_python_attach(const lockstep_python_functions* functions) {
  return call(__func__, [&] { python = *functions; });
}

lockstep_status lockstep_python_watch_signals(lockstep_team* team) {
  return call(__func__, [&] {
    // Taking the GIL can hold up other threads, so it is not done at every turn.
    constexpr double seconds_between_looks = 0.05;
    detail::Monitor& monitor = detail::Access::state(*open(team).team)->monitor();
    team->signal_watch =
        monitor.on_long_wait([&monitor, thread = std::this_thread::get_id(), next = 0.0]() mutable {
          if (std::this_thread::get_id() != thread || detail::now() < next) return;
          next = detail::now() + seconds_between_looks;
          if (call_python<int>(python.Py_IsInitialized) == 0 || !is_interrupted()) return;
          monitor.give_up({ErrorCode::peer_failed, monitor.who() + " was interrupted"});
        });
  });
}

lockstep_status lockstep_python_raise_interrupt(void) {
  const auto [type, value, traceback] = std::exchange(interrupt, {});
  if (type != nullptr) call_python<void>(python.PyErr_Restore, type, value, traceback);
  return LOCKSTEP_OK;
}

void* lockstep_python_make_dlpack(void* owner, void* data, int gpu, int type_code, int bits,
                                  int dimensions, const int64_t* shape) {
  return get(__func__, [&]() -> void* {
    constexpr std::int32_t cpu = 1, cuda = 2;
    auto tensor =
        std::make_unique<ManagedTensor>(ManagedTensor{data,
                                                      gpu < 0 ? cpu : cuda,
                                                      std::max(gpu, 0),
                                                      dimensions,
                                                      static_cast<std::uint8_t>(type_code),
                                                      static_cast<std::uint8_t>(bits),
                                                      1,
                                                      nullptr,
                                                      nullptr,
                                                      0,
                                                      owner,
                                                      delete_managed_tensor,
                                                      {}});
    std::ranges::copy(shape_of(dimensions, shape), tensor->extents.begin());
    tensor->shape = tensor->extents.data();
    return tensor.release();
  });
}
