#include "checkpoint/registry.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/hash.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

/// What all ranks must agree on. That includes where a replicated array lives, for its broadcast.
std::string describe_tracked(const TrackedArray& array) {
  const bool replicated = array.distribution == Distribution::replicated;
  return fmt::format("{} {}{}{}{}", array.stored.path,
                     describe(array.stored.type, array.stored.shape),
                     array.ragged     ? " as rows"
                     : array.subarray ? " in blocks"
                                      : "",
                     array.distribution == Distribution::sharded ? " in shards" : "",
                     replicated && array.space == Space::device ? " in GPU memory" : "");
}

/// A hash of the same facts. Every save takes it of every array, so it formats nothing.
std::uint64_t hash_tracked(const TrackedArray& array) {
  const bool replicated = array.distribution == Distribution::replicated;
  const std::array facts = {static_cast<int>(array.stored.type),
                            static_cast<int>(array.distribution), array.ragged ? 1 : 0,
                            replicated ? static_cast<int>(array.space) : 0};
  const std::uint64_t of_shape =
      hash_text(bytes_of<std::int64_t>(array.stored.shape), hash_text(bytes_of<int>(facts)));
  return hash_text(array.stored.path, of_shape);
}

/// Throws on all ranks if their lists differ, and otherwise returns a hash of the list.
std::uint64_t require_same_arrays(Agreement& agreement, const std::vector<TrackedArray>& arrays) {
  std::vector<std::uint64_t> hashes;
  hashes.reserve(arrays.size());
  for (const TrackedArray& array : arrays) hashes.push_back(hash_tracked(array));
  const std::array signature = {hash_bytes(hashes.data(), std::ssize(hashes) * 8)};
  if (agreement.first_difference(signature) < 0) return signature[0];

  hashes.resize(agreement.allreduce(std::ssize(hashes), MPI_MAX));
  const std::int64_t index = agreement.first_difference(hashes);
  agreement.require_same(
      fmt::format("tracked array {}", index),
      index < std::ssize(arrays) ? describe_tracked(arrays[index]) : "nothing",
      "Every rank must track the same things in the same order. For arrays whose "
      "size differs by rank, use track_distributed or track_rows.");
  fail(ErrorCode::internal, "ranks track different arrays that read alike");
}

}  // namespace

void Registry::add(const std::string& prefix, std::shared_ptr<Saveable> item) {
  if (!prefix.empty()) check_name(prefix);
  require(std::ranges::find(items_, item, &Item::state) == items_.end(),
          "this object is tracked already");
  items_.push_back({encode_name(prefix), std::move(item)});
}

void Registry::add_array(const std::string& name, void* data, DType type, const Shape& shape,
                         Distribution distribution, Stream stream) {
  check_name(name);
  const std::int64_t count = element_count(shape);
  require(count * size_of(type) == 0 || data != nullptr, "the array \"{}\" is a null pointer",
          name);
  add_own(locate({.group = distribution == Distribution::per_rank ? "rank_state" : "arrays",
                  .name = name,
                  .type = type,
                  .shape = shape,
                  .distribution = distribution,
                  .extents = {{.count = count, .data = data}}},
                 "", stream));
}

void Registry::add_text(const std::string& name, std::string& text) {
  check_name(name);
  TrackedArray array = locate({.group = "text", .name = name, .type = u8, .shape = {0}}, "", {});
  array.text = &text;
  add_own(std::move(array));
}

void Registry::add_distributed(const std::string& name, void* data, DType type, const Shape& shape,
                               const Subdomain& subdomain, Stream stream) {
  Agreement& agreement = team_.agreement();
  const std::string what = fmt::format("the distributed array \"{}\"", name);
  TrackedArray array;
  IndexBox box;
  agreement.agree([&] {
    check_name(name);
    size_of(type);
    box = box_of(subdomain, shape, what);
    array = locate({.group = "arrays",
                    .name = name,
                    .type = type,
                    .shape = subdomain.global,
                    .distribution = Distribution::decomposed},
                   "", stream);
    require_untracked(array);
    if (volume(box) == 0) return;
    require(data != nullptr, "{} is a null pointer", what);
    array.space = team_.device().space_of(data, what);
  });
  agreement.require_same("a distributed array", describe_tracked(array),
                         "Every rank must give the same name, type and global shape.");
  array.subarray = std::make_shared<Subarray>(
      agree_on_tiling(agreement, subdomain.global, box, size_of(type), what), team_.rank(),
      interior_of(data, subdomain, shape), device_for(array.space));
  add_own(std::move(array));
}

void Registry::add_ragged(const std::string& name, DType type, const Shape& row, Resizable storage,
                          Dealing dealing, Stream stream) {
  check_name(name);
  size_of(type);
  Shape shape = row;
  shape.insert(shape.begin(), 0);
  element_count(shape);
  require(element_count(row) > 0, "the rows of \"{}\" have no elements", name);
  TrackedArray array = locate({.group = group_of(dealing),
                               .name = name,
                               .type = type,
                               .shape = shape,
                               .distribution = Distribution::decomposed},
                              "", stream);
  array.ragged =
      std::make_shared<RaggedArray>(RaggedArray{std::move(storage), element_count(row), dealing});
  add_own(std::move(array));
}

void Registry::remove(const std::string& name) {
  for (const TrackedArray& array : own_) {
    if (array.name == name) own_paths_.erase(array.stored.path);
  }
  const auto removed = std::erase_if(own_, [&](const auto& array) { return array.name == name; });
  require(removed > 0, "no array or string is tracked as \"{}\"", name);
}

void Registry::remove(const Saveable& item) {
  std::erase_if(items_, [&](const Item& tracked) { return tracked.state.get() == &item; });
}

Device& Registry::device_for(Space space) const {
  return space == team_.device().space() ? team_.device() : *host_;
}

void Registry::require_untracked(const TrackedArray& array) const {
  require(!own_paths_.contains(array.stored.path),
          "\"{}\" is tracked already, as {}. If it has moved, untrack it first.", array.name,
          array.stored.path);
}

void Registry::add_own(TrackedArray array) {
  require_untracked(array);
  own_paths_.insert(array.stored.path);
  array.from_caller = true;
  own_.push_back(std::move(array));
}

TrackedArray Registry::locate(SavedArray array, const std::string& prefix, Stream stream) const {
  std::string path = "/" + array.group;
  const std::string name = encode_name(array.name);
  for (const std::string_view part : std::array<std::string_view, 3>{prefix, name, array.slot}) {
    if (!part.empty()) path.append("/").append(part);
  }
  std::erase_if(array.extents, [](const Extent& extent) { return extent.count == 0; });
  if (array.distribution == Distribution::per_rank) {
    for (Extent& extent : array.extents) extent.first += team_.rank() * extent.count;
    array.shape.insert(array.shape.begin(), team_.size());
    try {
      element_count(array.shape);
    } catch (const Error& error) {
      fail(error.code(), "{} is saved with the ranks as one more dimension: {}", path,
           error.message());
    }
  }
  const Space space =
      array.extents.empty() ? Space::host : team_.device().space_of(array.extents[0].data, path);
  std::shared_ptr<const Subarray> subarray;
  if (!array.rows.counts.empty()) {
    subarray = std::make_shared<Subarray>(
        cut_into_rows(array.shape, array.rows.counts, size_of(array.type)), team_.rank(),
        BoxMemory{.data = array.rows.data, .strides = strides_of(array.shape)}, device_for(space));
  }
  return {.stored = {std::move(path), array.type, std::move(array.shape)},
          .distribution = array.distribution,
          .extents = std::move(array.extents),
          .space = space,
          .stream = stream,
          .group = std::move(array.group),
          .prefix = prefix,
          .name = std::move(array.name),
          .has_slot = !array.slot.empty(),
          .optional = array.optional,
          .vet = std::move(array.vet),
          .late = array.late,
          .if_missing = std::move(array.if_missing),
          .subarray = std::move(subarray)};
}

std::vector<TrackedArray> Registry::collect(Purpose purpose) {
  std::vector<TrackedArray> arrays;
  for (Item& item : items_) {
    std::vector<SavedArray> saved = item.state->arrays();
    arrays.reserve(arrays.size() + saved.size() + own_.size());
    for (SavedArray& array : saved) {
      item.is_model |= array.group == "parameters" || array.group == "buffers";
      arrays.push_back(locate(std::move(array), item.prefix, item.state->stream()));
    }
  }
  for (const TrackedArray& own : own_) {
    TrackedArray& array = arrays.emplace_back(own);
    if (array.text != nullptr && purpose == Purpose::save && !array.text->empty()) {
      array.stored.shape = {std::ssize(*array.text)};
      array.extents = {{.count = std::ssize(*array.text), .data = array.text->data()}};
    }
  }
  return arrays;
}

void Registry::measure_ragged(Listing& listing) {
  std::vector<TrackedArray*> ragged;
  for (TrackedArray& array : listing.arrays) {
    if (array.ragged) ragged.push_back(&array);
  }
  if (ragged.empty()) return;
  std::vector<std::int64_t> own_rows(ragged.size());
  std::vector<void*> memory(ragged.size());
  team_.agreement().agree([&] {
    for (std::size_t i = 0; i < ragged.size(); ++i) {
      own_rows[i] = rows_held(*ragged[i]->ragged, ragged[i]->stored.path);
      if (own_rows[i] == 0) continue;
      memory[i] = ragged[i]->ragged->storage.reserve(0);
      ragged[i]->space = team_.device().space_of(memory[i], ragged[i]->stored.path);
    }
  });
  const auto all_rows = team_.agreement().allgather_values<std::int64_t>(own_rows);

  std::vector<TrackedArray> count_arrays(ragged.size());
  for (std::size_t i = 0; i < ragged.size(); ++i) {
    TrackedArray& array = *ragged[i];
    std::vector<std::int64_t>& counts = listing.row_counts.emplace_back(team_.size());
    for (int rank = 0; rank < team_.size(); ++rank)
      counts[rank] = all_rows[(rank * ragged.size()) + i];
    Shape& shape = array.stored.shape;
    shape[0] = std::reduce(counts.begin(), counts.end());
    array.subarray = std::make_shared<Subarray>(
        cut_into_rows(shape, counts, size_of(array.stored.type)), team_.rank(),
        BoxMemory{.data = memory[i], .strides = strides_of(shape)}, device_for(array.space));
    count_arrays[i].stored = {
        row_counts_path(array.name, array.ragged->dealing), i64, {team_.size()}};
    count_arrays[i].extents = {{.count = team_.size(), .data = counts.data()}};
    listing.signature = hash_bytes(shape.data(), sizeof shape[0], listing.signature);
  }
  std::ranges::move(count_arrays, std::back_inserter(listing.arrays));
}

Registry::Listing Registry::list(Purpose purpose) {
  Listing listing;
  team_.agreement().agree([&] { listing.arrays = collect(purpose); });
  listing.signature = require_same_arrays(team_.agreement(), listing.arrays);
  if (purpose == Purpose::save) {
    for (const Item& item : items_) item.state->check_before_save();
    measure_ragged(listing);
  } else {
    for (const Item& item : items_) item.state->check_before_restore();
  }
  return listing;
}

// An optimizer derives its state from its replica's, whichever of the two was tracked first.
void Registry::notify_restored() {
  for (const bool models : {true, false}) {
    for (const Item& item : items_) {
      if (item.is_model == models) item.state->restored();
    }
  }
}

void require_distinct_paths(const std::vector<TrackedArray>& arrays) {
  std::unordered_set<std::string_view> paths;
  for (const TrackedArray& array : arrays) {
    require(paths.insert(array.stored.path).second,
            "two tracked arrays would be saved as {}. Keep them apart with track_under.",
            array.stored.path);
  }
  for (const TrackedArray& array : arrays) {
    std::string_view group = array.stored.path;
    while (!(group = group.substr(0, group.rfind('/'))).empty()) {
      require(!paths.contains(group),
              "{} would be both an array and the group of {}. Give track_under another prefix.",
              group, array.stored.path);
    }
  }
}

}  // namespace lockstep::detail::inline checkpoint
