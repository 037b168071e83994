// A package from lockstep.torch.export: programs that Inductor has compiled ahead of time.
#include <ATen/ops/from_blob.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/version.h>

#include "base/error.hpp"
#include "network/torch/manifest.hpp"
#include "network/torch/module.hpp"

namespace lockstep::detail::inline network {
namespace {

using caffe2::serialize::PyTorchStreamReader;

Manifest read_manifest(PyTorchStreamReader& archive, int capability) {
  const auto [text, size] = archive.getRecord("lockstep/manifest.json");
  return {{static_cast<const char*>(text.get()), size},
          {fmt::format("{}.{}", TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR), capability}};
}

class PackageModule final : public Module {
 public:
  PackageModule(const EngineRequest& request, c10::Device device, int capability)
      : archive_(std::make_unique<PyTorchStreamReader>(request.path)),
        manifest_(read_manifest(*archive_, capability)),
        device_(device),
        stream_(request.stream) {
    if (request.reproducible && device.is_cuda() &&
        std::ranges::any_of(manifest_.programs, &Manifest::Program::has_atomics)) {
      fail(ErrorCode::unsupported,
           "its kernels add in no fixed order, so it cannot be reproducible. Call "
           "torch.use_deterministic_algorithms(True) before you export it.");
    }
    // Otherwise a run would record and query an event, which a CUDA graph cannot capture.
    constexpr bool single_threaded = true;
    for (const char* name : program_names) {
      loaders_.push_back(std::make_unique<torch::inductor::AOTIModelPackageLoader>(
          request.path, name, single_threaded, 1, device.index()));
    }
  }

  [[nodiscard]] const std::vector<ModuleTensor>& tensors() const override {
    return manifest_.tensors;
  }

  void move_to(const Tensors& values, const at::Tensor& loss_scale) override {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto [data, size] = archive_->getRecord(fmt::format("lockstep/tensors/{}", i));
      if (size != values[i].nbytes())
        fail(ErrorCode::corrupt, "\"{}\" has the wrong size", manifest_.tensors[i].name);
      if (size > 0)
        values[i].copy_(at::from_blob(data.get(), values[i].sizes(), values[i].dtype()));
    }
    archive_.reset();
    values_ = values;
    loss_scale_ = loss_scale;
  }

  PassResult run(const PassCall& call, const Tensors& inputs, const Tensors& given) override {
    const auto index = static_cast<std::size_t>(call.pass);
    const Manifest::Program& program = manifest_.programs[index];
    program.signature.check(call);
    refuse_thawed(call.trains);
    if (program.is_random && call.capturing) {
      fail(ErrorCode::unsupported,
           "it draws random numbers, which every replay of a CUDA graph would repeat");
    }
    if (program.is_random && call.pass == Pass::adjoint) refuse_random_adjoint();
    if (program.is_random) seed_generator(device_, call.seed);

    Tensors arguments = values_;
    arguments.insert(arguments.end(), inputs.begin(), inputs.end());
    arguments.insert(arguments.end(), given.begin(), given.end());
    if (call.pass != Pass::forward) arguments.push_back(loss_scale_);
    Tensors results = loaders_[index]->boxed_run(std::move(arguments), stream_);

    PassResult result;
    auto next = results.begin();
    for (const int tensor : program.gradients)
      result.gradients.emplace_back(tensor, std::move(*next++));
    result.arrays.assign(std::move_iterator(next), std::move_iterator(results.end()));
    return result;
  }

 private:
  void refuse_thawed(const std::vector<bool>& trains) const {
    for (std::size_t i = 0; i < trains.size(); ++i) {
      if (!trains[i] || !manifest_.tensors[i].is_frozen) continue;
      fail(ErrorCode::unsupported,
           "\"{}\" was exported with requires_grad=False, so it cannot be thawed. Export it as "
           "trainable, and freeze it afterwards.",
           manifest_.tensors[i].name);
    }
  }

  std::unique_ptr<PyTorchStreamReader> archive_;  ///< Until the weights have been read.
  Manifest manifest_;
  c10::Device device_;
  Stream stream_;
  std::vector<std::unique_ptr<torch::inductor::AOTIModelPackageLoader>> loaders_;
  Tensors values_;
  at::Tensor loss_scale_;
};

}  // namespace

std::unique_ptr<Module> open_package(const EngineRequest& request, c10::Device device,
                                     int capability) {
  return std::make_unique<PackageModule>(request, device, capability);
}

}  // namespace lockstep::detail::inline network
