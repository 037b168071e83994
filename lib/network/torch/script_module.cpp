// A TorchScript file, which libtorch interprets and differentiates at run time.
#include <ATen/Context.h>
#include <ATen/ops/l1_loss.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/zeros_like.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/jit/ir/alias_analysis.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/graph_iterator.h>
#include <torch/csrc/jit/serialization/import.h>

#include <unordered_set>

#include "base/array_view.hpp"
#include "network/torch/module.hpp"
#include "network/torch/signature.hpp"

namespace lockstep::detail::inline network {
namespace {

namespace jit = torch::jit;

jit::Module load_script(const std::string& path, c10::Device device) {
  require(caffe2::serialize::PyTorchStreamReader(path).hasRecord("constants.pkl"),
          "\"{}\" is not TorchScript, and not from lockstep.torch.export. What torch.save, "
          "torch.export.save and aoti_compile_and_package write cannot be trained.",
          path);
  return jit::load(path, device);
}

using Graph = std::shared_ptr<jit::Graph>;

/// That of `forward`, with all that it calls.
Graph whole_graph(const jit::Module& module) {
  Graph graph = module.get_method("forward").graph()->copy();
  jit::Inline(*graph);
  return graph;
}

/// For each input, whether the module may write to it.
std::vector<bool> written_inputs(const Graph& graph) {
  const jit::AliasDb aliases(graph);
  std::vector<bool> written;
  for (const jit::Value* input : graph->inputs().slice(1))
    written.push_back(aliases.hasWriters(input));
  return written;
}

/// Tracing records a dropout or a batch norm in the mode that it then had.
bool has_fixed_mode(Graph graph) {
  jit::DepthFirstGraphNodeIterator nodes(graph);
  while (const jit::Node* node = nodes.next()) {
    if (node->kind() != at::aten::dropout && node->kind() != at::aten::feature_dropout &&
        node->kind() != at::aten::batch_norm) {
      continue;
    }
    const char* const flag = node->kind() == at::aten::batch_norm ? "training" : "train";
    if (node->namedInput(flag)->node()->kind() == at::prim::Constant) return true;
  }
  return false;
}

Tensors tensors_in(const c10::IValue& value) {
  if (value.isTensor()) return {value.toTensor()};
  if (value.isTensorList()) return value.toTensorVector();
  require(value.isTuple(), "it must return a tensor, or a tuple or list of tensors");
  Tensors tensors;
  for (const c10::IValue& part : value.toTupleRef().elements())
    std::ranges::copy(tensors_in(part), std::back_inserter(tensors));
  return tensors;
}

std::string describe_tensor(const at::Tensor& tensor) {
  return describe(dtype_of_tensor(tensor), tensor.sizes().vec());
}

/// libtorch would broadcast the two against each other, and return a number that means nothing.
void require_like_outputs(const Tensors& given, const Tensors& outputs, std::string_view kind) {
  require_arrays(given.size(), outputs.size(), kind);
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].sizes() == outputs[i].sizes() && given[i].dtype() == outputs[i].dtype()) continue;
    fail(ErrorCode::invalid_argument, "{} {} is {}, and must be {}", kind, i + 1,
         describe_tensor(given[i]), describe_tensor(outputs[i]));
  }
}

class ScriptModule final : public Module {
 public:
  ScriptModule(const EngineRequest& request, c10::Device device)
      : module_(load_script(request.path, device)), loss_name_(request.loss), device_(device) {
    if (request.loss_file) loss_module_ = load_script(*request.loss_file, device);
    std::unordered_set<const void*> seen;
    for (const auto& [name, tensor] : module_.named_parameters()) {
      if (seen.insert(tensor.unsafeGetTensorImpl()).second) list(name, tensor, true);
    }
    require(!tensors_.empty(),
            "it has no parameters. torch.jit.freeze and optimize_for_inference turn them into "
            "constants, so save it without those.");
    for (const auto& [name, tensor] : module_.named_buffers()) {
      if (seen.insert(tensor.unsafeGetTensorImpl()).second) list(name, tensor, false);
    }
    // A part that was saved in evaluation mode within a module that trains stays so.
    for (const jit::Module& part : module_.modules()) {
      if (part.hasattr("training") && (part.is_training() || !module_.is_training()))
        switched_.push_back(part);
    }
    const Graph graph = whole_graph(module_);
    written_ = written_inputs(graph);
    if (has_fixed_mode(graph)) {
      warn(fmt::format(
          "the network \"{}\" has a dropout or batch norm whose mode is fixed, as torch.jit.trace "
          "leaves it. It acts alike in forward and in backward. Use torch.jit.script instead.",
          request.path));
    }
  }

  [[nodiscard]] const std::vector<ModuleTensor>& tensors() const override { return tensors_; }

  void move_to(const Tensors& values, const at::Tensor& loss_scale) override {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const at::Tensor own = own_[i].detach();
      values[i].copy_(as_plain(own));
      own_[i].set_data(own.is_complex() ? at::view_as_complex(values[i])
                                        : values[i].view(own.scalar_type()));
    }
    loss_scale_ = loss_scale;
  }

  PassResult run(const PassCall& call, const Tensors& inputs, const Tensors& given) override {
    // The optimizer would run another graph for the first calls, and so give other bits.
    const jit::GraphOptimizerEnabledGuard unoptimized(false);
    // A module that gives forces differentiates itself, even in `forward`.
    const at::AutoGradMode with_gradients(true);
    prepare(call, inputs);
    const Tensors outputs = evaluate(call, inputs);
    PassResult result{{}, outputs};
    if (call.pass == Pass::adjoint) {
      result = adjoint(outputs, given, call.results.empty(), inputs);
    } else if (call.pass == Pass::backward) {
      const at::Tensor loss = loss_of(outputs, given);
      result = differentiate({loss}, {loss_scale_.to(loss.dtype())}, {});
      result.arrays = {loss};
    }
    take_back_buffers();
    return result;
  }

 private:
  void list(const std::string& name, const at::Tensor& tensor, bool is_parameter) {
    const at::Tensor values = as_plain(tensor.detach());
    const bool trains = is_parameter && values.is_floating_point();
    tensors_.push_back({name, dtype_of_tensor(values), values.sizes().vec(), trains,
                        trains && !tensor.requires_grad()});
    own_.push_back(tensor);
  }

  void prepare(const PassCall& call, const Tensors& inputs) {
    const bool training = call.pass == Pass::backward;
    if (training_ != training) {
      for (jit::Module& part : switched_) part.setattr("training", training);
      training_ = training;
    }
    for (std::size_t i = 0; i < own_.size(); ++i)
      own_[i].set_requires_grad(call.pass != Pass::forward && call.trains[i]);
    if (call.pass == Pass::adjoint && !call.results.empty()) {
      for (const at::Tensor& input : inputs) input.set_requires_grad(input.is_floating_point());
    }
    if (!call.capturing) seed_generator(device_, call.seed);
  }

  Tensors evaluate(const PassCall& call, const Tensors& inputs) {
    std::vector<c10::IValue> arguments;
    for (const at::Tensor& input : inputs) {
      const bool is_written = arguments.size() < written_.size() && written_[arguments.size()];
      arguments.emplace_back(is_written ? input.clone() : input);
      if (input.scalar_type() == at::kByte && !std::exchange(has_warned_of_bytes_, true)) {
        warn(
            "a TorchScript network gets a logical array as numbers of 8 bits, for which ~mask is "
            "254 or 255. If this input is a mask, have the module call .bool() on it.");
      }
    }
    const auto random_state = [&] {
      return call.pass == Pass::adjoint && !call.capturing
                 ? at::globalContext().defaultGenerator(device_).get_state()
                 : at::Tensor();
    };
    const at::Tensor before = random_state();
    Tensors outputs = tensors_in(module_.forward(std::move(arguments)));
    if (before.defined() && !before.equal(random_state())) refuse_random_adjoint();
    for (at::Tensor& output : outputs) output = as_plain(output);
    return outputs;
  }

  at::Tensor loss_of(const Tensors& outputs, const Tensors& targets) {
    if (loss_module_) {
      std::vector<c10::IValue> arguments(outputs.begin(), outputs.end());
      arguments.insert(arguments.end(), targets.begin(), targets.end());
      const c10::IValue loss = loss_module_->forward(std::move(arguments));
      require(loss.isTensor() && loss.toTensor().dim() == 0, "its loss must return one number");
      return loss.toTensor();
    }
    require(!loss_name_.empty(),
            "a TorchScript file has no loss, so backward needs one to be given when the network is "
            "made: \"mse\", \"l1\", or another TorchScript file");
    require_like_outputs(targets, outputs, "target");
    at::Tensor sum;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const at::Tensor term = loss_name_ == "mse" ? at::mse_loss(outputs[i], targets[i])
                                                  : at::l1_loss(outputs[i], targets[i]);
      sum = i == 0 ? term : sum.add(term);
    }
    return sum;
  }

  PassResult adjoint(const Tensors& outputs, Tensors seeds, bool parameters_only,
                     const Tensors& inputs) {
    require_like_outputs(seeds, outputs, "output gradient");
    for (at::Tensor& seed : seeds) seed = seed.mul(loss_scale_);
    PassResult result = differentiate(outputs, seeds, parameters_only ? Tensors() : inputs);
    for (std::size_t i = 0; i < result.arrays.size(); ++i)
      result.arrays[i] = result.arrays[i].div(loss_scale_).to(inputs[i].dtype());
    return result;
  }

  /// The gradients by the parameters that have any, and by all `inputs`.
  PassResult differentiate(const Tensors& outputs, const Tensors& seeds, const Tensors& inputs) {
    Tensors roots;
    Tensors root_seeds;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].requires_grad()) continue;
      roots.push_back(outputs[i]);
      root_seeds.push_back(seeds[i]);
    }
    Tensors leaves;
    std::ranges::copy_if(own_, std::back_inserter(leaves), &at::Tensor::requires_grad);
    std::ranges::copy_if(inputs, std::back_inserter(leaves), &at::Tensor::requires_grad);
    require(leaves.empty() || !roots.empty(),
            "its results do not depend on its parameters. If it calls autograd.grad, that needs "
            "create_graph=True.");
    constexpr bool allow_unused = true;
    const Tensors found =
        leaves.empty() ? Tensors()
                       : torch::autograd::grad(roots, leaves, root_seeds, {}, false, allow_unused);

    PassResult result;
    auto next = found.begin();
    for (int i = 0; i < std::ssize(own_); ++i) {
      const at::Tensor gradient = own_[i].requires_grad() ? *next++ : at::Tensor();
      if (gradient.defined()) result.gradients.emplace_back(i, as_plain(gradient.to_dense()));
    }
    for (const at::Tensor& input : inputs) {
      const at::Tensor gradient = input.requires_grad() ? *next++ : at::Tensor();
      result.arrays.push_back(gradient.defined() ? gradient : at::zeros_like(input));
    }
    return result;
  }

  /// A module may have assigned a new tensor to a buffer, where batch norm writes the old one.
  void take_back_buffers() {
    const at::NoGradGuard no_gradients;
    for (std::size_t i = 0; i < own_.size(); ++i) {
      if (tensors_[i].is_parameter) continue;
      jit::Module owner = module_;
      std::string name = tensors_[i].name;
      for (std::size_t dot = 0; (dot = name.find('.')) != std::string::npos; name.erase(0, dot + 1))
        owner = owner.attr(name.substr(0, dot)).toModule();
      const at::Tensor now = owner.attr(name).toTensor();
      if (now.is_same(own_[i])) continue;
      own_[i].copy_(now);
      owner.setattr(name, own_[i]);
    }
  }

  jit::Module module_;
  std::string loss_name_;
  std::optional<jit::Module> loss_module_;
  c10::Device device_;
  std::vector<ModuleTensor> tensors_;
  Tensors own_;                        ///< The module's, as `tensors_` lists them.
  std::vector<jit::Module> switched_;  ///< The parts whose mode follows the pass.
  std::vector<bool> written_;
  std::optional<bool> training_;
  bool has_warned_of_bytes_ = false;
  at::Tensor loss_scale_;
};

}  // namespace

std::unique_ptr<Module> open_script(const EngineRequest& request, c10::Device device) {
  return std::make_unique<ScriptModule>(request, device);
}

}  // namespace lockstep::detail::inline network
