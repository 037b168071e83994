#include "stand_in/cuda/machine.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace lockstep::stand_in {
namespace {

std::unique_ptr<Machine>& instance() {
  static auto only = std::make_unique<Machine>(Setup{});
  return only;
}

/// A protection key for each GPU, or -1 where the CPU has none.
const std::array<int, gpus_on_a_host>& keys() {
  static const auto all = [] {
    std::array<int, gpus_on_a_host> made{};
    std::ranges::generate(made, [] { return pkey_alloc(0, PKEY_DISABLE_ACCESS); });
    return made;
  }();
  return all;
}

}  // namespace

Machine& machine() { return *instance(); }

void reset(const Setup& setup) {
  instance() = std::make_unique<Machine>(setup);
  context_stack().clear();
  last_error() = cudaSuccess;
}

Record record() {
  return machine().locked([](const Record& all) { return all; });
}

void launch(cudaStream_t stream, std::function<void()> kernel) {
  machine().launch(stream, std::move(kernel));
}

std::vector<int>& context_stack() {
  thread_local std::vector<int> stack;
  return stack;
}

cudaError_t& last_error() {
  thread_local cudaError_t status = cudaSuccess;
  return status;
}

int current_gpu() { return context_stack().empty() ? -1 : context_stack().back(); }

bool protects_memory() { return keys().back() >= 0; }

void allow_access(int gpu) {
  for (int each = 0; each < gpus_on_a_host && protects_memory(); ++each) {
    pkey_set(keys()[each], gpu == all_gpus || gpu == each ? 0 : PKEY_DISABLE_ACCESS);
  }
}

// Contexts

void Machine::check_gpu(int gpu) const {
  require(setup.driver_status == cudaSuccess, setup.driver_status);
  require(!setup.visible.empty(), cudaErrorNoDevice);
  require(gpu >= 0 && gpu < std::ssize(setup.visible), cudaErrorInvalidDevice);
}

int Machine::use_gpu() {
  if (context_stack().empty()) select(0);
  return current_gpu();
}

void Machine::select(int gpu) {
  const std::scoped_lock lock(mutex_);
  if (!held_by_runtime_.contains(gpu)) retain(gpu);
  held_by_runtime_.insert(gpu);
  if (context_stack().empty()) context_stack().emplace_back();
  context_stack().back() = gpu;
}

void Machine::retain(int gpu) {
  check_gpu(gpu);
  require(setup.context_status == cudaSuccess, setup.context_status);
  const std::scoped_lock lock(mutex_);
  record_.contexts.insert(gpu);
  ++shares_[gpu];
}

void Machine::release(int gpu) {
  const std::scoped_lock lock(mutex_);
  require(is_open(gpu), cudaErrorDeviceUninitialized);
  --shares_[gpu];
}

bool Machine::is_open(int gpu) {
  check_gpu(gpu);
  const std::scoped_lock lock(mutex_);
  return shares_[gpu] > 0;
}

// Memory

void* Machine::allocate(std::int64_t bytes, cudaMemoryType type) {
  const int gpu = use_gpu();
  const std::scoped_lock lock(mutex_);
  if (type == cudaMemoryTypeDevice) {
    require(bytes <= setup.bytes_per_gpu - record_.bytes[gpu], cudaErrorMemoryAllocation);
    record_.bytes[gpu] += bytes;
    record_.peak_bytes[gpu] = std::max(record_.peak_bytes[gpu], record_.bytes[gpu]);
  }
  constexpr int read_write = PROT_READ | PROT_WRITE;
  void* const data = mmap(nullptr, bytes, read_write, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(data != MAP_FAILED, cudaErrorMemoryAllocation);
  std::memset(data, 0xff, bytes);  // A NaN in every floating-point type.
  if (type == cudaMemoryTypeDevice && protects_memory()) {
    pkey_mprotect(data, bytes, read_write, keys()[gpu]);
  }
  blocks_[static_cast<std::byte*>(data)] = {bytes, type, gpu};
  ++record_.allocations;
  ++record_.unreleased;
  return data;
}

void Machine::free(void* data, const char* call) {
  const int current = use_gpu();
  if (data == nullptr) return;
  const Block block = block_of(data, 0);
  wait_for_gpu(block.type == cudaMemoryTypeDevice ? block.gpu : current, call);

  const std::scoped_lock lock(mutex_);
  require(blocks_.erase(static_cast<std::byte*>(data)) == 1, cudaErrorInvalidValue);
  munmap(data, block.bytes);
  if (block.type == cudaMemoryTypeDevice) record_.bytes[block.gpu] -= block.bytes;
  --record_.unreleased;
}

Block Machine::block_of(const void* data, std::int64_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  const std::scoped_lock lock(mutex_);
  const auto after = blocks_.upper_bound(first);
  if (after == blocks_.begin()) return {};
  const auto& [start, block] = *std::prev(after);
  if (first - start >= block.bytes) return {};
  require(first - start + bytes <= block.bytes, cudaErrorInvalidValue);
  return block;
}

// Streams

cudaStream_t Machine::create_stream(bool blocking) {
  const int gpu = use_gpu();
  const std::scoped_lock lock(mutex_);
  ++record_.unreleased;
  return &streams_.emplace_back(gpu, blocking);
}

void Machine::destroy_stream(cudaStream_t stream) {
  const std::scoped_lock lock(mutex_);
  // As in CUDA, it returns at once and the work goes on. The thread ends with the machine.
  resolve(stream).destroyed = true;
  --record_.unreleased;
}

CUstream_st& Machine::resolve(cudaStream_t stream) {
  const int gpu = use_gpu();
  const std::scoped_lock lock(mutex_);
  if (stream == nullptr || stream == cudaStreamLegacy) {
    cudaStream_t& standing = default_streams_[gpu];
    if (standing == nullptr) standing = &streams_.emplace_back(gpu, true);
    return *standing;
  }
  const auto is_it = [&](const CUstream_st& each) { return &each == stream && !each.destroyed; };
  require(std::ranges::any_of(streams_, is_it), cudaErrorInvalidResourceHandle);
  return *stream;
}

Marker Machine::enqueue(cudaStream_t stream, std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  CUstream_st& chosen = resolve(stream);
  if (chosen.capture != nullptr) {
    chosen.capture->push_back(std::move(work));
    return done_marker();
  }
  const CUstream_st* const standing = default_streams_[chosen.gpu];
  std::vector<Marker> earlier;
  for (CUstream_st& other : streams_) {
    const bool both_block = other.gpu == chosen.gpu && other.blocking && chosen.blocking;
    if (both_block && (&chosen == standing || &other == standing)) earlier.push_back(other.last());
  }
  return chosen.push([earlier = std::move(earlier), work = std::move(work)] {
    for (const Marker& marker : earlier) marker.wait();
    allow_access(all_gpus);
    work();
  });
}

Marker Machine::launch(cudaStream_t stream, std::function<void()> kernel) {
  const int gpu = use_gpu();
  require(resolve(stream).gpu == gpu, cudaErrorInvalidResourceHandle);
  return enqueue(stream, [gpu, kernel = std::move(kernel)] {
    allow_access(gpu);
    kernel();
  });
}

void Machine::wait_for_stream(cudaStream_t stream, const char* call) {
  if (stream == nullptr || stream == cudaStreamLegacy) {
    locked([&](Record& all) { all.waits.emplace_back(call); });
  }
  enqueue(stream, [] {}).wait();
}

void Machine::wait_for_gpu(int gpu, const char* call) {
  std::vector<Marker> markers;
  locked([&](Record& all) {
    all.waits.emplace_back(call);
    for (CUstream_st& stream : streams_) {
      if (stream.gpu == gpu) markers.push_back(stream.last());
    }
  });
  for (const Marker& marker : markers) marker.wait();
}

}  // namespace lockstep::stand_in
