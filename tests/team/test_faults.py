"""Faults that end a job, and what the job says about them."""

import json
import re
import signal
import subprocess
from collections import Counter

import pytest

from support.launch import is_open_mpi

#: What keeps each MPI's own files out of /dev/shm.
MPI_WITHOUT_SHM = {"OMPI_MCA_btl": "self,tcp", "UCX_TLS": "self,tcp"}


def ending_with(status, result):
    """When a rank exits with 1, MPICH kills the others and may report that signal instead."""
    killed = status == 1 and result.returncode == signal.SIGKILL and not is_open_mpi()
    assert killed or status in (None, result.returncode)
    return result


@pytest.fixture
def scenario(mpirun, device, tmp_path):
    def launch(name, ranks=3, status=0, two_hosts=False, **settings):
        env = {f"LOCKSTEP_{key.upper()}": value for key, value in settings.items()}
        if device == "cuda":
            env["LOCKSTEP_TRANSPORT"] = "nccl"
        options = {"env": env, "status": None, "two_hosts": two_hosts, "timeout": 60}
        return ending_with(status, mpirun(ranks, "scenarios", name, cwd=tmp_path, **options))

    return launch


@pytest.fixture
def with_small_shm(run, mpi_command):
    """Runs a scenario where /dev/shm has the given size."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs a mount namespace")

    def launch(size, name, transport, status=0):
        script = 'mount -t tmpfs -o size="$0" tmpfs /dev/shm && exec "$@"'
        command = ["--mount", "sh", "-c", script, size, *mpi_command(2, "scenarios", name)]
        env = {"LOCKSTEP_TRANSPORT": transport, **MPI_WITHOUT_SHM}
        return ending_with(status, run("unshare", *command, env=env, status=None))

    return launch


def errors(result):
    return re.findall(r"error: lockstep: (.*)", result.stderr)


@pytest.mark.gpu
def test_a_healthy_job_is_silent(scenario, device):
    result = scenario("healthy")
    assert result.stdout.splitlines() == [f"sum 3 on {'nccl' if device == 'cuda' else 'shm'}"] * 3
    assert "lockstep" not in result.stderr


def test_an_unknown_setting_is_reported_once(scenario):
    assert scenario("healthy", timeuot=5).stderr.count("LOCKSTEP_TIMEUOT is not a setting") == 1


@pytest.mark.gpu
def test_different_counts_are_named(scenario, device):
    messages = errors(scenario("different_counts", status=1))
    assert messages
    # On NCCL one of the first two ranks may not have come to the call yet.
    first_two = "ranks? [01]" if device == "cuda" else "ranks 0-1 "
    for message in messages:
        assert re.search(rf"f32\[64\].* on {first_two}.*f32\[32\].* on rank 2 ", message)


@pytest.mark.gpu
def test_a_stopped_rank_is_named(scenario, device):
    messages = errors(scenario("stopped", status=1, timeout=8 if device == "cuda" else 2))
    assert messages
    for message in messages:
        assert "Missing: rank 2 (" in message
        assert "allreduce(f32[64]" in message


def test_a_stopped_rank_is_named_with_its_host_within_the_timeout(scenario):
    messages = errors(scenario("stopped", ranks=4, status=1, two_hosts=True, timeout=3))
    assert len(messages) == 3
    for message in messages:
        assert "Missing: rank 3 (node2)" in message
        assert re.search(r"has waited 3(\.\d+)? s", message)


def blame_in(path):
    report = json.loads(path.read_text(encoding="utf-8"))
    return report["error"], report["cause"], report["ranks"]


def test_the_failure_report_names_a_stopped_rank_and_its_host(scenario, run, tmp_path):
    path = tmp_path / 'un "été" {}.json'
    path.write_text('{"ranks": [0], "message": "of an earlier job"}')
    result = scenario("stopped", ranks=4, status=1, two_hosts=True, timeout=2, failure_report=path)
    assert blame_in(path) == ("timeout", "missing", [3])
    report = json.loads(path.read_text(encoding="utf-8"))
    assert (report["hosts"], report["team_size"]) == (["node2"], 4)
    assert report["message"] in errors(result)
    assert run("lockstep", "blame", path).stdout == "node2 missing\n"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "blame"),
    [
        pytest.param("throws_and_finalizes", ("peer_failed", "failed", [2]), marks=pytest.mark.gpu),
        pytest.param("different_counts", ("mismatch", "unknown", []), marks=pytest.mark.gpu),
        pytest.param("blocked_on_stream", ("timeout", "missing", [2]), marks=pytest.mark.gpu_only),
    ],
)
def test_the_failure_report_blames_only_the_rank_at_fault(scenario, tmp_path, name, blame):
    scenario(name, status=1, timeout=8, failure_report="on")
    assert blame_in(tmp_path / "lockstep-failure.json") == blame


def test_the_watchdog_reports_before_it_ends_the_process(scenario, tmp_path):
    scenario("stuck_for_good", ranks=1, status=1, timeout=0.5, grace=0.2, failure_report="on")
    assert blame_in(tmp_path / "lockstep-failure.json") == ("timeout", "unknown", [])


def test_a_healthy_job_leaves_no_report_and_warns_if_it_could_not(scenario, run, tmp_path):
    (tmp_path / "report").write_text("not JSON")
    assert "not a failure report" in run("lockstep", "blame", tmp_path / "report", status=1).stderr
    assert "lockstep" not in scenario("healthy", failure_report="report").stderr
    assert list(tmp_path.iterdir()) == []
    warnings = scenario("healthy", failure_report="missing/report").stderr
    assert warnings.count("cannot write the failure report") == 1


@pytest.mark.gpu_only
def test_a_caller_blocked_on_its_stream_is_freed(scenario):
    (message,) = errors(scenario("blocked_on_stream", ranks=2, status=1, timeout=8))
    assert "for the GPU to finish allreduce(f32[64] on the GPU, sum)" in message
    assert "Missing: rank 1 (" in message


def test_a_late_rank_draws_one_warning_and_no_error(scenario):
    (warning,) = re.findall(r"lockstep: .*", scenario("late", timeout=7).stderr)
    assert "Missing: rank 2 (" in warning
    assert "It gives up at 7 s" in warning


def test_set_up_has_a_deadline(scenario):
    result = scenario("never_makes_the_team", status=1, timeout=1)
    assert "for the other ranks to make the team" in errors(result)[0]


@pytest.mark.gpu
def test_a_rank_that_throws_ends_the_job_with_its_own_message(scenario):
    result = scenario("throws_and_finalizes", status=1)
    assert "caught: the mesh is tangled" in result.stderr
    assert re.search(r"rank 2 \(.*\) left the team", errors(result)[0])


@pytest.mark.parametrize("name", ["leaves_early", "finalizes_early"])
def test_a_rank_that_leaves_early_is_named(scenario, name):
    messages = errors(scenario(name, status=1))
    assert len(messages) == 2
    assert "the team's end (its destructor or MPI_Finalize) on rank 2 (" in messages[0]


@pytest.mark.gpu
def test_a_team_outlives_mpi(scenario):
    result = scenario("outlives_mpi", ranks=2)
    assert result.stdout.count("sum 2 on") == 2
    assert result.stdout.count("a collective call came after MPI_Finalize") == 2
    assert "lockstep" not in result.stderr


@pytest.mark.gpu
def test_other_threads_are_refused_when_mpi_is_funneled(scenario):
    output = scenario("other_thread", ranks=2).stdout
    assert output.count("a collective call came from a thread that may not call MPI") == 2
    assert output.count("a team was made on a thread that may not call MPI") == 2
    assert output.count("sum 2 on") == 2


@pytest.mark.parametrize("abort", ["on", "off"])
def test_the_watchdog_ends_a_stuck_process_unless_told_not_to(scenario, abort):
    result = scenario("stuck_for_good", ranks=1, status=None, timeout=0.5, grace=0.2, abort=abort)
    assert "the blocking call has not returned" in result.stderr
    assert ("so the process ends here" in result.stderr) == (abort == "on")
    assert ("sum 1 on none" in result.stdout) == (abort == "off")


@pytest.mark.parametrize("name", ["returns_from_main", "exits_beside_a_static_team"])
def test_a_rank_that_exits_does_not_hold_the_job(scenario, name):
    assert "has waited" not in scenario(name, ranks=2, status=1, timeout=600).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("leaver", ["first", "last"])
def test_a_rank_that_returns_during_a_save_commits_it_and_ends_the_job(scenario, tmp_path, leaver):
    result = scenario(f"{leaver}_returns_during_a_save", status=None, timeout=600)
    assert result.returncode != 0
    assert "has waited" not in result.stderr
    assert (tmp_path / "run/step-000000001.h5").exists()


def test_a_team_whose_ranks_end_far_apart_closes_later_and_silently(scenario, tmp_path, device):
    trace = tmp_path / "trace.json"
    result = scenario("ends_late", timeout=20 if device == "cuda" else 6, trace=trace)
    assert "lockstep" not in result.stderr
    assert {event["pid"] for event in json.loads(trace.read_text())["traceEvents"]} == {0, 1, 2}


def test_work_after_the_end_of_a_team_has_no_deadline(scenario, tmp_path):
    trace = tmp_path / "trace.json"
    scenario("works_after_a_late_end", trace=trace)
    assert {event["pid"] for event in json.loads(trace.read_text())["traceEvents"]} == {0, 1, 2}


@pytest.mark.parametrize("name", ["late_for_the_commit", "stalls_before_the_commit"])
def test_a_deadline_in_a_destructor_fails_the_job(scenario, name):
    result = scenario(name, ranks=2, status=1, grace=0.1)
    assert "Missing: rank 1 (" in result.stderr
    assert ("has not reached MPI_Finalize" in result.stderr) == name.startswith("stalls")


def test_c_gets_the_error_of_a_destroy(scenario):
    assert "timeout true" in scenario("late_for_destroy_in_c", ranks=2, status=1, timeout=2).stdout


def test_time_in_which_the_job_is_suspended_does_not_count(scenario):
    assert scenario("suspended", ranks=2).stdout.count("sum 2 on") == 2


def test_a_thread_that_cannot_start_is_an_error_on_every_rank(scenario):
    output = scenario("no_threads", transport="mpi").stdout
    for what in ("team", "replica", "checkpoints"):
        assert len(re.findall(what + r": rank 2 \(.*\): cannot start a thread", output)) == 3


def test_the_threads_of_the_library_block_signals(scenario):
    lines = scenario("signal_masks", ranks=2, transport="mpi").stdout.splitlines()
    assert lines == ["blocks true"] * 7, "3 threads a rank, and rank 0's for the folder's lock"


def test_a_limit_on_file_size_means_private_memory(scenario):
    result = scenario("small_file_limit", ranks=2)
    assert result.stdout.count("shared false") == 2
    assert "ulimit -f" in result.stderr


@pytest.mark.gpu_only
def test_a_failure_frees_ranks_that_are_blocked_on_their_streams(scenario):
    result = scenario("gives_up_beside_blocked_ranks", status=1)
    assert errors(result)
    assert all("gave up: the mesh is tangled" in message for message in errors(result))
    assert "sum" not in result.stdout


@pytest.mark.gpu_only
def test_a_timeout_inside_nccl_ends_with_its_message(scenario):
    result = scenario("stopped_before_a_connection", ranks=2, status=1, timeout=8, grace=2)
    assert "ncclSend or ncclRecv has not returned" in result.stderr


def test_a_tiny_dev_shm_means_mpi_unless_shm_was_asked_for(with_small_shm):
    if not is_open_mpi():
        pytest.skip("MPICH 5 itself dies of SIGBUS in so small a /dev/shm")
    result = with_small_shm("64k", "healthy", "auto")
    assert result.stdout.count("sum 2 on mpi") == 2
    assert result.stderr.count("/dev/shm is missing or too small") == 1
    assert "shm was asked for" in errors(with_small_shm("64k", "healthy", "shm", status=1))[0]


def test_gradients_too_large_for_dev_shm_get_private_memory(with_small_shm):
    result = with_small_shm("64m", "large_allocation", "shm")
    assert result.stdout.count("shared false") == 2
    assert result.stderr.count("/dev/shm has no room for 64 MiB of gradients") == 1


@pytest.mark.gpu
def test_one_trace_holds_every_rank_and_thread(scenario, tmp_path, device):
    path = tmp_path / "un été {}.json"
    path.write_text("x" * 100_000)
    scenario("traced", trace=path)
    events = json.loads(path.read_text(encoding="utf-8"))["traceEvents"]
    tracks = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)

    expected = {('a "b"\\\né', "thread 1"): 1, ("allreduce", "thread 2"): 20}
    if device == "cuda":
        expected["allreduce", "GPU stream 1"] = 20
    for rank in range(3):
        mine = Counter((s["name"], tracks[rank, s["tid"]]) for s in spans if s["pid"] == rank)
        assert mine == expected


def test_a_trace_is_bounded_and_says_what_it_dropped(scenario, tmp_path):
    scenario("traced", ranks=2, trace=tmp_path / "trace.json", trace_events=5)
    events = json.loads((tmp_path / "trace.json").read_text(encoding="utf-8"))["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == 10
    assert [e["args"]["dropped_spans"] for e in events if e["name"] == "process_name"] == [16, 16]
