#include "stand_in/fixtures.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>

TEST_LAUNCHES("cpu:8 two-hosts:5 threads timeout:300");

namespace lockstep::stand_in {
namespace {

constexpr float first_value = 64;
constexpr TensorId table_id = 2;
constexpr std::int64_t row_width = 8;
constexpr std::int64_t trained_row = 3;

std::vector<Tensor> learner_tensors() {
  return {parameter("tiny", f32, {1}), parameter("large", f32, {300'001}),
          table("rows", f32, {100, row_width}, 1)};
}

ReplicaOptions on_stream(ReplicaOptions options, Stream stream) {
  options.stream = stream;
  return options;
}

}  // namespace

FreshMachine::FreshMachine() {
  unsetenv("LOCKSTEP_DEVICE");
  reset();
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL,
                      &comms_.emplace_back());
  MPI_Comm_rank(comms_.front(), &local_rank);
  MPI_Comm_size(comms_.front(), &local_size);
}

FreshMachine::~FreshMachine() {
  for (MPI_Comm& comm : comms_) MPI_Comm_free(&comm);
}

MPI_Comm FreshMachine::split(int colour) {
  MPI_Comm_split(MPI_COMM_WORLD, colour, 0, &comms_.emplace_back());
  return comms_.back();
}

boost::test_tools::predicate_result leaves_clean(const std::set<int>& gpus) {
  const Record all = record();
  boost::test_tools::predicate_result result(all.contexts == gpus && all.unreleased == 0 &&
                                             all.failed_calls.empty());
  result.message() << fmt::format("contexts on {}, {} unreleased, failed calls {}", all.contexts,
                                  all.unreleased, all.failed_calls);
  return result;
}

TransportKind best_transport() {
  return versions().nccl.empty() ? TransportKind::mpi : TransportKind::nccl;
}

std::shared_ptr<float> allocate_floats(std::int64_t count) {
  void* data = nullptr;
  if (cudaMalloc(&data, count * sizeof(float)) != cudaSuccess) throw std::bad_alloc();
  return {static_cast<float*>(data), cudaFree};
}

std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return {stream, cudaStreamDestroy};
}

LongKernel::LongKernel(Stream stream) {
  launch(stream, [end = end_.get_future().share()] { end.wait(); });
}

Learner::Learner(Team& team, const std::string& folder, ReplicaOptions options,
                 const OptimizerOptions& optimizer_options)
    : team(team),
      model(team, learner_tensors(), on_stream(options, stream.get())),
      optimizer(model, SGD{.lr = 1}, optimizer_options),
      checkpoints(team, (test::scratch() / folder).string()) {
  checkpoints.track(model, optimizer);
}

void Learner::initialise() {
  const int root = team.size() - 1;
  for (TensorId id = 0; id < model.size() && team.rank() == root; ++id) {
    launch(stream.get(), [values = model.values<float>(id), count = model.tensor(id).count()] {
      std::fill_n(values, count, first_value);
    });
  }
  model.replicate(root);
}

void Learner::step() {
  // The ranks' gradients differ, and their mean is 1.
  const auto mine = static_cast<float>((2 * team.rank()) - team.size() + 2);
  model.begin({.index = team.rank()});
  auto* const index = reinterpret_cast<std::int64_t*>(row.get());
  float* const row_gradient = row.get() + row_width;
  launch(stream.get(), [=] {
    *index = trained_row;
    std::fill_n(row_gradient, row_width, mine);
  });
  model.add_rows(table_id, index, row_gradient, 1);
  for (const TensorId id : {1, 0}) {
    launch(stream.get(),
           [mine, all = std::span(model.gradient<float>(id), model.tensor(id).count())] {
             for (float& gradient : all) gradient += mine;
           });
    model.ready(id);
  }
  optimizer.step();
}

bool Learner::has_taken(int steps) {
  for (TensorId id = 0; id < model.size(); ++id) {
    std::vector<float> values(model.tensor(id).count());
    team.copy(values.data(), model.values(id), std::ssize(values) * size_of(f32), stream.get());
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      const bool trained = id != table_id || i / row_width == trained_row;
      if (values[i] != first_value - static_cast<float>(trained ? steps : 0)) return false;
    }
  }
  return true;
}

}  // namespace lockstep::stand_in
