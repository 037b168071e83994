// The stand-in's entry points for memory.
#include <cstring>

#include "stand_in/cuda/machine.hpp"

using namespace lockstep::stand_in;

namespace {

cudaMemoryType type_of(const void* data, std::size_t bytes) {
  return machine().block_of(data, static_cast<std::int64_t>(bytes)).type;
}

bool is_pageable(const void* data, std::size_t bytes) {
  return type_of(data, bytes) == cudaMemoryTypeUnregistered;
}

void* allocate_as(cudaMemoryType type, std::size_t bytes) {
  return machine().allocate(static_cast<std::int64_t>(bytes), type);
}

}  // namespace

int& lockstep::stand_in::pinned_by_this_thread() {
  thread_local int count = 0;
  return count;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's are not in our style.

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  return entry([&] { *data = allocate_as(cudaMemoryTypeDevice, bytes); });
}

cudaError_t cudaMallocHost(void** data, std::size_t bytes) {
  ++pinned_by_this_thread();
  return entry([&] { *data = allocate_as(cudaMemoryTypeHost, bytes); });
}

cudaError_t cudaMallocManaged(void** data, std::size_t bytes, unsigned /*flags*/) {
  return entry([&] { *data = allocate_as(cudaMemoryTypeManaged, bytes); });
}

cudaError_t cudaFree(void* data) {
  return entry([&] { machine().free(data, "cudaFree"); });
}

cudaError_t cudaFreeHost(void* data) {
  return entry([&] { machine().free(data, "cudaFreeHost"); });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return entry([&] {
    const int gpu = machine().use_gpu();
    *total = machine().setup.bytes_per_gpu;
    *free = *total - record().bytes[gpu];
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  return entry([&] {
    machine().use_gpu();
    const Block block = machine().block_of(data, 0);
    *attributes = {};
    attributes->type = block.type;
    attributes->device = block.gpu;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return entry([&] {
    const bool to_pageable = is_pageable(to, bytes);
    const bool from_pageable = is_pageable(from, bytes);
    machine().enqueue(stream, [=] { std::memcpy(to, from, bytes); });
    if (to_pageable || from_pageable)
      machine().wait_for_stream(stream, "a pageable cudaMemcpyAsync");
  });
}

cudaError_t cudaMemcpy2DAsync(void* to, std::size_t to_pitch, const void* from,
                              std::size_t from_pitch, std::size_t width, std::size_t height,
                              cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return entry([&] {
    require(width <= to_pitch && width <= from_pitch, cudaErrorInvalidPitchValue);
    const bool to_pageable = is_pageable(to, ((height - 1) * to_pitch) + width);
    const bool from_pageable = is_pageable(from, ((height - 1) * from_pitch) + width);
    machine().enqueue(stream, [=] {
      for (std::size_t row = 0; row < height; ++row) {
        std::memcpy(static_cast<char*>(to) + (row * to_pitch),
                    static_cast<const char*>(from) + (row * from_pitch), width);
      }
    });
    if (to_pageable || from_pageable)
      machine().wait_for_stream(stream, "a pageable cudaMemcpy2DAsync");
  });
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  return entry([&] {
    require(!is_pageable(data, bytes), cudaErrorInvalidValue);
    machine().launch(stream, [=] { std::memset(data, value, bytes); });
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
