// A user's CUDA program: sums over its ranks, on their GPUs if they have any, and prints the sum.
#include <cstdio>
#include <lockstep/lockstep.hpp>

__global__ void store(float* place, float value) { *place = value; }

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  {
    lockstep::Team team(MPI_COMM_WORLD);
    const lockstep::Replica owner(team, {lockstep::buffer("sum", lockstep::f32, {1})});
    auto* sum = owner.values<float>(0);
    auto number = static_cast<float>(team.rank() + 1);
    if (team.gpu() >= 0) {
      store<<<1, 1>>>(sum, number);
    } else {
      *sum = number;
    }
    team.allreduce(sum, 1);
    team.copy(&number, sum, sizeof number);
    std::printf("%g\n", number);
  }
  return MPI_Finalize();
}
