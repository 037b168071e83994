#include "control/call_log.hpp"

#include <bit>

#include "base/hash.hpp"

namespace lockstep::detail::inline control {

CallLog::Entry& CallLog::append(std::string_view call, Check check) {
  const std::uint64_t hash = hash_text(call, entry(recorded_).hash);
  Entry& added = entry(++recorded_);
  added.text = call;
  added.hash = hash;
  added.check = check;
  added.in_memory = memory_ != nullptr;
  if (comm_.size() == 1) started_ = checked_ = recorded_;
  return added;
}

void CallLog::record(std::string_view call, Check check) {
  const std::scoped_lock lock(mutex_);
  append(call, check);
}

void CallLog::record_beside_transport(std::string_view call, Check check) {
  const std::scoped_lock lock(mutex_);
  append(call, check).in_memory = false;
}

void CallLog::record_for_next_barrier(std::string_view call) {
  const std::scoped_lock lock(mutex_);
  memory_->offer(append(call, Check::now).hash);
  started_ = checked_ = recorded_;
}

void CallLog::mark_mid_step() {
  const std::scoped_lock lock(mutex_);
  std::string& text = entry(recorded_).text;
  if (!text.ends_with(mid_step_mark)) text += mid_step_mark;
}

bool CallLog::checked(std::int64_t backlog) {
  const std::scoped_lock lock(mutex_);
  while (!disagreed_ && checked_ < recorded_ &&
         (entry(checked_ + 1).in_memory ? check_next_in_memory() : check_next_by_message())) {
    ++checked_;
  }
  if (disagreed_) throw Disagreement(checked_);
  return recorded_ - checked_ <= backlog;
}

bool CallLog::caught_up() {
  std::unique_lock lock(mutex_);
  const bool last_may_lag = entry(recorded_).check == Check::with_next;
  lock.unlock();
  return checked(last_may_lag ? 1 : 0);
}

bool CallLog::check_next_in_memory() {
  if (started_ == checked_) memory_->arrive(entry(++started_).hash);
  if (!memory_->all_arrived()) return false;
  disagreed_ = !memory_->tokens_match();
  return true;
}

// Neighbours form a ring, so any difference is seen by some rank, which tells the others. A call
// that is checked `now` needs every rank's answer, so it also takes an allreduce, unless all ranks
// are neighbours.
CallLog::Exchange CallLog::start_exchange(const Entry& call) const {
  const auto hash = std::bit_cast<std::int64_t>(call.hash);
  const std::array both = {hash, ~hash};
  const int size = comm_.size();
  Exchange exchange;
  for (int distance = 1; distance <= neighbours_; ++distance) {
    exchange.results.push_back(
        comm_.receive(sizeof both, (comm_.rank() - distance + size) % size, 0));
    exchange.sends.push_back(
        comm_.send(bytes_of<std::int64_t>(both), (comm_.rank() + distance) % size, 0));
  }
  if (neighbours_ == 0 || (call.check == Check::now && neighbours_ < size - 1)) {
    exchange.results.push_back(comm_.allreduce(both, MPI_MAX));
  }
  return exchange;
}

bool CallLog::check_next_by_message() {
  while (started_ < recorded_) exchanges_.push_back(start_exchange(entry(++started_)));
  // The maxima of a hash and of its complement are this rank's own only if all ranks had that hash.
  const auto hash = std::bit_cast<std::int64_t>(entry(checked_ + 1).hash);
  Exchange& oldest = exchanges_.front();
  for (Pending& result : oldest.results) {
    if (!result.done()) return false;
    disagreed_ = result.values<std::int64_t>() != std::vector{hash, ~hash};
    if (disagreed_) return true;
  }
  if (!std::ranges::all_of(oldest.sends, &Pending::done)) return false;
  exchanges_.pop_front();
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
  return number == 0 ? "set-up" : history_[number % history_.size()].text;
}

void CallLog::count_step() {
  const std::scoped_lock lock(mutex_);
  ++steps_;
}

std::int64_t CallLog::steps() const {
  const std::scoped_lock lock(mutex_);
  return steps_;
}

}  // namespace lockstep::detail::inline control
