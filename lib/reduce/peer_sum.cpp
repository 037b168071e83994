#include "reduce/peer_sum.hpp"

#include <cstring>

#include "device/host/thread_group.hpp"

namespace lockstep::detail::inline reduce {
namespace {

/// Gives the bits of `add_up` for wide addends whose factors are 1. With less arithmetic in the
/// loop, the CPU keeps more of the peers' cache lines in flight.
void add_unweighted(std::int64_t count, void* sum, const Addend& left, const Addend& right) {
  with_wide_type(left.type, [&]<class W>() {
    const auto rule = [](const W& a, const W& b, W& out) { out = W(0) + a + b; };
    combine<W>(HostThreadGroup(), count, sum, left, right, rule);
  });
}

void add_two(std::int64_t count, void* sum, Addend left, Addend right) {
  const HostThreadGroup threads;
  // The first addend may have any type, and is the cheaper one to clear.
  if (is_16_bit_float(right.type) || (right.clears && left.type == right.type))
    std::swap(left, right);
  if (is_16_bit_float(right.type)) {
    add_up(threads, count, sum, right);
    right = {sum, f32};
  }
  if (left.type == right.type && left.factor == 1 && right.factor == 1)
    return add_unweighted(count, sum, left, right);
  add_up(threads, count, sum, left, right);
}

}  // namespace

PeerSum::PeerSum(const SumPlan& plan, std::span<const Offer> offers, LastTerm last_term) {
  if (plan.terms.empty()) return;
  // A term is added up only when a merge needs it, so that few buffers are in use at once.
  std::vector<std::optional<Value>> values(plan.terms.size());
  const auto value_of = [&](int index) {
    return values[index] ? *values[index]
                         : term(plan, index, offers[plan.terms[index].rank], last_term);
  };
  for (const auto [into, from] : plan.merges) {
    const Value left = value_of(into);
    values[into] = add(left, value_of(from));
  }
  total_ = value_of(plan.home);
}

PeerSum::Value PeerSum::term(const SumPlan& plan, int index, const Offer& offer,
                             LastTerm last_term) {
  const auto [rank, slot] = plan.terms[index];
  const auto in_slot = [holder = rank](int number) { return Operand{Source{holder, number}}; };
  if (index + 1 < std::ssize(plan.terms) && plan.terms[index + 1].rank == rank)
    return in_slot(slot);
  if (offer.slots == 0 && !offer.last_in_gradient) return {};
  if (last_term == LastTerm::gradient) return in_slot(Source::gradient);
  if (!offer.last_in_gradient) return in_slot(slot);
  Value sum = in_slot(Source::gradient);
  for (int earlier = offer.slots - 1; earlier >= slot; --earlier) sum = add(sum, in_slot(earlier));
  return sum;
}

PeerSum::Value PeerSum::add(Value left, Value right) {
  if (!left || !right) return left ? left : right;
  for (const Operand& operand : {*right, *left}) {
    if (!operand.source) free_buffers_.push_back(operand.buffer);
  }
  if (free_buffers_.empty()) free_buffers_.push_back(buffers_++);
  steps_.push_back({*left, *right, free_buffers_.back()});
  free_buffers_.pop_back();
  return Operand{.source = {}, .buffer = steps_.back().buffer};
}

void PeerSum::run(std::int64_t count, const Addend& result, const Locate& locate) const {
  if (!total_) {
    std::memset(result.data, 0, count * size_of(result.type));
    return;
  }
  thread_local std::vector<double> memory;
  memory.resize(std::max<std::size_t>(memory.size(), buffers_ * block_elements));
  const DType wide = wide_type(result.type);
  const auto buffer = [&](int number) -> void* { return &memory[number * block_elements]; };
  const auto addend = [&](const Operand& operand) {
    return operand.source ? locate(*operand.source) : Addend{buffer(operand.buffer), wide};
  };
  // A 16-bit result is rounded once, at the end.
  void* const sum = result.type == wide ? result.data : buffer(std::max(total_->buffer, 0));
  run_vectorised([&] {
    if (steps_.empty()) add_up(HostThreadGroup(), count, sum, addend(*total_));
    for (const Step& step : steps_) {
      add_two(count, &step == &steps_.back() ? sum : buffer(step.buffer), addend(step.left),
              addend(step.right));
    }
    if (sum != result.data) round_to(HostThreadGroup(), count, result.data, result.type, sum);
  });
}

}  // namespace lockstep::detail::inline reduce
