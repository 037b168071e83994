// Data-parallel training of a libtorch module. Header-only: the library never links libtorch.
#pragma once

#include <lockstep/lockstep.hpp>
#include <lockstep/torch/replica.hpp>

#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <sstream>

namespace lockstep {

/// A grain's sample indices, on the CPU, for `index_select`.
inline at::Tensor torch_samples(const Grain& grain) {
  return at::tensor(at::IntArrayRef(grain.samples, static_cast<std::size_t>(grain.count)),
                    at::kLong);
}

/// Collective. The state of one of torch's optimizers, for `Checkpoints::track_text`.
inline std::string serialize(Team& team, const torch::optim::Optimizer& optimizer) {
  // An archive holds addresses, so every rank takes the first one's bytes.
  std::ostringstream stream;
  detail::on_all_or_none(team, [&] {
    if (team.rank() != 0) return;
    torch::serialize::OutputArchive archive;
    optimizer.save(archive);
    archive.save_to(stream);
  });
  return detail::broadcast_text(team, stream.str(), 0);
}

/// Gives an optimizer, on the team's device, the state that `serialize` returned.
inline void deserialize(const Team& team, torch::optim::Optimizer& optimizer,
                        const std::string& state) {
  torch::serialize::InputArchive archive;
  archive.load_from(state.data(), state.size(), torch_device(team));
  optimizer.load(archive);
}

}  // namespace lockstep
