// What CUDA sees, asked in ways that open no context.
#include <fmt/format.h>

#include <array>

#include "base/error.hpp"
#include "device/cuda/check.hpp"
#include "device/cuda/context.hpp"
#include "device/gpu.hpp"

namespace lockstep::detail::inline device {
namespace {

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

std::string dotted(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

/// As nvidia-smi writes it.
std::string describe_uuid(const cudaUUID_t& uuid) {
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || (i >= 4 && i <= 10 && i % 2 == 0)) text += '-';
    text += fmt::format("{:02x}", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

GpuInfo describe_gpu(int index) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  return {.index = index,
          .name = properties.name,
          .uuid = describe_uuid(properties.uuid),
          .pci_bus_id = fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID,
                                    properties.pciBusID, properties.pciDeviceID),
          .total_bytes = static_cast<std::int64_t>(properties.totalGlobalMem),
          .has_context = has_context(index)};
}

}  // namespace

std::vector<GpuInfo> find_gpus() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary || driver_version() == 0) {
      return {};
    }
    fail(ErrorCode::device,
         "CUDA is installed but unusable: {} (CUDA {}). Mend the driver, or choose the CPU with "
         "LOCKSTEP_DEVICE=cpu.",
         cudaGetErrorString(status), cuda_version());
  }
  std::vector<GpuInfo> gpus;
  gpus.reserve(count);
  for (int index = 0; index < count; ++index) gpus.push_back(describe_gpu(index));
  return gpus;
}

std::string cuda_version() {
  const int driver = driver_version();
  return fmt::format("{}, {}", dotted(CUDART_VERSION),
                     driver == 0 ? "no driver" : "driver " + dotted(driver));
}

}  // namespace lockstep::detail::inline device
