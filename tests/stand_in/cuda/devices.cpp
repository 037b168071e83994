// The stand-in's entry points for devices, contexts and errors: the runtime's and the driver's.
#include <cuda.h>
#include <unistd.h>

#include <cstring>
#include <string_view>

#include "stand_in/cuda/machine.hpp"

using namespace lockstep::stand_in;

struct CUctx_st {
  int gpu;
};

namespace {

std::array<CUctx_st, gpus_on_a_host> primary_contexts = {{{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}};

/// The driver's errors have the runtime's numbers.
CUresult as_result(cudaError_t status) { return static_cast<CUresult>(status); }

CUresult get_device(CUdevice* device, int gpu) {
  return as_result(entry([&] { machine().check_gpu(*device = gpu); }));
}

CUresult get_context_state(CUdevice gpu, unsigned* flags, int* active) {
  *flags = 0;
  return as_result(entry([&] { *active = machine().is_open(gpu) ? 1 : 0; }));
}

CUresult retain_context(CUcontext* context, CUdevice gpu) {
  return as_result(entry([&] {
    machine().retain(gpu);
    *context = &primary_contexts[gpu];
  }));
}

CUresult release_context(CUdevice gpu) {
  return as_result(entry([&] { machine().release(gpu); }));
}

CUresult push_context(CUcontext context) {
  return as_result(entry([&] {
    require(machine().is_open(context->gpu), cudaErrorDeviceUninitialized);
    context_stack().push_back(context->gpu);
  }));
}

CUresult pop_context(CUcontext* context) {
  return as_result(entry([&] {
    require(!context_stack().empty(), cudaErrorDeviceUninitialized);
    *context = &primary_contexts[current_gpu()];
    context_stack().pop_back();
  }));
}

void* driver_function(std::string_view name) {
  const std::map<std::string_view, void*> functions = {
      {"cuDeviceGet", reinterpret_cast<void*>(get_device)},
      {"cuDevicePrimaryCtxGetState", reinterpret_cast<void*>(get_context_state)},
      {"cuDevicePrimaryCtxRetain", reinterpret_cast<void*>(retain_context)},
      {"cuDevicePrimaryCtxRelease", reinterpret_cast<void*>(release_context)},
      {"cuCtxPushCurrent", reinterpret_cast<void*>(push_context)},
      {"cuCtxPopCurrent", reinterpret_cast<void*>(pop_context)}};
  return functions.contains(name) ? functions.at(name) : nullptr;
}

/// The host's name, and last the GPU's place on that host.
cudaUUID_t uuid_of(int place) {
  cudaUUID_t uuid{};
  gethostname(uuid.bytes, sizeof uuid.bytes);
  uuid.bytes[sizeof uuid.bytes - 1] = static_cast<char>(place);
  return uuid;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's are not in our style.

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*found*/) {
  return entry([&] { *address = driver_function(name); });
}
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** address, unsigned long long /*flags*/,
                                    cudaDriverEntryPointQueryResult* /*found*/) {
  return entry([&] { *address = driver_function(name); });
}
#endif

cudaError_t cudaDriverGetVersion(int* version) {
  return entry([&] { *version = CUDART_VERSION; });
}

cudaError_t cudaGetLastError() { return std::exchange(last_error(), cudaSuccess); }

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorDevicesUnavailable:
      return "the device is busy or unavailable";
    case cudaErrorSystemDriverMismatch:
      return "the driver does not match its kernel module";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    default:
      return "the stand-in refuses this call";
  }
}

cudaError_t cudaGetDeviceCount(int* count) {
  return entry([&] {
    machine().check_gpu(0);
    *count = static_cast<int>(machine().setup.visible.size());
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  return entry([&] {
    machine().check_gpu(gpu);
    const int place = machine().setup.visible[gpu];
    *properties = {};
    std::string_view("Stand-in").copy(properties->name, sizeof properties->name);
    properties->uuid = uuid_of(place);
    properties->totalGlobalMem = machine().setup.bytes_per_gpu;
    properties->pciDomainID = 0xffff;  // No real device is there.
    properties->pciBusID = machine().setup.mig ? 0 : place;
  });
}

cudaError_t cudaSetDevice(int gpu) {
  return entry([&] { machine().select(gpu); });
}

cudaError_t cudaDeviceSynchronize() {
  return entry([] { machine().wait_for_gpu(machine().use_gpu(), "cudaDeviceSynchronize"); });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
