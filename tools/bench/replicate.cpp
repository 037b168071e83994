// The time that `replicate` takes, and the memory that it needs besides the model's.
#include <algorithm>
#include <chrono>
#include <future>

#include "model.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

// Watches from outside, so that memory which is freed again before `work` returns counts too.
std::int64_t peak_growth(Device& device, const Work& work) {
  std::promise<void> begun, done;
  auto watcher = std::async(std::launch::async, [&, finished = done.get_future()] {
    const std::int64_t before = device.used_bytes();
    begun.set_value();
    std::int64_t peak = before;
    while (finished.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      peak = std::max(peak, device.used_bytes());
    }
    return std::max(peak, device.used_bytes()) - before;
  });
  {
    // Ends the watch when `work` throws, too.
    const std::promise<void> ends_the_watch = std::move(done);
    begun.get_future().wait();
    work();
    device.wait();
  }
  return watcher.get();
}

// NCCL connects at its first use, once for all collectives: that memory is not replication's.
void connect(Context& context) {
  const std::int64_t count = mib;
  const auto data = context.device().array<float>(count);
  context.team().broadcast(data.get(), count, 0, context.device().stream());
  context.device().wait();
}

void mpi_broadcast(const Replica& replica) {
  for (TensorId id = 0; id < replica.size(); ++id) {
    const int count = static_cast<int>(replica.tensor(id).count());
    MPI_Bcast(replica.values(id), count, MPI_FLOAT, 0, MPI_COMM_WORLD);
  }
}

}  // namespace

void replicate_suite(Context& context) {
  Model model(context, gpt2_shapes(context));
  const Work replicate = [&] { model.replica().replicate(); };
  model.initialise(context.team().rank());
  connect(context);
  MPI_Barrier(MPI_COMM_WORLD);
  const double extra_bytes = largest(static_cast<double>(peak_growth(context.device(), replicate)));
  context.check(model.values_match([](std::int64_t i) { return Noise::at(0, i); }), "the replica");

  std::vector<Contender> contenders{[&] { return context.time(replicate); }};
  if (!context.on_gpu()) {
    contenders.emplace_back([&] { return context.time([&] { mpi_broadcast(model.replica()); }); });
  }
  const auto ms = context.race(contenders);
  Row row{"gpt2", model.bytes(), ms[0], {}, {{"extra_mib", extra_bytes / mib}}};
  if (ms.size() > 1) row.baselines["mpi_bcast"] = ms[1];
  context.report(row);
}

}  // namespace lockstep::bench
