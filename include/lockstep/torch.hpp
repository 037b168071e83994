// Data-parallel training of a libtorch module. Header-only: the library never links libtorch.
#pragma once

#include <lockstep/lockstep.hpp>
#include <lockstep/torch/replica.hpp>

#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <sstream>
#include <string>

namespace lockstep {

namespace detail {

// Before version 2, `Optimizer::load` ignores the options of the groups, which schedulers change.
// So each group's are stored once more, in an archive of their own.

inline std::string options_key(std::size_t group) {
  return "lockstep_options_" + std::to_string(group);
}

inline void save_options(const torch::optim::Optimizer& optimizer,
                         torch::serialize::OutputArchive& archive) {
  for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    const torch::optim::OptimizerOptions& options = optimizer.param_groups()[group].options();
    torch::serialize::OutputArchive part(archive.compilation_unit());
    try {
      options.serialize(part);
    } catch (const c10::Error&) {
      continue;  // The options of the program's own optimizer need not implement it.
    }
    archive.write(options_key(group), part);
  }
}

inline void load_options(torch::optim::Optimizer& optimizer,
                         torch::serialize::InputArchive& archive) {
  for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
    torch::serialize::InputArchive part;
    if (archive.try_read(options_key(group), part))
      optimizer.param_groups()[group].options().serialize(part);
  }
}

}  // namespace detail

/// A grain's sample indices, on the CPU, for `index_select`. Local; no wait; no errors.
inline at::Tensor torch_samples(const Grain& grain) {
  return at::tensor(at::IntArrayRef(grain.samples, static_cast<std::size_t>(grain.count)),
                    at::kLong);
}

/// The state and options of one of torch's optimizers, for `Checkpoints::track_text`.
/// Collective; waits for the ranks and the stream; fails on all: mismatch.
inline std::string serialize(Team& team, const torch::optim::Optimizer& optimizer) {
  // An archive holds addresses, so every rank takes the first one's bytes.
  std::ostringstream stream;
  detail::on_all_or_none(team, [&] {
    if (team.rank() != 0) return;
    torch::serialize::OutputArchive archive;
    optimizer.save(archive);
    detail::save_options(optimizer, archive);
    archive.save_to(stream);
  });
  return detail::broadcast_text(team, stream.str(), 0);
}

/// Gives an optimizer, on the team's device, the state that `serialize` returned.
/// Local; waits for the stream if the team is on a GPU; fails here: with torch's own exceptions.
inline void deserialize(const Team& team, torch::optim::Optimizer& optimizer,
                        const std::string& state) {
  torch::serialize::InputArchive archive;
  archive.load_from(state.data(), state.size(), torch_device(team));
  optimizer.load(archive);
  detail::load_options(optimizer, archive);
}

}  // namespace lockstep
