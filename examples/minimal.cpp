// Fits a line to points on y = 3x - 1, on any number of ranks:   mpirun -n 2 ./minimal
// Run it again, and it resumes from its checkpoint.
#include <lockstep/lockstep.hpp>

#include <cstdio>

namespace ls = lockstep;

void fit(MPI_Comm comm) {
  ls::Team team(comm, {.device = ls::DeviceKind::cpu});
  ls::Replica model(team, {ls::parameter("line", ls::f32, {2})});
  ls::Optimizer optimizer(model, ls::SGD{.lr = 0.2, .momentum = 0.8});
  ls::Sampler sampler(team, {.samples = 1000, .batch = 64});
  ls::Checkpoints checkpoints(team, "minimal-run");
  checkpoints.track(model, optimizer, sampler);
  checkpoints.restore();

  const float* line = model.values<float>(0);
  float* gradient = model.gradient<float>(0);
  while (sampler.epoch() < 10) {
    for (const ls::Grain& grain : sampler.next()) {  // this rank's part of the batch
      model.begin(grain);
      for (std::int64_t i = 0; i < grain.count; ++i) {
        const float x = static_cast<float>(grain.samples[i]) / 1000;
        const float error = (line[0] * x + line[1]) - (3 * x - 1);
        gradient[0] += error * x;
        gradient[1] += error;
      }
      model.ready(0);  // starts to reduce this gradient
    }
    optimizer.step();  // averages over the whole batch, and updates every replica
    if (optimizer.steps() % 50 == 0) checkpoints.save(optimizer.steps());
  }
  checkpoints.wait();
  if (team.rank() == 0) std::printf("y = %.3fx %+.3f\n", line[0], line[1]);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  fit(MPI_COMM_WORLD);
  MPI_Finalize();
}
