// The collectives that a team offers on the caller's arrays.
#include <fmt/compile.h>
#include <fmt/ranges.h>

#include <lockstep/team.hpp>

#include <cmath>

#include "base/access.hpp"
#include "base/hash.hpp"
#include "team/team_state.hpp"

namespace lockstep {

using detail::Access;
using detail::require;
using detail::Space;
using detail::TeamState;
using detail::Tracer;

namespace {

constexpr std::int64_t max_elements = std::int64_t{1} << 56;

const char* name_of(Op op) {
  constexpr std::array names = {"sum", "min", "max"};
  return names.at(static_cast<std::size_t>(op));
}

/// The memory that one of a team's own collectives works on.
class Buffer {
 public:
  /// `copies` arrays of `count` elements, back to back.
  Buffer(TeamState& team, const char* what, const void* data, std::int64_t count, DType type,
         int copies = 1)
      : team_(team), count_(count), type_(type) {
    detail::require_known(type, u64, "data type");
    require(count >= 0 && count <= max_elements / copies, "{} cannot have {} elements", what,
            count);
    if (count == 0) return;
    require(data != nullptr, "{} is a null pointer", what);
    space_ = team.device().space_of(data, what);
  }

  [[nodiscard]] Space space() const { return space_; }
  [[nodiscard]] std::int64_t bytes() const { return count_ * size_of(type_); }

  /// `Collectives::run` or `run_single`.
  using Runner = decltype(&detail::Collectives::run);

  /// Makes the call `name(type[count]DETAIL)`, which is the task that `start` returns.
  template <class Start>
  void run(const char* name, std::string_view detail, Stream stream, Start start,
           Runner on_host = &detail::Collectives::run_single) const {
    fmt::memory_buffer text;
    fmt::format_to(fmt::appender(text), FMT_COMPILE("{}({}[{}]{}{})"), name,
                   lockstep::name_of(type_), count_, space_ == Space::device ? " on the GPU" : "",
                   detail);
    const std::string_view call(text.data(), text.size());
    const Tracer::Span span(team_.tracer(), name);
    if (count_ == 0) return team_.collectives().enter_mid_step(call);

    const auto start_on = [&](Stream on) { return start(team_.transport(space_), on); };
    if (space_ == Space::host)
      return (team_.collectives().*on_host)(call, space_, stream, std::ref(start_on));
    team_.collectives().run(call, space_, stream,
                            [&](Stream on) { return traced(name, on, start_on(on)); });
  }

 private:
  detail::Task traced(const char* name, Stream stream, detail::Task task) const {
    const Tracer::StreamSpan span(team_.tracer(), name, stream);
    co_await task;
  }

  TeamState& team_;
  std::int64_t count_;
  DType type_;
  Space space_ = Space::host;
};

/// An array that is cut into a part for each rank.
struct Parts {
  Parts(TeamState& team, const char* what, const void* data, const Counts& counts, DType type)
      : whole(team, what, data, total_of(counts, team.size(), what), type) {
    std::int64_t offset = 0;
    for (int rank = 0; rank < team.size(); ++rank) {
      const std::int64_t bytes = counts[rank] * size_of(type);
      ranges.push_back(
          {detail::advance(const_cast<void*>(data), offset), bytes, rank, false, rank > 0});
      offset += bytes;
    }
  }

  Buffer whole;
  std::vector<detail::Range> ranges;

 private:
  static std::int64_t total_of(const Counts& counts, int ranks, const char* what) {
    require(std::ssize(counts) == ranks, "{} needs a count for each of the {} ranks, and has {}",
            what, ranks, counts.size());
    std::int64_t total = 0;
    for (const std::int64_t count : counts) {
      require(count >= 0 && count <= max_elements - total, "a part of {} cannot have {} elements",
              what, count);
      total += count;
    }
    return total;
  }
};

std::string describe_counts(const Counts& counts) {
  if (counts.size() <= 8) return fmt::format(", parts {}", fmt::join(counts, "+"));
  return fmt::format(", parts hashed to {:x}",
                     detail::hash_text(detail::bytes_of<std::int64_t>(counts)));
}

/// Collective. Throws on every rank unless each expects from every other what that one sends it.
void require_matching(detail::Agreement& agreement, const Counts& sent, const Counts& expected) {
  // Every message is hashed at both of its ends, and the two hashes cancel.
  const auto hash = [](std::int64_t from, std::int64_t to, std::int64_t count) {
    const std::array message = {from, to, count};
    return static_cast<std::int64_t>(detail::hash_bytes(message.data(), sizeof message));
  };
  const int ranks = agreement.size();
  std::int64_t balance = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    balance ^=
        hash(agreement.rank(), peer, sent[peer]) ^ hash(peer, agreement.rank(), expected[peer]);
  }
  if (agreement.allreduce(balance, MPI_BXOR) == 0) return;
  const Counts all_sent = agreement.allgather_values<std::int64_t>(sent);
  agreement.agree([&] {
    for (int peer = 0; peer < ranks; ++peer) {
      const std::int64_t count = all_sent[(std::int64_t{peer} * ranks) + agreement.rank()];
      if (count == expected[peer]) continue;
      detail::fail(ErrorCode::mismatch,
                   "in alltoall, rank {} sends {} elements to rank {}, which expects {}", peer,
                   count, agreement.rank(), expected[peer]);
    }
  });
}

}  // namespace

void Team::broadcast(void* data, std::int64_t count, DType type, int root, Stream stream) {
  TeamState& team = *Access::state(*this);
  const Buffer buffer = team.collectives().checked([&] {
    require(root >= 0 && root < team.size(), "broadcast's root is {}, but the ranks are 0 to {}",
            root, team.size() - 1);
    return Buffer(team, "broadcast's data", data, count, type);
  });
  const detail::Range range{data, buffer.bytes(), root};
  buffer.run("broadcast", fmt::format(", root {}", root), stream,
             [&](detail::Transport& transport, Stream on) {
               return transport.broadcast({&range, 1}, on);
             });
}

void Team::allreduce(void* data, std::int64_t count, DType type, Op op, Stream stream) {
  TeamState& team = *Access::state(*this);
  const Buffer buffer = team.collectives().checked([&] {
    detail::require_known(op, Op::max, "reduction");
    const Buffer result(team, "allreduce's data", data, count, type);
    team.transport(result.space()).require_reducible(type);
    return result;
  });
  const detail::Range range{data, buffer.bytes()};
  buffer.run("allreduce", std::string(", ") + name_of(op), stream,
             [&](detail::Transport& transport, Stream on) {
               return transport.allreduce({&range, 1}, type, op, on);
             });
}

void Team::allgather(const void* mine, void* all, std::int64_t count, DType type, Stream stream) {
  TeamState& team = *Access::state(*this);
  const auto [part, whole] = team.collectives().checked([&] {
    return std::pair(Buffer(team, "allgather's input", mine, count, type),
                     Buffer(team, "allgather's output", all, count, type, team.size()));
  });
  const std::int64_t bytes = part.bytes();
  if (void* const place = detail::advance(all, team.rank() * bytes); place != mine && bytes > 0) {
    if (whole.space() == Space::device) {
      team.device().copy(place, mine, bytes, stream);
      // The caller may reuse host memory as soon as the call returns.
      if (part.space() == Space::host) team.streams().wait_for(stream);
    } else if (part.space() == Space::device) {
      copy(place, mine, bytes, stream);
    } else {
      std::memmove(place, mine, bytes);
    }
  }
  std::vector<detail::Range> parts(team.size());
  for (int rank = 0; rank < team.size(); ++rank) {
    parts[rank] = {detail::advance(all, rank * bytes), bytes, rank, false, rank > 0};
  }
  whole.run("allgather", "", stream, [&](detail::Transport& transport, Stream on) {
    return transport.allgather(parts, on);
  });
}

void Team::reduce_scatter(void* data, const Counts& counts, DType type, Op op, Stream stream) {
  TeamState& team = *Access::state(*this);
  const Parts parts = team.collectives().checked([&] {
    detail::require_known(op, Op::max, "reduction");
    Parts result(team, "reduce_scatter's data", data, counts, type);
    team.transport(result.whole.space()).require_reducible(type);
    return result;
  });
  parts.whole.run(
      "reduce_scatter", fmt::format("{}, {}", describe_counts(counts), name_of(op)), stream,
      [&](detail::Transport& transport, Stream on) {
        return transport.reduce_scatter(parts.ranges, type, op, on);
      },
      &detail::Collectives::run);
}

void Team::allgatherv(void* data, const Counts& counts, DType type, Stream stream) {
  TeamState& team = *Access::state(*this);
  const Parts parts = team.collectives().checked(
      [&] { return Parts(team, "allgatherv's data", data, counts, type); });
  parts.whole.run("allgatherv", describe_counts(counts), stream,
                  [&](detail::Transport& transport, Stream on) {
                    return transport.allgather(parts.ranges, on);
                  });
}

void Team::alltoall(const void* sent, const Counts& send_counts, void* received,
                    const Counts& receive_counts, DType type, Stream stream) {
  TeamState& team = *Access::state(*this);
  auto [out, in] = team.collectives().checked([&] {
    std::pair both(Parts(team, "alltoall's input", sent, send_counts, type),
                   Parts(team, "alltoall's output", received, receive_counts, type));
    const auto end_of = [](const Parts& parts) {
      return detail::advance(parts.ranges[0].data, parts.whole.bytes());
    };
    require(both.first.whole.bytes() == 0 || both.second.whole.bytes() == 0 ||
                std::less_equal<const void*>()(end_of(both.first), received) ||
                std::less_equal<const void*>()(end_of(both.second), sent),
            "alltoall's input and output overlap");
    return both;
  });
  const Tracer::Span span(team.tracer(), "alltoall");
  const std::string call = fmt::format("alltoall({})", lockstep::name_of(type));
  team.collectives().enter_mid_step(call);
  require_matching(team.agreement(), send_counts, receive_counts);

  // An empty array is in neither kind of memory, so only the ranks together know which it is.
  const auto flag_of = [](const Buffer& array) {
    return array.bytes() == 0 ? 0 : 1 << static_cast<int>(array.space());
  };
  const std::int64_t spaces =
      team.agreement().allreduce(flag_of(out.whole) | flag_of(in.whole), MPI_BOR);
  require(spaces != 3,
          "alltoall's arrays must all be in host memory, or all on GPUs, on every rank");
  const Space space = spaces == 2 ? Space::device : Space::host;

  const detail::Range own = out.ranges[team.rank()];
  void* const own_place = in.ranges[team.rank()].data;
  if (space == Space::device) {
    team.device().copy(own_place, own.data, own.bytes, stream);
  } else if (own.bytes > 0) {
    std::memcpy(own_place, own.data, own.bytes);
  }
  const auto stays = [&](const detail::Range& part) {
    return part.bytes == 0 || part.rank == team.rank();
  };
  std::erase_if(out.ranges, stays);
  std::erase_if(in.ranges, stays);
  const detail::Ranges sends = out.ranges;
  const detail::Ranges receives = in.ranges;
  team.collectives().run(call, space, stream, [&](Stream on) {
    return team.transport(space).alltoall(sends, receives, on);
  });
}

double Team::mean(double value, double weight) {
  Access::state(*this)->collectives().checked([&] {
    require(std::isfinite(weight) && weight >= 0, "the weight of a mean cannot be {}", weight);
  });
  std::array sums = {weight > 0 ? value * weight : 0, weight};
  allreduce(sums.data(), std::ssize(sums));
  return sums[1] > 0 ? sums[0] / sums[1] : std::numeric_limits<double>::quiet_NaN();
}

void Team::barrier() {
  TeamState& team = *Access::state(*this);
  const Tracer::Span span(team.tracer(), "barrier");
  team.collectives().enter_mid_step("barrier()");
}

}  // namespace lockstep
