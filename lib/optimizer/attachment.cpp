#include "optimizer/attachment.hpp"

#include "base/text.hpp"

namespace lockstep::detail::inline optimizer {

const Model& enter_construction(ReplicaState& replica, std::string_view call) {
  const Model& model = replica.model();
  model.team.collectives().enter(fmt::format("{} for replica {}", call, model.number));
  model.team.agreement().agree([&] {
    if (replica.masters() != nullptr) {
      fail(ErrorCode::invalid_state,
           "the replica already has an optimizer. Give one optimizer several groups instead.");
    }
    if (replica.assessed()) {
      fail(ErrorCode::invalid_state,
           "{} came while an assessed gradient was still there. Call clear first.", call);
    }
  });
  return model;
}

// The host would hand out more memory than it has, and kill the job once training had touched it.
void require_room(const Model& model, std::int64_t bytes, std::string_view remedy) {
  Device& device = model.device();
  const int sharers = device.space() == Space::host ? model.team.topology().node.size() : 1;
  const std::int64_t room = device.free_bytes() / sharers;
  if (bytes <= room) return;
  fail(ErrorCode::out_of_memory, "the optimizer state needs {} on this rank, and {} is free. {}",
       describe_bytes(bytes), describe_bytes(room), remedy);
}

void clear_others_gradients(const Model& model, const Reduced& reduced) {
  if (reduced.state.others_cleared) return;
  model.launch_on_blocks(ClearGradients{model.blocks.data(), reduced.sums, model.team.rank()},
                         model.stream());
}

}  // namespace lockstep::detail::inline optimizer
