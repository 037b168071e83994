#include "team/slice_sum.hpp"

#include <algorithm>

#include "base/settings.hpp"

namespace lockstep::detail {
namespace {

constexpr std::int64_t vector_bytes = 16;
constexpr std::int64_t max_terms_a_rank = 128;

/// The bytes of each slice that one round covers.
std::int64_t round_bytes(const SliceSum& sum, const SumPlan& plan) {
  if (sum.ranks == 1) return std::numeric_limits<std::int64_t>::max();
  return std::ssize(sum.scratch) / std::ssize(plan.terms) / vector_bytes * vector_bytes;
}

/// False once every slice is used up.
bool next_round(std::vector<Batches>& rounds) {
  bool any = false;
  for (Batches& batches : rounds) any |= batches.next();
  return any;
}

}  // namespace

void PartialSums::carry(Run run, void* place, bool more, std::vector<Addition>& additions) const {
  const Carry carry(run);
  for (int slot = carry.before - 1; slot >= carry.slot; --slot) {
    additions.push_back({place, in_slot(slot, place)});
  }
  if (more) additions.push_back({in_slot(carry.slot, place), place, Addition::move});
}

std::int64_t SliceSum::scratch_bytes(int ranks, std::int64_t wanted) {
  return ranks == 1 ? 0 : std::max(wanted, ranks * max_terms_a_rank * vector_bytes);
}

Task SliceSum::run(const SumPlan& plan, const PartialSums& sums, Ranges slices, DType type,
                   Stream stream) const {
  if (plan.terms.empty()) co_return;
  const std::int64_t stride = round_bytes(*this, plan);
  const auto own = [&](int slot, const Range& range) {
    return slot + 1 == plan.own_terms ? range.data : sums.in_slot(slot, range.data);
  };
  const auto place = [&](int term, const Batches::Part& part) -> void* {
    if (term == plan.home) return part.range.data;
    if (plan.terms[term].rank == rank) return own(plan.terms[term].slot, part.range);
    return scratch.data() + (term * stride) + part.offset;
  };

  std::vector<Batches> rounds;
  rounds.reserve(ranks);
  for (int owner = 0; owner < ranks; ++owner) rounds.emplace_back(slices_of(slices, owner), stride);
  std::vector<Range> sends;
  std::vector<Range> receives;
  std::vector<Addition> additions;
  while (next_round(rounds)) {
    sends.clear();
    for (int owner = 0; owner < ranks; ++owner) {
      for (int slot = 0; owner != rank && slot < plan.own_terms; ++slot) {
        for (const Batches::Part& part : rounds[owner].parts()) {
          sends.push_back({own(slot, part.range), part.range.bytes, owner});
        }
      }
    }
    receives.clear();
    for (int term = 0; term < std::ssize(plan.terms); ++term) {
      if (plan.terms[term].rank == rank) continue;
      for (const Batches::Part& part : rounds[rank].parts()) {
        receives.push_back({place(term, part), part.range.bytes, plan.terms[term].rank});
      }
    }
    co_await transport.exchange(sends, receives, stream);

    for (const Batches::Part& part : rounds[rank].parts()) {
      additions.clear();
      for (const auto [into, from] : plan.merges) {
        additions.push_back({place(into, part), place(from, part)});
      }
      kernels.add(additions, part.range.bytes / size_of(type), type, stream);
    }
  }
}

std::vector<Range> even_slices(Range whole, DType type, int ranks) {
  constexpr std::int64_t cache_line = 64;
  const std::int64_t share =
      round_up(divide_up(whole.bytes / size_of(type), ranks) * size_of(type), cache_line);
  std::vector<Range> slices;
  for (std::int64_t done = 0; done < whole.bytes; done += share) {
    slices.push_back({advance(whole.data, done), std::min(share, whole.bytes - done),
                      static_cast<int>(slices.size()), whole.shared});
  }
  return slices;
}

Ranges slices_of(Ranges slices, int rank) {
  const auto found = std::ranges::equal_range(slices, rank, {}, &Range::rank);
  return {found.begin(), found.end()};
}

}  // namespace lockstep::detail
