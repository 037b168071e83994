"""The batch scripts in examples/slurm, as they are, on a real SLURM of two nodes."""

import itertools
import os
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import launch
from train import trainer

SCRIPTS = launch.SCRIPTS / "examples/slurm"
LAUNCHERS = ["srun", "mpirun"]
CLUSTER = """PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=patient Nodes=ALL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2"""
MODE = ("--reproducible", "--grain", 4)


@pytest.fixture(scope="module")
def jobs(run, program, small, tmp_path_factory):
    """Each driver and script has a folder and a result. They mostly wait, so all run together."""
    private_slurm = launch.SUPPORT / "private-slurm"
    if not launch.is_open_mpi():
        pytest.skip("needs Open MPI")
    trial = run(private_slurm, "true", status=None)
    if re.search("must be run as root|is not installed|cannot create namespaces", trial.stderr):
        pytest.skip(trial.stderr.strip())

    def run_job(case, folder):
        driver, launcher = case
        stand_in = folder / "lockstep-train"
        real = shlex.quote(str(program("lockstep-train")))
        stand_in.write_text(f'#!/bin/sh\nexec {real} "$@" --steps "$(cat steps)"\n')
        stand_in.chmod(0o755)
        result = run(
            *(private_slurm, launch.SCRIPTS / "tests/train" / driver),
            SCRIPTS / f"{launcher}.sbatch",
            *(*small, *MODE, "--checkpoint-every", 10),
            env={"PATH": f"{folder}:{os.environ['PATH']}", "PRIVATE_SLURM_CONF": CLUSTER},
            cwd=folder,
            timeout=200,
            status=None,
        )
        return folder, result

    cases = list(itertools.product(["interrupt-job", "interrupt-array"], LAUNCHERS))
    with ThreadPoolExecutor() as pool:
        folders = [tmp_path_factory.mktemp("slurm") for _ in cases]
        return dict(zip(cases, pool.map(run_job, cases, folders)))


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


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_rank_gets_more_than_one_cpu(launcher):
    script = (SCRIPTS / f"{launcher}.sbatch").read_text()
    assert int(re.search(r"(?m)^#SBATCH --cpus-per-task=(\d+)", script)[1]) > 1
