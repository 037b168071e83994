"""Every suite at tiny sizes. The suites check their own results; nothing here asserts a time."""

import json
import shlex
import subprocess
import sys

import pytest

from support import launch

SCRIPTS = launch.SCRIPTS / "tools" / "bench" / "scripts"
TINY = ("--shrink", 500, "--seconds", 0)
CASES = {
    "allreduce": {"gradients", "buffer_1KiB", "buffer_2MiB"},
    "update": {"average", "resnet50"},
    "gradients": {"bf16_means", "f32_handed_over", "grain_in_place", "reproducible_3", "threads"},
    "step": {"network"},
    "replicate": {"gpt2"},
    "sparse": {"reduce_1M", "reduce_10M", "step_1M", "step_10M"},
    "checkpoint": {"save_stall", "save_lost", "save_on_disk", "restore"},
    "field": {"slowest_stall", "slowest_write", "fastest_stall", "fastest_restore"},
    "reproducible": {"grains_1", "grains_3", "uneven"},
    "overlap": {"busy_funneled", "idle_funneled"},
    "growth": {"ready", "tensors_setup", "bytes_step", "bytes_save"},
    "trace": {"network"},
}


@pytest.fixture
def bench(mpirun, tmp_path):
    def rows(ranks, *arguments, **options):
        path = tmp_path / "rows.json"
        mpirun(ranks, "lockstep", "bench", *arguments, "--json", path, cwd=tmp_path, **options)
        assert list(tmp_path.iterdir()) == [path]
        return {row["case"]: row for row in json.loads(path.read_text())}

    return rows


@pytest.fixture
def script(run, tmp_path):
    def run_script(name, *arguments, **options):
        return run(sys.executable, "-B", SCRIPTS / name, *arguments, cwd=tmp_path, **options)

    return run_script


@pytest.mark.parametrize("suite", CASES)
def test_a_suite_reports_its_cases(bench, suite):
    rows = bench(3, suite, *TINY)
    assert CASES[suite] <= set(rows)
    for row in rows.values():
        assert set(row) - {"figures"} == {"case", "bytes", "ranks", "device", "ms", "baselines"}
        assert (row["ranks"], row["device"]) == (3, "cpu")
        assert all(isinstance(ms, float) for ms in [row["ms"], *row["baselines"].values()])


def test_gradients_are_those_of_resnet50(bench):
    (row,) = bench(1, "allreduce", "--only", "gradients", "--seconds", 0).values()
    assert row["bytes"] == 4 * 25_557_032
    assert set(row["baselines"]) == {"mpi_allreduce", "mpi_allreduce_pieces"}
    assert set(row["figures"]) == {"memory_pass_ms"}


def test_the_traced_pair_lies_between_the_extremes(bench):
    row = bench(1, "trace", *TINY)["network"]
    ratio = row["baselines"]["untraced"] / row["ms"]
    assert row["figures"]["lowest_ratio"] <= ratio <= row["figures"]["highest_ratio"]


def test_two_hosts_add_a_ready_behind_a_bucket(bench):
    rows = bench(2, "growth", "--only", "ready", *TINY, two_hosts=True)
    assert list(rows) == ["ready", "ready_in_flight"]


def test_a_failed_save_ends_the_suite_with_its_error(run, mpi_command, tmp_path):
    unshare = ["/usr/bin/env", "unshare", "--user", "--map-root-user", "--mount"]
    # Room for the first checkpoint, but not for the second beside it.
    mount = ["mount", "-t", "tmpfs", "-o", "size=6m", "none", str(tmp_path)]
    if subprocess.run([*unshare, *mount], capture_output=True, check=False).returncode != 0:
        pytest.skip("cannot mount a private file system")
    suite = mpi_command(2, "lockstep", "bench", "checkpoint", *TINY, "--dir", tmp_path)
    result = run(*unshare, "sh", "-ec", f"{shlex.join(mount)}; {shlex.join(suite)}", status=1)
    assert "first_save" in result.stdout
    assert "was not saved" in result.stderr
    assert "No space left on device" in result.stderr


def test_two_hosts_add_the_bare_sum(bench):
    rows = bench(2, "allreduce", "--only", "gradients", *TINY, two_hosts=True)
    assert list(rows) == ["gradients", "gradients_as_buffer"]


def test_overlap_with_a_progress_thread(bench):
    rows = bench(2, "overlap", "--only", "idle", "--thread-multiple", *TINY, two_hosts=True)
    assert list(rows) == ["idle_multiple"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["nothing"], 2, "allreduce"),
        (["update", "--shrink", 0], 2, "--shrink"),
        (["update", "--seconds", "nan"], 2, "--seconds"),
        (["growth", "--only", "nothing"], 1, "no case ran"),
        (["update", "--json", "missing/rows.json"], 1, "cannot write missing/rows.json"),
        (["checkpoint", "--dir", "missing"], 2, "missing"),
    ],
)
def test_bad_arguments(run, tmp_path, arguments, status, message):
    assert message in run("lockstep", "bench", *arguments, status=status, cwd=tmp_path).stderr


def test_pytorch_joins_the_rows_of_the_same_work(script, program, tmp_path):
    pytest.importorskip("torch")
    parts = ["allreduce-cpu-2", "step-cpu-2", "replicate-cpu-2", "sparse-cpu-2"]
    launcher = ["--lockstep", program("lockstep"), "--mpiexec", " ".join(launch.MPIEXEC)]
    script("compare.py", "out", *parts, *launcher, *TINY)
    rows = json.loads((tmp_path / "out" / "results.json").read_text())
    baselines = {row["case"]: row["baselines"] for row in rows}
    assert "torch_gloo" in baselines["allreduce/gradients"]
    assert "torch_ddp" in baselines["step/network"]
    assert "torch_coalesced" in baselines["replicate/gpt2"]
    assert "torch_sparse" in baselines["sparse/reduce_10M"]


def write_row(folder, case, ms, baselines, **figures):
    row = {"case": case, "bytes": 8, "ranks": 2, "device": "cpu", "ms": ms}
    rows = [{**row, "baselines": baselines, "figures": figures}]
    (folder / "results.json").write_text(json.dumps(rows))


@pytest.fixture
def failing_part(script, tmp_path):
    """Runs a part whose launcher fails, in a folder that has one row from this machine."""

    def run_part(*options, status=1):
        arguments = [".", "allreduce-cpu-2", "--mpiexec", "false", *options]
        return script("compare.py", *arguments, status=status)

    run_part()
    write_row(
        tmp_path, "allreduce/gradients", 10, {"mpi_allreduce": 50, "mpi_allreduce_pieces": 15}
    )
    return run_part


def test_results_of_another_kind_are_not_merged(failing_part, tmp_path):
    assert "shrink 1, and this run has 2" in failing_part("--shrink", 2, status=2).stderr
    path = tmp_path / "machine.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "cpu": "another"}))
    assert "cpu 'another'" in failing_part(status=2).stderr
    path.unlink()
    assert "no machine.json" in failing_part(status=2).stderr


def test_seconds_must_be_a_number(script):
    assert "--seconds" in script("compare.py", ".", "--seconds", "nan", status=2).stderr


def test_pytorch_on_other_work_fails_the_part(script, program, tmp_path):
    pytest.importorskip("torch")
    # This launcher gives Lockstep alone another --shrink, which is the last argument.
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/bash\nexec {shlex.join(launch.MPIEXEC)} "${{@:1:$#-1}}" 250\n')
    launcher.chmod(0o755)
    options = ["allreduce-cpu-2", "--lockstep", program("lockstep"), "--mpiexec", launcher, *TINY]
    output = script("compare.py", "out", *options, status=1).stdout
    assert "No row of Lockstep's has the same work" in output
    assert "PyTorch gave no torch_gloo for allreduce/gradients" in output
    script("compare.py", "out", *options, "--no-torch")


@pytest.mark.parametrize(
    ("case", "ms", "baselines", "mark"),
    [
        ("checkpoint/restore", 1, {"torch_load": 5}, "met"),
        ("checkpoint/restore", 0, {"torch_load": 5}, "SHORT"),
        ("checkpoint/restore", -1, {"torch_load": -5}, "SHORT"),
        ("two_hosts/growth/ready_in_flight", 1e-4, {}, "met"),
        ("two_hosts/growth/ready_in_flight", 0, {}, "SHORT"),
        ("two_hosts/allreduce/gradients", 100, {"mpi_allreduce_pieces": 99.5}, "SHORT"),
        ("slow_link/allreduce/gradients", 100, {"mpi_allreduce_pieces": 99.5}, ""),
        ("slow_link/allreduce/gradients", 100, {"mpi_allreduce_pieces": 98}, "SHORT"),
    ],
)
def test_verdicts(script, tmp_path, case, ms, baselines, mark):
    write_row(tmp_path, case, ms, baselines, ns=ms * 1e6)
    assert script("targets.py", "results.json").stdout.partition(case)[0].strip() == mark


def test_a_failed_part_loses_no_results_and_ratios_are_judged(script, failing_part):
    assert "Did not finish: allreduce-cpu-2" in failing_part().stdout

    whole, pieces, gloo = script("targets.py", "results.json").stdout.splitlines()
    assert whole.startswith("met")
    assert "5.00x mpi_allreduce " in whole
    assert pieces.startswith("SHORT")
    assert "1.50x mpi_allreduce_pieces" in pieces
    assert "no figure for torch_gloo" in gloo
