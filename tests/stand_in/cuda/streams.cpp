// The stand-in's entry points for streams and events.
#include <chrono>

#include "stand_in/cuda/machine.hpp"

using namespace lockstep::stand_in;

struct CUevent_st {
  using Time = std::chrono::steady_clock::time_point;

  /// The latest recording. Its time is set once its marker is done.
  struct Recording {
    Marker marker = done_marker();
    std::shared_ptr<Time> time;
  };

  Recording latest() {
    machine().use_gpu();
    return machine().locked([this](Record& /*all*/) { return recording; });
  }

  int gpu;
  bool timed;
  Recording recording;
};

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's are not in our style.

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = *highest = 0;
  return entry([] { machine().use_gpu(); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return entry([&] { *stream = machine().create_stream(flags != cudaStreamNonBlocking); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return is_done(machine().resolve(stream).last()) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return entry([&] { machine().destroy_stream(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return entry([&] { machine().wait_for_stream(stream, "cudaStreamSynchronize"); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return entry(
      [&] { machine().enqueue(stream, [marker = event->latest().marker] { marker.wait(); }); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return entry([&] { machine().enqueue(stream, [=] { function(argument); }); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return entry([&] {
    const bool active = machine().resolve(stream).capture != nullptr;
    *status = active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     std::size_t* /*count*/) {
  *id = stream->captures;
  return cudaStreamIsCapturing(stream, status);
}

void lockstep::stand_in::capture(cudaStream_t stream, Graph& graph,
                                 const std::function<void()>& work) {
  ++stream->captures;
  stream->capture = &graph;
  const std::shared_ptr<void> on_exit(nullptr, [stream](void*) { stream->capture = nullptr; });
  work();
}

void lockstep::stand_in::replay(const Graph& graph, cudaStream_t stream) {
  for (const std::function<void()>& node : graph) machine().enqueue(stream, node);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return entry([] { machine().use_gpu(); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return entry([&] {
    *event = new CUevent_st{machine().use_gpu(), (flags & cudaEventDisableTiming) == 0};
    machine().locked([](Record& all) { ++all.unreleased; });
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return entry([&] {
    machine().use_gpu();
    machine().locked([](Record& all) { --all.unreleased; });
    delete event;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return entry([&] {
    require(machine().resolve(stream).gpu == event->gpu, cudaErrorInvalidResourceHandle);
    const auto time = std::make_shared<CUevent_st::Time>();
    const Marker marker =
        machine().enqueue(stream, [time] { *time = CUevent_st::Time::clock::now(); });
    machine().locked([&](Record& /*all*/) { event->recording = {marker, time}; });
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return is_done(event->latest().marker) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return entry([&] {
    const CUevent_st::Recording first = start->latest();
    const CUevent_st::Recording second = end->latest();
    require(start->timed && end->timed && first.time && second.time,
            cudaErrorInvalidResourceHandle);
    require(is_done(first.marker) && is_done(second.marker), cudaErrorNotReady);
    *milliseconds = std::chrono::duration<float, std::milli>(*second.time - *first.time).count();
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
