// Packs messages between ranks. Both ends run this code, so the encoding is free to change.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "base/error.hpp"

namespace lockstep::detail::inline checkpoint {

template <class T>
concept Plain = std::is_trivially_copyable_v<T> && !std::is_convertible_v<T, std::string_view>;

class Packer {
 public:
  template <class... Values>
  void operator()(const Values&... values) {
    (put(values), ...);
  }
  [[nodiscard]] std::string take() { return std::move(bytes_); }

 private:
  template <Plain T>
  void put(const T& value) {
    append(&value, sizeof(T));
  }
  void put(std::string_view text) {
    put(text.size());
    bytes_ += text;
  }
  template <Plain T>
  void put(const std::vector<T>& values) {
    put(values.size() * sizeof(T));
    append(values.data(), values.size() * sizeof(T));
  }
  void append(const void* data, std::size_t bytes) {
    bytes_ += std::string_view(static_cast<const char*>(data), bytes);
  }

  std::string bytes_;
};

/// Takes values in the order and the types that a `Packer` was given. It does not own the bytes.
class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes) : rest_(bytes) {}

  template <class... Values>
  void operator()(Values&... values) {
    (get(values), ...);
  }
  [[nodiscard]] bool empty() const { return rest_.empty(); }

 private:
  template <Plain T>
  void get(T& value) {
    const std::string_view bytes = take(sizeof(T));
    std::memcpy(&value, bytes.data(), bytes.size());
  }
  void get(std::string_view& text) { text = take_counted(); }
  void get(std::string& text) { text = take_counted(); }
  template <Plain T>
  void get(std::vector<T>& values) {
    const std::string_view bytes = take_counted();
    values.resize(bytes.size() / sizeof(T));
    if (!bytes.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
  }

  std::string_view take_counted() {
    std::size_t bytes = 0;
    get(bytes);
    return take(bytes);
  }
  std::string_view take(std::size_t bytes) {
    if (bytes > rest_.size()) fail(ErrorCode::internal, "a message between ranks ends early");
    return std::exchange(rest_, rest_.substr(bytes)).substr(0, bytes);
  }

  std::string_view rest_;
};

}  // namespace lockstep::detail::inline checkpoint
