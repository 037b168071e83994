#include "actor_stream.hpp"

namespace actor_learner {

ActorStream::ActorStream(int /*gpu*/, std::int64_t bytes)
    : memory_(std::make_shared<std::byte[]>(static_cast<std::size_t>(bytes))) {}

void ActorStream::wait() const {}

}  // namespace actor_learner
