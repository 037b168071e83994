// Predicates for BOOST_CHECK that explain a failure. None throws: a rank that left a test case
// early would strand the others.
#pragma once

#include <lockstep/error.hpp>

#include <boost/test/tools/assertion_result.hpp>
#include <functional>

#include "support/rounding.hpp"

namespace lockstep::test {

using Verdict = boost::test_tools::assertion_result;

Verdict failure(const std::string& reason);

/// Whether the arrays agree, element by element, within an absolute tolerance. NaN matches NaN.
Verdict near(const Numbers& actual, const Numbers& expected, double tolerance);
inline Verdict equal(const Numbers& actual, const Numbers& expected) {
  return near(actual, expected, 0);
}
/// Whether there are elements, and all are within `tolerance` of `expected`.
Verdict all_are(const Numbers& actual, double expected, double tolerance = 0);

/// Whether `text` has each of the phrases.
Verdict mentions(const std::string& text, const std::vector<std::string>& phrases);

/// Whether `action` throws an `Error` with this code, and with each phrase in its message.
Verdict refused(ErrorCode code, const std::vector<std::string>& phrases,
                const std::function<void()>& action);

}  // namespace lockstep::test
