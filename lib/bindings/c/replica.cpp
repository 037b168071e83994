#include "base/shape.hpp"
#include "bindings/c/handles.hpp"
#include "bindings/c/views.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

static_assert(LOCKSTEP_KIND_RANK_STATE == static_cast<int>(TensorKind::rank_state));
static_assert(LOCKSTEP_MEAN == static_cast<int>(Reduction::mean));
static_assert(LOCKSTEP_COMPRESS_FP16 == static_cast<int>(Compression::fp16));
static_assert(LOCKSTEP_ACCUMULATE_IN_PLACE == static_cast<int>(Accumulation::in_place));

namespace {

Tensor convert(const lockstep_tensor& given) {
  Tensor tensor(TensorKind{given.kind}, not_null(given.name, "name"), DType{given.type},
                shape_of(given.dimensions, given.shape), given.max_rows);
  if (given.values != nullptr) tensor = tensor.at(given.values);
  if (given.gradient != nullptr) tensor = tensor.gradient_at(given.gradient);
  if (given.gradient_type != given.type) tensor = tensor.gradient_as(DType{given.gradient_type});
  if (given.frozen) tensor = tensor.frozen();
  return given.uses != 1 ? tensor.uses(given.uses) : tensor;
}

std::vector<Tensor> convert(const std::vector<lockstep_tensor>& given) {
  std::vector<Tensor> tensors;
  for (const lockstep_tensor& tensor : given) {
    try {
      tensors.push_back(convert(tensor));
    } catch (const Error& error) {
      detail::fail(error.code(), "tensor {}: {}", tensors.size(), error.message());
    }
  }
  return tensors;
}

/// Points descriptions at the replica's own names and shapes, since the caller's may not last.
void borrow_from(const Replica& model, std::vector<lockstep_tensor>& tensors) {
  for (TensorId id = 0; lockstep_tensor & tensor : tensors) {
    tensor.size = sizeof tensor;
    tensor.name = model.tensor(id).name().c_str();
    tensor.shape = model.tensor(id).shape().data();
    ++id;
  }
}

}  // namespace

ReplicaOptions detail::c::convert_replica_options(const lockstep_replica_options* options) {
  const auto given = unpack(options, lockstep_replica_defaults(), "lockstep_replica_defaults()");
  return {.stream = given.stream,
          .grain = Reduction{given.grain},
          .result = Reduction{given.result},
          .compress = Compression{given.compress},
          .error_feedback = given.error_feedback,
          .reproducible = given.reproducible,
          .overlap = given.overlap,
          .bucket_bytes = given.bucket_bytes,
          .loss_scale = given.loss_scale,
          .loss_scale_interval = given.loss_scale_interval,
          .max_skipped = given.max_skipped,
          .check_every = given.check_every,
          .accumulation = Accumulation{given.accumulation}};
}

lockstep_status lockstep_replica_create(lockstep_team* team, const lockstep_tensor* tensors,
                                        int count, const lockstep_replica_options* options,
                                        lockstep_replica** model) {
  return call(__func__, [&] {
    std::vector<lockstep_tensor> given;
    std::vector<Tensor> described;
    ReplicaOptions chosen;
    prepare(team, model, [&] {
      if (count > detail::max_tensors) {
        detail::fail(ErrorCode::limit, "{} tensors are more than the limit of {}", count,
                     detail::max_tensors);
      }
      given = unpack_all(tensors, count, lockstep_parameter(nullptr, LOCKSTEP_F32, 0, nullptr),
                         "tensors", "lockstep_parameter() or the like");
      described = convert(given);
      chosen = convert_replica_options(options);
    });
    auto made = std::make_shared<Replica>(*team->team, described, chosen);
    borrow_from(*made, given);
    *model = make<lockstep_replica>(team->team, made, *made, nullptr, std::move(given));
  });
}

lockstep_status lockstep_replica_destroy(lockstep_replica** model) {
  return call(__func__, [&] { destroy(model); });
}

int lockstep_replica_size(const lockstep_replica* model) {
  return get(__func__, [&] { return open(model).model.size(); });
}

int lockstep_replica_find(const lockstep_replica* model, const char* name) {
  return get(__func__, [&] { return open(model).model.find(not_null(name, "name")); });
}

const lockstep_tensor* lockstep_replica_tensor(const lockstep_replica* model, int id) {
  return get(__func__, [&] {
    (void)open(model).model.tensor(id);  // Refuses a bad id.
    return &model->tensors[static_cast<std::size_t>(id)];
  });
}

lockstep_stream lockstep_replica_stream(const lockstep_replica* model) {
  return get(__func__, [&] { return open(model).model.stream(); });
}

void* lockstep_replica_values(const lockstep_replica* model, int id) {
  return get(__func__, [&] { return open(model).model.values(id); });
}

void* lockstep_replica_gradient(const lockstep_replica* model, int id) {
  return get(__func__, [&] { return open(model).model.gradient(id); });
}

lockstep_status lockstep_replica_replicate(lockstep_replica* model, int root) {
  return call(__func__, [&] { open(model).model.replicate(root); });
}

lockstep_status lockstep_replica_changed(lockstep_replica* model) {
  return call(__func__, [&] { open(model).model.changed(); });
}

lockstep_status lockstep_replica_on_update(lockstep_replica* model, void (*callback)(void*),
                                           void* context) {
  return call(__func__, [&] {
    std::function<void()> bound;
    if (callback != nullptr) bound = [=] { callback(context); };
    open(model).model.on_update(bound);
  });
}

lockstep_status lockstep_replica_observe(lockstep_replica* model,
                                         lockstep_status (*observer)(lockstep_event, void*),
                                         void* context) {
  return call(__func__, [&] {
    lockstep_replica& replica = open(model);
    detail::require(observer != nullptr, "`observer` is a null pointer");
    replica.observers.push_back(replica.model.observe([=](ReplicaEvent event) {
      if (const lockstep_status status = observer(static_cast<int>(event), context)) {
        detail::fail(ErrorCode{status}, "an observer refused: {}", lockstep_last_message());
      }
    }));
  });
}

const char* lockstep_reduce_method_name(lockstep_reduce_method method) {
  return get(__func__, [&] { return name_of(ReduceMethod{method}); });
}

lockstep_reduce_method lockstep_replica_reduce_method(const lockstep_replica* model) {
  return get(__func__, [&] { return static_cast<int>(open(model).model.reduce_method()); });
}

bool lockstep_replica_frozen(const lockstep_replica* model, int id) {
  return get(__func__, [&] { return open(model).model.frozen(id); });
}

lockstep_status lockstep_replica_broadcast_buffers(lockstep_replica* model, int root) {
  return call(__func__, [&] { open(model).model.broadcast_buffers(root); });
}

lockstep_status lockstep_replica_average_buffers(lockstep_replica* model) {
  return call(__func__, [&] { open(model).model.average_buffers(); });
}

lockstep_status lockstep_replica_check_identical(lockstep_replica* model) {
  return call(__func__, [&] { open(model).model.check_identical(); });
}

lockstep_status lockstep_replica_freeze(lockstep_replica* model, int id, bool frozen) {
  return call(__func__, [&] { open(model).model.freeze(id, frozen); });
}

lockstep_status lockstep_replica_begin(lockstep_replica* model, const lockstep_grain* grain) {
  return call(__func__, [&] { open(model).model.begin(grain_of(grain)); });
}

bool lockstep_replica_in_grain(const lockstep_replica* model) {
  return get(__func__, [&] { return open(model).model.in_grain(); });
}

lockstep_status lockstep_replica_set_weight(lockstep_replica* model, double weight) {
  return call(__func__, [&] { open(model).model.set_weight(weight); });
}

lockstep_status lockstep_replica_add_loss(lockstep_replica* model, double loss) {
  return call(__func__, [&] { open(model).model.add_loss(loss); });
}

double* lockstep_replica_loss_slot(const lockstep_replica* model) {
  return get(__func__, [&] { return open(model).model.loss_slot(); });
}

const float* lockstep_replica_loss_scale(const lockstep_replica* model) {
  return get(__func__, [&] { return open(model).model.loss_scale(); });
}

lockstep_status lockstep_replica_ready(lockstep_replica* model, int id) {
  return call(__func__, [&] { open(model).model.ready(id); });
}

lockstep_status lockstep_replica_ready_on(lockstep_replica* model, int id, lockstep_stream stream) {
  return call(__func__, [&] { open(model).model.ready(id, stream); });
}

lockstep_status lockstep_replica_hand_over(lockstep_replica* model, int id, void* gradient) {
  return call(__func__, [&] { open(model).model.hand_over(id, gradient); });
}

lockstep_status lockstep_replica_hand_over_on(lockstep_replica* model, int id, void* gradient,
                                              lockstep_stream stream) {
  return call(__func__, [&] { open(model).model.hand_over(id, gradient, stream); });
}

lockstep_status lockstep_replica_add_rows(lockstep_replica* model, int id, const int64_t* indices,
                                          const void* values, int64_t count, int64_t first_row) {
  return call(__func__, [&] { open(model).model.add_rows(id, indices, values, count, first_row); });
}

lockstep_status lockstep_replica_finish(lockstep_replica* model) {
  return call(__func__, [&] { open(model).model.finish(); });
}

lockstep_status lockstep_replica_assess(lockstep_replica* model) {
  return call(__func__, [&] { open(model).model.assess(); });
}

const lockstep_step_results* lockstep_replica_latest(lockstep_replica* model) {
  return get(__func__, [&]() -> const lockstep_step_results* {
    const auto [step, loss, weight, norm, skipped] = open(model).model.latest();
    return &(model->latest = {step, loss, weight, norm, skipped});
  });
}

lockstep_status lockstep_replica_clear(lockstep_replica* model) {
  return call(__func__, [&] { open(model).model.clear(); });
}

lockstep_status lockstep_replica_loss(const lockstep_replica* model, double* loss) {
  return deliver(__func__, loss, "loss", [&] { return open(model).model.loss(); });
}

lockstep_status lockstep_replica_weight(const lockstep_replica* model, double* weight) {
  return deliver(__func__, weight, "weight", [&] { return open(model).model.weight(); });
}

lockstep_status lockstep_replica_gradient_norm(const lockstep_replica* model, double* norm) {
  return deliver(__func__, norm, "norm", [&] { return open(model).model.gradient_norm(); });
}

lockstep_status lockstep_replica_gradient_norm_of(const lockstep_replica* model, int id,
                                                  double* norm) {
  return deliver(__func__, norm, "norm", [&] { return open(model).model.gradient_norm_of(id); });
}

lockstep_status lockstep_replica_idle(const lockstep_replica* model, bool* idle) {
  return deliver(__func__, idle, "idle", [&] { return open(model).model.idle(); });
}

lockstep_status lockstep_replica_used(const lockstep_replica* model, int id, bool* used) {
  return deliver(__func__, used, "used", [&] { return open(model).model.used(id); });
}

lockstep_status lockstep_replica_nonfinite_tensor(const lockstep_replica* model, int* id) {
  return deliver(__func__, id, "id", [&] { return open(model).model.nonfinite_tensor(); });
}

lockstep_status lockstep_replica_skipped_steps(const lockstep_replica* model, int64_t* steps) {
  return deliver(__func__, steps, "steps", [&] { return open(model).model.skipped_steps(); });
}

lockstep_status lockstep_replica_rows(const lockstep_replica* model, int id,
                                      const int64_t** indices, const void** values,
                                      int64_t* count) {
  return call(__func__, [&] {
    const Rows rows = open(model).model.rows(id);
    *not_null(indices, "indices") = rows.indices;
    *not_null(values, "values") = rows.values;
    *not_null(count, "count") = rows.count;
  });
}
