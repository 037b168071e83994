#pragma once

#include <optional>

#include "checkpoint/format/reader.hpp"
#include "checkpoint/restore/loader.hpp"

namespace lockstep::detail::inline checkpoint {

/// Collective. Rank 0 alone reads the metadata, and shares it.
std::unique_ptr<Reader> open_on_all_ranks(Agreement& agreement, const std::string& path);

/// Collective. Runs `use`, which reads the file at `path` and throws on all ranks or on none.
/// Returns false if it failed because a running job has pruned or replaced that file.
bool read_unless_pruned(Agreement& agreement, const std::string& path,
                        const std::function<void()>& use);

/// Collective. The arrays of the newest checkpoint whose metadata is whole.
std::vector<ArrayInfo> peek_newest(Agreement& agreement, const std::string& folder);

/// Collective. The number of rows called `name` that this rank would get from that checkpoint.
std::int64_t peek_row_count(Agreement& agreement, const std::string& folder,
                            const std::string& name);

struct Restored {
  std::int64_t step = -1;
  int ranks = 0;
};

/// Collective. Restores one step of the folder, or its best if that has this step. It falls back on
/// no other checkpoint, and changes nothing in the folder.
Restored restore_step(TeamState& team, const std::string& folder, std::int64_t step,
                      Registry& registry, RestoreMemory& memory);

/// Collective. Empty only if the folder has no checkpoint at all.
std::optional<Restored> restore_newest(TeamState& team, const std::string& folder,
                                       Registry& registry, bool read_only, RestoreMemory& memory);

}  // namespace lockstep::detail::inline checkpoint
