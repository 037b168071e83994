#include "base/error.hpp"

#include <cstdio>
#include <new>

namespace lockstep {
namespace {
constexpr std::string_view prefix = "lockstep: ";
}

Error::Error(ErrorCode code, const std::string& message)
    : std::runtime_error(std::string(prefix) + message), code_(code) {}

const char* Error::message() const noexcept { return what() + prefix.size(); }

namespace detail::inline base {

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::out_of_memory, "out of host memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::internal, error.what()};
  } catch (...) {
    return {ErrorCode::internal, "an exception of unknown type"};
  }
}

std::string encode_error(const Error& error) {
  return static_cast<char>(error.code()) + std::string(error.message());
}

Error decode_error(std::string_view bytes) {
  return {static_cast<ErrorCode>(bytes.front()), std::string(bytes.substr(1))};
}

void warn(std::string_view message) noexcept {
  (void)std::fprintf(stderr, "lockstep: %.*s\n", static_cast<int>(message.size()), message.data());
}

}  // namespace detail::inline base
}  // namespace lockstep
