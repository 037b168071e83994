#include "load.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "hdf5_file.hpp"
#include "idx.hpp"
#include "samples.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;

constexpr double seconds_to_read = 3600;

fs::path find_idx(const fs::path& folder, std::string_view stem, int dimensions) {
  for (const char* suffix : {"", ".gz"}) {
    for (const char separator : {'-', '.'}) {
      fs::path path =
          folder / fmt::format("{}{}idx{}-ubyte{}", stem, separator, dimensions, suffix);
      // Some archives unpack each file into a folder of the same name.
      if (fs::is_directory(path)) path /= path.filename();
      if (fs::is_regular_file(path)) return path;
    }
  }
  throw InputError("\"{0}\" has no {1}-idx{2}-ubyte or {1}.idx{2}-ubyte, with or without .gz",
                   folder.string(), stem, dimensions);
}

Samples read_idx_pair(const fs::path& folder, const std::string& split) {
  Array inputs = read_idx(find_idx(folder, split + "-images", 3));
  return make_samples(std::move(inputs), read_idx(find_idx(folder, split + "-labels", 1)),
                      SampleAxis::first);
}

struct Pair {
  Array inputs;
  Array labels;
};

/// Nothing for an optional pair that is absent or has no samples.
std::optional<Pair> read_hdf5_pair(const fs::path& file, const std::string& group, bool required) {
  std::optional<Array> inputs = read_hdf5(file, group + "/x", Content::inputs);
  std::optional<Array> labels = read_hdf5(file, group + "/y", Content::labels);
  if (!required && (!inputs || inputs->empty()) && (!labels || labels->empty())) return {};
  if (!inputs || !labels) {
    throw InputError(
        "\"{}\" has no {}/{}. It needs /train/x and /train/y, and may have /test/x with /test/y.",
        file.string(), group, inputs ? "y" : "x");
  }
  for (const Array* array : {&*inputs, &*labels}) {
    if (array->empty()) throw InputError("{} is empty", array->name);
  }
  return Pair{*std::move(inputs), *std::move(labels)};
}

Dataset read_hdf5_dataset(const fs::path& file) {
  Pair train = *read_hdf5_pair(file, "/train", true);
  std::optional<Pair> test = read_hdf5_pair(file, "/test", false);
  // One program wrote both, and a square array alone cannot show which way it lies.
  Dataset data;
  data.transposed = needs_last_axis(train.inputs, train.labels) ||
                    (test && needs_last_axis(test->inputs, test->labels));
  const SampleAxis axis = data.transposed ? SampleAxis::last : SampleAxis::first;
  data.train = make_samples(std::move(train.inputs), train.labels, axis);
  if (test) data.test = make_samples(std::move(test->inputs), test->labels, axis);
  return data;
}

Dataset read_dataset(const fs::path& path) {
  Dataset data;
  if (fs::is_directory(path)) {
    data = {read_idx_pair(path, "train"), read_idx_pair(path, "t10k")};
  } else if (fs::is_regular_file(path)) {
    data = read_hdf5_dataset(path);
  } else {
    throw InputError("\"{}\" is neither a folder nor a file", path.string());
  }
  if (data.test.count() > 0 && data.test.features != data.train.features) {
    throw InputError("in \"{}\", training samples have {} features and test samples have {}",
                     path.string(), data.train.features, data.test.features);
  }
  for (const Samples* samples : {&data.train, &data.test}) {
    for (const std::int64_t label : samples->labels) {
      data.classes = std::max(data.classes, label + 1);
    }
  }
  return data;
}

template <class Container>
void broadcast_container(lockstep::Team& team, Container& values) {
  std::int64_t count = std::ssize(values);
  team.broadcast(&count, 1);
  values.resize(count);
  if (count > 0) team.broadcast(values.data(), count);
}

}  // namespace

Dataset load_dataset(lockstep::Team& team, const fs::path& path) {
  Dataset data;
  std::string failure;
  {
    // --timeout is meant for steps, which are far quicker than reading.
    const lockstep::Patience patience(team, seconds_to_read);
    try {
      if (team.rank() == 0) data = read_dataset(path);
    } catch (const std::bad_alloc&) {
      failure = fmt::format("\"{}\" does not fit in the memory that is free", path.string());
    } catch (const std::exception& error) {
      failure = error.what();
    }
  }
  broadcast_container(team, failure);
  if (!failure.empty()) throw InputError("{}", failure);

  team.broadcast(&data.classes, 1);
  team.broadcast(&data.transposed, 1);
  for (Samples* samples : {&data.train, &data.test}) {
    team.broadcast(&samples->features, 1);
    broadcast_container(team, samples->bytes);
    broadcast_container(team, samples->floats);
    broadcast_container(team, samples->labels);
  }
  return data;
}

}  // namespace train
