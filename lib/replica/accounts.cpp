#include "replica/accounts.hpp"

#include <atomic>

namespace lockstep::detail {
namespace {
constexpr std::string_view purpose = "bookkeeping";
}

Accounts::Accounts(const Model& model, const std::vector<TensorId>& tables)
    : model_(model), known_claims_(model.storage.size()) {
  for (const Tensor& tensor : model.tensors) {
    const bool trained =
        tensor.kind() == TensorKind::parameter || tensor.kind() == TensorKind::table;
    if (trained && tensor.type() != f64) max_unscale_ = std::numeric_limits<float>::max();
  }
  std::vector<int> tensor_of_square;
  for (const Block& block : model.layout.blocks()) tensor_of_square.push_back(block.tensor);
  tensor_of_square.insert(tensor_of_square.end(), tables.begin(), tables.end());
  squares_ = model.team.allocate((std::ssize(tensor_of_square) + 1) * size_of(f64), purpose);

  model.team.agreement().agree([&] {
    Device& device = model.device();
    const int tensors = model.storage.size();
    const auto scale = static_cast<float>(scale_is_dynamic() ? model.options.loss_scale : 1);
    history_ = {device, std::vector<History>{{.loss_scale = scale}}, purpose};
    verdict_ = {device, 1, purpose};
    host_verdict_ = device.allocate_pinned(sizeof(Verdict), purpose);
    std::construct_at(data_of<Verdict>(host_verdict_));
    tensor_of_square_ = {device, tensor_of_square, purpose};
    frozen_ = {device, tensors, purpose};
    claimed_ = {device, tensors, purpose};
    used_ = {device, tensors, purpose};
    used_copy_ = device.allocate_pinned(tensors, purpose);
    write_frozen();
  });
}

Scaling Accounts::scaling() const {
  return {model_.storage.ledger(), history(), model_.options.result == Reduction::mean};
}

Range Accounts::block_squares() const {
  return {.data = squares_.memory.get(),
          .bytes = model_.blocks.size() * size_of(f64),
          .shared = squares_.shared};
}

double* Accounts::table_square(std::int64_t table) const {
  return data_of<double>(squares_.memory) + model_.blocks.size() + table;
}

void Accounts::set_frozen(TensorId id, bool frozen) {
  model_.kernels().write(frozen_.data() + id, &frozen, sizeof frozen, model_.stream());
}

void Accounts::write_frozen() {
  const std::vector<std::uint8_t> flags(model_.frozen.begin(), model_.frozen.end());
  model_.kernels().write(frozen_.data(), flags.data(), std::ssize(flags), model_.stream());
}

void Accounts::restate_frozen() {
  if (has_met_a_graph()) write_frozen();
}

bool Accounts::has_met_a_graph() {
  ever_captured_ = ever_captured_ || model_.device().capturing(model_.stream());
  return ever_captured_;
}

void Accounts::tally(double weight, double loss, std::span<const std::uint8_t> claimed) {
  const Stream stream = model_.stream();
  if (!claimed.empty()) {
    if (has_met_a_graph() || !std::ranges::equal(claimed, known_claims_)) {
      model_.kernels().write(claimed_.data(), claimed.data(), std::ssize(claimed), stream);
      known_claims_.assign(claimed.begin(), claimed.end());
    }
  }
  const Tally tally{.ledger = model_.storage.ledger(),
                    .history = history(),
                    .weight = weight,
                    .host_loss = loss,
                    .loss_factor = model_.options.grain == Reduction::mean ? weight : 1,
                    .claimed = claimed_.data(),
                    .tensors = std::ssize(claimed)};
  model_.kernels().launch(tally, 1, stream);
}

Measure Accounts::measure(std::int64_t first, int owner, bool unscales) const {
  return {.blocks = model_.blocks.data() + first,
          .squares = data_of<double>(squares_.memory) + first,
          .frozen = frozen_.data(),
          .owner = owner,
          .scaling = scaling(),
          .unscales = unscales};
}

void Accounts::assess() {
  const Assess assess{
      .scaling = scaling(),
      .squares = data_of<double>(squares_.memory),
      .tensor_of_square = tensor_of_square_.data(),
      .square_count = tensor_of_square_.size(),
      .frozen = frozen_.data(),
      .used = used_.data(),
      .tensors = model_.storage.size(),
      .growth_interval = scale_is_dynamic() ? model_.options.loss_scale_interval : 0,
      .max_unscale = max_unscale_,
      .verdict = verdict_.data(),
      .host_copy = data_of<Verdict>(host_verdict_)};
  model_.kernels().launch(assess, 1, model_.stream());
  used_copy_is_current_ = false;
}

void Accounts::discard() {
  const Range ledger = model_.layout.ledger().ranges.front();
  model_.device().zero(ledger.data, ledger.bytes, model_.stream());
}

Verdict Accounts::wait_for_verdict() const {
  model_.team.streams().wait_for(model_.stream());
  return *data_of<Verdict>(host_verdict_);
}

bool Accounts::was_used(TensorId id) {
  if (!used_copy_is_current_) {
    model_.device().copy(used_copy_.get(), used_.data(), used_.bytes(), model_.stream());
    model_.team.streams().wait_for(model_.stream());
    used_copy_is_current_ = true;
  }
  return data_of<bool>(used_copy_)[id];
}

std::optional<Error> Accounts::too_many_skipped() {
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

void Accounts::add_saved_arrays(std::vector<SavedArray>& arrays) const {
  const auto add = [&]<class T>(const char* group, const char* name, T* data) {
    arrays.push_back({.group = group,
                      .name = name,
                      .type = dtype_of<T>(),
                      .extents = {{0, 1, data}},
                      .optional = true});
  };
  add("skipped_steps", "total", &history()->skipped);
  add("skipped_steps", "in_a_row", &history()->skipped_in_a_row);
  if (!scale_is_dynamic()) return;
  add("loss_scale", "value", &history()->loss_scale);
  add("loss_scale", "good_steps", &history()->good_at_this_scale);
}

void Accounts::restored() {
  model_.team.streams().wait_for(model_.stream());
  Verdict& verdict = *std::construct_at(data_of<Verdict>(host_verdict_));
  model_.device().copy(&verdict.skipped, &history()->skipped, sizeof verdict.skipped,
                       model_.stream());
  skips_reported_ = 0;
}

}  // namespace lockstep::detail
