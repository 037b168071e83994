#include "checkpoint/registry.hpp"

#include <algorithm>
#include <array>

#include "base/hash.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

/// What all ranks must agree on. That includes where a replicated array lives, for its broadcast.
std::string describe_tracked(const TrackedArray& array) {
  const bool replicated = array.distribution == Distribution::replicated;
  return fmt::format("{} {}{}{}", array.stored.path,
                     describe(array.stored.type, array.stored.shape),
                     array.distribution == Distribution::sharded ? " in shards" : "",
                     replicated && array.space == Space::device ? " in GPU memory" : "");
}

/// A hash of the same facts. Every save takes it of every array, so it formats nothing.
std::uint64_t hash_tracked(const TrackedArray& array) {
  const bool replicated = array.distribution == Distribution::replicated;
  const std::array facts = {static_cast<int>(array.stored.type),
                            static_cast<int>(array.distribution),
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
  agreement.require_same(fmt::format("tracked array {}", index),
                         index < std::ssize(arrays) ? describe_tracked(arrays[index]) : "nothing",
                         "Every rank must track the same things in the same order.");
  fail(ErrorCode::internal, "ranks track different arrays that read alike");
}

}  // namespace

void Registry::add(const std::string& prefix, std::shared_ptr<Saveable> item) {
  if (!prefix.empty()) check_name(prefix);
  require(std::ranges::find(items_, item, &Item::state) == items_.end(),
          "this replica, optimizer or sampler is tracked already");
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

void Registry::add_own(TrackedArray array) {
  require(own_paths_.insert(array.stored.path).second, "\"{}\" is tracked already, as {}",
          array.name, array.stored.path);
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
          .late = array.late};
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

Registry::Listing Registry::list(Purpose purpose) {
  Listing listing;
  team_.agreement().agree([&] { listing.arrays = collect(purpose); });
  listing.signature = require_same_arrays(team_.agreement(), listing.arrays);
  if (purpose == Purpose::save) {
    for (const Item& item : items_) item.state->check_before_save();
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
