#pragma once

#include <chrono>
#include <string_view>

namespace train {

/// Standard output, on one rank: plain lines, and below them a progress bar if a person is
/// watching.
class Console {
 public:
  explicit Console(bool speaks);
  ~Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;

  void line(std::string_view text);
  /// Whether it is time to draw the bar again. Never true in a log.
  [[nodiscard]] bool bar_is_due() const;
  void bar(double fraction, std::string_view caption);

 private:
  void erase_bar();

  bool speaks_;
  bool on_terminal_;
  bool bar_shown_ = false;
  std::chrono::steady_clock::time_point next_bar_;
};

}  // namespace train
