"""The batch scripts in examples/slurm, as they are, on a real SLURM of two nodes."""

import itertools
import json
import os
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import launch
from train import trainer

SCRIPTS = launch.SCRIPTS / "examples/slurm"
DRIVERS = launch.SCRIPTS / "tests/train"
FAULTS = ["killed", "down", "frozen", "stalled"]
TIMEOUT = 5
LAUNCHERS = ["srun", "mpirun"]
CLUSTER = """PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=patient Nodes=ALL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2"""
MODE = ("--reproducible", "--grain", 4)


@pytest.fixture(scope="module")
def on_slurm(run, program, small, tmp_path_factory):
    """Runs each case's driver on a cluster of its own, and gives its folder and its result. They
    mostly wait, so all run together."""
    private_slurm = launch.SUPPORT / "private-slurm"
    if not launch.is_open_mpi():
        pytest.skip("needs Open MPI")
    trial = run(private_slurm, "true", status=None)
    if re.search("must be run as root|is not installed|cannot create namespaces", trial.stderr):
        pytest.skip(trial.stderr.strip())

    def run_job(driver, folder):
        stand_in = folder / "lockstep-train"
        real = shlex.quote(str(program("lockstep-train")))
        stand_in.write_text(f'#!/bin/sh\nexec {real} "$@" --steps "$(cat steps)"\n')
        stand_in.chmod(0o755)
        path = f"{folder}:{program('lockstep').parent}:{os.environ['PATH']}"
        # If it may oversubscribe, Open MPI 5 puts every rank on the first node.
        env = {"PRTE_MCA_rmaps_default_mapping_policy": None}
        result = run(
            *(private_slurm, *driver, *small, *MODE, "--checkpoint-every", 10),
            env=env | {"PATH": path, "PRIVATE_SLURM_CONF": CLUSTER},
            cwd=folder,
            timeout=200,
            status=None,
        )
        return folder, result

    def run_jobs(drivers):
        with ThreadPoolExecutor() as pool:
            folders = [tmp_path_factory.mktemp("slurm") for _ in drivers]
            return dict(zip(drivers, pool.map(run_job, drivers.values(), folders)))

    return run_jobs


@pytest.fixture(scope="module")
def jobs(on_slurm):
    cases = itertools.product(["interrupt-job", "interrupt-array"], LAUNCHERS)
    return on_slurm({(d, name): [DRIVERS / d, SCRIPTS / f"{name}.sbatch"] for d, name in cases})


@pytest.fixture(scope="module")
def lost_nodes(on_slurm):
    script = [SCRIPTS / "resilient.sbatch", "--timeout", TIMEOUT]
    return on_slurm({fault: [DRIVERS / "lose-node", fault, *script] for fault in FAULTS})


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_signalled_requeued_and_preempted(jobs, train, small, tmp_path, launcher):
    folder, result = jobs["interrupt-job", launcher]
    log = (folder / "job.log").read_text()
    assert result.returncode == 0, result.stderr + log
    assert log.count("team: ranks=4 nodes=2 ") == 3, log
    # Neither interruption loses a step: each run resumes where the one before it has stopped.
    stops = re.findall(r"stopped early .*\nstep=(\d+)", log)
    assert len(stops) == 2, log
    assert re.findall(r"resumed at step (\d+)", log) == stops

    steps = int((folder / "steps").read_text())
    unbroken = train(1, *small, *MODE, "--steps", steps, "--checkpoint-dir", tmp_path).stdout
    assert trainer.last_line(log) == trainer.last_line(unbroken)
    assert trainer.differences(folder / "checkpoints-1", tmp_path) == []


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_array_task_requeues_only_itself_and_a_cancelled_one_does_not(jobs, launcher):
    folder, result = jobs["interrupt-array", launcher]
    log = (folder / "task-1.log").read_text()
    assert result.stdout == "RUNNING PENDING\nCANCELLED PENDING\n", result.stderr + log
    assert log.count("team: ") == 1
    assert "stopped early" in log


@pytest.mark.parametrize(
    ("mpi", "offered", "chosen", "expected"),
    [
        ("Open MPI v5.0.7", "pmi2 pmix", None, "pmix"),
        ("Open MPI v3.1.6", "pmi2", None, ""),
        ("MPICH Version: 4.0.2", "pmi2 pmix", None, "pmi2"),
        ("MPICH Version: 4.0.2", "pmi2 pmix", "pmix", "pmix"),
    ],
)
def test_srun_gets_the_plugin_that_the_mpi_needs(run, tmp_path, mpi, offered, chosen, expected):
    stand_ins = {
        "lockstep-train": f"echo 'mpi: {mpi}'",
        "srun": f'[ "$1" = --mpi=list ] && echo {offered} || echo "[$SLURM_MPI_TYPE] $*"',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": tmp_path, "SLURM_MPI_TYPE": chosen, "SLURM_JOB_ID": 7, "SLURM_CPUS_PER_TASK": 2}
    (tmp_path / "grep").symlink_to(shutil.which("grep"))
    output = run(shutil.which("bash"), SCRIPTS / "srun.sbatch", env=env).stdout
    assert output.startswith(f"[{expected}] --cpus-per-task=2 ")
    assert "--mpi" not in output


@pytest.mark.parametrize("name", ["USR1", "TERM"])
@pytest.mark.parametrize("script", ["srun", "resilient"])
def test_a_signal_before_the_program_has_loaded_stops_it(
    run, program, small, tmp_path, script, name
):
    real = shlex.quote(str(program("lockstep-train")))
    stand_ins = {
        "lockstep-train": f'kill -{name} $$ && exec {real} "$@"',
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "squeue": "case $* in *%T) echo RUNNING ;; *) echo 1:00:00 ;; esac",
        "scontrol": "case $1 in show) echo a ;; requeue) touch requeued ;; esac",
    }
    for command, text in stand_ins.items():
        (tmp_path / command).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / command).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_MPI_TYPE": "pmix"}
    env |= {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "a"}
    command = [shutil.which("bash"), SCRIPTS / f"{script}.sbatch", *small, "--steps", 10**6]
    assert "stopped early (signal)" in run(*command, env=env, cwd=tmp_path, status=75).stdout
    assert (tmp_path / "requeued").exists()


@pytest.mark.parametrize("launcher", [*LAUNCHERS, "resilient"])
def test_a_rank_gets_more_than_one_cpu(launcher):
    script = (SCRIPTS / f"{launcher}.sbatch").read_text()
    assert int(re.search(r"(?m)^#SBATCH --cpus-per-task=(\d+)", script)[1]) > 1


@pytest.mark.parametrize("fault", FAULTS)
def test_training_outlives_a_node(lost_nodes, train, small, tmp_path, fault):
    folder, result = lost_nodes[fault]
    log = (folder / "job.log").read_text()
    assert result.returncode == 0, result.stderr + log
    seconds, *state = result.stdout.split()
    print(f"{fault}: resumed after {seconds} s, with a timeout of {TIMEOUT} s")
    assert int(seconds) < TIMEOUT + 30, log
    assert state == ["Restarts=0", "ExitCode=0:0"], log
    assert re.findall(r"attempt \d, on (.*)", log) == ["node1 node2", "node1"], log
    if fault in ("frozen", "stalled"):  # Otherwise SLURM may kill the ranks before they report.
        report = json.loads((folder / "failures-1/restart-0-attempt-1.json").read_text())
        assert (report["cause"], report["ranks"], report["hosts"]) == ("missing", [2, 3], ["node2"])

    steps = int((folder / "steps").read_text())
    train(3, *small, *MODE, "--steps", steps, "--checkpoint-dir", tmp_path)
    assert "resumed at step" in log
    assert trainer.differences(folder / "checkpoints-1", tmp_path) == []


#: Stands in for srun. A probe succeeds unless the file NODE.dead exists, and the nth attempt runs
#: the nth line of the file `attempts`.
SRUN = r"""
for word; do case $word in --nodelist=*) nodes=${word#*=} ;; esac; done
case $* in *uname*) test ! -e "$nodes.dead" && echo "$nodes.cluster"; exit ;; esac
echo "$nodes" >>started
save() { mkdir -p "my run" && touch "my run/step-$1.h5"; }
blame() { echo "{\"cause\": \"$1\", \"hosts\": [$2]}" >"$LOCKSTEP_FAILURE_REPORT"; }
eval "$(sed -n "$(wc -l <started)p" attempts)"
exit 1
"""
#: What each attempt does; and then the nodes of each, the exit status, and whether it is requeued.
POLICY = {
    "no progress": (["", "", "", "exit 0"], "abc abc abc", 1, False),
    "progress": (["", "", "save 1", "save 2", "", "exit 0"], "abc " * 6, 0, False),
    "a wrong flag": (["exit 2"], "abc", 2, False),
    "the time limit": (["", "exit 75"], "abc abc", 75, True),
    "a missing host": (["""blame missing '"b.cluster"'""", "exit 0"], "abc ac", 0, False),
    "an error twice": (["""blame failed '"c"'"""] * 2 + ["exit 0"], "abc abc ab", 0, False),
    "too many blamed": (["""blame missing '"b", "c"'""", "exit 0"], "abc abc", 0, False),
    "a dead node first": (["""touch c.dead; blame missing '"b"'""", "exit 0"], "abc ab", 0, False),
    "too few nodes": (["touch b.dead c.dead"], "abc", 1, False),
    "too few after progress": (["save 1; touch b.dead c.dead"], "abc", 75, True),
}


@pytest.mark.parametrize("case", POLICY)
def test_which_nodes_are_dropped_and_when_the_job_gives_up(run, program, tmp_path, case):
    attempts, nodes, status, requeued = POLICY[case]
    stand_ins = {
        "srun": SRUN,
        "squeue": "case $* in *%T) echo RUNNING ;; *) echo 1:00:00 ;; esac",
        "scontrol": r'case $1 in show) printf "a\nb\nc\n" ;; requeue) touch requeued ;; esac',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "attempts").write_text("\n".join(attempts) + "\n")
    env = {"PATH": f"{tmp_path}:{program('lockstep').parent}:{os.environ['PATH']}", "MIN_NODES": 2}
    env |= {"SLURM_MPI_TYPE": "pmix", "SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "a,b,c"}
    command = [shutil.which("bash"), SCRIPTS / "resilient.sbatch", "--checkpoint-dir", "my run"]
    run(*command, env=env, cwd=tmp_path, status=status, timeout=60)
    assert (tmp_path / "started").read_text().replace(",", "").split() == nodes.split()
    assert (tmp_path / "requeued").exists() == requeued
