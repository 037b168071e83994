#include "control/failure_board.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace lockstep::detail::inline control {

struct FailureBoard::Slot {
  /// A robust mutex, which the kernel marks when its holder ends. Unlike a process ID, it also
  /// works between containers.
  pthread_mutex_t life;
  std::atomic<bool> entered, retired, dead, alerted;
  int team_rank;
  std::array<char, 320> who;
  std::atomic<std::size_t> error_bytes;
  std::array<char, 3000> error;
};

Task FailureBoard::open(std::string who, int team_rank) {
  co_await memory_.allocate(own_, sizeof(Slot), "bookkeeping");
  if (!own_) co_return;
  Slot& own = *data_of<Slot>(own_);
  own.team_rank = team_rank;
  who.copy(own.who.data(), own.who.size() - 1);
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&own.life, &attributes);
  pthread_mutexattr_destroy(&attributes);
  for (int rank = 0; rank < memory_.size(); ++rank) {
    if (rank != memory_.rank()) peers_.push_back(reinterpret_cast<Slot*>(memory_.peer(rank, &own)));
  }
}

void FailureBoard::enter() {
  if (own_) data_of<Slot>(own_)->entered = pthread_mutex_lock(&data_of<Slot>(own_)->life) == 0;
}

void FailureBoard::leave() {
  if (own_) pthread_mutex_unlock(&data_of<Slot>(own_)->life);
}

void FailureBoard::retire() {
  if (own_) data_of<Slot>(own_)->retired = true;
}

void FailureBoard::post(const Error& error) {
  if (!own_) return;
  std::call_once(posting_, [&] {
    Slot& own = *data_of<Slot>(own_);
    own.error_bytes = encode_error(error).copy(own.error.data(), own.error.size());
  });
}

std::optional<Error> FailureBoard::posted() const {
  for (const Slot* peer : peers_) {
    if (const std::size_t bytes = peer->error_bytes)
      return decode_error({peer->error.data(), bytes});
  }
  return {};
}

void FailureBoard::note_alerted() {
  if (own_) data_of<Slot>(own_)->alerted = true;
}

bool FailureBoard::any_alerted() const {
  return std::ranges::any_of(peers_, [](const Slot* peer) { return peer->alerted.load(); });
}

std::optional<FailureBoard::Death> FailureBoard::find_dead() const {
  for (Slot* peer : peers_) {
    if (!peer->entered) continue;
    // The mutex reliably tells of a death only once, so whoever learns of it notes it for all.
    const int status = pthread_mutex_trylock(&peer->life);
    if (status == EOWNERDEAD) peer->dead = true;
    if (status == 0 || status == EOWNERDEAD) pthread_mutex_unlock(&peer->life);
    if (peer->dead && !peer->retired) {
      return Death{peer->team_rank,
                   Error(ErrorCode::peer_failed,
                         fmt::format("{} has died. Look for its own message, or the launcher's.",
                                     peer->who.data()))};
    }
  }
  return {};
}

}  // namespace lockstep::detail::inline control
