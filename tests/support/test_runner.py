"""The runner never takes a failure, a hang or a skip for a pass."""

import sys
import time
from pathlib import Path

import pytest

from support import launch


@pytest.fixture
def runner(run):
    def run_sample(*arguments, status):
        env = {"TEST_NAMES": "tests/support/sample_test", "TEST_SKIP_STATUS": None}
        command = [sys.executable, "-m", "support.runner", *arguments]
        return run(*command, env=env, status=status).stdout

    return run_sample


def test_counts_each_case_once_a_launch(runner):
    output = runner("--on", "cpu", "--on", "nccl", status=0)
    assert "skipped skips: on purpose" in output
    assert "skip tests/support/sample_test nccl:2" in output
    assert output.endswith("\n2 passed, 0 failed, 3 skipped\n")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("fails_on_rank_two", "[rank 2] "),
        ("expects_another_error", "got code 10, lockstep: no disk"),
        ("hangs_on_rank_one", "[rank 1] hang in hangs_on_rank_one"),
        ("crashes", "FAIL"),
        ("is_misspelt", "no test cases matching"),
    ],
)
def test_reports_a_failure(runner, case, message):
    output = runner("--ranks", 3, "--case", case, status=1)
    assert message in output
    assert output.endswith("\n0 passed, 1 failed, 0 skipped\n")


def test_sigterm_leaves_no_launch_running(tmp_path):
    started = tmp_path / "started"
    wrapper = f"sh -c 'echo $$ >{started}.new && mv {started}.new {started} && exec sleep 60'"
    command = [sys.executable, "-m", "support.runner", "--ranks", 1, "--wrapper", wrapper]
    env = launch.environment({"TEST_NAMES": "tests/support/sample_test"})
    with launch.started(command, env) as process:
        while not started.exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.terminate()
        process.wait(30)
    state = Path("/proc", started.read_text().strip(), "stat")
    assert not state.exists() or ") Z " in state.read_text()


def test_gpu_launches_skip_without_a_gpu(runner):
    if launch.gpu_count():
        pytest.skip("this machine has a GPU")
    assert runner("--gpu", status=0).endswith("no GPU\n0 passed, 0 failed, 1 skipped\n")


def test_refuses_an_unknown_suite(runner):
    runner("no-such-suite", status=2)


def test_two_hosts_have_two_names(mpirun):
    assert sorted(mpirun(2, "hostname", two_hosts=True).stdout.split()) == ["node1", "node2"]
