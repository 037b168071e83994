"""`import lockstep`: its calls, and how a process that has used it ends."""

import re
import shutil
import signal
import sys
import textwrap

import pytest

from support import launch

PACKAGE = launch.SCRIPTS / "lib/bindings/python/lockstep"


@pytest.mark.parametrize("ranks", [1, 3])
def test_cases(on_ranks, ranks):
    on_ranks(sys.executable, ranks, "library_cases.py", "optimizer_cases.py")


@pytest.fixture
def script(mpirun, python_env, tmp_path):
    def run(ranks, code, *flags, **options):
        command = (sys.executable, *flags, "-c", textwrap.dedent(code))
        return mpirun(ranks, *command, env=python_env, cwd=tmp_path, timeout=60, **options)

    return run


def test_it_needs_only_the_standard_library(script):
    code = """
        import array, lockstep
        numbers = array.array("d", [1])
        lockstep.init().allreduce(numbers)
        print(numbers[0])
    """
    assert script(3, code, "-S").stdout.count("3.0") == 3


@pytest.mark.parametrize("first", ["from mpi4py import MPI", "import lockstep; lockstep.init()"])
def test_it_takes_mpi4pys_communicators_whichever_starts_mpi(script, first):
    pytest.importorskip("mpi4py")
    code = f"""
        {first}
        import lockstep
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        with lockstep.Team(world.Split(world.rank % 2), parent=world) as team:
            print(world.allreduce(team.size))
    """
    assert script(3, code).stdout.count("5") == 3


@pytest.mark.parametrize("others", ["team.barrier()", "time.sleep(600)"])
def test_an_uncaught_exception_on_one_rank_ends_the_job_with_its_traceback(script, others):
    code = f"""
        import lockstep, time
        team = lockstep.init()
        def divide(): 1 / 0
        divide() if team.rank == 1 else {others}
    """
    result = script(3, code, status=1)
    assert re.search(r"in divide\n.*ZeroDivisionError", result.stderr, re.S)


@pytest.mark.parametrize("ranks", [1, 3])
def test_abort_job_ends_every_rank_with_its_status_and_keeps_the_message(script, ranks):
    code = """
        import ctypes, lockstep, os, sys, threading, time
        team = lockstep.init()
        if team.rank == team.size - 1:
            # Neither a thread that waits for input nor a silenced stream may prevent it.
            os.dup2(os.pipe()[0], 0)
            threading.Thread(target=ctypes.CDLL(None).getchar).start()
            time.sleep(0.1)
            sys.stderr = None
            for looks_like_success in (0, 256):
                try: lockstep.abort_job(looks_like_success)
                except lockstep.InvalidArgumentError: print("refused", end=" ")
            lockstep.abort_job(7)
        time.sleep(600)
    """
    ended = script(ranks, code, status=7)
    # Open MPI 5's launcher may pass an unfinished line on to standard error.
    assert (ended.stdout + ended.stderr).count("refused") == 2


def test_the_job_lasts_until_a_slow_launcher_has_read_the_traceback(script, tmp_path):
    code = f"""
        import lockstep, os, pathlib, select, threading, time
        team = lockstep.init()
        reader, writer = os.pipe()
        def read_late():
            select.select([reader], [], [])
            time.sleep(0.3)
            pathlib.Path({str(tmp_path)!r}, "read").touch()
            while True: os.read(reader, 4096)
        if team.rank == 1:
            os.dup2(writer, 2)
            threading.Thread(target=read_late, daemon=True).start()
            1 / 0
        time.sleep(600)
    """
    script(2, code, status=1)
    assert (tmp_path / "read").exists()


def test_a_thread_that_lives_on_does_not_hold_a_failed_job(script):
    code = """
        import datetime, lockstep, threading
        team = lockstep.init(timeout=datetime.timedelta(hours=1))
        threading.Thread(target=threading.Event().wait).start()
        1 / 0 if team.rank == 1 else team.barrier()
    """
    assert "ZeroDivisionError" in script(2, code, status=1).stderr


def test_a_rank_that_exits_early_does_not_hold_the_job(script):
    code = """
        import lockstep, sys
        team = lockstep.init()
        sys.exit(3) if team.rank == 1 else team.barrier()
    """
    result = script(3, code, status=None)
    assert result.returncode != 0
    assert "the team's end" in result.stderr


def test_an_exception_in_a_with_block_reaches_the_other_ranks(script):
    code = """
        import lockstep
        try:
            with lockstep.init() as team, lockstep.Checkpoints("run"):
                {}["key"] if team.rank == 1 else team.barrier()
        except (KeyError, lockstep.PeerFailedError) as error:
            print(repr(error))
    """
    assert script(3, code).stdout.count("KeyError") == 3


def test_ctrl_c_interrupts_a_wait(script):
    code = f"""
        import lockstep, os, threading, time
        team = lockstep.init()
        if team.rank == 1:
            time.sleep(600)
        threading.Timer(0.3, os.kill, [os.getpid(), {signal.SIGINT:d}]).start()
        team.barrier()
    """
    assert re.search(r"in barrier\n.*KeyboardInterrupt", script(2, code, status=1).stderr, re.S)


SAVES = """
    import array, lockstep, shutil
    def main():
        team = lockstep.init()
        checkpoints = lockstep.Checkpoints("run")
        checkpoints.track(x=array.array("d", [1]) * 2**20)
        checkpoints.save(7)
        return team
    team = main()
"""


def test_the_end_of_the_process_commits_a_save_whose_object_is_gone(script, tmp_path):
    script(3, SAVES)
    assert (tmp_path / "run/step-000000007.h5").exists()


def test_a_job_whose_last_save_is_lost_does_not_succeed(script):
    assert "run" in script(1, SAVES + '    shutil.rmtree("run")', status=1).stderr


def test_a_signal_that_was_held_back_stops_all_ranks_and_kills_none(mpirun, python_env):
    code = """
import os, signal, lockstep
team = lockstep.init()
if team.rank == 2: os.kill(os.getpid(), signal.SIGTERM)
with lockstep.Stop(signals=[signal.SIGTERM]) as stop:
    print([stop.requested(), stop.requested()][1], flush=True)
for number in (signal.SIGUSR1, signal.SIGTERM): os.kill(os.getpid(), number)
"""
    command = ("env", "--block-signal=USR1,TERM", sys.executable, "-c", code)
    assert mpirun(3, *command, env=python_env).stdout.count("True") == 3


def test_a_forked_child_outlives_a_stop_signal_unless_its_parent_sent_it(run, python_env):
    code = """
import multiprocessing, os, signal, time, lockstep
lockstep.init()
stop = lockstep.Stop(signals=[signal.SIGTERM])
forking = multiprocessing.get_context("fork")
warned = forking.Process(target=lambda: os.kill(os.getpid(), signal.SIGTERM))
ended = forking.Process(target=time.sleep, args=(20,))
warned.start(), ended.start(), ended.terminate(), warned.join(), ended.join()
print(warned.exitcode, ended.exitcode)
"""
    command = (shutil.which("env"), "--block-signal=TERM", sys.executable, "-c", code)
    assert run(*command, env=python_env).stdout == "0 -15\n"


@pytest.mark.skipif(not PACKAGE.exists(), reason="needs the source tree")
def test_python_calls_every_function_of_c():
    headers = "".join(p.read_text() for p in launch.SCRIPTS.glob("include/lockstep/c/*.h"))
    wanted = set(re.findall(r"LOCKSTEP_API[^;(]*?lockstep_(\w+)\(", headers))
    called = set(
        re.findall(
            r"\b(?:c\.|lockstep_)(\w+)", "".join(p.read_text() for p in PACKAGE.glob("*.py"))
        )
    )
    # It builds some names from parts, knows some answers itself, and has one call for some pairs.
    tracked = "replica|optimizer|lbfgs|sampler|reservoir|statistics"
    by_pattern = rf"\w+_(destroy|name)|optimizer_set_\w+|checkpoints_track_({tracked})"
    needless = {
        *("team_create", "dtype_size", "checkpoint_file_find", "replica_on_update"),
        *(f"replica_{name}" for name in ("find", "stream", "ready", "hand_over")),
        *(f"parse_{name}" for name in ("count", "switch", "choice", "path")),
    }
    assert {name for name in wanted - called if not re.fullmatch(by_pattern, name)} == needless
