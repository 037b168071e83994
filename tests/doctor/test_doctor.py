"""`lockstep doctor` under real launchers."""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest

from support import launch

DOCTOR = ("doctor", "--size", "1MiB")
MODES = ["plain", "sharded", "compressed", "reproducible"]
MIB = 2**20


def kinds(report):
    return {finding["kind"] for finding in report["findings"]}


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 3])
def test_describes_every_rank(mpirun, device, ranks):
    report = json.loads(mpirun(ranks, "lockstep", *DOCTOR, "--json").stdout)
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
    assert [(step["mode"], step["ok"]) for step in report["steps"]] == [(m, True) for m in MODES]
    assert all(report["versions"][name] for name in ("lockstep", "mpi", "hdf5"))
    assert "lone_rank" not in kinds(report)
    assert ("shared_gpu" in kinds(report)) == (device == "cuda" and ranks > launch.gpu_count())


def test_prints_a_row_a_rank(mpirun):
    output = mpirun(3, "lockstep", *DOCTOR, two_hosts=True).stdout
    rows = [line.split()[:3] for line in output.splitlines()[1:4]]
    assert rows == [["0", "node1", "0"], ["1", "node2", "0"], ["2", "node1", "1"]]
    assert "correct on every rank" in output


@pytest.mark.gpu
def test_steps_in_every_mode_with_whole_buckets(mpirun):
    output = mpirun(2, "lockstep", "doctor").stdout
    lines = re.findall(r"(?m)^(\w+) step of 64.0 MiB: correct, (\S+) ms, (\S+) GB/s$", output)
    assert [mode for mode, _, _ in lines] == MODES
    for _, milliseconds, rate in lines:
        assert float(rate) == pytest.approx(64 * MIB / float(milliseconds) / 1e6, rel=0.1)


def test_finds_a_link_that_corrupts_large_messages_in_every_mode(mpirun, preloading):
    # A handle is a pointer or an int, and either fits in a long.
    link = """
int PMPI_Isend(char*, int, long, int, int, long, void*) __attribute__((weak));
int MPI_Isend(char* data, int count, long type, int to, int tag, long comm, void* request) {
  if (count > 8192) data[3] ^= 0x40;
  return PMPI_Isend(data, count, type, to, tag, comm, request);
}"""
    env = preloading(link) | {"LOCKSTEP_TRANSPORT": "mpi"}
    output = mpirun(2, "lockstep", *DOCTOR, env=env, status=1).stdout
    assert re.findall(r"(?m)^(\w+) step of .*: WRONG on ranks", output) == MODES


@pytest.mark.gpu_only
def test_flags_a_gpu_rank_with_one_core(mpirun, program):
    pinned = ["taskset", "--cpu-list", min(os.sched_getaffinity(0)), program("lockstep")]
    assert "one_core" in kinds(json.loads(mpirun(1, *pinned, *DOCTOR, "--json").stdout))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.gpu
def test_tries_a_folder_and_leaves_it_as_it_was(mpirun, run, tmp_path):
    run("minimal", cwd=tmp_path, env={"LOCKSTEP_TRANSPORT": None})
    folder = tmp_path / "minimal-run"
    before = contents(tmp_path)
    report = json.loads(mpirun(3, "lockstep", *DOCTOR, "--json", "--dir", folder).stdout)
    assert report["folder"]["ok"]
    assert report["folder"]["bytes"] > MIB
    assert report["save"]["checkpoint_bytes"] == max(folder.glob("*.h5")).stat().st_size
    assert "not/yet: correct" in mpirun(2, "lockstep", *DOCTOR, folder / "not/yet").stdout
    assert contents(tmp_path) == before


def test_fails_for_a_folder_that_cannot_be_used(mpirun, tmp_path):
    (tmp_path / "file").touch()
    output = mpirun(2, "lockstep", *DOCTOR, "--dir", "file/run", cwd=tmp_path, status=1).stdout
    assert re.search("checkpoint in file/run: FAILED: .*Not a directory", output)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.fixture
def with_mounts(run):
    """with_mounts(SCRIPT, command...) runs the command after SCRIPT, with mounts of its own."""
    unshare = [shutil.which("unshare"), "--map-root-user", "--mount"]
    if not unshare[0] or subprocess.run([*unshare, "true"], check=False).returncode != 0:
        pytest.skip("needs a mount namespace")

    def run_after(script, *command, **options):
        return run(*unshare, "sh", "-ec", f'{script}\nexec "$@"', "sh", *command, **options)

    return run_after


def test_fails_for_a_full_disk_and_leaves_nothing(with_mounts, mpi_command, tmp_path):
    doctor = mpi_command(2, "lockstep", *DOCTOR, "--dir", "disk")
    then_list = ["sh", "-c", '"$@"; echo "status $?, left:" $(ls -A disk)', "sh"]
    script = "mkdir disk; mount -t tmpfs -o size=256k none disk"
    output = with_mounts(script, *then_list, *doctor, cwd=tmp_path).stdout
    assert re.search(r"checkpoint in disk: FAILED: .*space", output)
    assert output.endswith("status 1, left:\n")


def test_sees_the_jobs_memory_limit(with_mounts, mpi_command):
    # Made-up files hide the real cgroups, of either version, from this command alone.
    script = f"""
        folders=$(findmnt --noheadings --list --types cgroup,cgroup2 --output TARGET)
        for folder in $folders; do
          mount -t tmpfs none $folder
          echo {100 * MIB} | tee $folder/memory.max >$folder/memory.limit_in_bytes
          echo {20 * MIB} | tee $folder/memory.current >$folder/memory.usage_in_bytes
        done"""
    doctor = mpi_command(2, "lockstep", "doctor", "--json", "--checkpoint-size", "1GiB")
    report = json.loads(with_mounts(script, *doctor, env={"LOCKSTEP_STAGING": "48MiB"}).stdout)
    assert [row["free_bytes"] for row in report["ranks"]] == [80 * MIB] * 2
    assert all(step["ok"] and step["bytes"] < 6 * MIB for step in report["steps"])
    assert report["save"] == {"checkpoint_bytes": 1024 * MIB, "rank_bytes": 48 * MIB}
    assert "save_memory" in kinds(report)

    table = mpi_command(1, "embedding", "--size", "128MiB", "--steps", 1, "--batch", 1)
    assert "the job's memory limit is 100" in with_mounts(script, *table).stderr


def test_flags_ranks_pinned_to_one_cpu(mpirun, program):
    cpu = min(os.sched_getaffinity(0))
    output = mpirun(2, "taskset", "--cpu-list", cpu, program("lockstep"), *DOCTOR).stdout
    assert f"warning: 2 ranks take turns on CPUs {cpu} of" in output


def test_flags_a_small_dev_shm(run, mpi_command):
    if launch.two_hosts_obstacle():
        pytest.skip(launch.two_hosts_obstacle())
    # two-hosts gives the command a /dev/shm of its own.
    shrunk = ["sh", "-c", 'mount -o remount,size=64m /dev/shm && exec "$@"', "sh"]
    doctor = mpi_command(2, "lockstep", *DOCTOR, "--json")
    report = json.loads(run(launch.SUPPORT / "two-hosts", *shrunk, *doctor).stdout)
    assert "small_shm" in kinds(report)
    assert report["collective"]["ok"]


def test_says_once_why_no_team_can_be_made(mpirun):
    result = mpirun(3, "lockstep", *DOCTOR, env={"LOCKSTEP_TRANSPORT": "pigeon"}, status=1)
    assert result.stderr.count("LOCKSTEP_TRANSPORT") == 1


def test_tells_slurm_launches_apart(run, program, tmp_path):
    if os.geteuid() != 0 or not shutil.which("slurmctld", path="/usr/sbin:" + os.defpath):
        pytest.skip("needs root and SLURM")
    if not launch.is_open_mpi():
        pytest.skip("srun --mpi=pmix needs Open MPI")
    (tmp_path / "job").write_text(
        "#!/bin/sh\n"
        'srun --mpi=pmix "$1" doctor --size 1MiB --json >wired\n'
        '"$1" doctor --size 1MiB --json >bare\n'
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
