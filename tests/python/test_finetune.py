"""Loads and fine-tunes Hugging Face's distilgpt2. It takes a few minutes, and 10 GB."""

import os
import signal
import time

import pytest

from support import launch

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@pytest.fixture(autouse=True)
def transformers(run, torch_python):
    if run(torch_python, "-c", "import transformers", status=None).returncode != 0:
        pytest.skip("needs transformers")


def test_it_loads_and_exports_the_weights_that_transformers_reads(
    mpirun, torch_python, python_env, tmp_path
):
    code = """
import sys, huggingface_hub, torch, transformers, lockstep.torch as ls
name, kind, team = "distilbert/distilgpt2", transformers.GPT2Model, ls.init()
expected = kind.from_pretrained(name)
model = ls.DataParallel(kind(expected.config).to(team.torch_device))
file = huggingface_hub.hf_hub_download(name, "model.safetensors")
assert ls.load_parameters(model, file, strip_prefix="transformer.") == []
ls.export_parameters(model, sys.argv[1], shard_bytes=2**27)
for net in (model.module, kind.from_pretrained(sys.argv[1], config=expected.config)):
    torch.testing.assert_close(net.cpu().state_dict(), expected.state_dict(), rtol=0, atol=0)
"""
    mpirun(3, torch_python, "-c", code, tmp_path, env=python_env, timeout=600)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1


def test_a_run_that_is_killed_and_resumed_on_other_ranks_has_the_bits_of_one_rank(
    run, mpirun, mpistart, torch_python, python_env, tmp_path
):
    script = launch.SCRIPTS / "examples/python/finetune.py"

    def command(folder):
        return (torch_python, script, script, tmp_path / folder, "--steps", 5, "--save-every", 2)

    with mpistart(3, *command("parts"), env=python_env) as job:
        deadline = time.monotonic() + 600
        while not list(tmp_path.glob("parts/step-*.h5")):
            assert job.poll() is None, job.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.1)
        os.kill(launch.childless_descendants(job.pid)[-1], signal.SIGKILL)
        assert job.wait(60) != 0
    resumed = mpirun(2, *command("parts"), env=python_env, timeout=600).stdout.splitlines()
    whole = mpirun(1, *command("whole"), env=python_env, timeout=600).stdout.splitlines()
    assert 0 < len(resumed) < len(whole)
    assert resumed == whole[-len(resumed) :]
    only = ("--only", "/parameters", "--only", "/optimizer")
    run("lockstep", "diff", *only, tmp_path / "parts", tmp_path / "whole")
