#!/bin/bash
# Trains across time limits and preemption, with mpirun. Its arguments go to lockstep-train:
#
#   sbatch mpirun.sbatch --data /path/to/data --epochs 1000
#
# SLURM cannot signal the ranks that mpirun starts on the batch node. So two minutes before the time
# limit it signals this shell (B:), which makes a stop file. The ranks save and exit with status 75,
# and the job requeues itself. A job that is preempted resumes from its last periodic checkpoint.
#
# All of a node's ranks should see all of its GPUs: --gpus-per-task can give two of them the same.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

export LOCKSTEP_STOP_FILE=$PWD/stop-$SLURM_JOB_ID
rm -f "$LOCKSTEP_STOP_FILE"
trap 'touch "$LOCKSTEP_STOP_FILE"' USR1

# A requeued job keeps its ID. A shell runs no trap while a command is in the foreground.
mpirun lockstep-train --checkpoint-dir "checkpoints-$SLURM_JOB_ID" --checkpoint-every 1000 "$@" &
launcher=$!
# The signal ends a wait early, so only a wait that starts after mpirun has gone gives its status.
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
status=$?

rm -f "$LOCKSTEP_STOP_FILE"
if ((status == 75)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
