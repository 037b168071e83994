#include <thrust/iterator/counting_iterator.h>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>

#include "device/cuda/check.hpp"
#include "device/cuda/crew.cuh"
#include "device/cuda/cuda_kernels.hpp"

namespace lockstep::detail {
namespace {

/// Caps the registers, so that enough loads are in flight to use all of the memory's bandwidth.
constexpr int blocks_a_processor = 4;

template <class K>
constexpr int spread_of = 1;
template <class K>
  requires requires { K::spread; }
constexpr int spread_of<K> = K::spread;

template <class K>
__global__ __launch_bounds__(threads_a_block,
                             blocks_a_processor) void run(const __grid_constant__ K kernel) {
  constexpr int spread = spread_of<K>;
  const CudaCrew crew((blockIdx.x % spread * threads_a_block) + threadIdx.x,
                      spread * threads_a_block);
  kernel(crew, blockIdx.x / spread);
}

template <class... K>
void load(const std::variant<K...>* /*kernels*/) {
  cudaFuncAttributes attributes{};
  (check_cuda(cudaFuncGetAttributes(&attributes, run<K>),
              "loading the kernels (is this GPU among those of --with-cuda-arch?)"),
   ...);
}

/// With a null `workspace`, CUB only says how much it needs.
std::size_t group(const RowList& list, std::int64_t count, int bits, void* workspace,
                  std::size_t workspace_bytes, Stream stream) {
  std::size_t to_sort = workspace_bytes;
  std::size_t to_select = workspace_bytes;
  const auto unsigned_keys = [](std::int64_t* keys) {
    return reinterpret_cast<std::uint64_t*>(keys);
  };
  check_cuda(cub::DeviceRadixSort::SortPairs(workspace, to_sort, unsigned_keys(list.rows),
                                             unsigned_keys(list.sorted_rows), list.places,
                                             list.sorted_places, count, 0, bits, stream),
             "sorting rows");
  check_cuda(cub::DeviceSelect::UniqueByKey(
                 workspace, to_select, list.sorted_rows, thrust::counting_iterator<std::int64_t>(0),
                 list.distinct_rows, list.starts, list.distinct, count, stream),
             "finding distinct rows");
  return std::max(to_sort, to_select);
}

class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(const Context& context) : context_(context) {
    const auto scope = context_.enter();
    load(static_cast<const Kernel*>(nullptr));
  }

  void launch(const Kernel& kernel, std::int64_t jobs, Stream stream) override {
    if (jobs == 0) return;
    const auto scope = context_.enter();
    const auto launch_chosen = [&]<class K>(const K& chosen) {
      void* argument = const_cast<K*>(&chosen);
      return cudaLaunchKernel(run<K>, jobs * spread_of<K>, threads_a_block, &argument, 0, stream);
    };
    check_cuda(std::visit(launch_chosen, kernel), "launching a kernel");
  }

  std::int64_t grouping_workspace(std::int64_t count) override {
    const auto scope = context_.enter();
    return static_cast<std::int64_t>(group({}, count, 64, nullptr, 0, nullptr));
  }

  void group_rows(const RowList& list, std::int64_t count, int bits, std::span<std::byte> workspace,
                  Stream stream) override {
    const auto scope = context_.enter();
    group(list, count, bits, workspace.data(), workspace.size(), stream);
  }

 private:
  const Context& context_;
};

}  // namespace

std::unique_ptr<Kernels> make_cuda_kernels(const Context& context) {
  return std::make_unique<CudaKernels>(context);
}

}  // namespace lockstep::detail
