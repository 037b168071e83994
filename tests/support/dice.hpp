#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

namespace lockstep::test {

/// Random draws (SplitMix64) that depend on their keys alone, so that any rank can repeat
/// another's.
class Dice {
 public:
  template <class... Keys>
  explicit Dice(Keys... keys) {
    ((state_ = next() ^ static_cast<std::uint64_t>(keys)), ...);
  }

  /// From 0 up to, but not including, 1.
  double uniform() { return static_cast<double>(next() >> 11) * 0x1p-53; }
  double uniform(double least, double most) { return least + (most - least) * uniform(); }
  bool chance(double probability) { return uniform() < probability; }
  /// From `least` to `most`, both included.
  int between(int least, int most) {
    return least + static_cast<int>(uniform() * (most - least + 1));
  }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

  template <class T>
  void shuffle(std::vector<T>& items) {
    for (std::size_t left = items.size(); left > 1; --left) {
      std::swap(items[left - 1], items[next() % left]);
    }
  }

 private:
  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  std::uint64_t state_ = 0;
};

}  // namespace lockstep::test
