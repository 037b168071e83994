#include "reduce/handed_over.hpp"

namespace lockstep::detail::inline reduce {

HandedOver::HandedOver(const Model& model)
    : model_(model), addresses_(model.storage.parameters().size()), published_(addresses_) {
  model.team.agreement().agree(
      [&] { table_ = {model.device(), std::ssize(addresses_), "bookkeeping"}; });
}

void HandedOver::note(TensorId id, void* gradient) {
  const Stored& tensor = model_.storage[id];
  const std::scoped_lock lock(mutex_);
  any_ = true;
  if (tensor.spec->uses > 1) {
    tied_.emplace(tensor.parameter, gradient);
  } else {
    addresses_[tensor.parameter] = gradient;
  }
}

void HandedOver::add_now(TensorId id, void* gradient, Stream stream) const {
  const Stored& tensor = model_.storage[id];
  void* const noted = addresses_[tensor.parameter];
  const Addition addition{noted != nullptr ? noted : tensor.gradient, gradient};
  model_.kernels().add({&addition, 1}, tensor.count, tensor.spec->gradient_type, stream);
}

void* const* HandedOver::publish(BlockRange blocks, Stream stream) {
  if (!any_ || blocks.size() == 0) return nullptr;
  const int first = model_.layout.blocks()[blocks.first].parameter;
  const int end = model_.layout.blocks()[blocks.end - 1].parameter + 1;
  const std::scoped_lock lock(mutex_);
  for (auto part = tied_.lower_bound(first); part != tied_.end() && part->first < end;) {
    add_now(model_.storage.parameters()[part->first], part->second, stream);
    part = tied_.erase(part);
  }

  const auto addresses = std::span(addresses_).subspan(first, end - first);
  const auto published = std::span(published_).subspan(first, end - first);
  if (std::ranges::count(addresses, nullptr) == std::ssize(addresses)) return nullptr;
  in_a_graph_ = in_a_graph_ || model_.device().capturing(stream);
  if (in_a_graph_ || !std::ranges::equal(addresses, published)) {
    model_.kernels().write(static_cast<void*>(table_.data() + first),
                           static_cast<const void*>(addresses.data()),
                           static_cast<std::int64_t>(addresses.size_bytes()), stream);
    std::ranges::copy(addresses, published.begin());
  }
  return table_.data();
}

void HandedOver::forget() {
  if (!any_.exchange(false)) return;
  const std::scoped_lock lock(mutex_);
  std::ranges::fill(addresses_, nullptr);
  tied_.clear();
}

}  // namespace lockstep::detail::inline reduce
