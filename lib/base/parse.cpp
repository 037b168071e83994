#include <lockstep/parse.hpp>

#include <fmt/format.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <span>
#include <vector>

#include "base/error.hpp"
#include "base/settings.hpp"

namespace lockstep {
namespace {

using detail::gib;
using detail::kib;
using detail::mib;

constexpr std::string_view white_space = " \t\n\v\f\r";
/// Up to here a double holds every whole number.
constexpr double largest_exact = 0x1p53;

struct Unit {
  std::string_view names;
  double factor;
};

constexpr auto time_units = std::to_array<Unit>({{"ms", 1e-3},
                                                 {"|s|sec|secs|second|seconds", 1},
                                                 {"m|min|mins|minute|minutes", 60},
                                                 {"h|hr|hrs|hour|hours", 3600},
                                                 {"d|day|days", 86400}});
constexpr auto size_units = std::to_array<Unit>({{"|b", 1},
                                                 {"k|kib", kib},
                                                 {"m|mib", mib},
                                                 {"g|gib", gib},
                                                 {"t|tib", kib* gib},
                                                 {"kb", 1e3},
                                                 {"mb", 1e6},
                                                 {"gb", 1e9},
                                                 {"tb", 1e12}});

[[noreturn]] void refuse_text(std::string_view text, std::string_view expected) {
  // A carriage return would send the rest of the message over its start.
  detail::fail(ErrorCode::invalid_argument, "\"{}\" is not valid: expected {}",
               text.substr(0, text.find_first_of("\r\n")), expected);
}

/// Without white space at its ends, and in lower case whatever the locale.
std::string canonical(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(white_space), text.size()));
  std::string result(text.substr(0, text.find_last_not_of(white_space) + 1));
  for (char& c : result) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return result;
}

std::vector<std::string_view> split_at(char separator, std::string_view text) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0; start <= text.size(); start += parts.back().size() + 1) {
    parts.push_back(text.substr(start, text.find(separator, start) - start));
  }
  return parts;
}

std::optional<int> index_among(std::string_view word, std::string_view choices) {
  const std::vector<std::string_view> words = split_at('|', choices);
  const auto found = std::ranges::find(words, word);
  if (found == words.end()) return {};
  return static_cast<int>(found - words.begin());
}

/// The number that is all of `text`, if there is one.
template <class Number>
std::optional<Number> number_in(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size()) return {};
  return number;
}

/// A finite number of 0 or more, times the unit that follows it.
std::optional<double> quantity_in(std::string_view text, std::span<const Unit> units) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || number < 0) return {};
  const std::string name = canonical(text.substr(end - text.data()));
  for (const auto& [names, factor] : units) {
    if (index_among(name, names) && std::isfinite(number * factor)) return number * factor;
  }
  return {};
}

/// SLURM's M:S, H:M:S, D-H, D-H:M and D-H:M:S.
std::optional<double> slurm_time_in(std::string_view text) {
  const std::size_t dash = text.find('-');
  const bool has_days = dash != std::string_view::npos;
  const auto days = number_in<unsigned>(has_days ? text.substr(0, dash) : "0");
  const auto fields = split_at(':', has_days ? text.substr(dash + 1) : text);
  if (!days || fields.size() > 3) return {};
  double seconds = *days * 86400.0;
  double unit = has_days || fields.size() == 3 ? 3600 : 60;
  for (const std::string_view field : fields) {
    const auto count = number_in<unsigned>(field);
    if (!count) return {};
    seconds += *count * unit;
    unit /= 60;
  }
  return seconds;
}

/// The home folder of the user of that name, or of this one if the name is empty.
std::optional<std::string> home_of(const std::string& user) {
  const char* own = std::getenv("HOME");  // NOLINT(concurrency-mt-unsafe): Lockstep sets none.
  if (user.empty() && own != nullptr && *own != '\0') return own;
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> strings(16 * kib);
  if (user.empty()) {
    getpwuid_r(getuid(), &entry, strings.data(), strings.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &entry, strings.data(), strings.size(), &found);
  }
  if (found == nullptr) return {};
  return found->pw_dir;
}

}  // namespace

double parse_seconds(std::string_view text) {
  const std::string word = canonical(text);
  if (index_among(word, "unlimited|infinite")) return detail::longest_time;
  if (const auto seconds = quantity_in(word, time_units)) return *seconds;
  if (const auto seconds = slurm_time_in(word)) return *seconds;
  refuse_text(text, "a time such as 90s, 2min, 1.5h or 4:00:00");
}

std::int64_t parse_bytes(std::string_view text) {
  const auto bytes = quantity_in(canonical(text), size_units);
  if (!bytes || *bytes > largest_exact) refuse_text(text, "a size such as 25MiB or 1GB");
  return std::llround(*bytes);
}

std::int64_t parse_count(std::string_view text, std::int64_t least, std::int64_t most) {
  const std::string word = canonical(text);
  auto count = number_in<std::int64_t>(word);
  if (const auto real = number_in<double>(word); !count && real) {
    if (std::abs(*real) < largest_exact && *real == std::floor(*real)) count = std::llround(*real);
  }
  if (count && *count >= least && *count <= most) return *count;
  refuse_text(text, most == INT64_MAX ? fmt::format("a whole number, {} or more", least)
                                      : fmt::format("a whole number from {} to {}", least, most));
}

bool parse_switch(std::string_view text) {
  const std::string word = canonical(text);
  if (index_among(word, "on|yes|true|1")) return true;
  if (index_among(word, "off|no|false|none|0")) return false;
  refuse_text(text, "on or off");
}

int parse_choice(std::string_view text, std::string_view choices) {
  if (const auto index = index_among(canonical(text), choices)) return *index;
  refuse_text(text, choices);
}

std::string parse_path(std::string_view text) {
  if (canonical(text).empty() || text.find('\0') != std::string_view::npos) {
    refuse_text(text, "a path that is not empty");
  }
  std::string written(text);
  std::string path = written.substr(0, written.find_last_not_of("\r\n") + 1);
  const std::size_t slash = std::min(path.find('/'), path.size());
  const auto home = path.front() == '~' ? home_of(path.substr(1, slash - 1)) : std::nullopt;
  if (home) path.replace(0, slash, *home);

  // A run that has saved under such a name must find its checkpoints again.
  if (access(written.c_str(), F_OK) == 0) {
    if (path != written) {
      detail::warn(fmt::format(
          "a path with a literal ~ or a carriage return exists, and is used in place of \"{}\"",
          path));
    }
    return written;
  }
  if (path.front() == '~' && slash < path.size() &&
      access(path.substr(0, slash).c_str(), F_OK) != 0) {
    refuse_text(text, "the name of a user after the ~");
  }
  return path;
}

}  // namespace lockstep
