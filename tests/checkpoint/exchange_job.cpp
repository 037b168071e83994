// The jobs that test_exchange.py launches:
//
//   copy MODEL [FROM TO]...                 loads each FROM, and exports the result to TO
//   die N CHECKPOINT GROUP TO SHARD_BYTES   exports with no MPI, and is killed at its Nth file call
//
// MODEL has a line for each tensor, "NAME TYPE EXTENT...". Each rank appends what came of each load
// to the file outcomes-RANK. Every load starts from zeros, and is exported even if it fails.
#include <fmt/format.h>

#include <lockstep/lockstep.hpp>

#include <csignal>
#include <fstream>
#include <iterator>
#include <sstream>

#include "checkpoint/file_calls.hpp"

namespace lockstep::test {
namespace {

std::vector<Tensor> read_model(const std::string& path) {
  std::vector<Tensor> tensors;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string name, type_name;
    words >> name >> type_name;
    const auto type = static_cast<DType>(
        parse_choice(type_name, "f16|bf16|f32|f64|i8|u8|i16|u16|i32|u32|i64|u64"));
    const Shape shape(std::istream_iterator<std::int64_t>(words), {});
    tensors.push_back(type <= f64 ? parameter(name, type, shape) : buffer(name, type, shape));
  }
  return tensors;
}

void copy_models(const std::vector<std::string>& words) {
  Team team(MPI_COMM_WORLD);
  std::ofstream outcomes(fmt::format("outcomes-{}", team.rank()));
  for (std::size_t i = 3; i + 1 < words.size(); i += 2) {
    Replica model(team, read_model(words[2]));
    try {
      load_parameters(team, model, words[i]);
      outcomes << "loaded\f";
    } catch (const Error& error) {
      outcomes << error.what() << '\f';
    }
    model.check_identical();
    export_parameters(team, model, words[i + 1]);
  }
}

void die_while_exporting(const std::vector<std::string>& words) {
  const CheckpointFile file(words.at(3));
  const Intercept reaper([left = std::stoi(words.at(2))](const FileCall& call) mutable {
    return call.name != "pread" && --left == 0 ? std::raise(SIGKILL) : 0;
  });
  export_checkpoint(file, words.at(5),
                    {.shard_bytes = parse_bytes(words.at(6)), .group = words.at(4).c_str()});
}

}  // namespace
}  // namespace lockstep::test

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  if (words.at(1) == "die") {
    lockstep::test::die_while_exporting(words);
    return 0;
  }
  MPI_Init(&argc, &argv);
  lockstep::test::copy_models(words);
  MPI_Finalize();
}
