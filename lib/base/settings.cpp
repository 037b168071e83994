#include "base/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <initializer_list>

#include "base/error.hpp"

namespace lockstep::detail {
namespace {

template <class T>
using Words = std::initializer_list<std::pair<std::string_view, T>>;

/// In lower case and without white space, whatever the locale.
std::string normalised(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (c == ' ' || (c >= '\t' && c <= '\r')) continue;
    result += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return result;
}

/// One variable's value, to be read as one kind of thing.
class Value {
 public:
  Value(std::string_view name, std::string_view text) : name_(name), text_(text) {}

  template <class T>
  [[nodiscard]] T choice(Words<T> words, std::string_view expected) const {
    return look_up(normalised(text_), words, expected);
  }

  [[nodiscard]] bool flag() const {
    return choice<bool>({{"1", true},
                         {"on", true},
                         {"yes", true},
                         {"true", true},
                         {"0", false},
                         {"off", false},
                         {"no", false},
                         {"false", false}},
                        "on or off");
  }

  [[nodiscard]] double seconds() const {
    return quantity({{"", 1},
                     {"ms", 1e-3},
                     {"s", 1},
                     {"sec", 1},
                     {"m", 60},
                     {"min", 60},
                     {"h", 3600},
                     {"d", 86400}},
                    1e-3, 1e9, "a positive time such as 90s, 2min or 1.5h");
  }

  [[nodiscard]] std::int64_t bytes() const {
    return std::llround(quantity({{"", 1},
                                  {"b", 1},
                                  {"k", kib},
                                  {"kib", kib},
                                  {"kb", 1e3},
                                  {"m", mib},
                                  {"mib", mib},
                                  {"mb", 1e6},
                                  {"g", gib},
                                  {"gib", gib},
                                  {"gb", 1e9}},
                                 64, 1e15, "a size of at least 64 bytes, such as 25MiB or 1GB"));
  }

  [[nodiscard]] std::int64_t count(int least = 0) const {
    const std::string expected = fmt::format("a whole number, {} or more", least);
    const double number = quantity({{"", 1}}, least, 1e15, expected);
    if (number != std::floor(number)) refuse(expected);
    return std::llround(number);
  }

 private:
  [[noreturn]] void refuse(std::string_view expected) const {
    fail(ErrorCode::invalid_argument, "{}=\"{}\" is not valid: expected {}", name_, text_,
         expected);
  }

  template <class T>
  [[nodiscard]] T look_up(std::string_view word, Words<T> words, std::string_view expected) const {
    for (const auto& [known, value] : words) {
      if (word == known) return value;
    }
    refuse(expected);
  }

  [[nodiscard]] double quantity(Words<double> units, double least, double most,
                                std::string_view expected) const {
    const std::string text = normalised(text_);
    double number = 0;
    const auto [unit, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc{}) refuse(expected);
    number *= look_up(std::string_view(text).substr(unit - text.data()), units, expected);
    if (std::isnan(number) || number < least || number > most) refuse(expected);
    return number;
  }

  std::string_view name_;
  std::string_view text_;
};

void apply(Settings& settings, std::string_view key, std::string_view name, std::string_view text) {
  const Value value(name, text);
  if (key == "device") {
    using enum DeviceKind;
    settings.device = value.choice<DeviceKind>({{"auto", automatic}, {"cpu", cpu}, {"cuda", cuda}},
                                               "auto, cpu or cuda");
  } else if (key == "transport") {
    using enum TransportKind;
    settings.transport = value.choice<TransportKind>(
        {{"auto", automatic}, {"nccl", nccl}, {"mpi", mpi}, {"shm", shm}},
        "auto, nccl, mpi or shm");
  } else if (key == "timeout") {
    settings.timeout = value.seconds();
  } else if (key == "grace") {
    settings.grace = value.seconds();
  } else if (key == "abort") {
    settings.abort = value.flag();
  } else if (key == "bucket") {
    settings.bucket_bytes = value.bytes();
  } else if (key == "piece") {
    // MPI counts in `int`, and a piece holds whole elements of any type.
    settings.piece_bytes = std::min(value.bytes(), gib) / 64 * 64;
  } else if (key == "fan_in") {
    settings.fan_in = static_cast<int>(std::min<std::int64_t>(value.count(2), 1 << 20));
  } else if (key == "check_every") {
    settings.check_every = value.count();
  } else if (key == "staging") {
    settings.staging_bytes = value.bytes();
  } else if (key == "stop_file") {
    settings.stop_file = text;
  } else if (key == "time_limit") {
    settings.time_limit = value.seconds();
  } else if (key == "trace") {
    settings.trace = text;
  } else if (key == "trace_events") {
    settings.trace_events = value.count();
  } else {
    settings.unknown_names.emplace_back(name);
  }
}

}  // namespace

Settings parse_settings(const std::vector<std::string_view>& environment) {
  constexpr std::string_view prefix = "lockstep_";
  Settings settings;
  for (const std::string_view entry : environment) {
    const std::size_t equals = entry.find('=');
    if (equals == std::string_view::npos) continue;
    const std::string_view name = entry.substr(0, equals);
    const std::string_view text = entry.substr(equals + 1);
    const std::string key = normalised(name);
    // Batch scripts unset a variable by leaving it blank.
    if (key.starts_with(prefix) && !normalised(text).empty()) {
      apply(settings, std::string_view(key).substr(prefix.size()), name, text);
    }
  }
  return settings;
}

Settings read_settings() {
  std::vector<std::string_view> environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    environment.emplace_back(*entry);
  }
  return parse_settings(environment);
}

}  // namespace lockstep::detail
