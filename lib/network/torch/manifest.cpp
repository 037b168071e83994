#include "network/torch/manifest.hpp"

#include <fmt/ranges.h>
#include <sys/utsname.h>

#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

#include "base/error.hpp"

namespace lockstep::detail::inline network {
namespace {

std::set<std::string> instructions_of_this_cpu() {
  std::ifstream file("/proc/cpuinfo");
  std::string line;
  while (std::getline(file, line) && !line.starts_with("flags") && !line.starts_with("Features")) {
  }
  std::istringstream words(line);
  return {std::istream_iterator<std::string>(words), {}};
}

std::string describe_device(int capability) {
  if (capability == 0) return "the CPU";
  return fmt::format("a GPU of compute capability {}.{}", capability / 10, capability % 10);
}

void check_cpu(const nlohmann::json& manifest) {
  utsname system{};
  uname(&system);
  const std::string machine = manifest.at("machine");
  if (machine != system.machine) {
    fail(ErrorCode::unsupported,
         "it was compiled for an {} CPU, and this is an {}. Export it here.", machine,
         system.machine);
  }
  std::vector<std::string> lacking = manifest.at("instructions");
  std::erase_if(lacking, [here = instructions_of_this_cpu()](const std::string& each) {
    return here.contains(each);
  });
  if (!lacking.empty()) {
    fail(ErrorCode::unsupported,
         "it was compiled for a CPU with {}, which this one lacks. Export it on the oldest kind of "
         "node that is to run it.",
         fmt::join(lacking, ", "));
  }
}

void check_platform(const nlohmann::json& manifest, const Platform& platform) {
  if (manifest.at("format") != 1)
    fail(ErrorCode::unsupported, "it was exported by a newer Lockstep");
  if (const std::string torch = manifest.at("torch"); torch != platform.torch) {
    fail(ErrorCode::unsupported,
         "it was exported with PyTorch {}, and Lockstep's plug-in has libtorch {}. Export it with "
         "that release.",
         torch, platform.torch);
  }
  if (const int capability = manifest.at("capability"); capability != platform.capability) {
    fail(
        ErrorCode::unsupported,
        "it was compiled for {}, and this rank is on {}. Export it with the module and the example "
        "on that device.",
        describe_device(capability), describe_device(platform.capability));
  }
  check_cpu(manifest);
}

}  // namespace

Manifest::Manifest(std::string_view text, const Platform& platform) {
  const auto manifest = nlohmann::json::parse(text);
  check_platform(manifest, platform);
  for (const auto& tensor : manifest.at("tensors")) {
    tensors.push_back({tensor.at("name"), dtype_named(tensor.at("type").get<std::string>()),
                       tensor.at("shape"), tensor.at("parameter"), tensor.at("frozen")});
  }
  for (const char* name : program_names) {
    const auto& program = manifest.at("programs").at(name);
    programs.push_back(
        {Signature(program), program.at("gradients"), program.at("random"), program.at("atomics")});
  }
}

}  // namespace lockstep::detail::inline network
