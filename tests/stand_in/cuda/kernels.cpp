// Takes the place of cuda_launcher.cu: the same kernels, compiled for the host, on a stream's
// thread.
#include <cstring>

#include "device/cuda/check.hpp"
#include "device/cuda/cuda_launcher.hpp"
#include "stand_in/cuda/machine.hpp"

namespace lockstep::detail::inline device {
namespace {

class StandInLauncher final : public Launcher {
 public:
  explicit StandInLauncher(const Context& context) : context_(context) {}

  void run(const Launch& launch, Stream stream) override {
    std::vector<std::max_align_t> kernel(launch.bytes / sizeof(std::max_align_t) + 1);
    std::memcpy(kernel.data(), launch.kernel, launch.bytes);
    enqueue(stream, [=] { launch.on_host(kernel.data(), 0, launch.jobs); });
  }

  std::int64_t grouping_workspace(std::int64_t count) override {
    return host_kernels().grouping_workspace(count);
  }

  void group_by_key(const KeyGroups& list, std::int64_t count, int bits,
                    std::span<std::byte> workspace, Stream stream) override {
    enqueue(stream, [=] { host_kernels().group_by_key(list, count, bits, workspace, nullptr); });
  }

 private:
  void enqueue(Stream stream, const std::function<void()>& kernel) {
    const auto scope = context_.enter();
    check_cuda(stand_in::entry([&] { stand_in::machine().launch(stream, kernel); }),
               "launching a kernel");
  }

  const Context& context_;
};

}  // namespace

std::unique_ptr<Launcher> make_cuda_launcher(const Context& context) {
  return std::make_unique<StandInLauncher>(context);
}

}  // namespace lockstep::detail::inline device
