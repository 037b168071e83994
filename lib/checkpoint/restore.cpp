#include "checkpoint/restore.hpp"

#include <list>

#include "checkpoint/damage.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/matching.hpp"
#include "checkpoint/packing.hpp"

namespace lockstep::detail {
namespace {

struct Damaged {
  std::string path;
  std::string message;
};

std::vector<std::int64_t> steps_together(Agreement& agreement, const std::string& folder) {
  Packer packer;
  agreement.agree([&] {
    if (agreement.rank() == 0) packer(committed_steps(folder));
  });
  const std::string message = agreement.broadcast(packer.take(), 0);
  std::vector<std::int64_t> steps;
  Unpacker{message}(steps);
  return steps;
}

/// Names order the folder, so a run resumed from such a file could not save, or would be pruned.
void require_named_step(const Reader& reader, std::int64_t named) {
  const std::int64_t step = reader.catalog().step;
  if (step == named) return;
  fail(ErrorCode::mismatch, "\"{}\" holds step {}, not step {}. Give it back its name, {}.",
       reader.path(), step, named, checkpoint_name(step));
}

/// Calls `use` on one checkpoint after another, from the newest, until one is not damaged. Returns
/// those that it passed over.
std::vector<Damaged> with_newest_good(Agreement& agreement, const std::string& folder,
                                      const std::function<void(const Reader&)>& use) {
  std::vector<Damaged> damaged;
  for (auto steps = steps_together(agreement, folder); !steps.empty(); steps.pop_back()) {
    const std::string path = path_in(folder, checkpoint_name(steps.back()));
    try {
      const std::unique_ptr<Reader> reader = open_together(agreement, path);
      require_named_step(*reader, steps.back());
      use(*reader);
      return damaged;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::corrupt) throw;
      damaged.push_back({path, error.message()});
    }
  }
  if (damaged.empty()) return damaged;
  // They keep their names: were all set aside, the next run would start afresh without a word.
  std::string reasons;
  for (const Damaged& file : damaged) reasons += "\n  " + file.message;
  fail(ErrorCode::corrupt,
       "no checkpoint in \"{}\" is good:{}\nPut back a copy, or move them away to start afresh.",
       folder, reasons);
}

void vet_arrays(const Reader& reader, const std::vector<Transfer>& transfers) {
  for (const auto& [from, to] : transfers) {
    if (!to->vet) continue;
    std::vector<std::byte> saved(byte_count(*from));
    reader.read(*from, saved.data(), 0, element_count(from->shape));
    concerning(reader.path(), [&, &vet = to->vet] { vet(saved.data()); });
  }
}

void load_checkpoint(TeamState& team, const Reader& reader, const std::vector<TrackedArray>& arrays,
                     Inventory& inventory, std::vector<Memory>& pinned) {
  std::vector<Transfer> transfers;
  team.agreement().agree([&] {
    transfers = match_paths(reader, arrays);
    if (team.rank() == 0) vet_arrays(reader, transfers);
  });

  // A string is read beside the caller's, which must keep its length if the file proves damaged.
  std::list<std::pair<TrackedArray, std::string>> texts;
  for (Transfer& transfer : transfers) {
    if (transfer.to->text == nullptr) continue;
    const std::int64_t length = transfer.from->shape[0];
    auto& [array, text] = texts.emplace_back(*transfer.to, std::string(length, '\0'));
    array.extents = {{.count = length, .data = text.data()}};
    transfer.to = &array;
  }

  Loader loader(team, reader, std::move(transfers), &pinned);
  loader.check();
  loader.load([&] {
    for (auto& [array, text] : texts) *array.text = std::move(text);
    inventory.announce_restored();
  });
}

}  // namespace

std::unique_ptr<Reader> open_together(Agreement& agreement, const std::string& path) {
  File file;
  std::string packed;
  agreement.agree([&] {
    file = File::to_read(path);
    if (agreement.rank() == 0) packed = pack(read_catalog(file));
  });
  Catalog catalog = unpack_catalog(agreement.broadcast(packed, 0));
  agreement.agree([&] {
    if (file.size() == catalog.file_bytes) return;
    fail(ErrorCode::io,
         "\"{}\" has {} bytes here and {} on rank 0. Checkpoints need a file system that all nodes "
         "share.",
         path, file.size(), catalog.file_bytes);
  });
  return std::make_unique<Reader>(std::move(file), std::move(catalog));
}

std::vector<ArrayInfo> peek_newest(Agreement& agreement, const std::string& folder) {
  std::vector<ArrayInfo> arrays;
  with_newest_good(agreement, folder, [&](const Reader& reader) { arrays = reader.arrays(); });
  return arrays;
}

std::optional<Restored> restore_newest(TeamState& team, const std::string& folder,
                                       Inventory& inventory, bool read_only,
                                       std::vector<Memory>& pinned) {
  Agreement& agreement = team.agreement();
  const std::vector<TrackedArray> arrays = inventory.list(Inventory::Purpose::restore).arrays;
  require_distinct_paths(arrays);

  std::optional<Restored> restored;
  const auto damaged = with_newest_good(agreement, folder, [&](const Reader& reader) {
    load_checkpoint(team, reader, arrays, inventory, pinned);
    restored = {reader.catalog().step, reader.catalog().ranks};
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
