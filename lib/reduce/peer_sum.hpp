// The additions by which one rank sums a block straight from all ranks' memory.
#pragma once

#include <functional>
#include <optional>

#include "device/addend.hpp"
#include "reduce/ordered/sum_tree.hpp"

namespace lockstep::detail::inline reduce {

/// Where a rank's grains are, for the others to read.
struct Offer {
  int slots = 0;                  ///< Its partial sums, from the first slot on.
  bool last_in_gradient = false;  ///< Otherwise its last grain is in those, if it has any.
  double factor = 1;              ///< Of what is in the gradient.
};

/// A sum in the order of a plan. It is worked out once a step, and then run on every block. It
/// reads each array once, and keeps what it has added so far in a few buffers, which stay in cache.
class PeerSum {
 public:
  /// A rank's gradient, or one of its partial sums.
  struct Source {
    static constexpr int gradient = -1;
    int rank;
    int slot;
  };
  using Locate = std::function<Addend(Source)>;

  /// Which of a rank's arrays make up the last of its terms in the plan.
  enum class LastTerm {
    gradient,    ///< The gradient alone, if the rank has any grain.
    as_offered,  ///< The gradient, and the partial sums that its last grain completes.
  };

  PeerSum(const SumPlan& plan, std::span<const Offer> offers, LastTerm last_term);

  /// Overwrites `result`, which may be one of the sources. `count` is at most `block_elements`.
  void run(std::int64_t count, const Addend& result, const Locate& locate) const;

 private:
  /// A source, or else a buffer.
  struct Operand {
    std::optional<Source> source;
    int buffer = -1;
  };
  struct Step {
    Operand left, right;
    int buffer;  ///< For the result, unless this is the last step.
  };
  /// Empty for a rank with no grain.
  using Value = std::optional<Operand>;

  Value term(const SumPlan& plan, int index, const Offer& offer, LastTerm last_term);
  Value add(Value left, Value right);

  std::vector<Step> steps_;
  Value total_;
  int buffers_ = 1;
  std::vector<int> free_buffers_ = {0};
};

}  // namespace lockstep::detail::inline reduce
