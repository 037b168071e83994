#include "checkpoint/restore/restore.hpp"

#include <list>

#include "checkpoint/folder.hpp"
#include "checkpoint/format/damage.hpp"
#include "checkpoint/format/packing.hpp"
#include "checkpoint/restore/matching.hpp"

namespace lockstep::detail {
namespace {

struct Damaged {
  std::string path;
  std::string message;
};

std::vector<std::int64_t> broadcast_steps(Agreement& agreement, const std::string& folder) {
  Packer packer;
  agreement.agree([&] {
    if (agreement.rank() == 0) packer(committed_steps(folder));
  });
  const std::string message = agreement.broadcast(packer.take(), 0);
  std::vector<std::int64_t> steps;
  Unpacker{message}(steps);
  return steps;
}

/// The folder is ordered by name, so a run resumed from a renamed file could not save again.
void require_named_step(const Reader& reader, std::int64_t named) {
  const std::int64_t step = reader.metadata().step;
  if (step == named) return;
  fail(ErrorCode::mismatch, "\"{}\" holds step {}, not step {}. Give it back its name, {}.",
       reader.path(), step, named, checkpoint_name(step));
}

/// Calls `use` on one checkpoint after another, from the newest, until one is not damaged. Returns
/// those that it passed over.
std::vector<Damaged> with_newest_good(Agreement& agreement, const std::string& folder,
                                      const std::function<void(const Reader&)>& use) {
  std::vector<Damaged> damaged;
  for (auto steps = broadcast_steps(agreement, folder); !steps.empty(); steps.pop_back()) {
    const std::string path = path_in(folder, checkpoint_name(steps.back()));
    try {
      const std::unique_ptr<Reader> reader = open_on_all_ranks(agreement, path);
      require_named_step(*reader, steps.back());
      use(*reader);
      return damaged;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::corrupt) throw;
      damaged.push_back({path, error.message()});
    }
  }
  if (damaged.empty()) return damaged;
  // The files keep their names. If all were set aside, the next run would silently start afresh.
  std::string reasons;
  for (const Damaged& file : damaged) reasons += "\n  " + file.message;
  fail(ErrorCode::corrupt,
       "no checkpoint in \"{}\" is good:{}\nPut back a copy, or move them away to start afresh.",
       folder, reasons);
}

void validate_arrays(const Reader& reader, const std::vector<ReadItem>& items) {
  for (const auto& [from, to] : items) {
    if (!to->vet) continue;
    std::vector<std::byte> saved(byte_count(*from));
    reader.read(*from, saved.data(), 0, element_count(from->shape));
    naming_file(reader.path(), [&, &vet = to->vet] { vet(saved.data()); });
  }
}

void load_checkpoint(TeamState& team, const Reader& reader, const std::vector<TrackedArray>& arrays,
                     Registry& registry, std::vector<Memory>& pinned) {
  std::vector<ReadItem> items;
  team.agreement().agree([&] {
    items = match_paths(reader, arrays);
    if (team.rank() == 0) validate_arrays(reader, items);
  });

  // A string is read into a copy, so that the caller's is unchanged if the file proves damaged.
  std::list<std::pair<TrackedArray, std::string>> texts;
  for (ReadItem& item : items) {
    if (item.to->text == nullptr) continue;
    const std::int64_t length = item.from->shape[0];
    auto& [array, text] = texts.emplace_back(*item.to, std::string(length, '\0'));
    array.extents = {{.count = length, .data = text.data()}};
    item.to = &array;
  }

  Loader loader(team, reader, std::move(items), &pinned);
  loader.check();
  loader.load([&] {
    for (auto& [array, text] : texts) *array.text = std::move(text);
    registry.notify_restored();
  });
}

}  // namespace

std::unique_ptr<Reader> open_on_all_ranks(Agreement& agreement, const std::string& path) {
  File file;
  std::string packed;
  agreement.agree([&] {
    file = File::to_read(path);
    if (agreement.rank() == 0) packed = pack(read_metadata(file));
  });
  Metadata metadata = unpack_metadata(agreement.broadcast(packed, 0));
  agreement.agree([&] {
    if (file.size() == metadata.file_bytes) return;
    fail(ErrorCode::io,
         "\"{}\" has {} bytes here and {} on rank 0. Checkpoints need a file system that all nodes "
         "share.",
         path, file.size(), metadata.file_bytes);
  });
  return std::make_unique<Reader>(std::move(file), std::move(metadata));
}

std::vector<ArrayInfo> peek_newest(Agreement& agreement, const std::string& folder) {
  std::vector<ArrayInfo> arrays;
  with_newest_good(agreement, folder, [&](const Reader& reader) { arrays = reader.arrays(); });
  return arrays;
}

std::optional<Restored> restore_newest(TeamState& team, const std::string& folder,
                                       Registry& registry, bool read_only,
                                       std::vector<Memory>& pinned) {
  Agreement& agreement = team.agreement();
  const std::vector<TrackedArray> arrays = registry.list(Registry::Purpose::restore).arrays;
  require_distinct_paths(arrays);

  std::optional<Restored> restored;
  const auto damaged = with_newest_good(agreement, folder, [&](const Reader& reader) {
    load_checkpoint(team, reader, arrays, registry, pinned);
    restored = {reader.metadata().step, reader.metadata().ranks};
  });
  agreement.agree([&] {
    if (team.rank() != 0) return;
    for (const Damaged& file : damaged) {
      warn(fmt::format("{}. Step {} was restored instead{}.", file.message, restored->step,
                       read_only ? "" : ", and that file is now \"" + set_aside(file.path) + "\""));
    }
  });
  return restored;
}

}  // namespace lockstep::detail
