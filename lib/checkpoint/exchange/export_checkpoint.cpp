// Exports a model that a checkpoint holds.
#include <fmt/ranges.h>

#include <lockstep/exchange.hpp>

#include "base/access.hpp"
#include "checkpoint/exchange/safetensors_writer.hpp"
#include "checkpoint/format/format.hpp"

namespace lockstep::detail {
namespace {

/// The arrays under /parameters and /buffers, by the prefix that their model was tracked under.
using SavedModels = std::map<std::string, std::vector<const ArrayInfo*>>;

SavedModels saved_models(const CheckpointFile& file) {
  SavedModels models;
  for (const ArrayInfo& array : file.arrays()) {
    const std::string& path = array.path;
    if (!path.starts_with("/parameters/") && !path.starts_with("/buffers/")) continue;
    const std::size_t start = path.find('/', 1) + 1;
    const std::size_t slash = path.rfind('/');
    models[slash < start ? "" : decode_name(path.substr(start, slash - start))].push_back(&array);
  }
  return models;
}

std::vector<const ArrayInfo*> chosen_model(const CheckpointFile& file, const char* group) {
  const SavedModels models = saved_models(file);
  if (models.empty()) fail(ErrorCode::mismatch, "\"{}\" holds no model", file.path());
  if (group == nullptr && models.size() == 1) return models.begin()->second;
  if (const auto found = models.find(group != nullptr ? group : ""); found != models.end())
    return found->second;
  std::vector<std::string> prefixes;
  for (const auto& model : models) prefixes.push_back('"' + model.first + '"');
  fail(ErrorCode::mismatch, "\"{}\" holds {}. Choose one of the groups {}.", file.path(),
       group != nullptr ? fmt::format("no model under \"{}\"", group) : "several models",
       fmt::join(prefixes, ", "));
}

std::string tensor_name(const ArrayInfo& array) {
  return decode_name(array.path.substr(array.path.rfind('/') + 1));
}

/// The array that holds the moving average of each parameter, by the parameter's path.
std::map<std::string, const ArrayInfo*> saved_averages(const CheckpointFile& file,
                                                       std::span<const ArrayInfo* const> model) {
  constexpr std::string_view parameters = "/parameters";
  std::map<std::string, const ArrayInfo*> averages;
  std::vector<std::string> lacking;
  for (const ArrayInfo* array : model) {
    if (!array->path.starts_with(parameters)) continue;
    const ArrayInfo* slot =
        file.find("/optimizer" + array->path.substr(parameters.size()) + "/ema");
    if (slot != nullptr && slot->shape == array->shape) {
      averages[array->path] = slot;
    } else {
      lacking.push_back(tensor_name(*array));
    }
  }
  if (averages.empty()) {
    fail(ErrorCode::mismatch,
         "\"{}\" holds no moving average of this model. Its optimizer must keep one, and be "
         "tracked under the model's prefix.",
         file.path());
  }
  if (!lacking.empty()) {
    warn(
        fmt::format("\"{}\" has no moving average of {} of the parameters, such as \"{}\". Their "
                    "values are exported in its place.",
                    file.path(), lacking.size(), lacking.front()));
  }
  return averages;
}

}  // namespace

void export_checkpoint(const CheckpointFile& file, const std::string& path,
                       Sized<ExportOptions> options) {
  const ExportOptions chosen = unpack(options);
  check_export_options(chosen);
  const std::vector<const ArrayInfo*> model = chosen_model(file, chosen.group);
  std::map<std::string, const ArrayInfo*> averages;
  if (chosen.ema) averages = saved_averages(file, model);

  std::vector<ExportedTensor> tensors;
  for (const ArrayInfo* array : model) {
    const ArrayInfo* from = averages.contains(array->path) ? averages[array->path] : array;
    const auto read = [&file, from](void* data, std::int64_t first, std::int64_t count) {
      file.read(from->path, data, first, count);
    };
    tensors.push_back({tensor_name(*array), from->type, from->shape, read});
  }
  write_safetensors(std::move(tensors), path, chosen, {{"step", std::to_string(file.step())}});
}

}  // namespace lockstep::detail
