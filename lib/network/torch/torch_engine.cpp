// Turns the caller's arrays into libtorch's tensors and back, around either kind of module.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include <unordered_set>

#include "base/array_view.hpp"
#include "network/torch/gpu.hpp"
#include "network/torch/module.hpp"
#include "network/torch/signature.hpp"

// These bind to the OpenMP runtime that libtorch uses, whichever compiler built the plug-in.
extern "C" [[gnu::weak, gnu::visibility("default")]] int omp_get_max_threads();
extern "C" [[gnu::weak, gnu::visibility("default")]] void omp_set_num_threads(int threads);

namespace lockstep::detail::inline network {
namespace {

/// Gives libtorch a number of threads while it lives. The solver's own OpenMP regions keep theirs.
class ThreadScope {
 public:
  explicit ThreadScope(int threads) : callers_(omp_get_max_threads()) {
    // This call also sets MKL's threads, and empties oneDNN's cache.
    if (thread_local int last = 0; std::exchange(last, threads) != threads)
      at::set_num_threads(threads);
    omp_set_num_threads(threads);
  }
  ~ThreadScope() { omp_set_num_threads(callers_); }
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;

 private:
  int callers_;
};

/// While it lives, libtorch takes the GPU kernels that add in a fixed order, or throws.
class DeterministicScope {
 public:
  DeterministicScope() { set(true, false, false); }
  ~DeterministicScope() { set(was_on_, only_warned_, filled_); }
  DeterministicScope(const DeterministicScope&) = delete;
  DeterministicScope& operator=(const DeterministicScope&) = delete;

 private:
  static void set(bool on, bool only_warn, bool fill_new_memory) {
    at::globalContext().setDeterministicAlgorithms(on, only_warn);
    at::globalContext().setDeterministicFillUninitializedMemory(fill_new_memory);
  }

  bool was_on_ = at::globalContext().deterministicAlgorithms();
  bool only_warned_ = at::globalContext().deterministicAlgorithmsWarnOnly();
  bool filled_ = at::globalContext().deterministicFillUninitializedMemory();
};

/// Runs `action`, and turns libtorch's exceptions into the library's. `context` starts the message.
template <class Action, class Context>
auto translating(Context context, Action action) {
  const auto refuse = [&](ErrorCode code, std::string_view text) {
    // The interpreter's messages end with the cause, after a traceback.
    text = text.substr(0, text.find_last_not_of('\n') + 1);
    if (const std::size_t cause = text.rfind("\nRuntimeError: "); cause != std::string_view::npos)
      text.remove_prefix(text.find(' ', cause) + 1);
    return Error(code, fmt::format("{}: {}", context(), text));
  };
  try {
    return action();
  } catch (const Error&) {
    throw;
  } catch (const c10::OutOfMemoryError& error) {
    throw refuse(ErrorCode::out_of_memory, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    throw refuse(ErrorCode::invalid_argument, error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw refuse(ErrorCode::invalid_argument, error.what());
  }
}

std::string describe_call(const PassCall& call) {
  std::vector<std::string> arrays;
  arrays.reserve(call.inputs.size());
  for (const Operand& each : call.inputs) arrays.push_back(describe(*each.view));
  for (const Operand& each : call.given) arrays.push_back(describe(*each.view));
  return fmt::format("libtorch failed on {}", fmt::join(arrays, ", "));
}

class TorchEngine final : public Engine {
 public:
  explicit TorchEngine(const EngineRequest& request)
      : device_(request.gpu < 0 ? c10::kCPU : c10::kCUDA,
                static_cast<c10::DeviceIndex>(request.gpu)),
        gpu_(request.gpu < 0 ? nullptr : open_torch_gpu(request.gpu, request.stream)),
        threads_(request.threads),
        reproducible_(request.reproducible) {
    const ThreadScope threads(threads_);
    const auto on_stream = enter(false);
    module_ = request.kind == FileKind::package
                  ? open_package(request, device_, gpu_ ? gpu_->capability() : 0)
                  : open_script(request, device_);
  }

  [[nodiscard]] const std::vector<ModuleTensor>& tensors() const override {
    return module_->tensors();
  }

  void move_to(const ReplicaMemory& memory) override {
    const ThreadScope threads(threads_);
    const auto on_stream = enter(false);
    translating([] { return "its weights cannot be read"; },
                [&] {
                  Tensors values;
                  for (const ModuleTensor& tensor : tensors())
                    values.push_back(
                        wrap({memory.values[values.size()], tensor.type, tensor.shape}, device_));
                  module_->move_to(values, wrap({memory.loss_scale, {}}, device_));
                  loss_slot_ = wrap({memory.loss_slot, {}}, device_);
                });
  }

  std::vector<ComputedGradient> run(const PassCall& call) override {
    const ThreadScope threads(threads_);
    std::optional<DeterministicScope> deterministic;
    if (reproducible_ && gpu_) deterministic.emplace();
    const auto on_stream = enter(call.capturing);
    return translating([&] { return describe_call(call); }, [&] { return run_in_scope(call); });
  }

  void release_gradients() override { held_.clear(); }

 private:
  std::shared_ptr<void> enter(bool capturing) { return gpu_ ? gpu_->enter(capturing) : nullptr; }

  static at::Tensor wrap(const ArrayView& array, c10::Device device) {
    return at::for_blob(array.data(), array.shape())
        .target_device(device)
        .options(at::TensorOptions(device).dtype(scalar_type_of(array.type())))
        .make_tensor();
  }

  [[nodiscard]] at::Tensor wrap(const Operand& operand) const {
    return wrap(*operand.view, operand.on_gpu ? device_ : c10::kCPU);
  }

  /// The arrays on the module's device. Compiled GPU kernels rely on an alignment of 16 bytes, and
  /// the bits of MKL and cuBLAS depend on a larger one.
  [[nodiscard]] Tensors bring(const std::vector<Operand>& operands) const {
    const std::uintptr_t usual = gpu_ ? 16 : 1;
    const std::uintptr_t alignment = reproducible_ ? (gpu_ ? 256 : 64) : usual;
    Tensors tensors;
    for (const Operand& operand : operands) {
      const bool copies = reinterpret_cast<std::uintptr_t>(operand.view->data()) % alignment != 0;
      const at::Tensor array = wrap(operand);
      tensors.push_back(array.to(device_, array.scalar_type(), true, copies));
    }
    return tensors;
  }

  void deliver(const Tensors& arrays, const PassCall& call) const {
    const char* const kind = name_of_results(call.pass);
    require_arrays(call.results.size(), arrays.size(), kind);
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      const ArrayView& to = *call.results[i].view;
      const DType type = dtype_of_tensor(arrays[i]);
      if (to.type() == type && arrays[i].sizes() == to.shape()) continue;
      fail(ErrorCode::invalid_argument, "{} {} is {}, and must be {}", kind, i + 1, describe(to),
           describe(type, arrays[i].sizes().vec()));
    }
    for (std::size_t i = 0; i < arrays.size(); ++i) wrap(call.results[i]).copy_(arrays[i], true);
  }

  std::vector<ComputedGradient> run_in_scope(const PassCall& call) {
    const Tensors inputs = bring(call.inputs);
    const Tensors given = bring(call.given);
    const PassResult result = module_->run(call, inputs, given);
    const c10::NoGradGuard no_gradients;
    if (call.pass == Pass::backward) {
      loss_slot_.add_(result.arrays.at(0));
    } else if (call.pass == Pass::forward || !call.results.empty()) {
      deliver(result.arrays, call);
    }

    // The library may overwrite a gradient, and two that are equal may share their memory.
    std::unordered_set<const void*> taken;
    for (const at::Tensor& array : inputs) taken.insert(array.storage().data());
    for (const at::Tensor& array : given) taken.insert(array.storage().data());
    std::vector<ComputedGradient> gradients;
    for (const auto& [tensor, gradient] : result.gradients) {
      if (!call.trains[tensor]) continue;
      const bool is_own =
          gradient.is_contiguous() && taken.insert(gradient.storage().data()).second;
      held_.push_back(is_own ? gradient : gradient.clone(at::MemoryFormat::Contiguous));
      gradients.push_back({tensor, held_.back().data_ptr()});
    }
    return gradients;
  }

  c10::Device device_;
  std::unique_ptr<TorchGpu> gpu_;
  int threads_;
  bool reproducible_;
  std::unique_ptr<Module> module_;
  at::Tensor loss_slot_;
  Tensors held_;
};

}  // namespace

DType dtype_of_tensor(const at::Tensor& tensor) {
  const auto* const found = std::ranges::find(scalar_types, tensor.scalar_type());
  if (found == scalar_types.end()) return dtype_named(c10::toString(tensor.scalar_type()));
  return DType{static_cast<int>(found - scalar_types.begin())};
}

at::Tensor as_plain(const at::Tensor& tensor) {
  if (tensor.is_complex()) return at::view_as_real(tensor.resolve_conj());
  return tensor.scalar_type() == at::kBool ? tensor.view(at::kByte) : tensor;
}

void seed_generator(c10::Device device, std::uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

}  // namespace lockstep::detail::inline network

extern "C" [[gnu::visibility("default")]] lockstep::detail::Engine* lockstep_open_engine_1(
    const lockstep::detail::EngineRequest& request) {
  using namespace lockstep::detail;
  return translating([] { return "libtorch cannot load it"; },
                     [&] { return std::make_unique<TorchEngine>(request); })
      .release();
}
