// Makes CLI11 read flags as the library reads its variables. The `lockstep` command uses this too.
#pragma once

#include <CLI/App.hpp>

#include <lockstep/error.hpp>
#include <lockstep/parse.hpp>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace flags {

/// Adds a flag, or a positional argument, and calls `take` with the text of each value that it is
/// given. An `Error` from `take` becomes a usage error.
template <class Take>
CLI::Option* add(CLI::App& app, const std::string& name, const std::string& kind,
                 const std::string& help, const Take& take) {
  const auto check_and_take = [=](const std::string& text) {
    // An unset variable in a batch script leaves a flag with no value.
    if (name.starts_with("-") && (text.starts_with("--") || text == "-h")) {
      throw CLI::ValidationError("expected a value, but the flag " + text + " follows");
    }
    try {
      take(text);
    } catch (const lockstep::Error& error) {
      throw CLI::ValidationError(error.message());
    }
  };
  return app.add_option(name)->description(help)->type_name(kind)->each(check_and_take);
}

template <class Count>
CLI::Option* add_count(CLI::App& app, const std::string& name, Count& value,
                       const std::string& help, std::int64_t least, std::int64_t most = INT64_MAX) {
  return add(app, name, "N", help, [=, &value](const std::string& text) {
    value = lockstep::parse_count(text, least, most);
  });
}

inline CLI::Option* add_path(CLI::App& app, const std::string& name, std::string& value,
                             const std::string& kind, const std::string& help) {
  return add(app, name, kind, help,
             [&value](const std::string& text) { value = lockstep::parse_path(text); });
}

template <class T>
CLI::Option* add_choice(CLI::App& app, const std::string& name, T& value,
                        const std::vector<std::pair<std::string, T>>& choices,
                        const std::string& help) {
  std::string words;
  for (const auto& choice : choices) words += (words.empty() ? "" : "|") + choice.first;
  return add(app, name, words, help, [=, &value](const std::string& text) {
    value = choices[lockstep::parse_choice(text, words)].second;
  });
}

/// `app.parse`, after undoing what batch scripts do to a command line.
inline void parse(CLI::App& app, int argc, char** argv) {
  std::vector<std::string> words;
  for (std::string word : std::vector<std::string>(argv + 1, argv + argc)) {
    // A script with CRLF line endings adds a CR to the last word, or as a word of its own. It stays
    // on a path that exists with it, which `parse_path` then reports.
    std::error_code unknown;
    if (word.ends_with('\r') &&
        !std::filesystem::exists(word.substr(word.find('=') + 1), unknown)) {
      word.pop_back();
      if (word.empty()) continue;
    }
    // CLI11 would take the word after "--flag=" as that flag's value.
    if (word.starts_with("--") && word.find('=') == word.size() - 1) {
      words.push_back(word.substr(0, word.size() - 1));
      word.clear();
    }
    words.push_back(word);
  }
  std::ranges::reverse(words);  // CLI11 reads from the back.
  app.parse(words);
}

}  // namespace flags
