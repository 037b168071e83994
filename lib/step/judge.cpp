#include "step/judge.hpp"

#include <atomic>

#include "base/floating_point.hpp"

namespace lockstep::detail::inline step {
namespace {
constexpr std::string_view purpose = "bookkeeping";
}

Judge::Judge(const Model& model, const Tables& tables) : model_(model) {
  for (TensorId id = 0; id < model.storage.size(); ++id) {
    const TensorSpec& spec = *model.storage[id].spec;
    if (spec.trained() && spec.type != f64) max_unscale_ = std::numeric_limits<float>::max();
  }
  for (const Block& block : model.layout.blocks()) tensor_of_square_.push_back(block.tensor);
  for (const TableSum& table : tables.all()) tensor_of_square_.push_back(table.id());

  model.team.agreement().agree([&] {
    Device& device = model.device();
    const int tensors = model.storage.size();
    verdict_ = {device, 1, purpose};
    host_verdict_ = device.allocate_pinned(sizeof(Verdict), purpose);
    std::construct_at(data_of<Verdict>(host_verdict_));
    device_tensor_of_square_ = {device, tensor_of_square_, purpose};
    used_ = {device, tensors, purpose};
    used_copy_ = device.allocate_pinned(used_.bytes(), purpose);
  });
}

DeviceVerdict Judge::decide(const Reduced& reduced) {
  const DecideVerdict kernel{
      .scaling = model_.scaling(),
      .squares = reduced.squared_norms,
      .tensor_of_square = device_tensor_of_square_.data(),
      .square_count = device_tensor_of_square_.size(),
      .frozen = model_.frozen.on_device(),
      .used = used_.data(),
      .tensors = model_.storage.size(),
      .growth_interval = scale_is_dynamic() ? model_.options.loss_scale_interval : 0,
      .max_unscale = max_unscale_,
      .norm_limit = norm_limit_,
      .verdict = verdict_.data(),
      .host_copy = data_of<Verdict>(host_verdict_)};
  model_.kernels().launch(kernel, 1, model_.stream());
  squares_ = reduced.squared_norms;
  forget_copies();
  return latest();
}

void Judge::forget_copies() {
  used_copy_is_current_ = false;
  norms_.clear();
}

void Judge::veto() {
  model_.kernels().launch(
      Veto{model_.history.data(), verdict_.data(), data_of<Verdict>(host_verdict_)}, 1,
      model_.stream());
}

void Judge::set_steps(std::int64_t steps) {
  model_.kernels().write(&model_.history.data()->steps, &steps, sizeof steps, model_.stream());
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

double Judge::norm_of(TensorId id) {
  if (squares_ == nullptr) return 0;
  if (!norms_.empty()) return norms_[id];
  const double unscale = wait_for_verdict().unscale;
  std::vector<double> squares(tensor_of_square_.size());
  model_.device().copy(squares.data(), squares_, std::ssize(squares) * size_of(f64),
                       model_.stream());
  model_.team.streams().wait_for(model_.stream());

  const DefaultArithmetic scope;
  norms_.resize(model_.storage.size());
  for (std::size_t i = 0; i < squares.size(); ++i) norms_[tensor_of_square_[i]] += squares[i];
  for (double& norm : norms_) norm = std::sqrt(norm) * std::fabs(unscale);
  return norms_[id];
}

StepResults Judge::latest_results() {
  Verdict& live = *data_of<Verdict>(host_verdict_);
  const auto load = [](auto& field) { return std::atomic_ref(field).load(); };
  const Verdict seen{.step = load(live.step),
                     .loss = load(live.loss),
                     .weight = load(live.weight),
                     .norm = load(live.norm),
                     .skipped = load(live.skipped),
                     .seal = load(live.seal)};
  // An aborted collective may have left garbage in the verdict.
  model_.team.monitor().check();
  if (seen.seal == seen.hash() && !model_.team.monitor().watchdog().failed_on_node())
    results_ = {seen.step, seen.loss, seen.weight, seen.norm, seen.skipped};
  return results_;
}

std::optional<Error> Judge::too_many_skipped() {
  // A GPU may be writing the verdict just now, so each field is read once, and whole.
  Verdict& verdict = *data_of<Verdict>(host_verdict_);
  const std::int64_t in_a_row = std::atomic_ref(verdict.skipped_in_a_row).load();
  if (in_a_row <= model_.options.max_skipped) return {};
  const std::int64_t skipped = std::atomic_ref(verdict.skipped).load();
  const int culprit = std::atomic_ref(verdict.nonfinite_tensor).load();
  if ((culprit < 0 && norm_limit_ == 0) || std::exchange(skips_reported_, skipped) == skipped)
    return {};
  if (culprit < 0) {
    return Error(ErrorCode::limit,
                 fmt::format("{} steps in a row were skipped, the last for a gradient norm above "
                             "{}. Raise skip_above or max_skipped, or check the data.",
                             in_a_row, norm_limit_));
  }
  return Error(
      ErrorCode::not_finite,
      fmt::format("{} steps in a row were skipped, the last for a NaN or an infinity in the "
                  "gradient of \"{}\". Lower the learning rate, check the data, or raise "
                  "max_skipped.",
                  in_a_row, model_.name(culprit)));
}

void Judge::add_saved_arrays(std::vector<SavedArray>& arrays) const {
  StepHistory* const history = model_.history.data();
  arrays.push_back(optional_array("verdicts", "steps", &history->steps));
  arrays.push_back(optional_array("skipped_steps", "total", &history->skipped));
  arrays.push_back(optional_array("skipped_steps", "in_a_row", &history->skipped_in_a_row));
  if (!scale_is_dynamic()) return;
  arrays.push_back(optional_array("loss_scale", "value", &history->loss_scale));
  arrays.push_back(optional_array("loss_scale", "good_steps", &history->good_at_this_scale));
}

void Judge::restored() {
  model_.team.streams().wait_for(model_.stream());
  Verdict& verdict = *std::construct_at(data_of<Verdict>(host_verdict_));
  model_.device().copy(&verdict.skipped, &model_.history.data()->skipped, sizeof verdict.skipped,
                       model_.stream());
  skips_reported_ = 0;
  results_ = {};
  forget_copies();
}

}  // namespace lockstep::detail::inline step
