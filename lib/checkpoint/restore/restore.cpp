#include "checkpoint/restore/restore.hpp"

#include <list>

#include "checkpoint/folder.hpp"
#include "checkpoint/format/damage.hpp"
#include "checkpoint/format/packing.hpp"
#include "checkpoint/restore/match_paths.hpp"
#include "checkpoint/restore/ragged_targets.hpp"
#include "checkpoint/rewind.hpp"
#include "checkpoint/shared_folder.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

struct Damaged {
  std::int64_t step;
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

/// Calls `use` on one checkpoint after another, from the newest, until one is not damaged. Leaves
/// those that it passed over in `damaged`, even if `use` throws.
void with_newest_good(Agreement& agreement, const std::string& folder,
                      std::vector<Damaged>& damaged,
                      const std::function<void(const Reader&)>& use) {
  bool found = false;
  retry_while_pruned(folder, [&] {
    damaged.clear();
    for (auto steps = broadcast_steps(agreement, folder); !steps.empty(); steps.pop_back()) {
      const std::string path = path_in(folder, checkpoint_name(steps.back()));
      try {
        return found = read_unless_pruned(agreement, path, [&] {
                 const std::unique_ptr<Reader> reader = open_on_all_ranks(agreement, path);
                 require_named_step(path, reader->metadata().step, steps.back());
                 use(*reader);
               });
      } catch (const Error& error) {
        if (error.code() != ErrorCode::corrupt) throw;
        damaged.push_back({steps.back(), error.message()});
      }
    }
    return true;
  });
  if (found || damaged.empty()) return;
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

NonFinite load_checkpoint(TeamState& team, const Reader& reader,
                          const std::vector<TrackedArray>& arrays, Registry& registry,
                          RestoreMemory& memory) {
  std::vector<ReadItem> items;
  std::optional<RaggedTargets> ragged;
  team.agreement().agree([&] {
    items = match_paths(reader, arrays);
    if (team.rank() == 0) validate_arrays(reader, items);
    ragged.emplace(team, reader, items);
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

  Loader loader(team, reader, std::move(items), &memory);
  NonFinite non_finite = loader.check();
  ragged->resize();
  loader.load([&] {
    for (auto& [array, text] : texts) *array.text = std::move(text);
    for (const TrackedArray& array : arrays) {
      if (array.if_missing && reader.find(array.stored.path) == nullptr) array.if_missing();
    }
    registry.notify_restored();
  });
  if (team.rank() == 0) ragged->warn_of_other_ranks();
  return non_finite;
}

/// The newest checkpoint is restored even so, because some programs hold such values on purpose.
void warn_of_non_finite(const std::string& folder, std::int64_t step, const NonFinite& arrays) {
  constexpr int most_examined = 64;
  const std::set<std::int64_t> good = FiniteHistory(folder, most_examined).last_good(arrays);
  if (good.empty() && !includes_trained_state(arrays)) return;
  warn(
      fmt::format("step {} was restored from \"{}\" with values that are not finite (NaN or "
                  "infinity), in {}.{}",
                  step, folder, describe_arrays(arrays),
                  good.empty() ? ""
                               : fmt::format(" Step {0} is from before that. To resume from it, "
                                             "run: lockstep rewind \"{1}\" {0}",
                                             *good.begin(), folder)));
}

}  // namespace

std::unique_ptr<Reader> open_on_all_ranks(Agreement& agreement, const std::string& path) {
  File file = open_shared_file(agreement, path);
  std::string packed;
  agreement.agree([&] {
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

bool read_unless_pruned(Agreement& agreement, const std::string& path,
                        const std::function<void()>& use) {
  std::optional<FileWatch> watch;
  if (agreement.rank() == 0) watch.emplace(path);
  try {
    use();
    return true;
  } catch (const Error& error) {
    const bool from_file = error.code() == ErrorCode::io || error.code() == ErrorCode::corrupt;
    if (!from_file || agreement.monitor().failed()) throw;
    if (agreement.allreduce(watch && watch->changed() ? 1 : 0, MPI_MAX) == 0) throw;
    return false;
  }
}

std::vector<ArrayInfo> peek_newest(Agreement& agreement, const std::string& folder) {
  std::vector<ArrayInfo> arrays;
  std::vector<Damaged> damaged;
  with_newest_good(agreement, folder, damaged,
                   [&](const Reader& reader) { arrays = reader.arrays(); });
  return arrays;
}

std::int64_t peek_row_count(Agreement& agreement, const std::string& folder,
                            const std::string& name) {
  constexpr Dealing dealing = Dealing::evenly;
  std::int64_t count = 0;
  std::vector<Damaged> damaged;
  with_newest_good(agreement, folder, damaged, [&](const Reader& reader) {
    agreement.agree([&] {
      count = 0;
      const ArrayInfo* rows =
          reader.find(fmt::format("/{}/{}", group_of(dealing), encode_name(name)));
      if (rows == nullptr || rows->shape.empty()) return;
      const std::vector<std::int64_t> counts = read_row_counts(reader, *rows, name, dealing);
      count = rows_to_restore(dealing, counts, rows->shape[0], agreement.rank(), agreement.size())
                  ->size();
    });
  });
  return count;
}

Restored restore_step(TeamState& team, const std::string& folder, std::int64_t step,
                      Registry& registry, RestoreMemory& memory) {
  Agreement& agreement = team.agreement();
  const std::vector<TrackedArray> arrays = registry.list(Registry::Purpose::restore).arrays;
  require_distinct_paths(arrays);
  std::string path;
  agreement.agree([&] {
    if (team.rank() == 0) path = find_checkpoint(folder, step);
  });
  const std::unique_ptr<Reader> reader = open_on_all_ranks(agreement, agreement.broadcast(path, 0));
  require_named_step(reader->path(), reader->metadata().step, step);
  const NonFinite non_finite = load_checkpoint(team, *reader, arrays, registry, memory);
  if (team.rank() == 0 && includes_trained_state(non_finite)) {
    warn(fmt::format(
        "the rewind to step {} restores values that are not finite (NaN or infinity), in {}.", step,
        describe_arrays(non_finite)));
  }
  return {step, reader->metadata().ranks};
}

std::optional<Restored> restore_newest(TeamState& team, const std::string& folder,
                                       Registry& registry, bool read_only, RestoreMemory& memory) {
  Agreement& agreement = team.agreement();
  const std::vector<TrackedArray> arrays = registry.list(Registry::Purpose::restore).arrays;
  require_distinct_paths(arrays);

  std::optional<Restored> restored;
  NonFinite non_finite;
  std::vector<Damaged> damaged;
  const auto report_damaged = [&](const std::string& outcome) {
    for (const Damaged& file : damaged) {
      const std::string moved =
          read_only ? ""
                    : ", and that file is now \"" + set_damaged_aside(folder, file.step) + "\"";
      warn(fmt::format("{}. {}{}.", file.message, outcome, moved));
    }
  };
  try {
    with_newest_good(agreement, folder, damaged, [&](const Reader& reader) {
      non_finite = load_checkpoint(team, reader, arrays, registry, memory);
      restored = {reader.metadata().step, reader.metadata().ranks};
    });
  } catch (const Error& error) {
    // The caller may have sized its arrays by a peek at the damaged file. The next peek is right.
    if (error.code() != ErrorCode::mismatch || agreement.monitor().failed()) throw;
    agreement.agree([&] {
      if (team.rank() == 0) report_damaged("An earlier checkpoint was tried instead");
    });
    throw;
  }
  agreement.agree([&] {
    if (team.rank() != 0 || !restored) return;
    report_damaged(fmt::format("Step {} was restored instead", restored->step));
    if (non_finite.empty()) return;
    warn_on_error([&] { warn_of_non_finite(folder, restored->step, non_finite); });
  });
  return restored;
}

}  // namespace lockstep::detail::inline checkpoint
