#include "checkpoint/loader.hpp"

#include <sched.h>

#include <atomic>
#include <future>
#include <set>

#include "checkpoint/conversion.hpp"
#include "checkpoint/shares.hpp"

namespace lockstep::detail {
namespace {

constexpr std::int64_t chunk_bytes = 2 * mib;

int allowed_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

/// One thread's buffers. They are pageable, since freeing pinned ones would wait for the whole GPU.
class Loader::Lane {
 public:
  Lane(TeamState& team, const Source& source) : team_(team), source_(source) {}

  void check(const Chunk& chunk) { read(chunk, fit(stored_, chunk, chunk.transfer->from->type)); }

  void store(const Chunk& chunk) {
    const DType from = chunk.transfer->from->type;
    const DType to = chunk.transfer->to->stored.type;
    const bool on_host = chunk.transfer->to->space == Space::host;
    void* const values = on_host ? chunk.extent.data : fit(converted_, chunk, to);
    if (from == to) {
      read(chunk, values);
    } else {
      read(chunk, fit(stored_, chunk, from));
      convert_floats(values, to, stored_.data(), from, chunk.extent.count);
    }
    if (!on_host) upload(chunk.extent.data, values, chunk.extent.count * size_of(to));
  }

 private:
  static void* fit(std::vector<std::byte>& buffer, const Chunk& chunk, DType type) {
    buffer.resize(std::max<std::size_t>(buffer.size(), chunk.extent.count * size_of(type)));
    return buffer.data();
  }

  void read(const Chunk& chunk, void* into) const {
    source_.read(*chunk.transfer->from, into, chunk.extent.first, chunk.extent.count);
  }

  void upload(void* to, const void* from, std::int64_t bytes) {
    if (!stream_) stream_ = team_.device().make_stream();
    team_.device().copy(to, from, bytes, stream_.get());
    team_.wait_for(stream_.get());
  }

  TeamState& team_;
  const Source& source_;
  std::vector<std::byte> stored_;
  std::vector<std::byte> converted_;
  OwnedStream stream_;
};

Loader::Loader(TeamState& team, const Source& source, std::vector<Transfer> transfers)
    : team_(team), source_(source), transfers_(std::move(transfers)) {
  std::vector<std::int64_t> bytes_to_deal(transfers_.size());
  for (std::size_t i = 0; i < transfers_.size(); ++i) {
    const auto& [from, to] = transfers_[i];
    if (to->distribution == Distribution::replicated) {
      bytes_to_deal[i] = byte_count(*from);
      continue;
    }
    for (const Extent& extent : to->extents) {
      // A rank beyond those that saved has no row of the per-rank state.
      if (extent.first < element_count(from->shape)) add_chunks(transfers_[i], extent);
    }
  }
  for (const Share& share : deal_shares(bytes_to_deal, team_.size())) {
    const auto& [from, to] = transfers_[share.array];
    const std::int64_t first = share.begin / size_of(from->type);
    const std::int64_t count = (share.end - share.begin) / size_of(from->type);
    const std::int64_t width = size_of(to->stored.type);
    void* const data = advance(to->extents.at(0).data, first * width);
    shares_[to->space].push_back({.data = data, .bytes = count * width, .rank = share.rank});
    if (share.rank == team_.rank()) add_chunks(transfers_[share.array], {first, count, data});
  }
}

void Loader::add_chunks(const Transfer& transfer, Extent extent) {
  const std::int64_t most = chunk_bytes / size_of(transfer.from->type);
  bytes_ += extent.count * size_of(transfer.from->type);
  while (extent.count > 0) {
    const std::int64_t count = std::min(extent.count, most - (extent.first % most));
    chunks_.push_back({&transfer, {extent.first, count, extent.data}});
    extent = {extent.first + count, extent.count - count,
              advance(extent.data, count * size_of(transfer.to->stored.type))};
  }
}

/// As many as this rank has cores to itself, if there is work for them.
int Loader::lane_count() const {
  if (!source_.concurrent()) return 1;
  const std::int64_t node_cores = std::thread::hardware_concurrency();
  const std::int64_t cores =
      std::min<std::int64_t>(allowed_cores(), node_cores / team_.topology().node.size());
  return static_cast<int>(std::clamp<std::int64_t>(std::min(cores, bytes_ / chunk_bytes), 1, 16));
}

void Loader::read_chunks(bool store) {
  std::atomic<std::size_t> next = 0;
  const auto serve = [&] {
    Lane lane(team_, source_);
    try {
      for (std::size_t i = next++; i < chunks_.size(); i = next++) {
        store ? lane.store(chunks_[i]) : lane.check(chunks_[i]);
      }
    } catch (...) {
      next = chunks_.size();
      throw;
    }
  };
  std::vector<std::future<void>> helpers(lane_count() - 1);
  for (std::future<void>& helper : helpers) helper = std::async(std::launch::async, serve);
  serve();
  for (std::future<void>& helper : helpers) helper.get();
}

void Loader::check() {
  const Tracer::Span span(team_.tracer(), "checkpoint verify");
  team_.monitor().agree([&] { read_chunks(false); });
}

void Loader::wait_for_streams() {
  std::set<Stream> streams;
  for (const auto& [from, to] : transfers_) {
    if (to->space == Space::device && streams.insert(to->stream).second) team_.wait_for(to->stream);
  }
}

void Loader::broadcast_shares() {
  if (team_.size() == 1) return;
  const OwnedStream stream = team_.device().make_stream();
  for (const auto& entry : shares_) {
    team_.collective("the broadcast of loaded arrays", entry.first, stream.get(), [&](Stream on) {
      return team_.transport(entry.first).broadcast(entry.second, on);
    });
  }
  team_.wait_for(stream.get());
  team_.drain();
}

void Loader::load(const std::function<void()>& loaded) {
  const Tracer::Span span(team_.tracer(), "checkpoint load");
  Monitor& monitor = team_.monitor();
  wait_for_streams();
  try {
    monitor.agree([&] { read_chunks(true); });
    broadcast_shares();
    loaded();
  } catch (...) {
    if (monitor.failed()) throw;
    const Error cause = current_error();
    // The data was good a moment ago, so this proves nothing about the file.
    const ErrorCode code = cause.code() == ErrorCode::corrupt ? ErrorCode::io : cause.code();
    const Error error(code, fmt::format("loading \"{}\" stopped halfway, so the team cannot go "
                                        "on: {}",
                                        source_.path(), cause.message()));
    monitor.give_up(error);
    throw Error(error);
  }
}

}  // namespace lockstep::detail
