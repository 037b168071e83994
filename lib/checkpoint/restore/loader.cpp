#include "checkpoint/restore/loader.hpp"

#include <sched.h>

#include <array>
#include <atomic>
#include <cfenv>
#include <set>

#include "base/thread.hpp"
#include "checkpoint/format/finite.hpp"
#include "checkpoint/format/partition.hpp"
#include "checkpoint/restore/conversion.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

constexpr std::int64_t chunk_bytes = mib;
/// A chunk is checked in pieces of this size, which stay in the second-level cache while they are
/// read, hashed and searched for NaN.
constexpr std::int64_t check_piece_bytes = 256 * kib;

/// Cuts `extent` wherever its index is a multiple of `most`, and visits the pieces in order.
void for_each_piece(const Extent& extent, std::int64_t most, const auto& visit) {
  const std::int64_t end = extent.first + extent.count;
  for (std::int64_t first = extent.first; first < end;) {
    const std::int64_t count = std::min(end - first, most - (first % most));
    visit(Extent{.first = first, .count = count});
    first += count;
  }
}

int allowed_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

/// One reading thread. Chunks for the GPU pass through two buffers in turn, so that one is read
/// while the other is uploaded.
class Loader::ChunkReader {
 public:
  static constexpr std::int64_t upload_bytes = 2 * chunk_bytes;

  /// `pinned` has `upload_bytes`, or is null.
  ChunkReader(TeamState& team, const Source& source, std::byte* pinned)
      : team_(team), source_(source), buffers_(pinned) {}

  void check(Chunk& chunk) {
    const DType type = chunk.item->from->type;
    for_each_piece(chunk.extent, check_piece_bytes / size_of(type), [&](Extent piece) {
      const void* const values = read_as_stored({chunk.item, piece});
      chunk.finite = chunk.finite && all_finite(values, piece.count * size_of(type), type);
    });
  }

  void store(const Chunk& chunk) {
    if (chunk.exchanged) return;
    const TrackedArray& to = *chunk.item->to;
    if (to.space == Space::host && to.subarray) return copy_in(chunk, read_as_stored(chunk));
    if (to.space == Space::host) return read(chunk, chunk.extent.data);
    if (!stream_) prepare_uploads();
    turn_ = 1 - turn_;
    Event& uploaded = *uploaded_[turn_];
    std::byte* const buffer = buffers_ + (turn_ * chunk_bytes);
    team_.monitor().wait([&] { return uploaded.done(); }, "the GPU");
    read(chunk, buffer);
    copy_in(chunk, buffer);
    uploaded.record(stream_.get());
  }

  void finish() {
    if (stream_) team_.streams().wait_for(stream_.get());
  }

 private:
  void prepare_uploads() {
    stream_ = team_.device().make_stream();
    for (std::unique_ptr<Event>& event : uploaded_) {
      event = team_.device().make_event(false);
      event->record(stream_.get());
    }
    if (buffers_ != nullptr) return;
    pageable_.resize(upload_bytes);
    buffers_ = pageable_.data();
  }

  /// Copies a chunk from host memory to its destination.
  void copy_in(const Chunk& chunk, void* from) {
    const TrackedArray& to = *chunk.item->to;
    const auto& [first, count, data] = chunk.extent;
    if (to.subarray) return to.subarray->scatter(from, {first, first + count}, stream_.get());
    team_.device().copy(data, from, count * size_of(to.stored.type), stream_.get());
  }

  void* read_as_stored(const Chunk& chunk) {
    stored_.resize(chunk_bytes);
    source_.read(*chunk.item->from, stored_.data(), chunk.extent.first, chunk.extent.count);
    return stored_.data();
  }

  void read(const Chunk& chunk, void* into) {
    const ArrayInfo& from = *chunk.item->from;
    const DType type = chunk.item->to->stored.type;
    if (from.type == type) {
      source_.read(from, into, chunk.extent.first, chunk.extent.count);
    } else {
      convert_floats(into, type, read_as_stored(chunk), from.type, chunk.extent.count);
    }
  }

  TeamState& team_;
  const Source& source_;
  std::vector<std::byte> stored_;
  std::vector<std::byte> pageable_;
  std::byte* buffers_;
  OwnedStream stream_;
  std::array<std::unique_ptr<Event>, 2> uploaded_;
  int turn_ = 0;
};

Loader::Loader(TeamState& team, const Source& source, std::vector<ReadItem> items,
               RestoreMemory* memory)
    : team_(team), source_(source), items_(std::move(items)), memory_(memory) {
  std::vector<std::int64_t> bytes_to_partition(items_.size());
  for (std::size_t i = 0; i < items_.size(); ++i) {
    const auto& [from, to] = items_[i];
    if (to->distribution == Distribution::replicated) {
      bytes_to_partition[i] = byte_count(*from);
      continue;
    }
    if (to->subarray) add_decomposed(items_[i]);
    for (const Extent& extent : to->extents) {
      // A rank beyond those that saved has no row of the per-rank state.
      if (extent.first < element_count(from->shape)) add_chunks(items_[i], extent);
    }
  }
  for (const RankBlocks& range : partition_blocks(bytes_to_partition, team_.size())) {
    const auto& [from, to] = items_[range.array];
    const std::int64_t first = range.begin / size_of(from->type);
    const std::int64_t count = (range.end - range.begin) / size_of(from->type);
    const std::int64_t width = size_of(to->stored.type);
    void* const data = advance(to->extents.at(0).data, first * width);
    broadcasts_[to->space].push_back({.data = data, .bytes = count * width, .rank = range.rank});
    if (range.rank == team_.rank()) add_chunks(items_[range.array], {first, count, data});
  }
}

void Loader::add_chunks(const ReadItem& item, Extent extent) {
  const std::int64_t file_width = size_of(item.from->type);
  const std::int64_t width = size_of(item.to->stored.type);
  bytes_ += extent.count * file_width;
  for_each_piece(extent, chunk_bytes / std::max(file_width, width), [&](Extent piece) {
    if (extent.data != nullptr)
      piece.data = advance(extent.data, (piece.first - extent.first) * width);
    chunks_.push_back({&item, piece});
  });
}

void Loader::add_decomposed(const ReadItem& item) {
  const Decomposition& decomposition = item.to->subarray->decomposition();
  const ElementRange direct = decomposition.direct(team_.rank());
  const ElementRange exchanged = decomposition.exchanged(team_.rank());
  add_chunks(item, {.first = direct.begin, .count = direct.size()});
  const std::size_t first_exchanged = chunks_.size();
  add_chunks(item, {.first = exchanged.begin, .count = exchanged.size()});
  for (Chunk& chunk : std::span(chunks_).subspan(first_exchanged)) chunk.exchanged = true;
}

/// One thread for each core that this rank has to itself, or fewer if there is little to read.
int Loader::thread_count() const {
  if (!source_.concurrent()) return 1;
  const std::int64_t node_cores = std::thread::hardware_concurrency();
  const std::int64_t cores =
      std::min<std::int64_t>(allowed_cores(), node_cores / team_.topology().node.size());
  return static_cast<int>(
      std::clamp<std::int64_t>(std::min(cores, bytes_ / (4 * chunk_bytes)), 1, 16));
}

void Loader::run_threads(Pass pass, const std::function<void(int)>& work) const {
  std::vector<std::exception_ptr> errors(thread_count());
  const auto guarded = [&](int number) {
    try {
      work(number);
    } catch (...) {
      errors[number] = std::current_exception();
    }
  };
  std::vector<std::thread> helpers;
  for (int number = 1; number < std::ssize(errors); ++number) {
    try {
      helpers.push_back(start_thread("reading a checkpoint", [&, number] { guarded(number); }));
    } catch (const Error&) {
      // Once arrays are being overwritten, fewer threads are better than a failed team.
      if (pass == Pass::check) errors[number] = std::current_exception();
    }
  }
  // Conversions must round on this thread as they do on the helpers, and must not trap.
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  guarded(0);
  std::fesetenv(&callers);
  for (std::thread& helper : helpers) helper.join();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

void Loader::read_chunks(Pass pass) {
  std::atomic<std::size_t> next = 0;
  run_threads(pass, [&](int number) {
    const bool pinned = memory_ != nullptr && number < std::ssize(memory_->uploads);
    ChunkReader reader(team_, source_, pinned ? memory_->uploads[number].get() : nullptr);
    try {
      for (std::size_t i = next++; i < chunks_.size(); i = next++) {
        pass == Pass::store ? reader.store(chunks_[i]) : reader.check(chunks_[i]);
      }
      reader.finish();
    } catch (...) {
      next = chunks_.size();
      throw;
    }
  });
}

void Loader::pin_buffers() {
  if (memory_ == nullptr || team_.device().space() == Space::host) return;
  while (std::ssize(memory_->uploads) < thread_count()) {
    memory_->uploads.push_back(
        team_.device().allocate_pinned(ChunkReader::upload_bytes, "checkpoint uploads"));
  }
}

NonFinite Loader::check() {
  const Tracer::Span span(team_.tracer(), "checkpoint verify");
  if (std::ranges::any_of(items_, [](const ReadItem& item) { return needs_exchange(*item.to); })) {
    memory_->redistribution.prepare();
  }
  team_.agreement().agree([&] {
    pin_buffers();
    read_chunks(Pass::check);
  });
  std::vector<std::int64_t> flags(items_.size());
  for (const Chunk& chunk : chunks_) {
    if (!chunk.finite) flags[chunk.item - items_.data()] = 1;
  }
  Monitor& monitor = team_.monitor();
  flags = monitor.wait(monitor.comm().allreduce(flags, MPI_MAX)).values<std::int64_t>();
  NonFinite arrays;
  for (std::size_t i = 0; i < flags.size(); ++i) {
    if (flags[i] != 0) arrays.insert(items_[i].from->path);
  }
  return arrays;
}

void Loader::wait_for_streams() {
  std::set<Stream> streams;
  for (const auto& [from, to] : items_) {
    if (to->space == Space::device && streams.insert(to->stream).second)
      team_.streams().wait_for(to->stream);
  }
}

void Loader::load_exchanged() {
  for (const ReadItem& item : items_) {
    if (!needs_exchange(*item.to)) continue;
    const auto read = [&](ElementRange window, void* into) {
      source_.read(*item.from, into, window.begin, window.size());
    };
    memory_->redistribution.from_file(*item.to->subarray, item.to->space, item.to->stream, read);
  }
}

void Loader::broadcast_ranges() {
  if (team_.size() == 1) return;
  const OwnedStream stream = team_.device().make_stream();
  for (const auto& entry : broadcasts_) {
    team_.collectives().run(
        "the broadcast of loaded arrays", entry.first, stream.get(),
        [&](Stream on) { return team_.transport(entry.first).broadcast(entry.second, on); });
  }
  team_.streams().wait_for(stream.get());
  team_.streams().drain();
}

void Loader::load(const std::function<void()>& loaded) {
  const Tracer::Span span(team_.tracer(), "checkpoint load");
  Monitor& monitor = team_.monitor();
  wait_for_streams();
  try {
    team_.agreement().agree([&] { read_chunks(Pass::store); });
    load_exchanged();
    broadcast_ranges();
    loaded();
  } catch (...) {
    if (monitor.failed()) throw;
    const Error cause = current_error();
    // `check` has just verified this data, so a bad checksum now means a failed read, not damage.
    const ErrorCode code = cause.code() == ErrorCode::corrupt ? ErrorCode::io : cause.code();
    const Error error(code, fmt::format("loading \"{}\" stopped halfway, so the team cannot go "
                                        "on: {}",
                                        source_.path(), cause.message()));
    monitor.give_up(error);
    throw Error(error);
  }
}

}  // namespace lockstep::detail::inline checkpoint
