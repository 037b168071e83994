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
        "--checkpoint-dir --reproducible",
        "--checkpoint-dir= --lr=0.1",
        "--trace --help",
        "--init-from ~no-such-user/start.h5",
        "--hidden '8 4'",
        "--time-limit 0:00",
    ],
)
def test_wrong_usage(train, data, tmp_path, flags):
    ranks = 3 if flags == "--shuffle" else 1
    result = train(ranks, "--data", data, *shlex.split(flags), status=2, cwd=tmp_path)
    (line,) = (line for line in result.stderr.splitlines() if line.startswith("lockstep"))
    assert re.match(r"[a-z-]+", flags)[0] in line
    assert not list(tmp_path.iterdir())


def test_flags_are_spelled_as_variables_are(train, data, small, tmp_path):
    train(1, *small, "--steps", 10, "--optimizer", "sgd", "--checkpoint-dir", tmp_path / "plain")
    flags = ("--data", data, "--hidden", 33, "--HIDDEN=9", "--batch", " 25", "--steps", "1E1")
    flags += ("--optimizer", "SGD", "--timeout", "2 Min", "--time-limit", "1-12:00:00")
    flags += ("--trace", "Off", "--checkpoint-dir=~/run\r")
    env = {"HOME": tmp_path, "LOCKSTEP_TRACE": "trace.json"}
    train(1, *flags, env=env, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plain", "run"]
    assert trainer.differences(tmp_path / "run", tmp_path / "plain") == []


@pytest.mark.parametrize("name", ["~/run", "run\r"])
def test_a_run_under_a_literal_name_still_resumes(train, small, tmp_path, name):
    train(1, *small, "--steps", 2, "--checkpoint-dir", tmp_path / "old")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / "old").rename(tmp_path / name)
    flags = ("--steps", 3, "--checkpoint-dir", name)
    result = train(1, *small, *flags, env={"HOME": tmp_path}, cwd=tmp_path)
    assert "resumed at step 2" in result.stdout
    assert "a literal ~ or a carriage return" in result.stderr


def test_the_lockstep_command_reads_flags_alike(run, train, small, tmp_path):
    train(1, *small, "--steps", 1, "--checkpoint-dir", tmp_path / "run")
    run("lockstep", "Verify", "~/run\r", env={"HOME": tmp_path})
    assert "not empty" in run("lockstep", "inspect", " ", status=2).stderr
    refusal = run("lockstep", "bench", "update", "--json", "--thread-multiple", status=2).stderr
    assert "--json: expected a value" in refusal
    flags = ("--device", "CPU", "--seconds", "1ms", "--shrink", "1e6", "--dir", "~")
    run("lockstep", "bench", "Update", *flags, "--json=~/u.json", "\r", env={"HOME": tmp_path})
    assert json.loads((tmp_path / "u.json").read_text())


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


@trainer.needs_avx
def test_slow_blas_kernels_draw_one_warning_whose_remedy_works(train, small):
    def warnings(kernels):
        result = train(2, *small, "--steps", 1, env={"OPENBLAS_CORETYPE": kernels})
        assert f"openblas={kernels}" in result.stdout
        return re.findall(r"(?m)^warning: .* Set OPENBLAS_CORETYPE=(\w+)", result.stderr)

    (remedy,) = warnings("Prescott")
    assert warnings(remedy) == []


def test_the_team_line_names_the_reduction(train, small):
    def method(*flags):
        output = train(2, *small, "--steps", 0, *flags, env={"LOCKSTEP_TRANSPORT": "mpi"}).stdout
        return re.search(r"(?m)^team: .* reduction=(\S+)", output)[1]

    assert (method(), method("--shard")) == ("allreduce", "partitioned")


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
