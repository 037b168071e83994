// What every function of the C API is made of: a guard that no exception passes, and checks of
// what C's types cannot promise.
#pragma once

#include <lockstep/lockstep.h>
#include <lockstep/team.hpp>

#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/error.hpp"
#include "base/teardown.hpp"

namespace lockstep::detail::c {

lockstep_status record_success() noexcept;
/// Records the exception being handled as this thread's last error.
lockstep_status record_failure(const char* function) noexcept;

template <class Action>
lockstep_status call(const char* function, Action&& action) noexcept {
  try {
    std::forward<Action>(action)();
    return record_success();
  } catch (...) {
    return record_failure(function);
  }
}

/// What stands for a value that could not be had: -1, null or false.
template <class Value>
constexpr Value no_value() {
  if constexpr (std::is_signed_v<Value>) return -1;
  return {};
}

/// An accessor's value, or `no_value` if it throws.
template <class Getter>
auto get(const char* function, Getter&& getter) noexcept {
  auto value = no_value<std::invoke_result_t<Getter>>();
  call(function, [&] { value = std::forward<Getter>(getter)(); });
  return value;
}

template <class T>
T* not_null(T* pointer, std::string_view argument) {
  require(pointer != nullptr, "`{}` is a null pointer", argument);
  return pointer;
}

/// Where a result goes. It is checked before the work, and holds zero if the work fails.
template <class T>
T& result(T* pointer, std::string_view argument) {
  return *not_null(pointer, argument) = T{};
}

/// A call with one result, which is `no_value` if it fails. A null `output` is refused only after
/// the work, which other ranks may be waiting for.
template <class Value, class Getter>
lockstep_status deliver(const char* function, Value* output, std::string_view argument,
                        Getter&& getter) noexcept {
  if (output != nullptr) *output = no_value<Value>();
  return call(function, [&] {
    const Value value = std::forward<Getter>(getter)();
    *not_null(output, argument) = value;
  });
}

template <class T>
std::span<const T> span_of(const T* items, std::int64_t count, std::string_view argument) {
  require(count >= 0, "the length of `{}` is {}", argument, count);
  return {count > 0 ? not_null(items, argument) : items, static_cast<std::size_t>(count)};
}

Shape shape_of(int dimensions, const std::int64_t* extents);

/// The caller's struct, over `defaults` for the fields that are newer than the caller's header.
template <class Struct>
Struct unpack(const void* given, Struct defaults, std::string_view origin) {
  if (given == nullptr) return defaults;
  std::size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  require(size > sizeof size && size % alignof(Struct) == 0,
          "a struct has {} in its `size`; start it from {}", size, origin);
  if (size > sizeof(Struct)) {
    fail(ErrorCode::unsupported,
         "a struct is larger than this library knows; start it from {}, and load a Lockstep as new "
         "as the headers",
         origin);
  }
  std::memcpy(&defaults, given, size);
  return defaults;
}

/// The same for an array, whose stride is the size in the caller's header.
template <class Struct>
std::vector<Struct> unpack_all(const Struct* given, int count, const Struct& defaults,
                               std::string_view argument, std::string_view origin) {
  std::vector<Struct> items;
  const auto* next = reinterpret_cast<const std::byte*>(span_of(given, count, argument).data());
  for (int i = 0; i < count; ++i) {
    items.push_back(unpack(next, defaults, origin));
    require(items.back().size == items.front().size, "the elements of `{}` differ in `size`",
            argument);
    next += items.back().size;
  }
  return items;
}

/// Collective. Runs `check`, and throws on every rank if it throws on any, so that a bad argument
/// on one rank does not leave the others waiting in the set-up that follows.
void on_all_or_none(Team& team, const std::function<void()>& check);

/// Owns records that C reads as a linked list, and the C++ objects that they point into.
template <class Record, class Source>
class RecordList {
 public:
  template <class Convert>
  const Record* assign(std::vector<Source> sources, Convert convert) {
    sources_ = std::move(sources);
    records_.clear();
    for (const Source& source : sources_) records_.push_back(convert(source));
    for (std::size_t i = 1; i < records_.size(); ++i) records_[i - 1].next = &records_[i];
    return first();
  }

  [[nodiscard]] const Record* first() const { return records_.empty() ? nullptr : records_.data(); }

 private:
  std::vector<Source> sources_;
  std::vector<Record> records_;
};

/// The start of every handle. It tells one kind from another, which a `void*` would hide.
template <class Derived>
struct Handle {  // NOLINT(bugprone-crtp-constructor-accessibility): handles are aggregates.
  const char* const* kind = &Derived::name;
};

template <class Derived>
Derived& open(Derived* handle) {
  using Base = const Handle<std::remove_const_t<Derived>>;
  require(handle != nullptr, "the {} handle is null: it was not created, or has been destroyed",
          Derived::name);
  const void* kind = nullptr;
  std::memcpy(static_cast<void*>(&kind), static_cast<Base*>(handle), sizeof kind);
  require(kind == &Derived::name, "this is not a {} handle", Derived::name);
  return *handle;
}

template <class Derived, class... Members>
Derived* make(Members&&... members) {
  return std::unique_ptr<Derived>(new Derived{{}, std::forward<Members>(members)...}).release();
}

/// Destroys a handle of any kind, and then throws what its destructors could not.
template <class Derived>
void destroy(Derived** handle) {
  if (*not_null(handle, Derived::name) == nullptr) return;
  std::unique_ptr<Derived> owner(&open(*handle));
  *handle = nullptr;
  take_teardown_error();  // An earlier error on this thread is not this handle's.
  owner.reset();
  if (const std::optional<Error> error = take_teardown_error()) throw Error(*error);
}

}  // namespace lockstep::detail::c
