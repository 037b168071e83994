#include "base/access.hpp"
#include "step/replica_state.hpp"

namespace lockstep {

using namespace detail;

namespace {

ReplicaState& state_of(const Replica& replica) { return Access::state_as<ReplicaState>(replica); }
const Model& model_of(const Replica& replica) { return state_of(replica).model(); }
Verdict verdict_of(const Replica& replica) { return state_of(replica).judge().wait_for_verdict(); }

}  // namespace

const char* name_of(ReduceMethod method) {
  constexpr std::array names = {"allreduce", "partitioned", "shared_memory"};
  require_known(method, ReduceMethod::shared_memory, "way to reduce");
  return names[static_cast<std::size_t>(method)];
}

Replica::Replica(Team& team, const std::vector<Tensor>& tensors, Sized<ReplicaOptions> options)
    : Trackable(std::make_shared<ReplicaState>(Access::state(team), tensors, unpack(options))) {}

int Replica::size() const { return model_of(*this).storage.size(); }

TensorId Replica::find(const std::string& name) const {
  const auto& ids = model_of(*this).ids;
  const auto found = ids.find(name);
  require(found != ids.end(), "the replica has no tensor named \"{}\"", name);
  return found->second;
}

const Tensor& Replica::tensor(TensorId id) const {
  std::ignore = model_of(*this).at(id);
  return model_of(*this).tensors[id];
}

Stream Replica::stream() const { return model_of(*this).stream(); }

void* Replica::values(TensorId id) const { return model_of(*this).at(id).values; }

void* Replica::gradient(TensorId id) const {
  const Stored& stored = model_of(*this).at(id);
  require(stored.spec->dense(), "\"{}\" has no dense gradient: {}", stored.spec->name,
          stored.spec->trained() ? "a table takes add_rows" : "it is not trained");
  ++state_of(*this).gradient_requests();
  return stored.gradient;
}

std::int64_t detail::gradient_requests(const Replica& replica) {
  return state_of(replica).gradient_requests();
}

void* Replica::values_as(TensorId id, DType type) const {
  const Tensor& described = tensor(id);
  require(described.type() == type, "the values of \"{}\" are {}, not {}", described.name(),
          name_of(described.type()), name_of(type));
  return values(id);
}

void* Replica::gradient_as(TensorId id, DType type) const {
  void* const data = gradient(id);
  const Tensor& described = tensor(id);
  require(described.gradient_type() == type, "the gradient of \"{}\" is {}, not {}",
          described.name(), name_of(described.gradient_type()), name_of(type));
  return data;
}

void Replica::replicate(int root) { state_of(*this).replicate(root); }
void Replica::changed() { state_of(*this).changed(); }

void Replica::broadcast_buffers(int root) { state_of(*this).broadcast_buffers(root); }
void Replica::average_buffers() { state_of(*this).average_buffers(); }
void Replica::check_identical() { state_of(*this).check_identical(); }
void Replica::freeze(TensorId id, bool frozen) { state_of(*this).freeze(id, frozen); }

void Replica::on_update(std::function<void()> callback) {
  state_of(*this).set_on_update(std::move(callback));
}

bool Replica::frozen(TensorId id) const {
  std::ignore = model_of(*this).at(id);
  return model_of(*this).frozen[id];
}

std::shared_ptr<void> Replica::observe(std::function<void(ReplicaEvent)> observer) {
  require(observer != nullptr, "observe was given an empty function");
  return state_of(*this).observers().add(std::move(observer));
}

ReduceMethod Replica::reduce_method() const { return state_of(*this).pipeline().method(); }

void Replica::begin(const Grain& grain) { state_of(*this).begin(grain); }
bool Replica::in_grain() const { return state_of(*this).grains().open(); }
void Replica::set_weight(double weight) { state_of(*this).grains().set_weight(weight); }
void Replica::add_loss(double loss) { state_of(*this).grains().add_loss(loss); }
double* Replica::loss_slot() const { return &model_of(*this).history.data()->loss_slot; }
const float* Replica::loss_scale() const { return &model_of(*this).history.data()->loss_scale; }
void Replica::ready(TensorId id) { ready(id, stream()); }
void Replica::ready(TensorId id, Stream stream) { state_of(*this).grains().ready(id, stream); }

void Replica::hand_over(TensorId id, void* gradient) { hand_over(id, gradient, stream()); }
void Replica::hand_over(TensorId id, void* gradient, Stream stream) {
  state_of(*this).grains().hand_over(id, gradient, stream);
}

void Replica::add_rows(TensorId id, const std::int64_t* indices, const void* values,
                       std::int64_t count, std::int64_t first_row) {
  state_of(*this).grains().add_rows(id, indices, values, count, first_row);
}

void Replica::finish() { state_of(*this).finish(); }
void Replica::assess() { state_of(*this).assess(); }
void Replica::clear() { state_of(*this).clear(); }

double Replica::loss() const { return verdict_of(*this).loss; }
double Replica::weight() const { return verdict_of(*this).weight; }
double Replica::gradient_norm() const { return verdict_of(*this).norm; }
bool Replica::idle() const { return verdict_of(*this).idle; }
TensorId Replica::nonfinite_tensor() const { return verdict_of(*this).nonfinite_tensor; }
std::int64_t Replica::skipped_steps() const { return verdict_of(*this).skipped; }

StepResults Replica::latest() const { return state_of(*this).judge().latest_results(); }

double Replica::gradient_norm_of(TensorId id) const {
  const TensorSpec& spec = *model_of(*this).at(id).spec;
  require(spec.trained(), "\"{}\" is not trained, so it has no gradient", spec.name);
  state_of(*this).grains().require_between_steps("gradient_norm_of");
  return state_of(*this).judge().norm_of(id);
}

bool Replica::used(TensorId id) const {
  std::ignore = model_of(*this).at(id);
  return state_of(*this).judge().was_used(id);
}

Rows Replica::rows(TensorId id) const {
  const TableSum& table = state_of(*this).tables().at(id);
  if (!state_of(*this).finished() || state_of(*this).assessed()) {
    fail(ErrorCode::invalid_state, "a table's rows are there only between finish and clear");
  }
  model_of(*this).team.streams().wait_for(stream());
  return table.rows();
}

}  // namespace lockstep
