#pragma once

#include "base/saveable.hpp"
#include "replica/model.hpp"

namespace lockstep::detail {

/// The numbers of a step other than its gradients: weight, loss, norm, loss scale, and which
/// tensors were used. They stay on the device, where the host sees them only by waiting.
class Accounts {
 public:
  /// Collective. It keeps a sum of squares for each block, then one for each of `tables`.
  Accounts(const Model& model, const std::vector<TensorId>& tables);

  // On the device.

  [[nodiscard]] History* history() const { return history_.data(); }
  [[nodiscard]] Scaling scaling() const;
  [[nodiscard]] const Verdict* verdict() const { return verdict_.data(); }
  [[nodiscard]] const bool* used() const { return used_.data(); }
  /// Of the blocks.
  [[nodiscard]] Range block_squares() const;
  [[nodiscard]] double* table_square(std::int64_t table) const;

  void set_frozen(TensorId id, bool frozen);
  /// Once a step. A graph fixes which buckets are sent, so it must also fix what counts as frozen.
  void restate_frozen();
  /// Enters a grain in the ledger. `claimed` has a flag a tensor for a rank's last grain, else
  /// none.
  void tally(double weight, double loss, std::span<const std::uint8_t> claimed);
  /// For blocks `first` on, once the ledger is reduced. `owner` is a rank, or `any_owner`.
  [[nodiscard]] Measure measure(std::int64_t first, int owner, bool unscales) const;
  /// Once every square is known.
  void assess();
  /// Empties the ledger of a step that will not be assessed.
  void discard();

  /// Waits for the last verdict.
  [[nodiscard]] Verdict wait_for_verdict() const;
  /// Waits likewise.
  [[nodiscard]] bool was_used(TensorId id);
  /// Says that a graph may have made a new verdict.
  void replayed() { used_copy_is_current_ = false; }
  /// The error to throw if the newest verdict to have reached the host is one skipped step too
  /// many.
  [[nodiscard]] std::optional<Error> too_many_skipped();

  void add_saved_arrays(std::vector<SavedArray>& arrays) const;
  void restored();

 private:
  [[nodiscard]] bool scale_is_dynamic() const { return model_.options.loss_scale > 0; }
  void write_frozen();
  bool has_met_a_graph();

  const Model& model_;
  double max_unscale_ = std::numeric_limits<double>::max();
  DeviceArray<History> history_;
  DeviceArray<Verdict> verdict_;
  Memory host_verdict_;
  Allocation squares_;
  DeviceArray<int> tensor_of_square_;
  DeviceArray<bool> frozen_, claimed_, used_;
  /// What `claimed_` holds, which most steps need not write again. A graph writes it unseen.
  std::vector<std::uint8_t> known_claims_;
  bool ever_captured_ = false;
  Memory used_copy_;
  bool used_copy_is_current_ = false;
  std::int64_t skips_reported_ = 0;
};

}  // namespace lockstep::detail
