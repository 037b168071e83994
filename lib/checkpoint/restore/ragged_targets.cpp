#include "checkpoint/restore/ragged_targets.hpp"

#include "checkpoint/format/damage.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

bool add_up_to(const std::vector<std::int64_t>& counts, std::int64_t total) {
  for (const std::int64_t count : counts) {
    if (count < 0 || count > total) return false;
    total -= count;
  }
  return total == 0;
}

}  // namespace

std::vector<std::int64_t> read_row_counts(const Source& source, const ArrayInfo& rows,
                                          const std::string& name, Dealing dealing) {
  const std::string path = row_counts_path(name, dealing);
  const ArrayInfo* stored = source.find(path);
  if (stored == nullptr && dealing == Dealing::evenly) return {};
  if (stored != nullptr && stored->type == i64 && stored->shape.size() == 1) {
    std::vector<std::int64_t> counts(stored->shape[0]);
    source.read(*stored, counts.data(), 0, std::ssize(counts));
    if (add_up_to(counts, rows.shape[0])) return counts;
  }
  fail_damaged(source.path(),
               fmt::format("{} does not say how many rows of {} each rank had", path, rows.path));
}

RaggedTargets::RaggedTargets(TeamState& team, const Source& source, std::vector<ReadItem>& items)
    : team_(team) {
  for (ReadItem& item : items) {
    if (item.to->ragged) item.to = &targets_.emplace_back(make_target(source, item)).array;
  }
}

RaggedTargets::Target RaggedTargets::make_target(const Source& source, const ReadItem& item) const {
  const RaggedArray& ragged = *item.to->ragged;
  const std::vector<std::int64_t> counts =
      read_row_counts(source, *item.from, item.to->name, ragged.dealing);
  Target target = {.array = *item.to, .saved_ranks = std::ssize(counts)};
  const auto rows =
      rows_to_restore(ragged.dealing, counts, item.from->shape[0], team_.rank(), team_.size());
  if (!rows) return target;
  const std::int64_t elements = rows->size() * ragged.row_elements;
  target.elements = elements;
  if (elements == 0) return target;
  void* const data = ragged.storage.reserve(elements);
  target.array.extents = {{rows->begin * ragged.row_elements, elements, data}};
  target.array.space = team_.device().space_of(data, item.from->path);
  return target;
}

void RaggedTargets::resize() const {
  for (const Target& target : targets_) {
    if (target.elements) target.array.ragged->storage.resize(*target.elements);
  }
}

void RaggedTargets::warn_of_other_ranks() const {
  for (const auto& [array, elements, saved_ranks] : targets_) {
    if (array.ragged->dealing != Dealing::by_rank || saved_ranks == team_.size()) continue;
    warn(fmt::format("{} was saved by a team of {} and restored by a team of {}, so {}",
                     array.stored.path, saved_ranks, team_.size(),
                     saved_ranks < team_.size()
                         ? "the new ranks keep the bytes that they had"
                         : "the bytes of the ranks that are gone are not read"));
  }
}

}  // namespace lockstep::detail::inline checkpoint
