#pragma once

#include <lockstep/checkpoints.hpp>

#include <set>

#include "base/saveable.hpp"
#include "support/array.hpp"
#include "support/checks.hpp"
#include "support/standard_error.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {

inline constexpr std::int64_t block = 65536;
using Bytes = std::vector<std::byte>;
using Names = std::set<std::string>;

/// Bytes `first` onwards of an endless random string.
Bytes noise(int seed, std::int64_t count, std::int64_t first = 0);

/// Memory of any kind that holds part of such a string.
class Blob {
 public:
  Blob(Team& team, std::int64_t bytes, Memory memory = Memory::device, std::int64_t first = 0);

  [[nodiscard]] void* data() const { return memory_.get(); }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  void fill(int seed) const;
  [[nodiscard]] bool holds(int seed) const;

 private:
  Team* team_;
  std::int64_t bytes_;
  std::int64_t first_;
  std::shared_ptr<void> memory_;
};

/// Stands for a replica or an optimizer, with whatever arrays a test gives it.
class Item : public Trackable {
 public:
  struct State : detail::Saveable {
    std::vector<detail::SavedArray> saved;
    std::function<void()> on_restored = [] {};

    std::vector<detail::SavedArray> arrays() override { return saved; }
    void restored() override { on_restored(); }
  };

  explicit Item(Team& team, std::shared_ptr<State> state = std::make_shared<State>())
      : Trackable(state), team_(&team), own_(std::move(state)) {}

  /// Gives the array its memory. Shards are dealt a block at a time, in turn from the last rank.
  Item& add(detail::SavedArray array, Memory memory = Memory::device);
  [[nodiscard]] State& state() const { return *own_; }

  /// The contents depend on the seed, the array and the place in it; per-rank state on the rank
  /// too.
  void fill(int seed) const;
  [[nodiscard]] bool holds(int seed) const;

 private:
  Team* team_;
  std::shared_ptr<State> own_;
  std::vector<std::pair<Blob, int>> blobs_;
};

/// A folder that tracks one array of several blocks, whose seed is the step that it is saved at.
struct Run {
  explicit Run(Team& team, const CheckpointOptions& options = {});
  void save(int step);
  void commit(int step);

  Blob weights;
  Checkpoints checkpoints;
};

std::string folder();
std::string file_of(int step);
/// Collective. The names in `folder()`, but for the lock's.
Names listing();
/// Collective. Rank 0 runs `action` while the others wait.
void on_root(const std::function<void()>& action);
/// Collective. Runs `action` on a team of the first `ranks` ranks.
void on_first_ranks(int ranks, const std::function<void(Team&)>& action);
void flip_bit(const std::string& path, std::int64_t byte, int bit = 0);
/// Collective. Flips a bit in the last block of the weights that `Run` saved.
void damage_weights(int step);
}  // namespace lockstep::test
