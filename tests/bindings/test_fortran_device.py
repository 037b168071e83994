"""The Fortran module on the memory of the team's device. The programs check their own results."""

import pytest

from support import launch

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fortran")]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", ["fortran-c-ptr-test", "fortran-openacc-test"])
def test_arrays_on_the_device(mpirun, device, tmp_path, name, ranks):
    if "openacc" in name and not launch.find_program(name):
        pytest.skip("the Fortran compiler has no working -fopenacc")
    output = mpirun(ranks, name, tmp_path).stdout
    if output.startswith("skipped: "):
        pytest.skip(output.removeprefix("skipped: ").strip())
    on_cpu = "none" if ranks == 1 else "shm"
    assert output.split() == [device, "nccl" if device == "cuda" else on_cpu]
