"""Starts Python on MPI ranks, with the package that has just been built or installed."""

import os
from pathlib import Path

import pytest

from support import launch


@pytest.fixture(scope="session")
def python_env():
    """A rank imports from the package's folder and from tests/."""
    folders = [os.environ["TEST_PYTHON_PACKAGE"], launch.SUPPORT.parent]
    if os.environ.get("TEST_SANITIZED"):
        pytest.skip("Python cannot load a sanitized library")
    if not Path(folders[0], "lockstep").exists():
        pytest.skip("built without a shared library")
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


@pytest.fixture
def on_ranks(mpirun, python_env, tmp_path):
    """Runs the cases in files of on_ranks/, all in one job, and on every rank of it."""

    def run_cases(python, ranks, *files, **variables):
        paths = [Path(__file__).parent / "on_ranks" / name for name in files]
        command = (python, "-m", "pytest", "-x", "--color=no", "--confcutdir")
        env = {**python_env, "TEST_SCRATCH": tmp_path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
        result = mpirun(ranks, *command, paths[0].parent, *paths, env=env | variables, timeout=600)
        assert result.stdout.count(" passed") == ranks

    return run_cases


@pytest.fixture(scope="session")
def plugin():
    """Skips the test unless the build has the plug-in for networks."""
    if not launch.find_program("lockstep-bench-network"):
        pytest.skip("built without --with-torch=DIR, for libtorch 2.11 or later")
