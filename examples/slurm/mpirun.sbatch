#!/bin/bash
# Trains across time limits and preemption, with mpirun. Its arguments go to lockstep-train:
#
#   sbatch mpirun.sbatch --data /path/to/data --epochs 1000
#
# SLURM cannot signal the ranks that mpirun starts on the batch node. So two minutes before the time
# limit it signals this shell (B:), which makes a stop file. When the grace time of a preemption
# starts, the ranks on other nodes get SIGTERM. Either way all save and exit with status 75, and the
# job requeues itself.
#
# All of a node's ranks should see all of its GPUs: --gpus-per-task can give two of them the same.
# A rank needs a second CPU for NCCL's proxy thread and for the thread that writes checkpoints.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --gpus-per-node=2
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

export LOCKSTEP_STOP_FILE=$PWD/stop-$SLURM_JOB_ID
rm -f "$LOCKSTEP_STOP_FILE"
trap 'touch "$LOCKSTEP_STOP_FILE"' USR1 TERM

# SIGTERM also reaches mpirun and its daemons, which would kill the ranks before they have saved.
# So they run with it blocked, where env can do that. Open MPI unblocks it for the ranks, which block
# it again until they can catch it.
shield=()
if env --block-signal=TERM true 2>/dev/null && [[ $(mpirun --version) == *"Open MPI"* ]]; then
  shield=(env --block-signal=TERM)
  export OMPI_MCA_orte_launch_agent="${shield[*]} orted" PRTE_MCA_prte_launch_agent="${shield[*]} prted"
fi
# By default Open MPI would bind a rank to one of its CPUs.
export OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none

# A requeued job keeps its ID. A shell runs no trap while a command is in the foreground.
"${shield[@]}" mpirun "${shield[@]}" lockstep-train \
  --checkpoint-dir "checkpoints-$SLURM_JOB_ID" --checkpoint-every 1000 "$@" &
launcher=$!
# The signal ends a wait early, so only a wait that starts after mpirun has gone gives its status.
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
status=$?
rm -f "$LOCKSTEP_STOP_FILE"

# The last task of an array has the ID of the whole array, so a task goes by ARRAY_INDEX. A job that
# is no longer RUNNING was cancelled, or SLURM requeues it.
job=$SLURM_JOB_ID
[[ ${SLURM_ARRAY_TASK_ID:-} ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
if ((status == 75)) && [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
  scontrol requeue "$job"
fi
exit "$status"
