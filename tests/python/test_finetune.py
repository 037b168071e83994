"""Fine-tunes distilgpt2, which comes from Hugging Face. It takes a few minutes, and 10 GB."""

import os
import signal
import time

import pytest

from support import launch

pytestmark = [pytest.mark.gpu, pytest.mark.large]


def test_a_run_that_is_killed_and_resumed_on_other_ranks_has_the_bits_of_one_rank(
    run, mpirun, mpistart, torch_python, python_env, tmp_path
):
    if run(torch_python, "-c", "import transformers", status=None).returncode != 0:
        pytest.skip("needs transformers")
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
