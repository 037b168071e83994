#include "control/roll_call.hpp"

#include <thread>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "transport/mpi/abort_job.hpp"

namespace lockstep::detail::inline control {

namespace {
constexpr double linger_seconds = 5;
}

// A message is a call's number, and then text or an error.
void RollCall::send(int to, Tag tag, std::int64_t number, std::string_view text) {
  // Short enough to be sent eagerly, so that receiving never waits for a stopped sender.
  constexpr std::size_t max_text = 3000;
  std::string message(bytes_of<std::int64_t>({&number, 1}));
  message += text.substr(0, max_text);
  sends_.push_back(comm_.send(message, to, tag));
}

void RollCall::send_to_all(Tag tag, std::int64_t number, std::string_view text) {
  for (int rank = 0; rank < comm_.size(); ++rank) {
    if (rank != comm_.rank()) send(rank, tag, number, text);
  }
}

bool RollCall::all_sent() {
  sends_.remove_if([](Pending& pending) { return pending.done(); });
  return sends_.empty();
}

void RollCall::serve_failures(const CallLog& calls) {
  receive(failure, calls);
  receive(posting, calls);
}

void RollCall::receive(int tag, const CallLog& calls) {
  all_sent();
  while (true) {
    if (!arriving_) {
      arriving_ = comm_.probe(tag);
      if (!arriving_) return;
      int bytes = 0;
      MPI_Get_count(&*arriving_, MPI_BYTE, &bytes);
      inbox_ = comm_.receive(bytes, arriving_->MPI_SOURCE, arriving_->MPI_TAG);
    }
    // The sender may have stopped halfway.
    if (!inbox_.done()) return;
    handle(*arriving_, inbox_.bytes(), calls);
    arriving_.reset();
  }
}

void RollCall::handle(const MPI_Status& envelope, std::string_view message, const CallLog& calls) {
  std::int64_t number = 0;
  std::memcpy(&number, message.data(), sizeof number);
  const std::string_view text = message.substr(sizeof number);
  if (envelope.MPI_TAG == failure) {
    if (news_) return;
    news_ = decode_error(text);
    news_time_ = now();
  } else if (envelope.MPI_TAG == posting) {
    if (!posted_) posted_ = decode_error(text);
  } else if (envelope.MPI_TAG == left) {
    anyone_left_ = true;
    if ((envelope.MPI_SOURCE + 1) % comm_.size() == comm_.rank()) previous_rank_left_ = true;
  } else if (envelope.MPI_TAG == question) {
    last_asked_ = running_time();
    send(envelope.MPI_SOURCE, answer, number, calls.describe(number));
  } else if (number == asked_about_) {
    answers_[envelope.MPI_SOURCE] = text;
  }
}

void RollCall::ask(std::int64_t number, const CallLog& calls) {
  asked_about_ = number;
  answers_.assign(comm_.size(), {});
  answers_[comm_.rank()] = calls.describe(number);
  send_to_all(question, number, {});
}

void RollCall::announce(const Error& error) {
  send_to_all(failure, 0, encode_error(error));
  flush();
}

void RollCall::post(const Error& error) {
  send_to_all(posting, 0, encode_error(error));
  flush();
}

void RollCall::say_left() {
  comm_.abandon();
  anyone_left_ ? send((comm_.rank() + 1) % comm_.size(), left, 0, {}) : send_to_all(left, 0, {});
  flush();
}

void RollCall::flush() {
  for (const double end = now() + 0.5; !all_sent() && now() < end;) std::this_thread::yield();
}

// After a failure some ranks finalise and others exit. Open MPI 4.1's mpirun often hangs or crashes
// if it has to kill a rank that is deep in MPI_Finalize, so this gives it time to do so before.
void RollCall::linger() { all_arrive_within(linger_seconds); }

void RollCall::linger_or_abort(double grace) {
  if (all_arrive_within(linger_seconds + grace)) return;
  warn(
      fmt::format("a rank has not reached MPI_Finalize {:g} s after the timeout, so the job ends "
                  "here. LOCKSTEP_ABORT=off prevents this.",
                  linger_seconds + grace));
  abort_job(comm_.get(), 1);
}

bool RollCall::all_arrive_within(double seconds) {
  Pending all_here = comm_.allreduce(std::array<std::int64_t, 1>{}, MPI_MAX);
  for (const double end = running_time() + seconds; !all_here.done() && running_time() < end;) {
    std::this_thread::yield();
  }
  return all_here.done();
}

Error as_news(const Error& error, std::string_view who) {
  using enum ErrorCode;
  const ErrorCode code = error.code();
  // These are about the whole team, and each rank would have come to the same error by itself.
  if (code == timeout || code == mismatch || code == not_finite || code == peer_failed)
    return error;
  return {peer_failed, fmt::format("{} failed: {}", who, error.message())};
}

std::vector<int> silent_ranks(std::span<const std::string> answers) {
  std::vector<int> silent;
  for (int rank = 0; rank < std::ssize(answers); ++rank) {
    if (answers[rank].empty()) silent.push_back(rank);
  }
  return silent;
}

std::string describe_roll(std::span<const std::string> answers,
                          std::span<const std::string> hosts) {
  const std::vector<int> silent = silent_ranks(answers);
  std::vector<std::string> places(answers.begin(), answers.end());
  for (const int rank : silent) places[rank] = "no answer";
  std::string roll = fmt::format("Roll call: {}.", describe_by_rank(places, hosts));
  if (silent.empty()) return roll;
  return fmt::format("Missing: {}, stopped, dead or busy outside the library. {}",
                     describe_ranks(silent, hosts), roll);
}

}  // namespace lockstep::detail::inline control
