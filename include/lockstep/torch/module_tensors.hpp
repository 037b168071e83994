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
        row_major_(memory_.resolve_conj().resolve_neg().contiguous()),
        places_{place_of(tensor)},
        version_(version()) {}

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
    const bool same_numbers = other.scalar_type() == memory_.scalar_type() &&
                              other.is_conj() == memory_.is_conj() &&
                              other.is_neg() == memory_.is_neg();
    if (!same_numbers || !(has_own_layout(other) || rearranged)) {
      throw Error(ErrorCode::unsupported,
                  c10::str('"', name, "\" overlaps \"", name_,
                           "\" but is not a view of all of it. Register the whole tensor once, and "
                           "take views of it in forward()"));
    }
    handles_.push_back(other);
    places_.push_back(place_of(other));
    version_ = version();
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

  /// Whether an optimizer keeps an f32 master of it.
  [[nodiscard]] bool is_16_bit_parameter() const {
    return is_parameter() && (type_ == f16 || type_ == bf16);
  }
  /// Whether the program has written to it since `collect` or `publish`. Writes through `data()`
  /// leave no trace.
  [[nodiscard]] bool was_written() const { return version() != version_; }

  /// Takes what the program has written to the module.
  void collect() {
    if (has_twin()) row_major_.copy_(memory_);
    version_ = version();
  }

  /// Hands the module what the library has written.
  void publish() {
    if (has_twin()) memory_.copy_(row_major_);
    // Autograd then refuses a graph that saved the old values, as after one of torch's optimizers.
    if (is_parameter()) {
      for (const at::Tensor& handle : handles_) torch::autograd::impl::bump_version(handle);
    }
    version_ = version();
  }

  /// Throws if the module and the replica have parted ways.
  void check_attached() const {
    for (std::size_t i = 0; i < handles_.size(); ++i) {
      if (places_[i].holds(handles_[i])) continue;
      throw Error(
          ErrorCode::invalid_state,
          c10::str(
              '"', name_,
              "\" has moved, or changed its shape, since the module was wrapped. Call to(), "
              "set_data(), resize_(), torch::load() and flatten_parameters() before making the "
              "TorchReplica, and afterwards write in place, as with copy_()"));
    }
  }

 private:
  /// A record, since `resize_` moves the storage under every tensor that shares it.
  struct Place {
    const void* address;
    at::ScalarType type;
    std::vector<std::int64_t> sizes, strides;
    bool conjugated, negated;

    [[nodiscard]] bool holds(const at::Tensor& tensor) const {
      return tensor.data_ptr() == address && tensor.scalar_type() == type &&
             tensor.sizes() == at::IntArrayRef(sizes) && has_strides(tensor) &&
             tensor.is_conj() == conjugated && tensor.is_neg() == negated;
    }

    /// The stride of an axis with one element means nothing, and torch changes it freely.
    [[nodiscard]] bool has_strides(const at::Tensor& tensor) const {
      for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
        if (sizes[axis] > 1 && tensor.strides()[axis] != strides[axis]) return false;
      }
      return true;
    }
  };

  static Place place_of(const at::Tensor& tensor) {
    return {tensor.data_ptr(),      tensor.scalar_type(), tensor.sizes().vec(),
            tensor.strides().vec(), tensor.is_conj(),     tensor.is_neg()};
  }

  [[nodiscard]] std::int64_t version() const {
    std::int64_t sum = 0;
    for (const at::Tensor& handle : handles_) sum += handle._version();
    return sum;
  }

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
  /// So does a lazy `conj()`, whose memory does not hold its values.
  at::Tensor row_major_;
  std::vector<Place> places_;  ///< One for each handle.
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
      if (!is_parameter && (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg())) {
        tensor.set_data(tensor.resolve_conj().resolve_neg().contiguous());
      }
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
