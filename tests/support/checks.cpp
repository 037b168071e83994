#include "support/checks.hpp"

#include <fmt/format.h>

#include <cmath>

namespace lockstep::test {

Verdict failure(const std::string& reason) {
  Verdict verdict(false);
  verdict.message() << reason;
  return verdict;
}

Verdict near(const Numbers& actual, const Numbers& expected, double tolerance) {
  if (actual.size() != expected.size()) {
    return failure(fmt::format("{} elements instead of {}", actual.size(), expected.size()));
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || std::abs(actual[i] - expected[i]) <= tolerance) continue;
    if (std::isnan(actual[i]) && std::isnan(expected[i])) continue;
    return failure(fmt::format("element {} of {} is {}, not within {} of {}", i, actual.size(),
                               actual[i], tolerance, expected[i]));
  }
  return true;
}

Verdict all_are(const Numbers& actual, double expected, double tolerance) {
  if (actual.empty()) return failure("there are no elements");
  return near(actual, Numbers(actual.size(), expected), tolerance);
}

Verdict mentions(const std::string& text, const std::vector<std::string>& phrases) {
  for (const std::string& phrase : phrases) {
    if (text.find(phrase) == std::string::npos) {
      return failure(fmt::format("'{}' is missing from: {}", phrase, text));
    }
  }
  return true;
}

Verdict refused(ErrorCode code, const std::vector<std::string>& phrases,
                const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() == code) return mentions(error.what(), phrases);
    return failure(fmt::format("code {} instead of {}: {}", static_cast<int>(error.code()),
                               static_cast<int>(code), error.what()));
  }
  return failure("nothing was thrown");
}

}  // namespace lockstep::test
