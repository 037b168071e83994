"""Jobs that are killed in the middle of a save, and real disks that are full or read-only."""

import shlex
import shutil
import subprocess

import pytest


@pytest.fixture(scope="module")
def unbroken(mpirun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    mpirun(2, "checkpoint_job", "train", folder)
    return folder


#: The rank that dies, before which call of the save of step 6, and the checkpoints that it leaves.
STAGES = {
    "before any data": (0, "pwrite", 1, [3]),
    "amid another rank's data": (1, "pwrite", 2, [3]),
    "before another rank syncs": (1, "fsync", 1, [3]),
    "before the metadata": (0, "fsync", 1, [3]),
    "before the checksums are synced": (0, "fsync", 2, [3]),
    "before the rename": (0, "rename", 1, [3]),
    "before the folder is synced": (0, "fsync", 3, [3, 6]),
    "before pruning": (0, "unlink", 1, [3, 6]),
    "after pruning": (0, "unlink", 2, [6]),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_kill_at_each_stage_of_the_commit(mpirun, run, unbroken, tmp_path, stage):
    *death, left = STAGES[stage]
    killed = mpirun(2, "checkpoint_job", "train", tmp_path, *death, status=None)
    assert killed.returncode != 0
    assert [int(path.stem[5:]) for path in sorted(tmp_path.glob("step-*"))] == left
    run("lockstep", "verify", tmp_path)

    resumed = mpirun(2, "checkpoint_job", "train", tmp_path)
    assert resumed.stdout == f"from step {left[-1]}\n"
    run("lockstep", "diff", unbroken, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"step-000000009.h5", ".lockstep-lock"}


@pytest.mark.gpu
def test_mpi_finalize_commits_the_save_in_flight(mpirun, run, tmp_path):
    mpirun(2, "checkpoint_job", "outlive", tmp_path)
    run("lockstep", "verify", tmp_path / "step-000000001.h5")


@pytest.fixture
def on_own_disk(run, mpi_command, program, tmp_path):
    """Runs a script whose `train` saves to a file system in memory, $DISK, that only it sees."""
    unshare = [shutil.which("unshare") or pytest.skip("no unshare"), "--mount"]
    mount = ["mount", "-t", "tmpfs", "-o", "size=1600k", "none", str(tmp_path)]
    if subprocess.run([*unshare, *mount], capture_output=True, check=False).returncode != 0:
        pytest.skip("cannot mount a private file system")
    train = shlex.join(mpi_command(2, "checkpoint_job", "train", tmp_path))

    def run_script(script):
        whole = f"{shlex.join(mount)}; train() {{ {train}; }}; {script}"
        env = {"DISK": tmp_path, "TOOL": program("lockstep")}
        return run(*unshare, "sh", "-ec", whole, env=env)

    return run_script


def test_a_disk_with_room_for_only_one_checkpoint(on_own_disk):
    result = on_own_disk(
        'train && exit 1; ls -A "$DISK"; "$TOOL" verify "$DISK"; '
        'mount -o remount,size=4m "$DISK"; train'
    )
    assert "step 6 was not saved" in result.stderr
    assert "No space left on device" in result.stderr
    assert ".tmp" not in result.stdout
    assert result.stdout.endswith("step-000000003.h5: ok\nfrom step 3\n")


def test_a_read_only_disk(on_own_disk):
    result = on_own_disk('mount -o remount,ro "$DISK"; ! train')
    assert "Read-only file system" in result.stderr
    assert "read_only" in result.stderr
