"""Starts test programs on MPI ranks, on this machine alone and always under a timeout."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

SUPPORT = Path(__file__).resolve().parent
#: The top of the source tree, or of the installed tests.
SCRIPTS = SUPPORT.parent.parent
#: The top of the build tree, or of the installed tests.
PROGRAMS = Path(os.environ.get("TEST_PROGRAMS", SCRIPTS / "build"))
MPIEXEC = shlex.split(os.environ.get("MPIEXEC", "mpirun"))

#: Defaults, which the caller's environment overrides.
DEFAULTS = {
    "LOCKSTEP_DEVICE": "cpu",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # There are often more ranks than cores.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "HYDRA_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Probing for fabrics and accelerators is most of MPI_Init's time, and the wait before the
    # launcher kills a failed job most of that job's.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "HWLOC_COMPONENTS": "-opencl,-gl",
    # A sanitizer's verdict must not pass for the status 1 that a test expects.
    "ASAN_OPTIONS": "exitcode=86:allocator_may_return_null=1:protect_shadow_gap=0:"
    f'suppressions="{SUPPORT}/addresses.supp"',
    "LSAN_OPTIONS": f'suppressions="{SUPPORT}/leaks.supp":print_suppressions=0',
    "UBSAN_OPTIONS": "exitcode=86:print_stacktrace=1",
    "TSAN_OPTIONS": "exitcode=86:ignore_noninstrumented_modules=1",
}

#: For a test of a filter that the machine may also have as a plug-in.
NO_HDF5_PLUGINS = {"HDF5_PLUGIN_PRELOAD": "::"}

RUNNING: set[subprocess.Popen[str]] = set()


def environment(extra: Mapping[str, object] | None = None) -> dict[str, str]:
    """The environment of a test program. A value of None in `extra` removes the variable."""
    merged = {**DEFAULTS, **os.environ, **(extra or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def find_program(name: str) -> Path | None:
    """Looks among the programs built or installed with the tests, then on PATH."""
    for folders in ("tools", "examples", "examples/*", "tests/*", "tests/*/*"):
        for path in PROGRAMS.glob(f"{folders}/{name}"):
            if path.is_file() and os.access(path, os.X_OK) and ".libs" not in path.parts:
                return path
    found = shutil.which(name)
    return Path(found) if found else None


@functools.cache
def gpu_count() -> int:
    """Asks the driver, which opens no context for it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    works = driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    return count.value if works else 0


@functools.cache
def is_open_mpi() -> bool:
    version = subprocess.run([*MPIEXEC, "--version"], capture_output=True, text=True, check=False)
    return "Open" in version.stdout


@functools.cache
def two_hosts_obstacle() -> str | None:
    """Why two hosts cannot be made on this machine, or None if they can."""
    if not is_open_mpi():
        return "two-hosts needs Open MPI"
    trial = subprocess.run(
        [SUPPORT / "two-hosts", "true"], capture_output=True, text=True, check=False
    )
    return None if trial.returncode == 0 else trial.stderr.strip()


def mpi_command(
    ranks: int, command: Sequence[object], env: Mapping[str, str], two_hosts: bool = False
) -> list[str]:
    """The launcher's command line. GPU ranks that outnumber the GPUs share them through NCCL."""
    words: list[object] = [*MPIEXEC, "-n", ranks]
    if two_hosts:
        words = [SUPPORT / "two-hosts", *words, "--map-by", "node"]
    on_nccl = env.get("LOCKSTEP_DEVICE") == "cuda" and env.get("LOCKSTEP_TRANSPORT") == "nccl"
    if on_nccl and ranks > gpu_count():
        words.append(SUPPORT / "share-gpu")
    words += shlex.split(os.environ.get("TEST_WRAPPER", ""))
    return [str(word) for word in [*words, *command]]


@contextlib.contextmanager
def started(
    command: Sequence[object], env: Mapping[str, str], cwd: Path | None = None
) -> Iterator[subprocess.Popen[str]]:
    """A running command with its output piped, which does not outlive the block."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        RUNNING.add(process)
        try:
            yield process
        finally:
            end(process)
            RUNNING.remove(process)


@contextlib.contextmanager
def ending_all() -> Iterator[None]:
    """Ends what other threads have started, as when the block is left by Ctrl-C."""
    try:
        yield
    finally:
        for process in list(RUNNING):
            end(process)


def unwind_on_sigterm() -> None:
    """Launches have sessions of their own, so they would outlive a process that died at once."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def childless_descendants(process: int) -> list[int]:
    lists = Path(f"/proc/{process}/task").glob("*/children")
    children = [int(pid) for each in lists for pid in each.read_text().split()]
    return [leaf for child in children for leaf in childless_descendants(child) or [child]]


def end(process: subprocess.Popen[str]) -> None:
    """Asks first, because a launcher that is killed leaves its ranks running."""
    for request in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, request)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)


def run(
    command: Sequence[object], env: Mapping[str, str], timeout: float, cwd: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end. Raises TimeoutError, with its output, if that takes too long."""
    with started(command, env, cwd) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            end(process)
            output = "".join(process.communicate(timeout=10))
            raise TimeoutError(f"{output}\n{process.args!r} ran past {timeout} s") from None
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
