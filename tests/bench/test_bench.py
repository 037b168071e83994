"""Every suite at tiny sizes. The suites check their own results; nothing here asserts a time."""

import json
import sys

import pytest

from support import launch

SCRIPTS = launch.SCRIPTS / "tools" / "bench" / "scripts"
TINY = ("--shrink", 500, "--seconds", 0)
CASES = {
    "allreduce": {"gradients", "buffer_1KiB", "buffer_2MiB"},
    "update": {"resnet50"},
    "step": {"network"},
    "replicate": {"gpt2"},
    "sparse": {"reduce_1M", "reduce_10M", "step_1M", "step_10M"},
    "checkpoint": {"save_stall", "save_lost", "save_on_disk", "restore"},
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
        (["growth", "--only", "nothing"], 1, "no case ran"),
        (["update", "--json", "missing/rows.json"], 1, "cannot write missing/rows.json"),
        (["checkpoint", "--dir", "missing"], 2, "missing"),
    ],
)
def test_bad_arguments(run, tmp_path, arguments, status, message):
    assert message in run("lockstep", "bench", *arguments, status=status, cwd=tmp_path).stderr


def test_pytorch_joins_the_rows_of_the_same_work(script, program, tmp_path):
    pytest.importorskip("torch")
    parts = ["gradients-cpu-2", "step-cpu-2", "replicate-cpu-2", "sparse-cpu-2"]
    launcher = ["--lockstep", program("lockstep"), "--mpiexec", " ".join(launch.MPIEXEC)]
    script("compare.py", "out", *parts, *launcher, *TINY)
    rows = json.loads((tmp_path / "out" / "results.json").read_text())
    baselines = {row["case"]: row["baselines"] for row in rows}
    assert "torch_gloo" in baselines["allreduce/gradients"]
    assert "torch_ddp" in baselines["step/network"]
    assert "torch_coalesced" in baselines["replicate/gpt2"]
    assert "torch_sparse" in baselines["sparse/reduce_10M"]


def test_a_failed_part_loses_no_results_and_ratios_are_judged(script, tmp_path):
    baselines = {"mpi_allreduce": 50, "mpi_allreduce_pieces": 15}
    row = {"case": "allreduce/gradients", "bytes": 8, "ranks": 2, "device": "cpu", "ms": 10}
    (tmp_path / "results.json").write_text(json.dumps([{**row, "baselines": baselines}]))
    failed = script("compare.py", ".", "gradients-cpu-2", "--mpiexec", "false", status=1)
    assert "Did not finish: gradients-cpu-2" in failed.stdout

    whole, pieces, gloo = script("targets.py", "results.json").stdout.splitlines()
    assert whole.startswith("met")
    assert "5.00x mpi_allreduce " in whole
    assert pieces.startswith("SHORT")
    assert "1.50x mpi_allreduce_pieces" in pieces
    assert "no figure for torch_gloo" in gloo
