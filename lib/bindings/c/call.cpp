#include "bindings/c/call.hpp"

#include <fmt/format.h>

#include <array>

#include "base/shape.hpp"

namespace lockstep::detail::c {
namespace {

/// Of a fixed size, so that an error can be recorded when memory has run out.
struct Outcome {
  lockstep_status status = LOCKSTEP_OK;
  std::array<char, 4096> message{};
};

Outcome& last_outcome() {
  thread_local Outcome outcome;
  return outcome;
}

void record(Outcome& outcome, ErrorCode code, std::string_view prefix, std::string_view message) {
  outcome.status = static_cast<lockstep_status>(code);
  auto& text = outcome.message;
  *fmt::format_to_n(text.data(), text.size() - 1, "{}: {}", prefix, message).out = '\0';
}

}  // namespace

lockstep_status record_success() noexcept { return last_outcome().status = LOCKSTEP_OK; }

lockstep_status record_failure(const char* function) noexcept {
  Outcome& outcome = last_outcome();
  try {
    const Error error = current_error();
    record(outcome, error.code(), function, error.message());
  } catch (...) {
    outcome = {LOCKSTEP_ERROR_OUT_OF_MEMORY, {"lockstep: out of host memory"}};
  }
  return outcome.status;
}

Shape shape_of(int dimensions, const std::int64_t* extents) {
  if (dimensions > max_dimensions) {
    fail(ErrorCode::limit, "{} dimensions are more than the limit of {}", dimensions,
         max_dimensions);
  }
  const auto shape = span_of(extents, dimensions, "shape");
  return {shape.begin(), shape.end()};
}

void on_all_or_none(Team& team, const std::function<void()>& check) {
  Outcome outcome;
  int culprit = team.size();
  try {
    check();
  } catch (...) {
    const Error error = current_error();
    culprit = team.rank();
    record(outcome, error.code(), fmt::format("on rank {} ({})", culprit, team.host()),
           error.message());
  }
  team.allreduce(&culprit, 1, Op::min);
  if (culprit == team.size()) return;
  team.broadcast(&outcome, sizeof outcome, u8, culprit);
  throw Error(static_cast<ErrorCode>(outcome.status), outcome.message.data());
}

}  // namespace lockstep::detail::c

using namespace lockstep;
using namespace lockstep::detail::c;

static_assert(LOCKSTEP_ERROR_INTERNAL == static_cast<int>(ErrorCode::internal));
static_assert(LOCKSTEP_U64 == static_cast<int>(u64));

lockstep_status lockstep_last_status() { return last_outcome().status; }

const char* lockstep_last_message() { return last_outcome().message.data(); }

lockstep_status lockstep_raise(lockstep_status status, const char* message) {
  return call("lockstep", [&] {
    detail::require(status > LOCKSTEP_OK && status <= LOCKSTEP_ERROR_INTERNAL,
                    "{} is not the status of a failure", status);
    throw Error(ErrorCode{status}, not_null(message, "message"));
  });
}

int64_t lockstep_dtype_size(lockstep_dtype type) {
  return get(__func__, [&] { return size_of(DType{type}); });
}

const char* lockstep_dtype_name(lockstep_dtype type) {
  return get(__func__, [&] { return name_of(DType{type}); });
}

const lockstep_version_info* lockstep_versions() {
  return get(__func__, [] {
    thread_local Versions text;
    thread_local lockstep_version_info info;
    text = versions();
    info = {text.lockstep.c_str(), text.mpi.c_str(), text.cuda.c_str(), text.nccl.c_str(),
            text.hdf5.c_str()};
    return &info;
  });
}
