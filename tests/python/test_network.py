"""Networks, from both kinds of file, in Python and in Fortran."""

import shutil
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest

from support import launch

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def networks(plugin, run, torch_python, python_env, device, tmp_path_factory):
    """A folder with the files of on_ranks/networks.py."""
    folder = tmp_path_factory.mktemp("networks")
    script = Path(__file__).parent / "on_ranks/networks.py"

    def save(name):
        run(torch_python, script, folder, device, name, env=python_env, timeout=900)

    # A GPU's host has the cores to compile them all at once.
    with ThreadPool(3 if device == "cuda" else 1) as pool:
        pool.map(save, ["untidy", "noisy", "scientific"])
    return folder


@pytest.mark.parametrize("ranks", [1, 3])
def test_cases(on_ranks, torch_python, networks, ranks):
    files = ("network_cases.py", "network_refusal_cases.py")
    on_ranks(torch_python, ranks, *files, TEST_NETWORKS=networks)


@pytest.mark.parametrize(("name", "ranks"), [("noisy.pt2", 3), ("noisy.pt", 1)])
def test_fortran(mpirun, networks, tmp_path, name, ranks):
    if not launch.find_program("fortran-network-test"):
        pytest.skip("built without Fortran")
    loss = "mse" if name.endswith(".pt") else ""
    assert mpirun(ranks, "fortran-network-test", networks / name, loss).stdout == "passed\n"


def test_without_the_plugin_it_says_how_to_get_one(run, torch_python, python_env, tmp_path):
    built = Path(python_env["PYTHONPATH"].split(":")[0], "lockstep")
    alone = tmp_path / "lockstep"
    shutil.copytree(built, alone)
    shutil.copy(built / (built / "library_path").read_text().strip(), alone / "library.so")
    (alone / "library_path").write_text("library.so")
    code = """
import lockstep, zipfile
with zipfile.ZipFile("net.pt", "w") as archive: archive.writestr("net/constants.pkl", "")
lockstep.init()
lockstep.Network("net.pt")
"""
    folders = launch.environment().get("LD_LIBRARY_PATH", "").split(":")
    others = [each for each in folders if not Path(each, "liblockstep_torch.so").exists()]
    env = {"PYTHONPATH": tmp_path, "LD_LIBRARY_PATH": ":".join(others)}
    result = run(torch_python, "-c", code, env=env, cwd=tmp_path, status=1)
    assert "./configure --with-torch=DIR" in result.stderr
