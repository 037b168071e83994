"""`import lockstep.torch`, and its examples."""

import difflib
import re

import pytest

from support import launch

EXAMPLES = launch.SCRIPTS / "examples/python"
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("ranks", [1, 3])
def test_cases(on_ranks, torch_python, ranks):
    files = ("data_parallel_cases.py", "torch_optimizer_cases.py", "torch_job_cases.py")
    on_ranks(torch_python, ranks, *files, "habits_cases.py")


def test_inductor(on_ranks, torch_python):
    on_ranks(torch_python, 2, "inductor_cases.py")


def test_pytorch_may_be_imported_after_a_team_has_been_made(run, torch_python, python_env):
    code = (
        "import lockstep; team = lockstep.init(); import torch\n"
        "print(len({line.split()[-1] for line in open('/proc/self/maps') if 'libnccl' in line}))"
    )
    # A preloaded NCCL would be a second one, whatever the order.
    env = {**python_env, "LD_PRELOAD": None}
    assert int(run(torch_python, "-c", code, env=env).stdout) <= 1


@pytest.fixture
def example(mpirun, torch_python, python_env):
    def run_example(ranks, name, *arguments):
        """One dictionary for each line of NAME=NUMBER pairs."""
        output = mpirun(ranks, torch_python, EXAMPLES / name, *arguments, env=python_env).stdout
        lines = [re.findall(r"(\w+)=(\S+)", line) for line in output.splitlines()]
        return [{name: float(value) for name, value in line} for line in lines if line]

    return run_example


def test_five_lines_turn_the_ddp_script_into_one_that_trains_alike(
    example, run, torch_python, device
):
    scripts = [(EXAMPLES / name).read_text() for name in ("with_ddp.py", "with_lockstep.py")]
    changes = difflib.ndiff(*(script.split('"""')[2].split("\n") for script in scripts))
    assert len([line for line in changes if re.match(r"\+ \S", line)]) == 5

    # On one rank, each batch has the samples that two ranks share.
    ends = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "GLOO_SOCKET_IFNAME": "lo"}
    env = {**ends, "RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}
    env["CUDA_VISIBLE_DEVICES"] = "" if device == "cpu" else None
    stock = re.findall(r"loss=(\S+)", run(torch_python, EXAMPLES / "with_ddp.py", env=env).stdout)
    losses = [line["loss"] for line in example(2, "with_lockstep.py")]
    assert losses == pytest.approx(list(map(float, stock)), abs=1e-3)
    assert losses[-1] < losses[0] / 2


def test_the_recurrent_network_learns_across_a_resume(example, tmp_path):
    first = example(2, "recurrent.py", 2, tmp_path / "a run")
    second = example(1, "recurrent.py", 10, tmp_path / "a run")
    assert [line["epoch"] for line in first + second] == list(range(1, 11))
    assert second[-1]["loss"] < first[0]["loss"] / 20


def test_mixed_precision_learns(example):
    assert example(2, "mixed_precision.py")[-1]["accuracy"] > 0.8


def test_actors_get_the_learners_policy(example):
    assert example(2, "actors.py")[-1]["reward"] > 0.6


def test_the_embedding_trains_with_little_memory_beside_it(example):
    first, last, memory = example(2, "embedding.py", "128MiB")
    assert last["loss"] < first["loss"] / 2
    assert memory["library_mib"] < 16


@pytest.mark.gpu_only
@pytest.mark.large
def test_the_embedding_takes_more_than_half_of_the_gpu(example):
    first, last, _ = example(1, "embedding.py")
    assert last["loss"] < first["loss"] / 2
