/* A user's C program: sums over its ranks, and saves the sum in the folder that it is given. */
#include <lockstep/lockstep.h>
#include <stdio.h>

static void check(lockstep_status status) {
  if (status == LOCKSTEP_OK) return;
  fprintf(stderr, "%s\n", lockstep_last_message());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  lockstep_team* team = NULL;
  check(lockstep_team_create(MPI_COMM_WORLD, NULL, &team));
  int32_t sum = lockstep_team_rank(team) + 1;
  check(lockstep_team_allreduce(team, &sum, 1, LOCKSTEP_I32, LOCKSTEP_OP_SUM, NULL));

  lockstep_checkpoints* checkpoints = NULL;
  check(lockstep_checkpoints_create(team, argv[1], NULL, &checkpoints));
  check(lockstep_checkpoints_track_array(checkpoints, "sum", &sum, LOCKSTEP_I32, 0, NULL, NULL));
  check(lockstep_checkpoints_save(checkpoints, sum));
  check(lockstep_checkpoints_destroy(&checkpoints));
  check(lockstep_team_destroy(&team));
  return MPI_Finalize();
}
