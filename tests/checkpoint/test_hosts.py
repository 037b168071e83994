"""What the program around the library sees: its exit status, and its own HDF5."""

import pytest

from support import launch


@pytest.mark.parametrize(
    ("end", "cause", "phrase"),
    [
        ("destructor", "disk", "No space left"),
        ("finalize", "disk", "No space left"),
        ("destructor", "deadline", "the save of step 1"),
    ],
)
def test_a_save_that_is_lost_at_the_end_fails_the_job(mpirun, tmp_path, end, cause, phrase):
    env = {"LOCKSTEP_TIMEOUT": 3} if cause == "deadline" else {}
    said = mpirun(2, "checkpoint_job", "lose", tmp_path, end, cause, env=env, status=1).stderr
    assert phrase in said
    assert "exits with status 1" in said
    assert not list(tmp_path.glob("step-*"))


def test_fortran_polls_and_gets_the_error_from_destroy(mpirun, tmp_path):
    if not launch.find_program("fortran-teardown-test"):
        pytest.skip("built without Fortran")
    said = mpirun(3, "fortran-teardown-test", cwd=tmp_path, status=1).stdout
    assert "destroy: lockstep_checkpoints_destroy: step 2 was not saved" in said


def test_another_hdf5_in_the_program_is_refused_on_every_rank(mpirun, tmp_path):
    said = mpirun(2, "other_hdf5", tmp_path).stdout  # Under MPICH two ranks may share a line.
    assert said.count("HDF5 1.8.21 in") == said.count("--with-hdf5") == 2
