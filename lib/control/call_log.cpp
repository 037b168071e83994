#include "control/call_log.hpp"

#include <bit>

#include "base/hash.hpp"

namespace lockstep::detail {

void CallLog::record(std::string_view call) {
  const std::scoped_lock lock(mutex_);
  history_[++recorded_ % history_.size()] = call;
  if (comm_.size() == 1) started_ = checked_ = recorded_;
}

void CallLog::record_for_next_barrier(std::string_view call) {
  const std::scoped_lock lock(mutex_);
  history_[++recorded_ % history_.size()] = call;
  started_ = checked_ = recorded_;
  memory_->offer(hash_text(call));
}

bool CallLog::checked(std::int64_t allowed) {
  const std::scoped_lock lock(mutex_);
  while (!disagreed_ && checked_ < recorded_ &&
         (memory_ != nullptr ? check_next_in_memory() : check_next_by_message())) {
    ++checked_;
  }
  if (disagreed_) throw Disagreement(checked_);
  return recorded_ - checked_ <= allowed;
}

bool CallLog::check_next_in_memory() {
  if (started_ == checked_) memory_->arrive(hash_text(text(++started_)));
  if (!memory_->all_arrived()) return false;
  disagreed_ = !memory_->tokens_match();
  return true;
}

bool CallLog::check_next_by_message() {
  // The maximum of a hash and of its complement tell whether all ranks had the same one.
  while (started_ < recorded_) {
    const auto hash = std::bit_cast<std::int64_t>(hash_text(text(++started_)));
    checks_.push_back(comm_.allreduce(std::array{hash, ~hash}, MPI_MAX));
  }
  if (!checks_.front().done()) return false;
  const auto maxima = checks_.front().values<std::int64_t>();
  checks_.pop_front();
  disagreed_ = maxima[0] != ~maxima[1];
  return true;
}

std::int64_t CallLog::latest() const {
  const std::scoped_lock lock(mutex_);
  return recorded_;
}

std::string CallLog::describe(std::int64_t number) const {
  const std::scoped_lock lock(mutex_);
  if (number > recorded_) return "not there yet";
  if (recorded_ - number >= std::ssize(history_)) return "long past it";
  return number == 0 ? "set-up" : text(number);
}

void CallLog::count_step() {
  const std::scoped_lock lock(mutex_);
  ++steps_;
}

std::int64_t CallLog::steps() const {
  const std::scoped_lock lock(mutex_);
  return steps_;
}

}  // namespace lockstep::detail
