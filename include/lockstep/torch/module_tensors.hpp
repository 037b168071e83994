// A module's parameters and buffers, as the tensors of a replica.
#pragma once

#include <lockstep/tensor.hpp>
#include <lockstep/torch/device.hpp>

#include <torch/nn/module.h>

#include <algorithm>
#include <unordered_map>

namespace lockstep::detail {

/// One piece of a module's memory, which tied weights share.
class ModuleTensor {
 public:
  ModuleTensor(std::string name, const at::Tensor& tensor, TensorKind kind)
      : name_(std::move(name)),
        kind_(kind),
        type_(element_type(name_, tensor)),
        handles_{tensor},
        memory_(tensor.variable_data()),
        row_major_(memory_.contiguous()),
        version_(tensor._version()) {}

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_parameter() const { return kind_ == TensorKind::parameter; }
  /// The module's distinct tensors over this memory. Autograd sees each as a leaf of its own.
  [[nodiscard]] const std::vector<at::Tensor>& handles() const { return handles_; }
  [[nodiscard]] bool requires_grad() const {
    return std::any_of(handles_.begin(), handles_.end(),
                       [](const at::Tensor& handle) { return handle.requires_grad(); });
  }

  /// Adds a tensor that starts at the same address.
  void tie(const std::string& name, const at::Tensor& other) {
    const auto is_other = [&](const at::Tensor& handle) { return handle.is_same(other); };
    if (std::any_of(handles_.begin(), handles_.end(), is_other)) return;
    const bool rearranged =
        !has_twin() && other.is_non_overlapping_and_dense() && other.numel() == memory_.numel();
    if (other.scalar_type() != memory_.scalar_type() || !(has_own_layout(other) || rearranged)) {
      throw Error(ErrorCode::unsupported,
                  c10::str('"', name, "\" overlaps \"", name_,
                           "\" but is not a view of all of it. Register the whole tensor once, and "
                           "take views of it in forward()"));
    }
    handles_.push_back(other);
  }

  [[nodiscard]] Tensor description() const {
    Shape shape = memory_.sizes().vec();
    if (memory_.is_complex()) shape.push_back(2);
    Tensor tensor(kind_, name_, type_, std::move(shape));
    if (memory_.numel() > 0) tensor = tensor.at(row_major_.data_ptr());
    return is_parameter() && !requires_grad() ? tensor.frozen() : tensor;
  }

  /// The replica's `gradient` as the gradient of one of the handles.
  [[nodiscard]] at::Tensor gradient_view(void* gradient, const at::Tensor& handle) const {
    const at::Tensor whole = view_of(gradient, memory_.sizes(), memory_.options());
    return has_own_layout(handle) ? whole : whole.as_strided(handle.sizes(), handle.strides());
  }

  /// Takes what the program has written to the module.
  void collect() {
    if (has_twin()) row_major_.copy_(memory_);
    version_ = handles_.front()._version();
  }

  /// Hands the module what the library has written.
  void publish() {
    if (has_twin()) memory_.copy_(row_major_);
    // Autograd then refuses a graph that saved the old values, as after one of torch's optimizers.
    if (is_parameter()) {
      for (const at::Tensor& handle : handles_) torch::autograd::impl::bump_version(handle);
    }
    version_ = handles_.front()._version();
  }

  /// Throws if the module and the replica have parted ways.
  void check_attached() const {
    for (const at::Tensor& handle : handles_) {
      if (handle.data_ptr() == memory_.data_ptr()) continue;
      throw Error(
          ErrorCode::invalid_state,
          c10::str('"', name_,
                   "\" has moved since the module was wrapped. Call to(), set_data(), "
                   "torch::load() and flatten_parameters() before making the TorchReplica"));
    }
    if (has_twin() && handles_.front()._version() != version_) {
      throw Error(ErrorCode::invalid_state,
                  c10::str('"', name_,
                           "\" is not row-major, and has been written to. Call changed() on the "
                           "TorchReplica after writing to parameters"));
    }
  }

 private:
  [[nodiscard]] bool has_twin() const { return !row_major_.is_same(memory_); }
  [[nodiscard]] bool has_own_layout(const at::Tensor& other) const {
    return other.sizes() == memory_.sizes() && other.strides() == memory_.strides();
  }

  std::string name_;
  TensorKind kind_;
  DType type_;
  std::vector<at::Tensor> handles_;
  /// Keeps the storage alive, and can be written without autograd's knowledge.
  at::Tensor memory_;
  /// What the replica adopts. Checkpoints are row-major, so a channels-last weight needs a twin.
  at::Tensor row_major_;
  std::int64_t version_;
};

/// A base of `TorchReplica`, so that it is made before the replica and outlives it.
class ModuleTensors {
 protected:
  /// Collective. Fails on all ranks or on none.
  ModuleTensors(Team& team, const torch::nn::Module& module) : device_(torch_device(team)) {
    on_all_or_none(team, [&] { add_all(module); });
  }

  [[nodiscard]] at::Device module_device() const { return device_; }
  /// In the order of their ids.
  [[nodiscard]] std::vector<ModuleTensor>& module_tensors() { return tensors_; }
  [[nodiscard]] const std::vector<ModuleTensor>& module_tensors() const { return tensors_; }

  [[nodiscard]] std::vector<Tensor> descriptions() const {
    std::vector<Tensor> all;
    all.reserve(tensors_.size());
    for (const ModuleTensor& tensor : tensors_) all.push_back(tensor.description());
    return all;
  }

 private:
  void add_all(const torch::nn::Module& module) {
    std::unordered_map<const void*, std::size_t> by_address;
    const auto add = [&](const std::string& name, const at::Tensor& tensor, bool is_parameter) {
      if (!tensor.defined()) return;
      check_placement(name, tensor);
      // The forward pass writes buffers, so a twin could not keep up with one.
      if (!is_parameter && !tensor.is_contiguous()) tensor.set_data(tensor.contiguous());
      const auto [seen, is_new] = by_address.emplace(tensor.data_ptr(), tensors_.size());
      if (!is_new && tensor.numel() > 0) return tensors_[seen->second].tie(name, tensor);
      tensors_.emplace_back(name, tensor,
                            is_parameter ? TensorKind::parameter : TensorKind::buffer);
    };
    for (const auto& item : module.named_parameters()) {
      add(item.key(), item.value(), item->is_floating_point() || item->is_complex());
    }
    for (const auto& item : module.named_buffers()) add(item.key(), item.value(), false);
  }

  void check_placement(const std::string& name, const at::Tensor& tensor) const {
    if (tensor.layout() != at::kStrided) {
      throw Error(ErrorCode::unsupported, c10::str('"', name, "\" has the layout ", tensor.layout(),
                                                   ". Only dense tensors can be replicated"));
    }
    if (tensor.device() != device_) {
      throw Error(ErrorCode::invalid_argument,
                  c10::str('"', name, "\" is on ", tensor.device(), " but the team is on ", device_,
                           ". Call to(lockstep::torch_device(team)) on the module first"));
    }
    if (!tensor.is_leaf()) {
      throw Error(
          ErrorCode::invalid_argument,
          c10::str('"', name, "\" is the result of an operation. Register a detach() of it"));
    }
  }

  at::Device device_;
  std::vector<ModuleTensor> tensors_;
};

}  // namespace lockstep::detail
