/* Stands for a program that has linked an older HDF5 into itself, whose symbols therefore come
 * first. */
#include <lockstep/lockstep.h>

#include <stdio.h>

/* NOLINTNEXTLINE(readability-identifier-naming): HDF5's name */
__attribute__((visibility("default"))) int H5get_libversion(unsigned* major, unsigned* minor,
                                                            unsigned* release) {
  *major = 1;
  *minor = 8;
  *release = 21;
  return 0;
}

int main(int argc, char** argv) {
  lockstep_team* team = NULL;
  lockstep_checkpoints* checkpoints = NULL;
  MPI_Init(&argc, &argv);
  lockstep_team_create(MPI_COMM_WORLD, NULL, &team);
  if (lockstep_checkpoints_create(team, argv[1], NULL, &checkpoints) ==
      LOCKSTEP_ERROR_UNSUPPORTED) {
    puts(lockstep_last_message());
  }
  lockstep_checkpoints_destroy(&checkpoints);
  lockstep_team_destroy(&team);
  MPI_Finalize();
  return 0;
}
