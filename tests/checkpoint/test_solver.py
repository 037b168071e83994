"""A solver's field, particles and generator: as h5py sees them, and across kills."""

import shutil

import h5py
import numpy as np
import pytest

from support import launch


def steps_in(folder):
    return [int(path.stem[5:]) for path in sorted(folder.glob("step-*.h5"))]


def assert_solved(folder, step):
    """The formulas are those of `solve` in checkpoint_job.cpp."""
    with h5py.File(folder / f"step-{step:09}.h5") as file:
        field = np.arange(150 * 301).reshape(150, 301) + step
        np.testing.assert_array_equal(file["arrays/field"], field)
        np.testing.assert_array_equal(file["arrays/ages"], np.arange(step)[::-1])
        assert file["row_counts/ages"][()].sum() == step
        assert file.attrs["score"] == abs(step - 3)
        ranks = file.attrs["ranks"]
        np.testing.assert_array_equal(file["byte_counts/generator"], np.arange(ranks))
        assert file["rank_bytes/generator"][()].tobytes() == b"g" * sum(range(ranks))


def files_in(folder):
    """The contents of each checkpoint at any depth."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.h5")}


@pytest.fixture(scope="module")
def finished(mpirun, tmp_path_factory):
    """It holds steps 2 to 4, and step 3 is the best."""
    folder = tmp_path_factory.mktemp("finished")
    mpirun(2, "checkpoint_job", "solve", folder)
    return folder


@pytest.fixture
def used(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


#: The rank that dies, before which call of the save of step 3, and the steps that it leaves in the
#: folder and in its best.
STAGES = {
    "before another rank writes": (2, "pwrite", 1, [1, 2], [2]),
    "before the new best has its name": (0, "rename", 1, [1, 2], [2]),
    "before the old best is removed": (0, "unlink", 3, [1, 2], [2, 3]),
    "before the commit": (0, "rename", 2, [1, 2], [3]),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_solver_resumes_on_other_ranks(mpirun, tmp_path, stage):
    *death, left, best = STAGES[stage]
    assert mpirun(3, "checkpoint_job", "solve", tmp_path, *death, status=None).returncode != 0
    assert (steps_in(tmp_path), steps_in(tmp_path / "best")) == (left, best)
    assert_solved(tmp_path, left[-1])
    assert_solved(tmp_path / "best", best[-1])
    assert mpirun(2, "checkpoint_job", "solve", tmp_path).stdout == f"from step {left[-1]}\n"
    assert_solved(tmp_path, 4)
    assert [path.name for path in (tmp_path / "best").glob("*.*")] == ["step-000000003.h5"]
    assert_solved(tmp_path / "best", 3)


def test_the_command_rewinds_and_deletes_nothing(run, mpirun, used):
    before = files_in(used)
    assert "set-aside-1" in run("lockstep", "rewind", used, 2).stderr
    run("lockstep", "rewind", used, 2)
    assert "step 2, score 1," in run("lockstep", "inspect", used / "best").stdout
    assert '"score": 1.0' in run("lockstep", "inspect", used, "--json").stdout
    second = before.pop("step-000000002.h5")
    aside = {f"set-aside-1/{name}": contents for name, contents in before.items()}
    assert files_in(used) == {
        "step-000000002.h5": second,
        "best/step-000000002.h5": second,
        **aside,
    }
    assert mpirun(3, "checkpoint_job", "solve", used).stdout == "from step 2\n"
    assert_solved(used, 4)


def test_the_command_refuses_what_a_job_could_not_resume_from(run, used, tmp_path):
    with open(used / "step-000000002.h5", "r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    before = files_in(used)
    assert "is damaged" in run("lockstep", "rewind", used, 2, status=1).stderr
    assert "steps are 2, 3, 4" in run("lockstep", "rewind", used, 1, status=1).stderr
    run("lockstep", "rewind", used, "last", status=2)
    run("lockstep", "rewind", tmp_path / "typo", 2, status=1)
    assert files_in(used) == before
    assert not (tmp_path / "typo").exists()


# A rewind to step 2 renames the best, the new best, steps 3 and 4, and then their folder.
@pytest.mark.parametrize(("step", "renames"), [(2, 1), (2, 2), (2, 4), (2, 5), ("fresh", 3)])
def test_the_next_job_finishes_a_killed_rewind(mpirun, used, step, renames):
    before = files_in(used)
    killed = mpirun(1, "checkpoint_job", "rewind", used, step, 0, "rename", renames, status=None)
    assert killed.returncode != 0
    assert not (used / "set-aside-1").exists()
    resumed = mpirun(1, "checkpoint_job", "solve", used)
    assert resumed.stdout == f"from step {-1 if step == 'fresh' else step}\n"
    before.pop(f"step-00000000{step}.h5", None)
    assert files_in(used / "set-aside-1") == before
    assert_solved(used, 4)


def test_a_fortran_solver_restarts_under_another_cut(mpirun, tmp_path):
    if not launch.find_program("fortran-solver-test"):
        pytest.skip("needs a build with Fortran")
    assert mpirun(3, "fortran-solver-test", tmp_path, 1).stdout == "restored F\n"
    assert mpirun(2, "fortran-solver-test", tmp_path, 2).stdout == "restored T\n"
    assert (steps_in(tmp_path), steps_in(tmp_path / "best")) == ([0, 1], [1])
    assert steps_in(tmp_path / "set-aside-2") == [2]
    field = np.arange(4 * 47 * 50).reshape(4, 47, 50)
    for step in (0, 1):
        with h5py.File(tmp_path / f"step-{step:09}.h5") as file:
            arrays = {name: dataset[()] for name, dataset in file["arrays"].items()}
        np.testing.assert_array_equal(arrays["state"], field)
        np.testing.assert_array_equal(arrays["wet"] != 0, field % 3 == 0)
        np.testing.assert_array_equal(arrays["waves"], [[i, -i] for i in range(1, 6)])
        np.testing.assert_array_equal(arrays["particles"], np.arange(20).reshape(10, 2))
        assert [arrays[name].dtype for name in ("short", "spun_up", "long")] == ["i2", "i4", "i8"]
