#!/bin/bash
# Trains on when a node fails or stalls, without going back to the queue. Its arguments go to
# lockstep-train:
#
#   sbatch resilient.sbatch --data /path/to/data --epochs 1000 --reproducible --grain 32
#
# --no-kill keeps the allocation when a node fails. After a failure this script drops the nodes that
# no longer answer, or else those that Lockstep's failure report names, and resumes from the last
# checkpoint on the rest. Like srun.sbatch, it also saves and requeues itself before the time limit
# and on preemption.
#
# All of a node's ranks should see all of its GPUs: --gpus-per-task can break NCCL's direct copies.
# A rank needs a second CPU for NCCL's proxy thread and for the thread that writes checkpoints.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --gpus-per-node=2
#SBATCH --time=4:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

: "${MIN_NODES:=1}"      # Training needs at least this many nodes.
: "${MAX_FAILURES:=3}"   # The job gives up after this many failures with no checkpoint between them.
: "${PROBE_SECONDS:=10}" # A node that takes longer to start a process is dropped.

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

# A requeued job keeps its ID. The last task of an array has the ID of the whole array, so a task
# goes by ARRAY_INDEX.
job=$SLURM_JOB_ID
[[ ${SLURM_ARRAY_TASK_ID:-} ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
reports=$PWD/failures-$SLURM_JOB_ID
arguments=(--checkpoint-dir "checkpoints-$SLURM_JOB_ID" --checkpoint-every 1000 "$@")
for i in "${!arguments[@]}"; do
  case ${arguments[i]} in
    --checkpoint-dir) checkpoints=${arguments[i + 1]:-} ;;
    --checkpoint-dir=*) checkpoints=${arguments[i]#*=} ;;
  esac
done

say() { echo "resilient.sbatch: $*" >&2; }
job_field() { squeue --noheader --jobs="$job" --format="$1"; }
newest_checkpoint() {
  local files=("$checkpoints"/step-*.h5)
  echo "${files[-1]}"
}
running() { kill -0 "$launcher" 2>/dev/null; }

finish() {
  rmdir "$reports" 2>/dev/null
  exit "$1"
}

# A job that is no longer RUNNING was cancelled, or SLURM requeues it.
requeue() {
  [[ $(job_field %T) == RUNNING ]] && scontrol requeue "$job"
  finish 75
}

# Starts the ranks on `nodes`, in the background. A step on a frozen node never gives back its CPUs
# and GPUs, hence --overlap. With --kill-on-bad-exit on, srun would turn status 75 into 143. The
# ranks are told the time limit, since a signal that came between two attempts would be lost. A
# limit of the user's own counts from the first attempt, so later ones go by what SLURM has left.
start_training() {
  local per_node=${SLURM_NTASKS_PER_NODE:-1} limit=()
  ((attempt == 1)) || limit=(--time-limit "$(job_field %L)")
  say "attempt $attempt, on ${nodes[*]}"
  LOCKSTEP_FAILURE_REPORT=$report LOCKSTEP_TIME_LIMIT=${LOCKSTEP_TIME_LIMIT:-$(job_field %L)} \
    srun --overlap --kill-on-bad-exit=0 --nodelist="$(IFS=, && echo "${nodes[*]}")" \
    --nodes=${#nodes[@]} --ntasks=$((${#nodes[@]} * per_node)) --ntasks-per-node="$per_node" \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "${hold[@]}" lockstep-train "${arguments[@]}" "${limit[@]}" &
  launcher=$!
}

# srun would wait for a frozen node for minutes. On SIGTERM it kills the ranks that it can reach.
end_training() {
  running && kill -TERM "$launcher" && sleep 2
  running && kill -KILL "$launcher"
  wait "$launcher" 2>/dev/null
}

# Prints "NODE HOST" for each of `nodes` that can still start a process. Each gets an srun of its
# own, so that none can hold up another.
probe_nodes() {
  local node
  for node in "${nodes[@]}"; do
    timeout --signal=KILL "$PROBE_SECONDS" srun --overlap --mpi=none --nodes=1 --ntasks=1 \
      --ntasks-per-node=1 --nodelist="$node" uname -n 2>/dev/null |
      { read -r host && echo "$node $host"; } &
  done
  wait
}

# Takes the nodes at fault out of `nodes`. A rank that is blocked in the program's own MPI call
# looks missing too, so the report decides only if all nodes answer. A rank that "failed" may have
# met a bug or bad data, so its node is dropped only the second time in a row.
drop_nodes() {
  local node host cause kept=() answering=()
  local -A host_of=() cause_on=()
  while read -r node host; do [[ $node ]] && host_of[$node]=${host%%.*}; done <<<"$answers"
  while read -r host cause; do [[ $host ]] && cause_on[${host%%.*}]=$cause; done <<<"$blamed"
  for node in "${nodes[@]}"; do
    host=${host_of[$node]:-}
    [[ $host ]] || { say "dropping $node, which does not answer" && continue; }
    answering+=("$node")
    cause=${cause_on[$host]:-}
    [[ -z $cause || ($cause == failed && $blamed != "$blamed_before") ]] && kept+=("$node")
  done
  if ((${#answering[@]} == ${#nodes[@]} && ${#kept[@]} < ${#nodes[@]} && ${#kept[@]} >= MIN_NODES)); then
    say "dropping what the report blames: ${blamed//$'\n'/, }"
    nodes=("${kept[@]}")
  else
    nodes=("${answering[@]}")
  fi
}

# When SLURM ends the job, this shell outlives SIGTERM, to give the ranks time to save.
ending=
trap 'ending=yes' TERM

mkdir -p "$reports" || exit 1
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
first_checkpoint=$(newest_checkpoint)
failures=0 blamed=
for ((attempt = 1; ; ++attempt)); do
  report=$reports/restart-${SLURM_RESTART_COUNT:-0}-attempt-$attempt.json
  resumed_from=$(newest_checkpoint)
  start_training
  while running && [[ ! -e $report ]]; do sleep 0.2; done
  if ! running; then
    wait "$launcher"
    status=$?
    ((status == 0 || status == 2)) && finish "$status" # Done, or a wrong flag.
    ((status == 75)) && requeue
  fi

  # The ranks get a few seconds to add names to the report, and to print their error.
  deadline=$((SECONDS + 8))
  answers=$(probe_nodes)
  while running && ((SECONDS < deadline)); do sleep 0.2; done
  end_training
  [[ $ending ]] && requeue

  [[ $(newest_checkpoint) == "$resumed_from" ]] || failures=0
  if ((++failures >= MAX_FAILURES)); then
    say "giving up after $failures failures with no checkpoint between them"
    finish 1
  fi
  blamed_before=$blamed blamed=
  [[ -e $report ]] && blamed=$(lockstep blame "$report")
  drop_nodes
  if ((${#nodes[@]} < MIN_NODES)); then
    say "only ${#nodes[@]} nodes are left, and MIN_NODES is $MIN_NODES"
    # Without progress, a new allocation might fail in the same way for ever.
    [[ $(newest_checkpoint) != "$first_checkpoint" ]] && requeue
    finish 1
  fi
done
