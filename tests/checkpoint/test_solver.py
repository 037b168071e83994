"""A solver's field, particles and generator: as h5py sees them, and across kills."""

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
        ranks = file.attrs["ranks"]
        np.testing.assert_array_equal(file["byte_counts/generator"], np.arange(ranks))
        assert file["rank_bytes/generator"][()].tobytes() == b"g" * sum(range(ranks))


#: The rank that dies, before which call of the save of step 3, and the checkpoints that it leaves.
STAGES = {
    "before another rank writes": (2, "pwrite", 1, [1, 2]),
    "before the metadata": (0, "fsync", 1, [1, 2]),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_solver_resumes_on_other_ranks(mpirun, tmp_path, stage):
    *death, left = STAGES[stage]
    assert mpirun(3, "checkpoint_job", "solve", tmp_path, *death, status=None).returncode != 0
    assert steps_in(tmp_path) == left
    for step in left:
        assert_solved(tmp_path, step)
    assert mpirun(2, "checkpoint_job", "solve", tmp_path).stdout == f"from step {left[-1]}\n"
    assert_solved(tmp_path, 4)


def test_a_fortran_solver_restarts_under_another_cut(mpirun, tmp_path):
    if not launch.find_program("fortran-solver-test"):
        pytest.skip("needs a build with Fortran")
    assert mpirun(3, "fortran-solver-test", tmp_path, 1).stdout == "restored F\n"
    assert mpirun(2, "fortran-solver-test", tmp_path, 2).stdout == "restored T\n"
    field = np.arange(4 * 47 * 50).reshape(4, 47, 50)
    for step in (0, 1):
        with h5py.File(tmp_path / f"step-{step:09}.h5") as file:
            arrays = {name: dataset[()] for name, dataset in file["arrays"].items()}
        np.testing.assert_array_equal(arrays["state"], field)
        np.testing.assert_array_equal(arrays["wet"] != 0, field % 3 == 0)
        np.testing.assert_array_equal(arrays["waves"], [[i, -i] for i in range(1, 6)])
        np.testing.assert_array_equal(arrays["particles"], np.arange(20).reshape(10, 2))
        assert [arrays[name].dtype for name in ("short", "spun_up", "long")] == ["i2", "i4", "i8"]
