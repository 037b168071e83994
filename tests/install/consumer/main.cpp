// A user's C++17 program: sums over its ranks, and saves the sum in the folder that it is given.
#include <lockstep/lockstep.hpp>

namespace {

/// An exception is caught by its type only if the library exports that type's information.
bool catches_errors(lockstep::Team& team) {
  try {
    int value = 0;
    team.broadcast(&value, 1, /*root=*/team.size());
  } catch (const lockstep::Error& error) {
    return error.code() == lockstep::ErrorCode::invalid_argument;
  }
  return false;
}

bool sum_and_save(const char* folder) {
  lockstep::Team team(MPI_COMM_WORLD);
  int sum = team.rank() + 1;
  team.allreduce(&sum, 1);

  lockstep::Checkpoints checkpoints(team, folder);
  checkpoints.track_value("sum", sum);
  checkpoints.save(sum);
  checkpoints.wait();
  return catches_errors(team);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const bool good = sum_and_save(argv[1]);
  MPI_Finalize();
  return good ? 0 : 1;
}
