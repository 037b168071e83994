#include "control/roll_call.hpp"

#include <fmt/core.h>

#include <thread>

#include "base/clock.hpp"
#include "base/text.hpp"

namespace lockstep::detail {

// A message is a number, of a call or an error code, and then text.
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

void RollCall::serve(const CallLog& calls) {
  all_sent();
  while (true) {
    int found = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_.get(), &found, &status), "MPI_Iprobe");
    if (found == 0) return;

    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    Pending message = comm_.receive(bytes, status.MPI_SOURCE, status.MPI_TAG);
    while (!message.done()) std::this_thread::yield();
    std::int64_t number = 0;
    std::memcpy(&number, message.bytes().data(), sizeof number);
    const std::string text(message.bytes().substr(sizeof number));

    if (status.MPI_TAG == failure) {
      if (news_) continue;
      news_.emplace(static_cast<ErrorCode>(number), text);
      news_time_ = now();
    } else if (status.MPI_TAG == question) {
      last_asked_ = now();
      send(status.MPI_SOURCE, answer, number, calls.describe(number));
    } else if (number == asked_about_) {
      answers_[status.MPI_SOURCE] = text;
    }
  }
}

void RollCall::ask(std::int64_t number, const CallLog& calls) {
  asked_about_ = number;
  answers_.assign(comm_.size(), {});
  answers_[comm_.rank()] = calls.describe(number);
  send_to_all(question, number, {});
}

void RollCall::announce(const Error& error) {
  send_to_all(failure, static_cast<int>(error.code()), error.message());
  for (const double end = now() + 0.5; !all_sent() && now() < end;) std::this_thread::yield();
}

// After a failure some ranks finalise and others exit. Open MPI 4.1's mpirun often hangs or crashes
// if it has to kill a rank that is deep in MPI_Finalize, so this gives it time to do so before.
void RollCall::linger() {
  constexpr double seconds = 5;
  Pending all_here = comm_.allreduce(std::array<std::int64_t, 1>{}, MPI_MAX);
  for (const double end = now() + seconds; !all_here.done() && now() < end;) {
    std::this_thread::yield();
  }
}

std::string describe_roll(std::span<const std::string> answers,
                          std::span<const std::string> hosts) {
  std::vector<int> silent;
  std::vector<std::string> places(answers.begin(), answers.end());
  for (int rank = 0; rank < std::ssize(places); ++rank) {
    if (!places[rank].empty()) continue;
    silent.push_back(rank);
    places[rank] = "no answer";
  }
  std::string roll = fmt::format("Roll call: {}.", describe_by_rank(places, hosts));
  if (silent.empty()) return roll;
  return fmt::format("Missing: {}, stopped, dead or busy outside the library. {}",
                     describe_ranks(silent, hosts), roll);
}

}  // namespace lockstep::detail
