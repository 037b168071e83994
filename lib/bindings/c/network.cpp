#include "bindings/c/handles.hpp"
#include "bindings/c/views.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

namespace {

Network& network_in(lockstep_replica* handle) {
  detail::require(open(handle).network != nullptr, "this replica is not a network");
  return *handle->network;
}

std::vector<lockstep_tensor> records_of(const Replica& model) {
  std::vector<lockstep_tensor> records;
  for (TensorId id = 0; id < model.size(); ++id) {
    const Tensor& tensor = model.tensor(id);
    lockstep_tensor& record = records.emplace_back(
        lockstep_parameter(tensor.name().c_str(), static_cast<int>(tensor.type()),
                           static_cast<int>(tensor.shape().size()), tensor.shape().data()));
    record.kind = static_cast<int>(tensor.kind());
    record.frozen = model.frozen(id);
  }
  return records;
}

}  // namespace

lockstep_status lockstep_network_create(lockstep_team* team, const char* path,
                                        const lockstep_replica_options* options, const char* loss,
                                        lockstep_replica** network) {
  return call(__func__, [&] {
    ReplicaOptions chosen;
    prepare(team, network, [&] {
      not_null(path, "path");
      chosen = convert_replica_options(options);
    });
    auto made = std::make_shared<Network>(*team->team, path, chosen, loss != nullptr ? loss : "");
    *network = make<lockstep_replica>(team->team, made, *made, made.get(), records_of(*made));
  });
}

lockstep_status lockstep_network_forward(lockstep_replica* network,
                                         const lockstep_array_view* inputs, int input_count,
                                         const lockstep_array_view* outputs, int output_count) {
  return call(__func__, [&] {
    network_in(network).forward(views_of(inputs, input_count), views_of(outputs, output_count));
  });
}

lockstep_status lockstep_network_backward(lockstep_replica* network,
                                          const lockstep_array_view* inputs, int input_count,
                                          const lockstep_array_view* targets, int target_count) {
  return call(__func__, [&] {
    network_in(network).backward(views_of(inputs, input_count), views_of(targets, target_count));
  });
}

lockstep_status lockstep_network_backward_from(lockstep_replica* network,
                                               const lockstep_array_view* inputs, int input_count,
                                               const lockstep_array_view* output_gradients,
                                               int output_count,
                                               const lockstep_array_view* input_gradients,
                                               int input_gradient_count) {
  return call(__func__, [&] {
    network_in(network).backward_from(views_of(inputs, input_count),
                                      views_of(output_gradients, output_count),
                                      views_of(input_gradients, input_gradient_count));
  });
}
