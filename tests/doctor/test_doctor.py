"""`lockstep doctor` under real launchers."""

import json
import os
import shutil
import socket

import pytest

from support import launch


def kinds(report):
    return {finding["kind"] for finding in report["findings"]}


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 3])
def test_describes_every_rank(mpirun, device, ranks):
    report = json.loads(mpirun(ranks, "lockstep", "doctor", "--json").stdout)
    assert [(row["rank"], row["local_rank"]) for row in report["ranks"]] == [
        (rank, rank) for rank in range(ranks)
    ]
    for row in report["ranks"]:
        assert row["host"].split(".")[0] == socket.gethostname().split(".")[0]
        assert row["cpus"] == sorted(os.sched_getaffinity(0))
        assert row["free_bytes"] > 0
        assert bool(row["uuid"]) == (device == "cuda")
        assert row["transport"] == ("nccl" if device == "cuda" else "shm" if ranks > 1 else "none")
    assert report["collective"]["ok"]
    assert all(report["versions"][name] for name in ("lockstep", "mpi", "hdf5"))
    assert "lone_rank" not in kinds(report)
    assert ("shared_gpu" in kinds(report)) == (device == "cuda" and ranks > launch.gpu_count())


def test_prints_a_row_a_rank(mpirun):
    output = mpirun(3, "lockstep", "doctor", two_hosts=True).stdout
    rows = [line.split()[:3] for line in output.splitlines()[1:4]]
    assert rows == [["0", "node1", "0"], ["1", "node2", "0"], ["2", "node1", "1"]]
    assert "correct on every rank" in output


def test_flags_ranks_pinned_to_one_cpu(mpirun, program):
    cpu = min(os.sched_getaffinity(0))
    output = mpirun(2, "taskset", "--cpu-list", cpu, program("lockstep"), "doctor").stdout
    assert f"warning: 2 ranks take turns on CPUs {cpu} of" in output


def test_flags_a_small_dev_shm(run, mpi_command):
    if launch.two_hosts_obstacle():
        pytest.skip(launch.two_hosts_obstacle())
    # two-hosts gives the command a /dev/shm of its own.
    shrunk = ["sh", "-c", 'mount -o remount,size=64m /dev/shm && exec "$@"', "sh"]
    doctor = mpi_command(2, "lockstep", "doctor", "--json")
    report = json.loads(run(launch.SUPPORT / "two-hosts", *shrunk, *doctor).stdout)
    assert "small_shm" in kinds(report)
    assert report["collective"]["ok"]


def test_says_once_why_no_team_can_be_made(mpirun):
    result = mpirun(3, "lockstep", "doctor", env={"LOCKSTEP_TRANSPORT": "pigeon"}, status=1)
    assert result.stderr.count("LOCKSTEP_TRANSPORT") == 1


def test_tells_slurm_launches_apart(run, program, tmp_path):
    if os.geteuid() != 0 or not shutil.which("slurmctld", path="/usr/sbin:" + os.defpath):
        pytest.skip("needs root and SLURM")
    if not launch.is_open_mpi():
        pytest.skip("srun --mpi=pmix needs Open MPI")
    (tmp_path / "job").write_text(
        "#!/bin/sh\n"
        'srun --mpi=pmix "$1" doctor --json >wired\n'
        '"$1" doctor --json >bare\n'
        'srun --mpi=none "$1" doctor 2>unwired\n'
        "exit 0\n"
    )
    sbatch = ["sbatch", "--wait", "--nodes=2", "--ntasks=3", "job", program("lockstep")]
    run(launch.SUPPORT / "private-slurm", *sbatch, cwd=tmp_path)

    wired, bare = (json.loads((tmp_path / name).read_text()) for name in ("wired", "bare"))
    assert len(wired["ranks"]) == 3
    assert "lone_rank" not in kinds(wired)
    assert "lone_rank" in kinds(bare)
    assert "Start it with srun --mpi=pmix" in (tmp_path / "unwired").read_text()
