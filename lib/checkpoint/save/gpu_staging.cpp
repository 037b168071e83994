#include "checkpoint/save/gpu_staging.hpp"

#include "device/launcher.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

constexpr std::int64_t drain_bytes = 16 * mib;
/// The program may yet need more of the GPU than it has so far, so most of what is free stays so.
constexpr std::int64_t share_of_free_memory = 4;

/// Each copy starts on a whole vector.
std::int64_t room_for(const WriteItem& item) { return round_up(item.bytes, 16); }

}  // namespace

void GpuStaging::snapshot(std::vector<WriteItem> taken, const Staging::Write& write) {
  std::vector<std::shared_ptr<Event>> copies;
  std::byte* to = memory_.data();
  for (auto first = taken.begin(); first != taken.end();) {
    const auto end = std::find_if(first, taken.end(), [&](const WriteItem& item) {
      return item.stream != first->stream || item.late != first->late;
    });
    copies.push_back(copy({first, end}, to));
    first = end;
  }
  for (auto first = taken.begin(); first != taken.end();) {
    const auto end = std::find_if(first, taken.end(), [&](const WriteItem& item) {
      return item.data + item.bytes - first->data > drain_bytes;
    });
    write({.copies = copies,
           .fetch = [this, batch = std::vector(first, end)] { return drain(batch); }});
    first = end;
  }
}

void GpuStaging::reserve(std::int64_t wanted) {
  const std::int64_t bytes = std::min({wanted, cap_, device_.free_bytes() / share_of_free_memory});
  try {
    memory_ = {device_, bytes, "checkpoint staging"};
  } catch (const Error& error) {
    // Something else on this GPU was quicker. The host takes the snapshot.
    if (error.code() != ErrorCode::out_of_memory) throw;
  }
}

std::vector<WriteItem> GpuStaging::take_fitting(std::vector<WriteItem>& items) {
  std::int64_t wanted = 0;
  for (const WriteItem& item : items) wanted += item.space == Space::device ? room_for(item) : 0;
  if (wanted > 0 && memory_.size() == 0) reserve(wanted);

  std::vector<WriteItem> taken;
  std::int64_t room = memory_.size();
  for (WriteItem& item : items) {
    while (item.space == Space::device && item.bytes > 0) {
      const std::int64_t most = std::min(room, drain_bytes);
      const std::int64_t bytes = room_for(item) <= most ? item.bytes : whole_blocks_of(most);
      if (bytes == 0) break;
      taken.push_back(item.take_front(std::min(bytes, item.bytes)));
      room -= room_for(taken.back());
    }
  }
  std::erase_if(items, [](const WriteItem& item) { return item.bytes == 0; });
  return taken;
}

std::shared_ptr<Event> GpuStaging::copy(std::span<WriteItem> items, std::byte*& to) {
  LateReader* const late = items.front().late;
  const Stream stream = late != nullptr ? late->begin() : items.front().stream;
  std::vector<ArrayCopy> copies;
  for (WriteItem& item : items) {
    if (item.scattered != nullptr) {
      item.gather(to, stream);
    } else {
      copies.push_back({to, std::exchange(item.data, to), item.bytes});
    }
    to += room_for(item);
  }
  device_.kernels().copy(copies, stream);
  if (late != nullptr) late->end();
  std::shared_ptr<Event> done = device_.make_event(false);
  done->record(stream);
  return done;
}

StagedBatch GpuStaging::drain(const std::vector<WriteItem>& items) {
  if (!stream_) stream_ = device_.make_stream();
  if (!pinned_)
    pinned_ = device_.allocate_pinned(std::min(drain_bytes, memory_.size()), "checkpoint staging");
  const std::byte* const first = items.front().data;
  device_.copy(pinned_.get(), first, items.back().data + items.back().bytes - first, stream_.get());
  StagedBatch batch{.items = items, .copies = {device_.make_event(false)}};
  batch.copies.front()->record(stream_.get());
  for (WriteItem& item : batch.items) item.data = pinned_.get() + (item.data - first);
  return batch;
}

}  // namespace lockstep::detail::inline checkpoint
