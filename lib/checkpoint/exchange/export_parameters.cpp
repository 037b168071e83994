// Exports a replica. Every rank holds all of its values, so rank 0 writes them alone.
#include <lockstep/exchange.hpp>

#include "base/access.hpp"
#include "checkpoint/exchange/safetensors_writer.hpp"
#include "model/model_state.hpp"

namespace lockstep::detail {
namespace {

std::vector<ExportedTensor> tensors_of_replica(const Model& model) {
  std::vector<ExportedTensor> tensors;
  for (TensorId id = 0; id < model.storage.size(); ++id) {
    const Stored& tensor = model.storage[id];
    if (tensor.spec->kind == TensorKind::rank_state) continue;
    const auto read = [&model, &tensor](void* data, std::int64_t first, std::int64_t count) {
      const std::int64_t width = size_of(tensor.spec->type);
      model.device().copy(data, advance(tensor.values, first * width), count * width,
                          model.stream());
      model.team.streams().wait_for(model.stream());
    };
    tensors.push_back({tensor.spec->name, tensor.spec->type, tensor.spec->shape, read});
  }
  return tensors;
}

}  // namespace

void export_parameters(Team& team, Replica& model, const std::string& path,
                       Sized<ExportOptions> options) {
  TeamState& state = *Access::state(team);
  auto& replica = Access::state_as<ModelState>(model);
  const ExportOptions chosen = state.collectives().checked([&] {
    const ExportOptions given = unpack(options);
    check_export_options(given);
    require(given.group == nullptr && !given.ema,
            "the options group and ema choose among the arrays of a checkpoint. Save one, and "
            "export that.");
    require(&replica.model().team == &state, "the replica to export belongs to another team");
    return given;
  });
  state.collectives().enter(fmt::format("export_parameters(replica {}, \"{}\", type {}, {} bytes)",
                                        replica.model().number, path, static_cast<int>(chosen.type),
                                        chosen.shard_bytes));
  replica.announce(ReplicaEvent::access);
  // The values are trusted only once every rank's collectives have ended well.
  state.streams().wait_for(replica.stream());
  state.streams().drain();
  state.agreement().agree([] {});
  state.agreement().agree([&] {
    if (state.rank() == 0) write_safetensors(tensors_of_replica(replica.model()), path, chosen, {});
  });
}

}  // namespace lockstep::detail
