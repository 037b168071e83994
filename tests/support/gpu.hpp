// What tests ask of CUDA themselves, on the current device. The build picks gpu_cuda.cu, or
// gpu_none.cpp in which every call throws.
#pragma once

#include <lockstep/types.hpp>

#include <functional>

namespace lockstep::test::gpu {

using OwnedStream = std::shared_ptr<CUstream_st>;

std::shared_ptr<void> allocate(std::int64_t bytes);
std::shared_ptr<void> allocate_managed(std::int64_t bytes);
std::shared_ptr<void> allocate_pinned(std::int64_t bytes);

/// Makes a device current on the calling thread.
void select(int device);
/// A stream that does not synchronise with the default stream.
OwnedStream make_stream();
/// A stream that the default stream waits for.
OwnedStream make_blocking_stream();
void synchronize(Stream stream);
bool is_idle(Stream stream);

/// Adds `amount` times `*scale` to each element, as a backward pass would.
void add_scaled(float* gradient, std::int64_t count, float amount, const float* scale,
                Stream stream);

/// Records the work that `enqueue` puts on `stream`, in CUDA's strictest mode, where any allocation
/// or synchronisation is an error. The result launches that work again.
std::function<void()> capture(Stream stream, const std::function<void()>& enqueue);

/// Occupies `stream` with a kernel that spins until the result is dropped, or for `seconds`.
/// It first loads the kernel of `add_scaled`, whose first launch would wait for it.
std::shared_ptr<void> spin(Stream stream, double seconds);

}  // namespace lockstep::test::gpu
