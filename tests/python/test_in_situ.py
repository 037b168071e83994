"""examples/in_situ: a Fortran solver that trains a closure, and then uses it."""

import difflib
import json

import pytest

from support import launch

EXAMPLE = launch.SCRIPTS / "examples/in_situ"


def test_it_adds_under_100_lines_to_the_plain_solver():
    plain, trained = ((EXAMPLE / name).read_text() for name in ("plain.f90", "in_situ.f90"))
    changes = difflib.ndiff(plain.splitlines(), trained.splitlines())
    assert 50 < sum(line.startswith("+ ") for line in changes) < 100


@pytest.fixture(scope="module")
def package(plugin, run, torch_python, python_env, device, tmp_path_factory):
    path = tmp_path_factory.mktemp("in situ") / "closure.pt2"
    env = python_env | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    run(torch_python, EXAMPLE / "closure.py", path, env=env, timeout=600)
    return path


@pytest.mark.gpu
def test_the_closure_helps_and_a_run_on_changing_ranks_has_the_bits_of_one_rank(
    package, run, mpirun, tmp_path
):
    if not launch.find_program("in-situ"):
        pytest.skip("built without Fortran")

    def error(ranks, *command):
        return float(mpirun(ranks, *command, timeout=300).stdout.removeprefix("error="))

    whole = error(1, "in-situ", 5000, package, tmp_path / "whole")
    assert whole < error(3, "plain-solver", 5000) / 5
    # Ranks that share a GPU take long over each step, so the several ranks get few.
    for ranks, steps in [(3, 150), (1, 3900), (2, 4100), (3, 5000)]:
        error(ranks, "in-situ", steps, package, tmp_path / "parts")
    run("lockstep", "diff", tmp_path / "whole", tmp_path / "parts")


@pytest.mark.gpu
def test_the_benchmark_trains_the_closure_as_libtorch_does(
    package, run, mpirun, torch_python, python_env, tmp_path
):
    stem = package.with_suffix("")
    code = "import closure, sys, torch; torch.jit.script(closure.net).save(sys.argv[1])"
    run(torch_python, "-c", code, f"{stem}.pt", env=python_env, cwd=EXAMPLE)
    options = ("--input", "9,4", "--target", "9,1", "--seconds", 0, "--json", tmp_path / "rows")
    mpirun(2, "lockstep-bench-network", stem, *options)
    rows = json.loads((tmp_path / "rows").read_text())
    assert [row["case"] for row in rows[:2]] == ["closure_package", "closure_torchscript"]
