#include <lockstep/network.hpp>

#include "base/array_view.hpp"
#include "base/floating_point.hpp"
#include "data/permutation.hpp"
#include "network/open_engine.hpp"
#include "step/replica_state.hpp"

namespace lockstep {
namespace detail::inline network {
namespace {

std::vector<Tensor> tensors_of(const Engine& engine) {
  std::vector<Tensor> tensors;
  for (const auto& [name, type, shape, is_parameter, is_frozen] : engine.tensors()) {
    const Tensor tensor = is_parameter ? parameter(name, type, shape) : buffer(name, type, shape);
    tensors.push_back(is_frozen ? tensor.frozen() : tensor);
  }
  return tensors;
}

class NetworkState final : public ReplicaState {
 public:
  /// Collective.
  NetworkState(std::shared_ptr<TeamState> team, std::string path, std::unique_ptr<Engine> engine,
               const ReplicaOptions& options)
      : ReplicaState(std::move(team), tensors_of(*engine), options),
        path_(std::move(path)),
        engine_(std::move(engine)),
        observer_(observers().add([this](ReplicaEvent event) {
          if (event == ReplicaEvent::finish) end_grains();
        })) {
    StepHistory* const history = model().history.data();
    ReplicaMemory memory{{}, &history->loss_slot, &history->loss_scale};
    for (TensorId id = 0; id < model().storage.size(); ++id)
      memory.values.push_back(model().storage[id].values);
    model().team.agreement().agree([&] {
      const DeviceScope scope = model().device().enter();
      naming_network(path_, [&] { engine_->move_to(memory); });
    });
  }

  /// A rank that leaves because a pass has failed tells the others why.
  ~NetworkState() override {
    if (last_failure_ && unwind_.unwinding()) model().team.monitor().give_up(*last_failure_);
    warn_on_error([&] {
      const DeviceScope scope = model().device().enter();
      engine_.reset();
    });
  }
  NetworkState(const NetworkState&) = delete;
  NetworkState& operator=(const NetworkState&) = delete;

  void forward(const ArrayViews& inputs, const ArrayViews& outputs) {
    run(Pass::forward, inputs, {}, outputs);
  }

  void add_to_grain(Pass pass, const ArrayViews& inputs, const ArrayViews& given,
                    const ArrayViews& results) {
    grains().require_grain("backward");
    if (grain_ != grains().begun()) start_grain();
    try {
      take(run(pass, inputs, given, results));
    } catch (const Error& error) {
      grain_failure_ = error;
      throw;
    }
    grain_failure_.reset();
    ++passes_in_grain_;
  }

  std::vector<SavedArray> arrays() override {
    std::vector<SavedArray> arrays = ReplicaState::arrays();
    arrays.push_back(optional_array("network", "steps", &steps_));
    return arrays;
  }

 private:
  void start_grain() {
    grain_ = grains().begun();
    engine_->release_gradients();
    is_ready_.assign(model().storage.size(), false);
    passes_in_grain_ = 0;
    if (!step_failure_) step_failure_ = grain_failure_;
    grain_failure_.reset();
  }

  /// Refuses the step, on every rank, if one of its grains lacks a gradient.
  void end_grains() {
    const std::optional<Error> failure = step_failure_ ? step_failure_ : grain_failure_;
    step_failure_ = grain_failure_ = {};
    if (failure) throw Error(*failure);
    ++steps_;
  }

  /// A grain that has no seed of its own gets one from its place in the run.
  [[nodiscard]] std::uint64_t next_seed() {
    const Grain& grain = grains().current();
    const int rank = model().options.reproducible ? 0 : model().team.rank();
    const std::uint64_t seed =
        grain.seed != 0 ? grain.seed : derive_seed(derive_seed(steps_, grain.index), rank);
    return passes_in_grain_ == 0 ? seed : derive_seed(seed, passes_in_grain_);
  }

  [[nodiscard]] std::vector<Operand> operands(const ArrayViews& arrays, const char* kind) const {
    std::vector<Operand> operands;
    for (const ArrayView& array : arrays) {
      const std::string what = fmt::format("{} {}", kind, operands.size() + 1);
      require(checked_bytes(array, what) > 0, "{} is {}, which is empty", what, describe(array));
      operands.push_back({&array, model().device().space_of(array.data(), what) == Space::device});
    }
    return operands;
  }

  /// Whether the pass must copy between the host and a GPU.
  [[nodiscard]] bool crosses(const PassCall& call) const {
    const auto all_on_gpu = [](const auto& list) {
      return std::ranges::all_of(list, &Operand::on_gpu);
    };
    return model().device().space() == Space::device &&
           !(all_on_gpu(call.inputs) && all_on_gpu(call.given) && all_on_gpu(call.results));
  }

  void check_capture(const PassCall& call) {
    bool& has_run = has_run_[static_cast<std::size_t>(call.pass)];
    if (call.capturing && (!has_run || crosses(call))) {
      fail(ErrorCode::invalid_state,
           "a CUDA graph can capture a pass only on arrays in device memory, and only after the "
           "same pass has run once outside a graph");
    }
    has_run = true;
  }

  std::vector<ComputedGradient> run(Pass pass, const ArrayViews& inputs, const ArrayViews& given,
                                    const ArrayViews& results) {
    last_failure_.reset();
    try {
      return naming_network(path_, [&] {
        return launch({pass, operands(inputs, "input"), operands(given, name_of_given(pass)),
                       operands(results, name_of_results(pass))});
      });
    } catch (const Error& error) {
      last_failure_ = error;
      throw;
    }
  }

  std::vector<ComputedGradient> launch(PassCall call) {
    call.capturing = capturing_ = model().device().capturing(stream());
    check_capture(call);
    if (call.pass == Pass::forward) {
      call.seed = derive_seed(derive_seed(~steps_, model().team.rank()), evaluations_++);
    } else {
      if (masters() != nullptr) masters()->require_trained_values("backward");
      call.seed = next_seed();
      for (TensorId id = 0; id < model().storage.size(); ++id)
        call.trains.push_back(model().storage[id].spec->trained() && !model().frozen[id]);
    }
    // A copy with pageable memory would wait for the stream inside CUDA, with no deadline.
    if (crosses(call)) model().team.streams().wait_for(stream());
    std::vector<ComputedGradient> gradients;
    {
      const DefaultArithmetic arithmetic;
      const DeviceScope scope = model().device().enter();
      gradients = engine_->run(call);
    }
    if (crosses(call)) model().team.streams().wait_for(stream());
    return gradients;
  }

  void take(const std::vector<ComputedGradient>& gradients) {
    // A graph's replays add to the replica's own gradient, and one that is handed over in the same
    // grain would hide that.
    has_graph_ = has_graph_ || capturing_;
    const bool may_hand_over = capturing_ || !has_graph_;
    for (const auto& [id, data] : gradients) {
      if (!is_ready_[id] && may_hand_over) {
        grains().hand_over(id, data, stream());
      } else {
        accumulator().handed_over().add_now(id, data, stream());
        if (!is_ready_[id]) grains().ready(id, stream());
      }
      is_ready_[id] = true;
    }
  }

  UnwindDetector unwind_;
  std::string path_;
  std::unique_ptr<Engine> engine_;
  std::shared_ptr<void> observer_;
  std::int64_t steps_ = 0;
  std::int64_t evaluations_ = 0;
  std::int64_t grain_ = 0;  ///< The last one that has had a pass.
  std::int64_t passes_in_grain_ = 0;
  std::vector<bool> is_ready_;
  std::array<bool, 3> has_run_ = {};  ///< For each kind of pass.
  bool capturing_ = false;            ///< Whether the last pass was captured.
  bool has_graph_ = false;
  std::optional<Error> last_failure_;   ///< Of the last pass.
  std::optional<Error> grain_failure_;  ///< Of this grain's last backward pass.
  std::optional<Error> step_failure_;   ///< The same for one of the step's earlier grains.
};

std::shared_ptr<NetworkState> make_network(const std::shared_ptr<TeamState>& team,
                                           const std::string& path, Sized<ReplicaOptions> given,
                                           const std::string& loss) {
  team->collectives().enter("Network()");
  ReplicaOptions options = unpack(given);
  options.grain = Reduction::mean;
  options.overlap = false;
  return std::make_shared<NetworkState>(team, path, open_engine(*team, path, loss, options),
                                        options);
}

NetworkState& network_of(const Network& network) { return Access::state_as<NetworkState>(network); }

}  // namespace
}  // namespace detail::inline network

Network::Network(Team& team, const std::string& path, detail::Sized<ReplicaOptions> options,
                 const std::string& loss)
    : Replica(detail::make_network(detail::Access::state(team), path, options, loss)) {}

void Network::forward(const ArrayViews& inputs, const ArrayViews& outputs) {
  detail::network_of(*this).forward(inputs, outputs);
}

void Network::backward(const ArrayViews& inputs, const ArrayViews& targets) {
  detail::network_of(*this).add_to_grain(detail::Pass::backward, inputs, targets, {});
}

void Network::backward_from(const ArrayViews& inputs, const ArrayViews& output_gradients,
                            const ArrayViews& input_gradients) {
  detail::network_of(*this).add_to_grain(detail::Pass::adjoint, inputs, output_gradients,
                                         input_gradients);
}

}  // namespace lockstep
