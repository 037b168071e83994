#include <lockstep/checkpoints.hpp>

#include <algorithm>
#include <list>

#include "base/access.hpp"
#include "checkpoint/exchange/safetensors_reader.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/format/plain_file.hpp"
#include "checkpoint/restore/conversion.hpp"
#include "checkpoint/restore/match_names.hpp"
#include "checkpoint/restore/restore.hpp"
#include "checkpoint/shared_folder.hpp"
#include "model/model_state.hpp"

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

std::unique_ptr<Source> open_hdf5_source(Agreement& agreement, const std::string& path) {
  bool checkpoint = false;
  agreement.agree(
      [&] { checkpoint = agreement.rank() == 0 && is_checkpoint(File::to_read(path)); });
  if (agreement.allreduce(checkpoint ? 1 : 0, MPI_MAX) != 0)
    return open_checkpoint(agreement, path);

  const File visible = open_shared_file(agreement, path);
  std::unique_ptr<Source> source;
  agreement.agree([&] { source = std::make_unique<PlainFile>(path); });
  return source;
}

/// For floating-point arrays with equally many elements.
bool same_values(const Source& source, const ArrayInfo& a, const ArrayInfo& b) {
  const std::int64_t total = element_count(a.shape);
  const std::int64_t most = std::min(total, mib);
  std::vector<double> stored(most);
  const auto read = [&](const ArrayInfo& array, std::int64_t first) {
    std::vector<double> values(std::min(most, total - first));
    source.read(array, stored.data(), first, std::ssize(values));
    convert_floats(values.data(), f64, stored.data(), array.type, std::ssize(values));
    return values;
  };
  for (std::int64_t first = 0; first < total; first += most) {
    if (read(a, first) != read(b, first)) return false;
  }
  return true;
}

/// A model registers tied weights once, so their other names are unknown. In a file, they are among
/// the extra tensors of the same shape. If those have other values, the file's model was not tied.
void require_tied(const Source& source, const NameMatch& match, const ReadItem& item, int uses) {
  const ArrayInfo* differing = nullptr;
  int copies = 1;
  for (const ArrayInfo* other : match.foreign) {
    // A name such as "fc.weight.exp_avg" is state that belongs to the tensor.
    const bool derived = other->path.find(item.to->name + ".") != std::string::npos ||
                         other->path.find(item.to->name + "/") != std::string::npos;
    if (derived || !is_float(other->type) || !same_squeezed_shape(*other, *item.from)) continue;
    if (!same_values(source, *item.from, *other)) {
      differing = other;
    } else if (++copies == uses) {
      return;
    }
  }
  if (differing == nullptr) return;
  fail(ErrorCode::mismatch,
       "\"{}\" is tied in this model, but untied in \"{}\": {} has the shape of {} and other "
       "values. "
       "Untie the model, or turn on LoadOptions::allow_untied to drop that tensor.",
       item.to->name, source.path(), differing->path, item.from->path);
}

void warn_of_omissions(const std::string& path, const NameMatch& match) {
  constexpr std::size_t most_shown = 20;
  for (const std::string& warning : match.warnings) warn(fmt::format("\"{}\": {}", path, warning));
  if (match.extra.empty()) return;
  std::string list;
  for (std::size_t i = 0; i < std::min(match.extra.size(), most_shown); ++i) {
    list += (i > 0 ? ", " : "") + match.extra[i]->path;
  }
  if (match.extra.size() > most_shown)
    list += fmt::format(" and {} more", match.extra.size() - most_shown);
  warn(fmt::format("\"{}\" has extra tensors, which the model lacks and which were not loaded: {}",
                   path, list));
}

/// A tensor with an f32 master is loaded through the master, unless the file has only its 16-bit
/// values. Those go straight to the values, so that a master that still rounds to them is kept.
void load_items(ModelState& state, const Source& source, const std::vector<ReadItem>& items) {
  const Model& model = state.model();
  std::list<TrackedArray> values;
  std::vector<ReadItem> rounded, exact;
  for (const ReadItem& item : items) {
    const Stored& tensor = model.storage[model.ids.at(item.to->name)];
    if (item.from->type != tensor.spec->type || item.to->stored.type == tensor.spec->type) {
      exact.push_back(item);
      continue;
    }
    TrackedArray& array = values.emplace_back(*item.to);
    array.stored.type = tensor.spec->type;
    array.distribution = Distribution::replicated;
    array.space = model.device().space();
    array.extents.assign(tensor.count > 0 ? 1 : 0, {0, tensor.count, tensor.values});
    rounded.push_back({item.from, &array});
  }
  Loader of_rounded(model.team, source, rounded), of_exact(model.team, source, exact);
  of_exact.check();
  if (!rounded.empty()) {
    of_rounded.check();
    of_rounded.load([&] { state.masters()->follow_values(); });
  }
  of_exact.load([&] { state.loaded(); });
}

std::vector<std::string> load_source(TeamState& team, const Source& source, const Replica& model,
                                     const std::vector<TrackedArray>& arrays,
                                     const LoadOptions& options) {
  NameMatch match;
  team.agreement().agree([&] { match = match_names(source, arrays, options); });
  team.agreement().agree([&] {
    if (team.rank() != 0 || options.allow_untied || match.foreign.empty()) return;
    for (const ReadItem& item : match.items) {
      const int uses = Access::state(model.tensor(model.find(item.to->name)))->uses;
      if (uses > 1) require_tied(source, match, item, uses);
    }
  });
  load_items(Access::state_as<ModelState>(model), source, match.items);
  if (team.rank() == 0) warn_of_omissions(source.path(), match);
  return match.missing;
}

std::string describe_call(const std::string& path, const LoadOptions& options) {
  return fmt::format(
      "load_parameters(\"{}\", {}, in {}{}{}{})", path, options.strict ? "strict" : "in part",
      options.group != nullptr ? options.group : "any group",
      options.strip_prefix != nullptr ? fmt::format(", without \"{}\"", options.strip_prefix) : "",
      options.skip_mismatched ? ", skipping other shapes" : "",
      options.allow_untied ? ", untied" : "");
}

}  // namespace

std::vector<std::string> load_parameters(Team& team, Replica& model, const std::string& path,
                                         Sized<LoadOptions> options) {
  TeamState& state = *Access::state(team);
  const LoadOptions chosen = state.collectives().checked([&] { return unpack(options); });
  state.collectives().enter(describe_call(path, chosen));

  Registry registry(state);
  registry.add("", Access::state<Trackable>(model));
  std::vector<TrackedArray> arrays = registry.list(Registry::Purpose::restore).arrays;
  std::erase_if(arrays, [](const TrackedArray& array) {
    return array.group != "parameters" && array.group != "buffers";
  });

  Agreement& agreement = state.agreement();
  if (const std::unique_ptr<Source> source = open_safetensors(agreement, path))
    return load_source(state, *source, model, arrays, chosen);

  std::vector<std::string> missing;
  retry_while_pruned(path, [&] {
    std::string file;
    agreement.agree([&] {
      if (state.rank() == 0) file = file_or_newest(path);
    });
    file = agreement.broadcast(file, 0);
    const auto load = [&] {
      missing = load_source(state, *open_hdf5_source(agreement, file), model, arrays, chosen);
    };
    if (file != path) return read_unless_pruned(agreement, file, load);
    load();
    return true;
  });
  return missing;
}

}  // namespace lockstep::detail
