#include "network/open_engine.hpp"

#include <dlfcn.h>

#include <filesystem>
#include <fstream>

#include "base/floating_point.hpp"
#include "base/hash.hpp"

namespace lockstep::detail::inline network {
namespace {

constexpr const char* plugin_name = "liblockstep_torch.so";

struct Inspected {
  FileKind kind;
  std::uint64_t hash;
};

/// Both kinds of file are zip archives.
std::string read_archive(const std::string& path) {
  std::error_code error;
  const auto size = static_cast<std::streamsize>(std::filesystem::file_size(path, error));
  if (error) fail(ErrorCode::io, "the file cannot be read: {}", error.message());
  std::ifstream file(path, std::ios::binary);
  std::string contents(4, '\0');
  if (!file) fail(ErrorCode::io, "the file cannot be read: {}", std::strerror(errno));
  if (size == 0) fail(ErrorCode::corrupt, "the file is empty");
  file.read(contents.data(), 4);
  require(contents == "PK\3\4",
          "this is neither a package from lockstep.torch.export nor a TorchScript file");
  contents.resize(size);
  if (!file.read(&contents[4], size - 4))
    fail(ErrorCode::io, "the file cannot be read: {}", std::strerror(errno));
  return contents;
}

/// A package holds machine code, so none of it is loaded unless the hash that ends it is right.
Inspected inspect_archive(const std::string& path) {
  constexpr std::string_view seal = "lockstep package ";
  constexpr std::size_t hash_digits = 16;
  constexpr std::size_t end_record = 22;  // Of a zip archive with no comment.
  const std::string whole = read_archive(path);
  const std::string_view contents = whole;
  const auto all_but = [&](std::size_t bytes) {
    return contents.substr(0, contents.size() - std::min(bytes, contents.size()));
  };
  const std::uint64_t hash = hash_text(all_but(hash_digits));
  if (all_but(hash_digits).ends_with(seal)) {
    if (!contents.ends_with(fmt::format("{:016x}", hash)))
      fail(ErrorCode::corrupt, "the file is damaged: its checksum is wrong. Copy it again.");
    return {FileKind::package, hash};
  }
  if (!all_but(end_record - 4).ends_with("PK\5\6"))
    fail(ErrorCode::corrupt, "the file is cut short, or has been added to. Copy it again.");
  return {FileKind::torchscript, hash};
}

OpenEngine* load_plugin() {
  // libtorch cannot be unloaded, so this is never closed.
  void* const plugin = dlopen(plugin_name, RTLD_NOW | RTLD_LOCAL);
  void* const entry = plugin != nullptr ? dlsym(plugin, engine_entry) : nullptr;
  if (entry == nullptr) {
    fail(
        ErrorCode::unsupported,
        "it needs Lockstep's plug-in for libtorch, which cannot be loaded: {}. Build Lockstep with "
        "./configure --with-torch=DIR, where DIR is libtorch 2.11 or later, or the torch folder of "
        "a Python environment. Keep that folder, and keep {} beside the library or on "
        "LD_LIBRARY_PATH.",
        dlerror(), plugin_name);  // NOLINT(concurrency-mt-unsafe): glibc's is for each thread.
  }
  return reinterpret_cast<OpenEngine*>(entry);
}

/// Returns what tells one loss from another.
std::string take_loss(EngineRequest& request) {
  const std::string& loss = request.loss;
  if (loss.empty()) return "no loss";
  require(request.kind == FileKind::torchscript,
          "a package has the loss that it was exported with, so it cannot be given \"{}\"", loss);
  if (loss == "mse" || loss == "l1") return loss;
  try {
    const Inspected file = inspect_archive(loss);
    require(file.kind == FileKind::torchscript, "it is a package");
    request.loss_file = loss;
    return fmt::format("a loss with the hash {:016x}", file.hash);
  } catch (const Error& error) {
    fail(error.code(), "its loss \"{}\" is not \"mse\", \"l1\" or a TorchScript file: {}", loss,
         error.message());
  }
}

}  // namespace

std::unique_ptr<Engine> open_engine(TeamState& team, const std::string& path,
                                    const std::string& loss, const ReplicaOptions& options) {
  // A rank's share of the cores depends on the number of ranks, and PyTorch's bits on its threads.
  EngineRequest request{.path = path,
                        .loss = loss,
                        .gpu = team.device().gpu(),
                        .stream = options.stream,
                        .threads = options.reproducible ? 1 : team.threads(),
                        .reproducible = options.reproducible};
  std::string identity;
  team.agreement().agree([&] {
    naming_network(path, [&] {
      const Inspected file = inspect_archive(path);
      request.kind = file.kind;
      identity = fmt::format("the hash {:016x} and {}", file.hash, take_loss(request));
    });
  });
  team.agreement().require_same(fmt::format("the network \"{}\"", path), identity,
                                "Every rank must load the same file, with the same loss.");
  std::unique_ptr<Engine> engine;
  team.agreement().agree([&] {
    const DefaultArithmetic arithmetic;
    const DeviceScope scope = team.device().enter();
    naming_network(path, [&] { engine.reset(load_plugin()(request)); });
  });
  return engine;
}

}  // namespace lockstep::detail::inline network
