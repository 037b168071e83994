#include <nvtx3/nvToolsExt.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/shape.hpp"
#include "base/text.hpp"
#include "device/cuda/check.hpp"
#include "device/cuda/cuda_launcher.hpp"
#include "device/gpu.hpp"

namespace lockstep::detail::inline device {
namespace {

/// Enters a context for calls that have nothing to do with any graph. Without it CUDA refuses them,
/// and breaks the capture, while some thread of the host program is capturing one.
class AsideFromCapture {
 public:
  explicit AsideFromCapture(const Context& context) : scope_(context.enter()) {
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  ~AsideFromCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  AsideFromCapture(const AsideFromCapture&) = delete;
  AsideFromCapture& operator=(const AsideFromCapture&) = delete;

 private:
  DeviceScope scope_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Frees something from a destructor, on any thread.
template <class Handle>
void release(const Context& context, cudaError_t (*free)(Handle), Handle handle) noexcept {
  warn_on_error([&] {
    const AsideFromCapture scope(context);
    if (free(handle) != cudaSuccess) cudaGetLastError();
  });
}

class CudaEvent final : public Event {
 public:
  CudaEvent(const Context& context, bool timed) : context_(context) {
    const AsideFromCapture scope(context_);
    check_cuda(cudaEventCreateWithFlags(&event_, timed ? cudaEventDefault : cudaEventDisableTiming),
               "cudaEventCreate");
  }
  ~CudaEvent() override { release(context_, cudaEventDestroy, event_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  void record(Stream stream) override {
    const auto scope = context_.enter();
    check_cuda(cudaEventRecord(event_, stream), "cudaEventRecord");
  }
  bool done() override {
    const AsideFromCapture scope(context_);
    const cudaError_t status = cudaEventQuery(event_);
    if (status != cudaErrorNotReady) check_cuda(status, "work on the GPU");
    return status == cudaSuccess;
  }
  void hold(Stream stream) override {
    const auto scope = context_.enter();
    check_cuda(cudaStreamWaitEvent(stream, event_, 0), "cudaStreamWaitEvent");
  }
  void hold_replays(Stream stream) override {
    const auto scope = context_.enter();
    check_cuda(cudaStreamWaitEvent(stream, event_, cudaEventWaitExternal), "cudaStreamWaitEvent");
  }
  double seconds_since(Event& earlier) override {
    const AsideFromCapture scope(context_);
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, static_cast<CudaEvent&>(earlier).event_, event_),
               "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

 private:
  const Context& context_;
  cudaEvent_t event_ = nullptr;
};

cudaPointerAttributes attributes_of(const void* data) {
  cudaPointerAttributes attributes{};
  if (data != nullptr) {
    check_cuda(cudaPointerGetAttributes(&attributes, data), "cudaPointerGetAttributes");
  }
  return attributes;
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index)
      : index_(index),
        context_(index),
        kernels_(make_cuda_launcher(context_)),
        chores_(make_stream()) {}

  [[nodiscard]] int gpu() const override { return index_; }
  DeviceScope enter() override { return context_.enter(); }

  std::int64_t free_bytes() override {
    const AsideFromCapture scope(context_);
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return static_cast<std::int64_t>(free);
  }

  int gpu_of(const void* data) override {
    const auto scope = enter();
    const cudaPointerAttributes attributes = attributes_of(data);
    if (attributes.type == cudaMemoryTypeManaged) return index_;
    return attributes.type == cudaMemoryTypeDevice ? attributes.device : -1;
  }

  Memory allocate(std::int64_t bytes, std::string_view purpose) override {
    return allocate_filled(bytes, purpose, [&](void* data) { zero(data, bytes, chores_.get()); });
  }
  Memory upload(const void* from, std::int64_t bytes, std::string_view purpose) override {
    return allocate_filled(bytes, purpose,
                           [&](void* data) { copy(data, from, bytes, chores_.get()); });
  }

  Memory allocate_pinned(std::int64_t bytes, std::string_view purpose) override {
    if (bytes == 0) return {};
    const AsideFromCapture scope(context_);
    void* data = nullptr;
    check_cuda(cudaMallocHost(&data, bytes),
               fmt::format("pinning {} of host memory for {}", describe_bytes(bytes), purpose));
    return tracker().track(data, bytes, Space::host, purpose,
                           [this](void* owned) { release(context_, cudaFreeHost, owned); });
  }

  void copy(void* to, const void* from, std::int64_t bytes, Stream stream) override {
    if (bytes == 0 || to == from) return;
    const auto scope = enter();
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
  }

  void copy_rows(const RowCopy& rows, Stream stream) override {
    // CUDA refuses a pitch of 2 GiB or more. Rows that are so far apart are few.
    if (rows.rows == 1 || std::max(rows.to_pitch, rows.from_pitch) > INT32_MAX) {
      for (std::int64_t row = 0; row < rows.rows; ++row) {
        copy(advance(rows.to, row * rows.to_pitch), advance(rows.from, row * rows.from_pitch),
             rows.row_bytes, stream);
      }
      return;
    }
    const auto scope = enter();
    check_cuda(cudaMemcpy2DAsync(rows.to, rows.to_pitch, rows.from, rows.from_pitch, rows.row_bytes,
                                 rows.rows, cudaMemcpyDefault, stream),
               "cudaMemcpy2DAsync");
  }

  void copy_out(void* to, const void* from, std::int64_t bytes, Stream stream, void (*done)(void*),
                void* argument) override {
    const int holder = gpu_of(to);
    const Context context(holder < 0 ? index_ : holder);
    const auto scope = context.enter();
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
    check_cuda(cudaLaunchHostFunc(stream, done, argument), "cudaLaunchHostFunc");
  }

  void zero(void* data, std::int64_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const auto scope = enter();
    check_cuda(cudaMemsetAsync(data, 0, bytes, stream), "cudaMemsetAsync");
  }

  std::unique_ptr<Event> make_event(bool timed) override {
    return std::make_unique<CudaEvent>(context_, timed);
  }

  OwnedStream make_stream() override {
    const AsideFromCapture scope(context_);
    int lowest = 0;
    int highest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
               "cudaDeviceGetStreamPriorityRange");
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
               "cudaStreamCreate");
    return {stream, [this](Stream owned) { release(context_, cudaStreamDestroy, owned); }};
  }

  bool capturing(Stream stream) override {
    if (stream == nullptr) return false;
    const auto scope = enter();
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check_cuda(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
    return status != cudaStreamCaptureStatusNone;
  }

  std::uint64_t capture_id(Stream stream) override {
    if (stream == nullptr) return 0;
    const auto scope = enter();
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    check_cuda(cudaStreamGetCaptureInfo(stream, &status, &id), "cudaStreamGetCaptureInfo");
    return status == cudaStreamCaptureStatusActive ? id + 1 : 0;
  }

  void push_range(const char* name) override { nvtxRangePushA(name); }
  void pop_range() override { nvtxRangePop(); }

  Launcher& kernels() override { return *kernels_; }

 private:
  Memory allocate_filled(std::int64_t bytes, std::string_view purpose, const auto& fill) {
    if (bytes == 0) return {};
    const AsideFromCapture scope(context_);
    void* data = nullptr;
    // NCCL reads whole words, which compute-sanitizer would report at the end of an odd size.
    bytes = round_up(bytes, 16);
    const cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail(ErrorCode::out_of_memory, "cannot allocate {} on GPU {} for {}: {} is free",
           describe_bytes(bytes), index_, purpose, describe_bytes(free_bytes()));
    }
    check_cuda(status, "cudaMalloc");
    Memory memory = tracker().track(data, bytes, Space::device, purpose,
                                    [this](void* owned) { release(context_, cudaFree, owned); });
    fill(data);
    check_cuda(cudaStreamSynchronize(chores_.get()), "filling new memory");
    return memory;
  }

  int index_;
  Context context_;
  std::unique_ptr<Launcher> kernels_;
  OwnedStream chores_;  ///< Holds nothing but the filling of new memory, so it is safe to wait for.
};

}  // namespace

std::unique_ptr<Device> open_gpu(int index) {
  check_cuda(cudaSetDevice(index), fmt::format("opening GPU {}", index));
  return std::make_unique<CudaDevice>(index);
}

}  // namespace lockstep::detail::inline device
