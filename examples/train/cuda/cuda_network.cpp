// The network on cuBLAS. The data stay on the GPU, and a step neither allocates nor waits.
#include <array>

#include "../layers.hpp"
#include "handles.hpp"
#include "kernels.hpp"

namespace train {
namespace {

using Bytes = cuda::Memory<std::byte>;

/// cuBLAS picks its kernels by alignment, so a grain must find the same wherever it lies.
constexpr std::int64_t alignment = 256;
constexpr std::size_t blas_workspace_bytes = std::size_t{32} << 20;
/// The library orders its buckets and NCCL connects during the first steps.
constexpr int steps_before_capture = 2;

cudaDataType cuda_type(ls::DType type) {
  if (type == ls::bf16) return CUDA_R_16BF;
  return type == ls::f16 ? CUDA_R_16F : CUDA_R_32F;
}

ls::ReplicaOptions on_stream(ls::ReplicaOptions options, ls::Stream stream) {
  options.stream = stream;
  return options;
}

/// A copy of some samples on the GPU.
class Resident {
 public:
  Resident(ls::Team& team, const Samples& samples, ls::Stream stream)
      : features_(samples.features),
        bytes_(upload(team, samples.bytes, stream)),
        floats_(upload(team, samples.floats, stream)),
        labels_(upload(team, samples.labels, stream)) {}

  [[nodiscard]] kernels::Source source() const {
    return {features_, bytes_.get(), floats_.get(), labels_.get()};
  }

 private:
  template <class T>
  static cuda::Memory<T> upload(ls::Team& team, const std::vector<T>& values, ls::Stream stream) {
    auto memory = cuda::allocate<T>(values.size());
    if (memory) team.copy(memory.get(), values.data(), values.size() * sizeof(T), stream);
    return memory;
  }

  std::int64_t features_;
  cuda::Memory<std::uint8_t> bytes_;
  cuda::Memory<float> floats_;
  cuda::Memory<std::int32_t> labels_;
};

class CudaNetwork final : public Network {
 public:
  CudaNetwork(ls::Team& team, const Dataset& data, const Plan& plan, const NetworkOptions& options)
      : team_(team),
        layers_(plan.layers),
        stream_(cuda::make_stream()),
        on_{stream_.get(), options.precision},
        model_(team, plan.tensors, on_stream(options.replica, on_.stream)),
        train_(team, data.train, on_.stream),
        test_(team, data.test, on_.stream),
        grain_rows_(plan.grain_rows),
        // Staging through MPI is work for the host, which a graph cannot replay.
        may_capture_(options.graph && team.transport() != ls::TransportKind::mpi) {
    allocate_buffers(plan);
    start_blas();
  }

  ls::Replica& model() override { return model_; }

  void step(const std::vector<ls::Grain>& grains, ls::Optimizer& optimizer, bool full) override {
    // Only the choice of samples differs between full steps, so all the rest can be replayed.
    for (std::size_t slot = 0; slot < grains.size(); ++slot) {
      const ls::Grain& grain = grains[slot];
      kernels::gather(on_, train_.source(), {grain.samples, grain.samples + grain.count},
                      inputs(slot), labels(slot));
    }
    if (full && may_capture_ && ++full_steps_ > steps_before_capture) {
      if (!graph_) graph_ = cuda::capture(on_.stream, [&] { learn(grains, optimizer); });
      cuda::check(cudaGraphLaunch(graph_.get(), on_.stream), "launch a step");
      optimizer.replayed();
    } else {
      learn(grains, optimizer);
    }
  }

  Score score(Split split, std::span<const std::int64_t> samples) override {
    const Resident& from = split == Split::train ? train_ : test_;
    kernels::gather(on_, from.source(), samples, inputs(0), labels(0));
    forward(0, static_cast<int>(samples.size()));
    std::array<kernels::RowScore, score_rows> rows{};
    team_.copy(rows.data(), scores_.get(), samples.size() * sizeof rows[0], on_.stream);
    Score score;
    for (const kernels::RowScore& row : rows) {
      score.loss += row.loss;
      score.correct += row.correct;
    }
    return score;
  }

 private:
  void allocate_buffers(const Plan& plan) {
    const std::int64_t element = ls::size_of(on_.type);
    const std::int64_t row_bytes = layers_.front().inputs * element;
    slot_bytes_ = ((plan.grain_rows * row_bytes) + alignment - 1) / alignment * alignment;
    inputs_ = cuda::allocate<std::byte>(std::max(plan.grains * slot_bytes_, plan.rows * row_bytes));
    labels_ = cuda::allocate<std::int32_t>(std::max(plan.grains * plan.grain_rows, plan.rows));
    for (const Layer& layer : layers_) {
      const std::int64_t bytes = plan.rows * layer.outputs * element;
      if (&layer != &layers_.back()) hidden_.push_back(cuda::allocate<std::byte>(bytes));
      deltas_.push_back(cuda::allocate<std::byte>(bytes));
    }
    logits_ = cuda::allocate<float>(plan.rows * layers_.back().outputs);
    scores_ = cuda::allocate<kernels::RowScore>(plan.rows);
  }

  void start_blas() {
    cublasHandle_t handle = nullptr;
    cuda::check(cublasCreate(&handle), "start");
    blas_.reset(handle);
    cuda::check(cublasSetStream(handle, on_.stream), "use a stream");
    // With a workspace of its own, cuBLAS does the same in a graph as outside one.
    workspace_ = cuda::allocate<std::byte>(blas_workspace_bytes);
    cuda::check(cublasSetWorkspace(handle, workspace_.get(), blas_workspace_bytes),
                "use a workspace");
    cuda::check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
                "sum in f32");
  }

  // Each of a step's grains has a slot for its samples.
  [[nodiscard]] void* inputs(std::size_t slot) const {
    return inputs_.get() + (slot * slot_bytes_);
  }
  [[nodiscard]] std::int32_t* labels(std::size_t slot) const {
    return labels_.get() + (slot * grain_rows_);
  }
  [[nodiscard]] const void* input_of(std::size_t layer, std::size_t slot) const {
    return layer == 0 ? inputs(slot) : hidden_[layer - 1].get();
  }

  /// c[m, n] = op(a)[m, k] op(b)[k, n] + beta c, all row-major. A `float* c` is f32 in any mode.
  template <class Output>
  void multiply(cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const void* a,
                const void* b, float beta, Output* c) {
    const float one = 1;
    const cudaDataType type = cuda_type(on_.type);
    const cudaDataType c_type = std::is_same_v<Output, float> ? CUDA_R_32F : type;
    // cuBLAS is column-major, so it is asked for the transpose.
    cuda::check(cublasGemmEx(blas_.get(), op_b, op_a, n, m, k, &one, b, type,
                             op_b == CUBLAS_OP_T ? k : n, a, type, op_a == CUBLAS_OP_T ? m : k,
                             &beta, c, c_type, n, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
                "multiply");
  }

  void learn(const std::vector<ls::Grain>& grains, ls::Optimizer& optimizer) {
    for (std::size_t slot = 0; slot < grains.size(); ++slot) {
      model_.begin(grains[slot]);
      forward(slot, static_cast<int>(grains[slot].count));
      backward(slot, static_cast<int>(grains[slot].count));
    }
    optimizer.step();
  }

  void forward(std::size_t slot, int rows) {
    for (std::size_t i = 0; i < hidden_.size(); ++i) {
      const Layer& layer = layers_[i];
      multiply(CUBLAS_OP_N, CUBLAS_OP_T, rows, layer.outputs, layer.inputs, input_of(i, slot),
               model_.values(layer.weight), 0, hidden_[i].get());
      kernels::add_bias_and_rectify(on_, hidden_[i].get(), model_.values(layer.bias), rows,
                                    layer.outputs);
    }
    const Layer& last = layers_.back();
    multiply(CUBLAS_OP_N, CUBLAS_OP_T, rows, last.outputs, last.inputs,
             input_of(hidden_.size(), slot), model_.values(last.weight), 0, logits_.get());
    kernels::softmax(on_, logits_.get(), model_.values(last.bias), labels(slot),
                     model_.loss_scale(), rows, last.outputs, deltas_.back().get(), scores_.get());
    cuda::check(cudaGetLastError(), "launch the forward pass");
  }

  void backward(std::size_t slot, int rows) {
    const Layer& last = layers_.back();
    kernels::output_bias_gradient(on_, deltas_.back().get(), scores_.get(), rows, last.outputs,
                                  model_.gradient<float>(last.bias), model_.loss_slot());
    for (std::size_t i = layers_.size(); i-- > 0;) {
      const Layer& layer = layers_[i];
      model_.ready(layer.bias);
      multiply(CUBLAS_OP_T, CUBLAS_OP_N, layer.outputs, layer.inputs, rows, deltas_[i].get(),
               input_of(i, slot), 1, model_.gradient<float>(layer.weight));
      model_.ready(layer.weight);
      if (i == 0) break;
      multiply(CUBLAS_OP_N, CUBLAS_OP_N, rows, layer.inputs, layer.outputs, deltas_[i].get(),
               model_.values(layer.weight), 0, deltas_[i - 1].get());
      kernels::hidden_bias_gradient(on_, deltas_[i - 1].get(), hidden_[i - 1].get(), rows,
                                    layer.inputs, model_.gradient<float>(layers_[i - 1].bias));
    }
    cuda::check(cudaGetLastError(), "launch the backward pass");
  }

  ls::Team& team_;
  std::vector<Layer> layers_;
  cuda::Stream stream_;
  kernels::Launch on_;
  ls::Replica model_;
  Resident train_;
  Resident test_;

  std::int64_t grain_rows_;
  std::int64_t slot_bytes_ = 0;
  Bytes inputs_;
  cuda::Memory<std::int32_t> labels_;
  std::vector<Bytes> hidden_;
  cuda::Memory<float> logits_;
  std::vector<Bytes> deltas_;  ///< The gradient at each layer's output.
  cuda::Memory<kernels::RowScore> scores_;
  Bytes workspace_;
  cuda::Blas blas_;

  bool may_capture_;
  std::int64_t full_steps_ = 0;
  cuda::Graph graph_;  ///< Destroyed first: NCCL cannot end while a graph still uses it.
};

}  // namespace

std::unique_ptr<Network> make_cuda_network(ls::Team& team, const Dataset& data, const Plan& plan,
                                           const NetworkOptions& options) {
  return std::make_unique<CudaNetwork>(team, data, plan, options);
}

}  // namespace train
