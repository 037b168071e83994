#include "folder_trial.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <lockstep/checkpoints.hpp>
#include <lockstep/error.hpp>
#include <numeric>
#include <system_error>

namespace lockstep::tools {
namespace {

namespace fs = std::filesystem;

/// Collective. Runs `action` on one rank. Every rank gets its result, or throws its error.
std::string on_one_rank(Team& team, int rank, const std::function<std::string()>& action) {
  std::string text;
  std::int32_t failed = 0;
  try {
    if (team.rank() == rank) text = action();
  } catch (const Error& error) {
    text = error.message();
    failed = 1;
  } catch (const std::exception& error) {
    text = error.what();
    failed = 1;
  }
  std::int64_t length = std::ssize(text);
  team.broadcast(&failed, 1, rank);
  team.broadcast(&length, 1, rank);
  text.resize(length);
  team.broadcast(text.data(), length, rank);
  if (failed != 0) throw Error(ErrorCode::io, text);
  return text;
}

std::string make_scratch_folder(const std::string& path) {
  fs::path parent = fs::absolute(path);
  while (!fs::exists(fs::symlink_status(parent))) parent = parent.parent_path();
  std::string name = parent / ".lockstep-doctor-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot write in " + parent.string());
  }
  return name;
}

/// Every rank removes it, since on a disk that is not shared each node may have made its own.
class ScratchFolder {
 public:
  /// Collective.
  ScratchFolder(Team& team, const std::string& near)
      : path_(on_one_rank(team, 0, [&] { return make_scratch_folder(near); })) {}
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

void save_and_restore(Team& team, const TestModel& shape, const std::string& folder,
                      FolderTrial& trial) {
  // Tensor `id` holds the numbers from `id` upwards.
  std::vector<float> numbers(shape.elements + TestModel::tensors + 1);
  std::iota(numbers.begin(), numbers.end(), 0);
  Replica model(team, shape.parameters());
  const auto fill = [&](int shift) {
    for (TensorId id = 0; id < model.size(); ++id) {
      team.copy(model.values(id), &numbers[id + shift], shape.tensor_bytes());
    }
  };
  Checkpoints checkpoints(team, folder);
  checkpoints.track(model);

  fill(0);
  double start = MPI_Wtime();
  checkpoints.save(1);
  checkpoints.wait();
  trial.save_seconds = MPI_Wtime() - start;

  // The last rank is the likeliest to be on another node than the one that committed the file.
  trial.bytes = std::stoll(on_one_rank(team, team.size() - 1, [&] {
    const CheckpointFile file(folder);
    file.verify();
    return std::to_string(file.bytes());
  }));

  fill(1);
  start = MPI_Wtime();
  bool right = checkpoints.restore();
  trial.restore_seconds = MPI_Wtime() - start;
  for (TensorId id = 0; id < model.size(); ++id) {
    right = right && shape.holds(team, model.values(id), &numbers[id]);
  }
  if (const std::vector<int> wrong = ranks_where(team, !right); !wrong.empty()) {
    throw Error(ErrorCode::corrupt,
                fmt::format("ranks {} did not get back what was saved", format_ranges(wrong)));
  }
}

}  // namespace

FolderTrial try_folder(Team& team, const TestModel& shape, const std::string& path) {
  FolderTrial trial{.path = path};
  try {
    const ScratchFolder scratch(team, path);
    std::error_code unknown;
    const fs::space_info space = fs::space(scratch.path(), unknown);
    trial.free_bytes =
        static_cast<std::int64_t>(std::min<std::uintmax_t>(space.available, INT64_MAX));
    save_and_restore(team, shape, scratch.path(), trial);
    // NFS cannot remove a folder in which a file is still open, so all ranks close theirs first.
    team.barrier();
    on_one_rank(team, 0, [&] { return std::to_string(fs::remove_all(scratch.path())); });
  } catch (const Error& error) {
    trial.error = error.message();
  }
  return trial;
}

std::int64_t newest_checkpoint_bytes(const std::string& path) {
  try {
    const std::vector<std::string> files = list_checkpoints(path);
    return files.empty() ? 0 : static_cast<std::int64_t>(fs::file_size(files.back()));
  } catch (const std::exception&) {
    return 0;  // The trial reports what is wrong with the folder.
  }
}

}  // namespace lockstep::tools
