"""A rank that stops at any MPI call of a run must end the job, with a message.

An ordinary run tries each blocking call and a sample of the others. TEST_ROUNDS=40 tries them all.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

HASTY = {
    "LOCKSTEP_TIMEOUT": "0.5",
    "LOCKSTEP_GRACE": "0.1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}
BLOCKING = {"MPI_Comm_idup", "MPI_Comm_dup", "MPI_Comm_split", "MPI_Comm_split_type"}


@pytest.mark.skipif("TEST_SANITIZED" in os.environ, reason="a sanitizer adds nothing to it")
def test_a_job_ends_wherever_a_rank_freezes(mpirun, tmp_path):
    calls = mpirun(2, "freezing", 0, tmp_path / "whole").stdout.split()
    assert set(calls) >= BLOCKING - {"MPI_Comm_split"}
    # After the last agreement, the other ranks no longer need this one.
    last = len(calls) - calls[::-1].index("MPI_Iallgather")
    stride = max(40 // int(os.environ.get("TEST_ROUNDS", "1")), 1)
    chosen = [n for n in range(1, last + 1) if calls[n - 1] in BLOCKING or (last - n) % stride == 0]

    def freeze_at(n):
        result = mpirun(2, "freezing", n, tmp_path / str(n), env=HASTY, status=None, timeout=60)
        # The calls of a commit vary a little with timing, so a late one may never come.
        ended_well = result.returncode == 0 and list((tmp_path / str(n)).glob("step-*.h5"))
        assert ended_well or (result.returncode != 0 and "lockstep: " in result.stderr), n
        return result.returncode != 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        assert sum(pool.map(freeze_at, chosen)) > 0.9 * len(chosen)
