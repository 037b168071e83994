import pytest

from support import launch


@pytest.fixture(scope="session")
def fortran():
    if not launch.find_program("fortran-test"):
        pytest.skip("built without Fortran")


@pytest.fixture(scope="session")
def libtorch():
    if not launch.find_program("torch-train"):
        pytest.skip("built without --with-torch")
