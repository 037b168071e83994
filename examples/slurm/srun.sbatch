#!/bin/bash
# Trains across time limits and preemption, with srun. Its arguments go to lockstep-train:
#
#   sbatch srun.sbatch --data /path/to/data --epochs 1000
#
# Two minutes before the time limit, SLURM signals every rank. They save and exit with status 75,
# and the job requeues itself. A job that is preempted resumes from its last periodic checkpoint.
#
# All of a node's ranks should see all of its GPUs: --gpus-per-task can break NCCL's direct copies.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# A requeued job keeps its ID. With --kill-on-bad-exit on, srun would turn status 75 into 143.
srun --mpi=pmix --kill-on-bad-exit=0 lockstep-train \
  --checkpoint-dir "checkpoints-$SLURM_JOB_ID" --checkpoint-every 1000 "$@"
status=$?

if ((status == 75)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
