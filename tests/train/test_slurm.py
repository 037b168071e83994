"""The batch scripts in examples/slurm, as they are, on a real SLURM of two nodes."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import launch
from train import trainer

LAUNCHERS = ["srun", "mpirun"]
CLUSTER = """PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=ALL PriorityTier=2"""
MODE = ("--reproducible", "--grain", 4)


@pytest.fixture(scope="module")
def jobs(run, program, small, tmp_path_factory):
    """Each script's working folder, once its job is over. They mostly wait, so both run at once."""
    private_slurm = launch.SUPPORT / "private-slurm"
    if not launch.is_open_mpi():
        pytest.skip("needs Open MPI")
    trial = run(private_slurm, "true", status=None)
    if re.search("must be run as root|is not installed|cannot create namespaces", trial.stderr):
        pytest.skip(trial.stderr.strip())

    def run_job(launcher, folder):
        stand_in = folder / "lockstep-train"
        real = shlex.quote(str(program("lockstep-train")))
        stand_in.write_text(f'#!/bin/sh\nexec {real} "$@" --steps "$(cat steps)"\n')
        stand_in.chmod(0o755)
        result = run(
            *(private_slurm, launch.SCRIPTS / "tests/train/interrupt-job"),
            launch.SCRIPTS / f"examples/slurm/{launcher}.sbatch",
            *(*small, *MODE, "--checkpoint-every", 10),
            env={"PATH": f"{folder}:{os.environ['PATH']}", "PRIVATE_SLURM_CONF": CLUSTER},
            cwd=folder,
            timeout=200,
            status=None,
        )
        return folder, result

    with ThreadPoolExecutor() as pool:
        folders = [tmp_path_factory.mktemp(launcher) for launcher in LAUNCHERS]
        return dict(zip(LAUNCHERS, pool.map(run_job, LAUNCHERS, folders)))


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_signalled_requeued_and_preempted(jobs, train, small, tmp_path, launcher):
    folder, result = jobs[launcher]
    log = (folder / "job.log").read_text()
    assert result.returncode == 0, result.stderr + log
    assert log.count("team: ranks=4 nodes=2 ") == 3, log
    assert log.count("stopped early") == 1, log
    assert "DUE TO PREEMPTION" in log
    assert log.count("resumed at step") == 2, log

    steps = int((folder / "steps").read_text())
    unbroken = train(1, *small, *MODE, "--steps", steps, "--checkpoint-dir", tmp_path).stdout
    assert trainer.last_line(log) == trainer.last_line(unbroken)
    assert trainer.differences(folder / "checkpoints-1", tmp_path) == []
