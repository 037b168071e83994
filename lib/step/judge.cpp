#include "step/judge.hpp"

#include <atomic>

namespace lockstep::detail::inline step {
namespace {
constexpr std::string_view purpose = "bookkeeping";
}

Judge::Judge(const Model& model, const Tables& tables) : model_(model) {
  for (const Tensor& tensor : model.tensors) {
    const bool trained =
        tensor.kind() == TensorKind::parameter || tensor.kind() == TensorKind::table;
    if (trained && tensor.type() != f64) max_unscale_ = std::numeric_limits<float>::max();
  }
  std::vector<int> tensor_of_square;
  for (const Block& block : model.layout.blocks()) tensor_of_square.push_back(block.tensor);
  for (const TableSum& table : tables.all()) tensor_of_square.push_back(table.id());

  model.team.agreement().agree([&] {
    Device& device = model.device();
    const int tensors = model.storage.size();
    verdict_ = {device, 1, purpose};
    host_verdict_ = device.allocate_pinned(sizeof(Verdict), purpose);
    std::construct_at(data_of<Verdict>(host_verdict_));
    tensor_of_square_ = {device, tensor_of_square, purpose};
    used_ = {device, tensors, purpose};
    used_copy_ = device.allocate_pinned(tensors, purpose);
  });
}

DeviceVerdict Judge::decide(const Reduced& reduced) {
  const DecideVerdict kernel{
      .scaling = model_.scaling(),
      .squares = reduced.squared_norms,
      .tensor_of_square = tensor_of_square_.data(),
      .square_count = tensor_of_square_.size(),
      .frozen = model_.frozen.on_device(),
      .used = used_.data(),
      .tensors = model_.storage.size(),
      .growth_interval = scale_is_dynamic() ? model_.options.loss_scale_interval : 0,
      .max_unscale = max_unscale_,
      .verdict = verdict_.data(),
      .host_copy = data_of<Verdict>(host_verdict_)};
  model_.kernels().launch(kernel, 1, model_.stream());
  used_copy_is_current_ = false;
  return latest();
}

Verdict Judge::wait_for_verdict() const {
  model_.team.streams().wait_for(model_.stream());
  return *data_of<Verdict>(host_verdict_);
}

bool Judge::was_used(TensorId id) {
  if (!used_copy_is_current_) {
    model_.device().copy(used_copy_.get(), used_.data(), used_.bytes(), model_.stream());
    model_.team.streams().wait_for(model_.stream());
    used_copy_is_current_ = true;
  }
  return data_of<bool>(used_copy_)[id];
}

std::optional<Error> Judge::too_many_skipped() {
  // A GPU may be writing the verdict just now, so each field is read once, and whole.
  Verdict& verdict = *data_of<Verdict>(host_verdict_);
  const std::int64_t in_a_row = std::atomic_ref(verdict.skipped_in_a_row).load();
  if (in_a_row <= model_.options.max_skipped) return {};
  const std::int64_t skipped = std::atomic_ref(verdict.skipped).load();
  const int culprit = std::atomic_ref(verdict.nonfinite_tensor).load();
  if (culprit < 0 || std::exchange(skips_reported_, skipped) == skipped) return {};
  return Error(
      ErrorCode::not_finite,
      fmt::format("{} steps in a row were skipped, the last for a NaN or an infinity in the "
                  "gradient of \"{}\". Lower the learning rate, check the data, or raise "
                  "max_skipped.",
                  in_a_row, model_.name(culprit)));
}

void Judge::add_saved_arrays(std::vector<SavedArray>& arrays) const {
  const auto add = [&]<class T>(const char* group, const char* name, T* data) {
    arrays.push_back({.group = group,
                      .name = name,
                      .type = dtype_of<T>(),
                      .extents = {{0, 1, data}},
                      .optional = true});
  };
  add("skipped_steps", "total", &model_.history.data()->skipped);
  add("skipped_steps", "in_a_row", &model_.history.data()->skipped_in_a_row);
  if (!scale_is_dynamic()) return;
  add("loss_scale", "value", &model_.history.data()->loss_scale);
  add("loss_scale", "good_steps", &model_.history.data()->good_at_this_scale);
}

void Judge::restored() {
  model_.team.streams().wait_for(model_.stream());
  Verdict& verdict = *std::construct_at(data_of<Verdict>(host_verdict_));
  model_.device().copy(&verdict.skipped, &model_.history.data()->skipped, sizeof verdict.skipped,
                       model_.stream());
  skips_reported_ = 0;
}

}  // namespace lockstep::detail::inline step
