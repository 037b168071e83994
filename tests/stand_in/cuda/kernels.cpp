// Takes the place of cuda_kernels.cu: the same kernels, compiled for the host, on a stream's
// thread.
#include "device/cuda/check.hpp"
#include "device/cuda/cuda_kernels.hpp"
#include "stand_in/cuda/machine.hpp"

namespace lockstep::detail {
namespace {

class StandInKernels final : public Kernels {
 public:
  explicit StandInKernels(const Context& context) : context_(context) {}

  void launch(const Kernel& kernel, std::int64_t jobs, Stream stream) override {
    run(stream, [=] { host_kernels().launch(kernel, jobs, nullptr); });
  }

  std::int64_t grouping_workspace(std::int64_t count) override {
    return host_kernels().grouping_workspace(count);
  }

  void group_rows(const RowList& list, std::int64_t count, int bits, std::span<std::byte> workspace,
                  Stream stream) override {
    run(stream, [=] { host_kernels().group_rows(list, count, bits, workspace, nullptr); });
  }

 private:
  void run(Stream stream, const std::function<void()>& kernel) {
    const auto scope = context_.enter();
    check_cuda(stand_in::entry([&] { stand_in::machine().launch(stream, kernel); }),
               "launching a kernel");
  }

  const Context& context_;
};

}  // namespace

std::unique_ptr<Kernels> make_cuda_kernels(const Context& context) {
  return std::make_unique<StandInKernels>(context);
}

}  // namespace lockstep::detail
