// The network on any CBLAS. It computes in f32, and rounds activations as the GPU stores them.
#include "../blas/blas.hpp"
#include "blas_threads.hpp"
#include "layers.hpp"
#include "narrow.hpp"

namespace train {
namespace {

/// c[m, n] = op(a)[m, k] op(b)[k, n] + beta c, all row-major.
void multiply(CBLAS_TRANSPOSE op_a, CBLAS_TRANSPOSE op_b, std::int64_t m, std::int64_t n,
              std::int64_t k, const float* a, const float* b, float beta, float* c) {
  cblas_sgemm(CblasRowMajor, op_a, op_b, m, n, k, 1, a, op_a == CblasTrans ? m : k, b,
              op_b == CblasTrans ? k : n, beta, c, n);
}

template <class Format>
class CpuNetwork final : public Network {
 public:
  CpuNetwork(ls::Team& team, const Dataset& data, const Plan& plan, const NetworkOptions& options)
      : data_(data),
        layers_(plan.layers),
        model_(team, plan.tensors, options.replica),
        widened_(plan.tensors.size()),
        labels_(plan.rows) {
    activations_.emplace_back(plan.rows * data.train.features);
    for (const Layer& layer : layers_) {
      activations_.emplace_back(plan.rows * layer.outputs);
      deltas_.emplace_back(plan.rows * layer.outputs);
    }
  }

  ls::Replica& model() override { return model_; }

  void step(const std::vector<ls::Grain>& grains, ls::Optimizer& optimizer,
            bool /*full*/) override {
    widen_parameters();
    for (const ls::Grain& grain : grains) {
      model_.begin(grain);
      gather(data_.train, {grain.samples, grain.samples + grain.count});
      forward(grain.count);
      model_.add_loss(softmax(grain.count).loss);
      backward(grain.count);
    }
    optimizer.step();
  }

  Score score(Split split, std::span<const std::int64_t> samples) override {
    widen_parameters();
    gather(data_[split], samples);
    forward(std::ssize(samples));
    return softmax(std::ssize(samples));
  }

 private:
  static constexpr bool is_narrow = !std::is_same_v<Format, Fp32>;

  void widen_parameters() {
    for (ls::TensorId id = 0; is_narrow && id < model_.size(); ++id) {
      const std::int64_t count = model_.tensor(id).count();
      const auto* from = static_cast<const typename Format::Stored*>(model_.values(id));
      widened_[id].resize(count);
      float* to = widened_[id].data();
#pragma omp simd
      for (std::int64_t i = 0; i < count; ++i) to[i] = Format::decode(from[i]);
    }
  }

  [[nodiscard]] const float* values(ls::TensorId id) const {
    return is_narrow ? widened_[id].data() : model_.values<float>(id);
  }

  template <class Input>
  static void copy_row(const Input* from, float* to, std::int64_t count) {
    constexpr float unit = std::is_same_v<Input, float> ? 1 : 255;
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) to[i] = Format::round(from[i] / unit);
  }

  void gather(const Samples& from, std::span<const std::int64_t> samples) {
    const std::int64_t width = from.features;
    for (std::size_t row = 0; row < samples.size(); ++row) {
      float* to = &activations_.front()[row * width];
      if (from.bytes.empty()) {
        copy_row(&from.floats[samples[row] * width], to, width);
      } else {
        copy_row(&from.bytes[samples[row] * width], to, width);
      }
      labels_[row] = from.labels[samples[row]];
    }
  }

  void forward(std::int64_t rows) {
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      const Layer& layer = layers_[i];
      const float* bias = values(layer.bias);
      float* out = activations_[i + 1].data();
      for (std::int64_t row = 0; row < rows; ++row) {
        std::copy_n(bias, layer.outputs, out + (row * layer.outputs));
      }
      multiply(CblasNoTrans, CblasTrans, rows, layer.outputs, layer.inputs, activations_[i].data(),
               values(layer.weight), 1, out);
      if (i + 1 < layers_.size()) rectify(out, rows * layer.outputs);
    }
  }

  /// Lets a NaN through, so that the step is skipped.
  static void rectify(float* x, std::int64_t count) {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) {
      const float rounded = Format::round(x[i]);
      x[i] = rounded < 0 ? 0 : rounded;
    }
  }

  /// Scores the logits, and leaves the scaled gradient of their summed loss in the last delta.
  Score softmax(std::int64_t rows) {
    const std::int64_t classes = data_.classes;
    const float scale = *model_.loss_scale();
    Score score;
    for (std::int64_t row = 0; row < rows; ++row) {
      const float* logits = &activations_.back()[row * classes];
      float* delta = &deltas_.back()[row * classes];
      const float* top = std::max_element(logits, logits + classes);
      const std::int32_t label = labels_[row];
      float total = 0;
      for (std::int64_t c = 0; c < classes; ++c) {
        delta[c] = std::exp(logits[c] - *top);
        total += delta[c];
      }
      for (std::int64_t c = 0; c < classes; ++c) {
        delta[c] = Format::round(((delta[c] / total) - (c == label ? 1 : 0)) * scale);
      }
      score.loss += std::log(total) + (*top - logits[label]);
      score.correct += top - logits == label ? 1 : 0;
    }
    return score;
  }

  void backward(std::int64_t rows) {
    for (std::size_t i = layers_.size(); i-- > 0;) {
      const Layer& layer = layers_[i];
      const float* delta = deltas_[i].data();
      add_rows(delta, rows, layer.outputs, model_.gradient<float>(layer.bias));
      model_.ready(layer.bias);
      multiply(CblasTrans, CblasNoTrans, layer.outputs, layer.inputs, rows, delta,
               activations_[i].data(), 1, model_.gradient<float>(layer.weight));
      model_.ready(layer.weight);
      if (i == 0) break;
      multiply(CblasNoTrans, CblasNoTrans, rows, layer.inputs, layer.outputs, delta,
               values(layer.weight), 0, deltas_[i - 1].data());
      mask(deltas_[i - 1].data(), activations_[i].data(), rows * layer.inputs);
    }
  }

  static void add_rows(const float* matrix, std::int64_t rows, std::int64_t width, float* sum) {
    for (std::int64_t row = 0; row < rows; ++row, matrix += width) {
#pragma omp simd
      for (std::int64_t i = 0; i < width; ++i) sum[i] += matrix[i];
    }
  }

  static void mask(float* delta, const float* activation, std::int64_t count) {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) {
      const float rounded = Format::round(delta[i]);
      delta[i] = activation[i] <= 0 ? 0 : rounded;
    }
  }

  const Dataset& data_;
  std::vector<Layer> layers_;
  ls::Replica model_;
  std::vector<std::vector<float>> widened_;      ///< f32 copies of 16-bit parameters.
  std::vector<std::vector<float>> activations_;  ///< The input of each layer, then the logits.
  std::vector<std::vector<float>> deltas_;       ///< The gradient at each layer's output.
  std::vector<std::int32_t> labels_;
};

}  // namespace

std::unique_ptr<Network> make_cpu_network(ls::Team& team, const Dataset& data, const Plan& plan,
                                          const NetworkOptions& options) {
  share_cores(team);
  // A BLAS rounds differently on different numbers of threads.
  if (options.replica.reproducible) blas::limit_threads(1);
  switch (options.precision) {
    case ls::bf16:
      return std::make_unique<CpuNetwork<Bf16>>(team, data, plan, options);
    case ls::f16:
      return std::make_unique<CpuNetwork<Fp16>>(team, data, plan, options);
    default:
      return std::make_unique<CpuNetwork<Fp32>>(team, data, plan, options);
  }
}

}  // namespace train
