#include "reduce/slice_sum.hpp"

#include <algorithm>
#include <map>

#include "base/settings.hpp"
#include "reduce/parcels.hpp"

namespace lockstep::detail {
namespace {

constexpr std::int64_t vector_bytes = 16;
constexpr std::int64_t max_terms_a_rank = 128;

/// One junction, as one rank sees it. It goes in rounds, each of which fills the scratch memory of
/// every collector once.
class Meeting {
 public:
  Meeting(const SliceSum& sum, const SumPlan& plan, const Junction& junction,
          const PartialSums& sums, Ranges slices)
      : sum_(sum),
        plan_(plan),
        junction_(junction),
        sums_(sums),
        parcels_(parcels_at(plan, junction, slices)) {
    // Only a rank that is alone has no scratch memory.
    stride_ = sum.scratch.empty() ? std::numeric_limits<std::int64_t>::max()
                                  : std::ssize(sum.scratch) / width() / vector_bytes * vector_bytes;
    for (int number = 0; const Parcel& parcel : parcels_) {
      collected_[parcel.collector.rank].push_back(
          {parcel.range.data, parcel.range.bytes, number++});
    }
    for (const auto& [collector, ranges] : collected_) {
      rounds_.try_emplace(collector, ranges, stride_);
    }
  }

  Task run(DType type, Stream stream) {
    while (next_round()) {
      const std::vector<Range> sends = outgoing();
      const std::vector<Range> receives = incoming();
      co_await sum_.transport.alltoall(sends, receives, stream);
      for (const Part& part : own_parts()) {
        sum_.kernels.add(additions(part), part.range.bytes / size_of(type), type, stream);
      }
    }
  }

 private:
  /// In place of a rank, its range has the number of its parcel.
  using Part = Batches::Part;

  [[nodiscard]] int width() const { return static_cast<int>(junction_.branches.size()); }

  /// False once every parcel is used up.
  bool next_round() {
    bool any = false;
    for (auto& [collector, batches] : rounds_) any |= batches.next();
    return any;
  }

  [[nodiscard]] std::span<const Part> own_parts() const {
    const auto found = rounds_.find(sum_.rank);
    return found == rounds_.end() ? std::span<const Part>() : found->second.parts();
  }

  [[nodiscard]] SumPlan::Term carrier(int branch, const Part& part) const {
    return parcels_[part.range.rank].carriers[branch];
  }

  /// Where this rank has a part of one of its own terms.
  [[nodiscard]] void* own(SumPlan::Term term, const Part& part) const {
    const bool is_home = term.slot < 0 || term.slot + 1 == plan_.own_terms;
    return is_home ? part.range.data : sums_.in_slot(term.slot, part.range.data);
  }

  [[nodiscard]] void* target(const Part& part) const {
    return own(parcels_[part.range.rank].collector, part);
  }

  /// The branch that is at the target already. If none is, what the target held has been sent on,
  /// and the first branch takes its place.
  [[nodiscard]] int branch_at_target(const Part& part) const {
    for (int branch = 0; branch < width(); ++branch) {
      const SumPlan::Term term = carrier(branch, part);
      if (term.rank == sum_.rank && own(term, part) == target(part)) return branch;
    }
    return 0;
  }

  [[nodiscard]] void* place(int branch, int at_target, const Part& part) const {
    if (branch == at_target) return target(part);
    const SumPlan::Term term = carrier(branch, part);
    if (term.rank == sum_.rank) return own(term, part);
    return sum_.scratch.data() + (branch * stride_) + part.offset;
  }

  [[nodiscard]] std::vector<Range> outgoing() const {
    std::vector<Range> sends;
    for (const auto& [collector, batches] : rounds_) {
      if (collector == sum_.rank) continue;
      for (const Part& part : batches.parts()) {
        for (int branch = 0; branch < width(); ++branch) {
          const SumPlan::Term term = carrier(branch, part);
          if (term.rank != sum_.rank) continue;
          sends.push_back({own(term, part), part.range.bytes, collector});
        }
      }
    }
    return sends;
  }

  [[nodiscard]] std::vector<Range> incoming() const {
    std::vector<Range> receives;
    for (const Part& part : own_parts()) {
      const int at_target = branch_at_target(part);
      for (int branch = 0; branch < width(); ++branch) {
        const int from = carrier(branch, part).rank;
        if (from == sum_.rank) continue;
        receives.push_back({place(branch, at_target, part), part.range.bytes, from});
      }
    }
    return receives;
  }

  [[nodiscard]] std::vector<Addition> additions(const Part& part) const {
    std::vector<Addition> result;
    const int at_target = branch_at_target(part);
    const SumPlan::Term first = carrier(at_target, part);
    if (first.rank == sum_.rank && own(first, part) != target(part)) {
      result.push_back({target(part), own(first, part), Addition::move});
    }
    for (const auto [into, from] : plan_.merges_at(junction_, at_target)) {
      result.push_back({place(into, at_target, part), place(from, at_target, part)});
    }
    return result;
  }

  const SliceSum& sum_;
  const SumPlan& plan_;
  const Junction& junction_;
  const PartialSums& sums_;
  std::vector<Parcel> parcels_;
  std::int64_t stride_;  ///< The bytes of each branch that a collector takes in one round.
  std::map<int, std::vector<Range>> collected_;  ///< The parcels, by their collector.
  std::map<int, Batches> rounds_;                ///< Likewise.
};

}  // namespace

void PartialSums::carry(Run run, void* place, bool more, std::vector<Addition>& additions) const {
  const Carry carry(run);
  for (int slot = carry.before - 1; slot >= carry.slot; --slot) {
    additions.push_back({place, in_slot(slot, place)});
  }
  if (more) additions.push_back({in_slot(carry.slot, place), place, Addition::move});
}

std::int64_t SliceSum::scratch_bytes(int ranks, int fan_in, std::int64_t wanted) {
  if (ranks == 1) return 0;
  return std::max(wanted, std::min(ranks, fan_in) * max_terms_a_rank * vector_bytes);
}

Task SliceSum::run(const SumPlan& plan, std::span<const Junction> junctions,
                   const PartialSums& sums, Ranges slices, DType type, Stream stream) const {
  for (const Junction& junction : junctions) {
    Meeting meeting(*this, plan, junction, sums, slices);
    co_await meeting.run(type, stream);
  }
}

std::vector<Range> even_slices(Range whole, DType type, int ranks) {
  constexpr std::int64_t cache_line = 64;
  const std::int64_t share =
      round_up(divide_up(whole.bytes / size_of(type), ranks) * size_of(type), cache_line);
  std::vector<Range> slices;
  for (std::int64_t done = 0; done < whole.bytes; done += share) {
    slices.push_back({advance(whole.data, done), std::min(share, whole.bytes - done),
                      static_cast<int>(slices.size()), whole.shared, true});
  }
  return slices;
}

Ranges slices_of(Ranges slices, int rank) {
  const auto found = std::ranges::equal_range(slices, rank, {}, &Range::rank);
  return {found.begin(), found.end()};
}

}  // namespace lockstep::detail
