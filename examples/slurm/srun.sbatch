#!/bin/bash
# Trains across time limits and preemption, with srun. Its arguments go to lockstep-train:
#
#   sbatch srun.sbatch --data /path/to/data --epochs 1000
#
# SLURM sends every rank SIGUSR1 two minutes before the time limit, and SIGTERM when the grace time
# of a preemption starts. The ranks save and exit with status 75, and the job requeues itself.
#
# All of a node's ranks should see all of its GPUs: --gpus-per-task can break NCCL's direct copies.
# A rank needs a second CPU for NCCL's proxy thread and for the thread that writes checkpoints.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --gpus-per-node=2
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# The ranks start with the stop signals blocked, so that an early one waits until they can catch it.
hold=(env '--block-signal=USR1,TERM')
"${hold[@]}" true 2>/dev/null || hold=()

# Each MPI needs its own plug-in of srun's. Set SLURM_MPI_TYPE to choose one yourself.
if [[ -z ${SLURM_MPI_TYPE:-} ]]; then
  case $(lockstep-train --libraries) in
    *"Open MPI"*) plugin=pmix ;;
    *CRAY*) plugin=cray_shasta ;;
    *) plugin=pmi2 ;;
  esac
  if srun --mpi=list 2>&1 | grep -qw "$plugin"; then export SLURM_MPI_TYPE=$plugin; fi
fi

# When SLURM ends the job, this shell outlives SIGTERM, to give the ranks time to save.
trap : TERM

# A requeued job keeps its ID. Since SLURM 22.05, srun may not inherit --cpus-per-task. With
# --kill-on-bad-exit on, it would turn status 75 into 143.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 "${hold[@]}" lockstep-train \
  --checkpoint-dir "checkpoints-$SLURM_JOB_ID" --checkpoint-every 1000 "$@"
status=$?

# The last task of an array has the ID of the whole array, so a task goes by ARRAY_INDEX. A job that
# is no longer RUNNING was cancelled, or SLURM requeues it.
job=$SLURM_JOB_ID
[[ ${SLURM_ARRAY_TASK_ID:-} ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
if ((status == 75)) && [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
  scontrol requeue "$job"
fi
exit "$status"
