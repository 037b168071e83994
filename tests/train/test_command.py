"""What lockstep-train and the minimal example print, and how they exit."""

import json
import os
import re
import shlex
import shutil

import pytest

from train import trainer


@pytest.mark.parametrize(
    "flags",
    [
        "--epochs 1 --steps 1",
        "--batch 0",
        "--hidden 8,-1",
        "--lr nan",
        "--precision fp8",
        "--checkpoint-every 5",
        "--checkpoint-dir ''",
        "--reproducible --compress bf16",
        "--shuffle",
    ],
)
def test_wrong_usage(train, data, flags):
    ranks = 3 if flags == "--shuffle" else 1
    result = train(ranks, "--data", data, *shlex.split(flags), status=2)
    (line,) = (line for line in result.stderr.splitlines() if line.startswith("lockstep"))
    assert flags.split()[0] in line


def test_help_needs_no_launcher(run):
    assert "--time-limit SECONDS" in run("lockstep-train", "--help").stdout


def test_a_log_has_one_plain_line_an_epoch(train, small):
    output = train(2, *small, "--steps", "012", env={"TERM": "xterm"}).stdout
    assert not re.search(r"[\r\x1b]", output)
    assert [line.split(" loss=")[0] for line in output.splitlines()[2:]] == [
        "epoch=1 step=5",
        "epoch=2 step=10",
        "step=12",
    ]


@pytest.mark.skipif(not shutil.which("script"), reason="needs script, from util-linux")
def test_a_terminal_has_a_progress_bar(run, mpi_command, small):
    command = shlex.join(mpi_command(2, "lockstep-train", *small, "--steps", 10))
    output = run(shutil.which("script"), "-qec", command, os.devnull, env={"TERM": "xterm"}).stdout
    assert re.search(r"\[#{3}\.{27}\]  10% epoch 1, step 1, batch loss \d", output)
    assert "step=10 loss=" in output.splitlines()[-1]


@pytest.mark.parametrize(("ranks", "flags"), [(1, ()), (3, ()), (1, ("--reproducible",))])
def test_ranks_share_the_cores(train, small, ranks, flags):
    cores = len(os.sched_getaffinity(0))
    env = {"OPENBLAS_NUM_THREADS": cores}
    output = train(ranks, *small, "--steps", 0, *flags, env=env).stdout
    threads = int(re.search(r"threads=(\d+)", output)[1])
    assert 1 <= threads <= (1 if flags else max(1, cores // ranks))


def test_the_seed_decides_the_start(train, small, tmp_path):
    for name, ranks, seed in (("a", 1, 1), ("b", 3, 1), ("c", 1, 2)):
        train(ranks, *small, "--steps", 0, "--seed", seed, "--checkpoint-dir", tmp_path / name)
    assert not trainer.differences(tmp_path / "a", tmp_path / "b")
    assert "parameters/fc1.weight" in trainer.differences(tmp_path / "a", tmp_path / "c")


def test_a_run_that_diverges_ends_with_one_error(train, small):
    result = train(2, *small, "--optimizer", "sgd", "--lr", 1e30, "--steps", 500, status=1)
    (line,) = (line for line in result.stderr.splitlines() if line.startswith("lockstep"))
    assert re.search(r"fc\d\.", line)


def test_a_trace_has_every_rank(train, small, tmp_path):
    train(2, *small, "--steps", 3, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["ph"] == "X"} == {0, 1}


def test_the_minimal_example_finds_its_line_and_resumes(mpirun, tmp_path):
    assert mpirun(3, "minimal", cwd=tmp_path).stdout == "y = 3.000x -1.000\n"
    saved = trainer.checkpoints(tmp_path / "minimal-run")[-1]
    written = saved.stat().st_mtime_ns
    assert mpirun(2, "minimal", cwd=tmp_path).stdout == "y = 3.000x -1.000\n"
    assert (saved.name, saved.stat().st_mtime_ns) == ("step-000000150.h5", written)
