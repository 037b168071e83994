#include <lockstep/checkpoints.hpp>

#include "base/access.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/format/plain_file.hpp"
#include "checkpoint/restore/matching.hpp"
#include "checkpoint/restore/restore.hpp"

namespace lockstep::detail {
namespace {

std::unique_ptr<Source> open_checkpoint(Agreement& agreement, const std::string& path) {
  try {
    return open_on_all_ranks(agreement, path);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::corrupt && error.code() != ErrorCode::unsupported) throw;
    fail(error.code(),
         "{}\nIf it was edited on purpose, delete its attribute \"format\": it then loads as a "
         "plain HDF5 file, with no checksums.",
         error.message());
  }
}

std::unique_ptr<Source> open_source(Agreement& agreement, const std::string& given) {
  std::string path;
  bool checkpoint = false;
  agreement.agree([&] {
    if (agreement.rank() != 0) return;
    path = file_or_newest(given);
    checkpoint = is_checkpoint(File::to_read(path));
  });
  path = agreement.broadcast(path, 0);
  if (agreement.allreduce(checkpoint ? 1 : 0, MPI_MAX) != 0)
    return open_checkpoint(agreement, path);

  std::unique_ptr<Source> source;
  agreement.agree([&] { source = std::make_unique<PlainFile>(File::to_read(path).path()); });
  return source;
}

}  // namespace

std::vector<std::string> load_parameters(Team& team, Replica& model, const std::string& path,
                                         Sized<LoadOptions> options) {
  TeamState& state = *Access::state(team);
  const LoadOptions chosen = state.collectives().checked([&] { return unpack(options); });
  const auto group =
      chosen.group != nullptr ? std::optional<std::string>(chosen.group) : std::nullopt;
  state.collectives().enter(fmt::format("load_parameters(\"{}\", {}, in {})", path,
                                        chosen.strict ? "strict" : "in part",
                                        group.value_or("any group")));

  Registry registry(state);
  registry.add("", Access::state<Trackable>(model));
  std::vector<TrackedArray> arrays = registry.list(Registry::Purpose::restore).arrays;
  std::erase_if(arrays, [](const TrackedArray& array) {
    return array.group != "parameters" && array.group != "buffers";
  });

  const std::unique_ptr<Source> source = open_source(state.agreement(), path);
  NameMatch match;
  state.agreement().agree([&] { match = match_names(*source, arrays, group, chosen.strict); });
  Loader loader(state, *source, std::move(match.items));
  loader.check();
  loader.load([&] { registry.notify_restored(); });
  return match.missing;
}

}  // namespace lockstep::detail
