#include "device/cuda/context.hpp"

#include <cuda.h>

#include "base/error.hpp"
#include "device/cuda/check.hpp"

namespace lockstep::detail::inline device {
namespace {

#if CUDART_VERSION >= 12050
cudaError_t find_entry_point(const char* name, void** address) {
  return cudaGetDriverEntryPointByVersion(name, address, 12000, cudaEnableDefault, nullptr);
}
#else
cudaError_t find_entry_point(const char* name, void** address) {
  return cudaGetDriverEntryPoint(name, address, cudaEnableDefault, nullptr);
}
#endif

template <class Function>
Function* entry_point(const char* name) {
  void* address = nullptr;
  check_cuda(find_entry_point(name, &address), name);
  if (address == nullptr) fail(ErrorCode::device, "the CUDA driver lacks {}", name);
  return reinterpret_cast<Function*>(address);
}

/// Found through the runtime, so that the library loads on a machine with no driver.
struct Driver {
  using Get = CUresult(CUdevice*, int);
  using State = CUresult(CUdevice, unsigned*, int*);
  using Retain = CUresult(CUcontext*, CUdevice);
  using Release = CUresult(CUdevice);
  using Push = CUresult(CUcontext);
  using Pop = CUresult(CUcontext*);

  Get* get = entry_point<Get>("cuDeviceGet");
  State* state = entry_point<State>("cuDevicePrimaryCtxGetState");
  Retain* retain = entry_point<Retain>("cuDevicePrimaryCtxRetain");
  Release* release = entry_point<Release>("cuDevicePrimaryCtxRelease");
  Push* push = entry_point<Push>("cuCtxPushCurrent");
  Pop* pop = entry_point<Pop>("cuCtxPopCurrent");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void check_driver(CUresult status, std::string_view call) {
  // The runtime gives its errors the driver's numbers.
  check_cuda(static_cast<cudaError_t>(status), call);
}

}  // namespace

void check_cuda(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::out_of_memory : ErrorCode::device,
       "{} failed: {}", call, cudaGetErrorString(status));
}

bool has_context(int gpu) {
  CUdevice device = 0;
  unsigned flags = 0;
  int active = 0;
  check_driver(driver().get(&device, gpu), "cuDeviceGet");
  check_driver(driver().state(device, &flags, &active), "cuDevicePrimaryCtxGetState");
  return active != 0;
}

Context::Context(int gpu) {
  check_driver(driver().get(&device_, gpu), "cuDeviceGet");
  check_driver(driver().retain(&context_, device_), fmt::format("opening GPU {}", gpu));
}

Context::~Context() { driver().release(device_); }

DeviceScope Context::enter() const {
  const CUresult status = driver().push(context_);
  // Static objects may be destroyed after CUDA has shut down, and every call then fails harmlessly.
  if (status == CUDA_ERROR_DEINITIALIZED) return {nullptr, nullptr};
  check_driver(status, "cuCtxPushCurrent");
  return {context_, [](void* /*context*/) {
            CUcontext popped = nullptr;
            driver().pop(&popped);
          }};
}

}  // namespace lockstep::detail::inline device
