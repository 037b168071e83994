// The build puts every header of kernels in front of this file, so that they are compiled here.
#include <thrust/iterator/counting_iterator.h>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>

#include "device/cuda/check.hpp"
#include "device/cuda/cuda_launcher.hpp"
#include "device/kernel.hpp"

namespace lockstep::detail::inline device {
namespace {

/// With a null `workspace`, CUB only says how much it needs.
std::size_t group(const KeyGroups& list, std::int64_t count, int bits, void* workspace,
                  std::size_t workspace_bytes, Stream stream) {
  std::size_t to_sort = workspace_bytes;
  std::size_t to_select = workspace_bytes;
  const auto unsigned_keys = [](std::int64_t* keys) {
    return reinterpret_cast<std::uint64_t*>(keys);
  };
  check_cuda(cub::DeviceRadixSort::SortPairs(workspace, to_sort, unsigned_keys(list.keys),
                                             unsigned_keys(list.sorted_keys), list.places,
                                             list.sorted_places, count, 0, bits, stream),
             "sorting rows");
  check_cuda(cub::DeviceSelect::UniqueByKey(
                 workspace, to_select, list.sorted_keys, thrust::counting_iterator<std::int64_t>(0),
                 list.distinct_keys, list.starts, list.distinct, count, stream),
             "finding distinct rows");
  return std::max(to_sort, to_select);
}

class CudaLauncher final : public Launcher {
 public:
  explicit CudaLauncher(const Context& context) : context_(context) {
    const auto scope = context_.enter();
    cudaFuncAttributes attributes{};
    for (const void* entry : gpu_entries()) {
      check_cuda(cudaFuncGetAttributes(&attributes, entry),
                 "loading the kernels (is this GPU among those of --with-cuda-arch?)");
    }
  }

  void run(const Launch& launch, Stream stream) override {
    const auto scope = context_.enter();
    void* argument = const_cast<void*>(launch.kernel);
    check_cuda(cudaLaunchKernel(launch.on_gpu, launch.jobs * launch.spread, threads_a_block,
                                &argument, 0, stream),
               "launching a kernel");
  }

  std::int64_t grouping_workspace(std::int64_t count) override {
    const auto scope = context_.enter();
    return static_cast<std::int64_t>(group({}, count, 64, nullptr, 0, nullptr));
  }

  void group_by_key(const KeyGroups& list, std::int64_t count, int bits,
                    std::span<std::byte> workspace, Stream stream) override {
    const auto scope = context_.enter();
    group(list, count, bits, workspace.data(), workspace.size(), stream);
  }

 private:
  const Context& context_;
};

}  // namespace

std::unique_ptr<Launcher> make_cuda_launcher(const Context& context) {
  return std::make_unique<CudaLauncher>(context);
}

}  // namespace lockstep::detail::inline device
