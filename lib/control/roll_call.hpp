#pragma once

#include <lockstep/error.hpp>

#include <list>
#include <optional>

#include "control/call_log.hpp"

namespace lockstep::detail::inline control {

/// The messages that ranks exchange only when one is late or has failed: "where are you?", the
/// answer, "I am about to abort", "I give up", and "I have stopped waiting". They are point to
/// point, so they get through when a collective cannot.
class RollCall {
 public:
  explicit RollCall(Comm comm) : comm_(std::move(comm)), answers_(comm_.size()) {}

  /// Handles the messages that have come.
  void serve(const CallLog& calls) { receive(MPI_ANY_TAG, calls); }
  /// Likewise for failures alone, so that a rank outside the library still counts as missing.
  void serve_failures(const CallLog& calls);
  /// The first failure that another rank sent, and when it came.
  [[nodiscard]] const std::optional<Error>& news() const { return news_; }
  [[nodiscard]] double news_time() const { return news_time_; }
  /// The first failure that another rank sent with `post`.
  [[nodiscard]] const std::optional<Error>& posted() const { return posted_; }
  /// Asks every rank about call `number`. `serve` collects the answers.
  void ask(std::int64_t number, const CallLog& calls);
  /// One for each rank; empty where there is none yet.
  [[nodiscard]] const std::vector<std::string>& answers() const { return answers_; }
  /// When another rank last asked, on the clock of `running_time`.
  [[nodiscard]] double last_asked() const { return last_asked_; }
  /// Tells every rank, and waits a moment for the messages to leave.
  void announce(const Error& error);
  /// Warns every rank that this one will abort NCCL for `error`. They can still answer a roll call.
  void post(const Error& error);
  /// Says that this rank has reached the team's end, and waits there no longer. The first rank to
  /// do so tells all, and each later one tells the next rank.
  void say_left();
  [[nodiscard]] bool anyone_left() const { return anyone_left_; }
  [[nodiscard]] bool previous_rank_left() const { return previous_rank_left_; }
  /// The last call, from `MPI_Finalize`. Waits a few seconds for every rank to make it too.
  void linger();
  /// The same after a timeout, when a rank may never come and `MPI_Finalize` would wait for it for
  /// ever. It waits `grace` seconds longer, and then ends the job.
  void linger_or_abort(double grace);

 private:
  enum Tag : int { question = 101, answer, failure, posting, left };

  void send(int to, Tag tag, std::int64_t number, std::string_view text);
  void send_to_all(Tag tag, std::int64_t number, std::string_view text);
  bool all_sent();
  /// Waits a moment for the messages to leave.
  void flush();
  void receive(int tag, const CallLog& calls);
  void handle(const MPI_Status& envelope, std::string_view message, const CallLog& calls);
  bool all_arrive_within(double seconds);

  Comm comm_;
  std::list<Pending> sends_;
  std::optional<MPI_Status> arriving_;  ///< The envelope of the message that `inbox_` is receiving.
  Pending inbox_;
  std::int64_t asked_about_ = -1;
  std::vector<std::string> answers_;
  double last_asked_ = -1e9;
  std::optional<Error> posted_;
  std::optional<Error> news_;
  double news_time_ = 0;
  std::atomic<bool> anyone_left_ = false;
  std::atomic<bool> previous_rank_left_ = false;
};

/// A rank's failure as the other ranks are to throw it. Verdicts on the whole team travel
/// unchanged.
Error as_news(const Error& error, std::string_view who);

/// The ranks that did not answer a roll call.
std::vector<int> silent_ranks(std::span<const std::string> answers);

/// Says who is missing and where the others are, from the answers to a roll call.
std::string describe_roll(std::span<const std::string> answers, std::span<const std::string> hosts);

}  // namespace lockstep::detail::inline control
