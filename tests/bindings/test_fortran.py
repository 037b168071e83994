import h5py
import numpy as np
import pytest

from support import launch

pytestmark = pytest.mark.usefixtures("fortran")


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_module_works_and_reverses_shapes_on_disk(mpirun, tmp_path, ranks):
    assert mpirun(ranks, "fortran-test", tmp_path / "a run").stdout == "passed\n"
    with h5py.File(tmp_path / "a run/step-000000007.h5") as file:
        np.testing.assert_array_equal(file["parameters/grid"], np.arange(1, 25).reshape(2, 3, 4))


@pytest.mark.parametrize("ranks", [1, 3])
def test_wrong_arguments_are_refused(mpirun, tmp_path, ranks):
    assert mpirun(ranks, "fortran-arguments-test", cwd=tmp_path).stdout == "passed\n"


@pytest.mark.parametrize("ranks", [1, 3])
def test_every_control_of_the_optimizers_arrives(mpirun, ranks):
    assert mpirun(ranks, "fortran-optimizer-test").stdout == "passed\n"


def test_a_program_whose_default_integer_has_64_bits(mpirun, tmp_path):
    if not launch.find_program("fortran-wide-integers-test"):
        pytest.skip("the Fortran compiler has no flag for that")
    assert mpirun(3, "fortran-wide-integers-test", tmp_path).stdout == "passed\n"


def test_threads_do_not_disturb_each_other(run):
    assert run("fortran-threads-test").stdout == "passed\n"


def test_a_failure_without_stat_stops_with_its_message(mpirun):
    result = mpirun(2, "fortran-test", status=None)
    assert result.returncode != 0
    assert "lockstep_team_barrier: the team handle is null" in result.stderr
