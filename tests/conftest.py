"""The fixtures that launch programs, and the choice of tests by device."""

import os
import shutil
import sys

import pytest

from support import launch

DEVICE = os.environ.get("LOCKSTEP_DEVICE", "cpu")


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="add the tests marked large")
    parser.addoption("--ranks", help='only these values of a parameter named "ranks"')


def pytest_configure():
    launch.unwind_on_sigterm()


def is_selected(item, config):
    ranks = getattr(item, "callspec", None) and item.callspec.params.get("ranks")
    if ranks and config.option.ranks and str(ranks) not in config.option.ranks.split(","):
        return False
    return DEVICE != "cuda" or any(item.get_closest_marker(name) for name in ("gpu", "gpu_only"))


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if is_selected(item, config)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not item.config.option.large:
        pytest.skip("needs --large")
    has_lzf = not os.environ.get("TEST_WITHOUT_LZF")
    if item.get_closest_marker("without_lzf" if has_lzf else "with_lzf"):
        pytest.skip(f"built {'with' if has_lzf else 'without'} liblzf")
    if DEVICE == "cuda" or item.get_closest_marker("gpu_only"):
        if not launch.gpu_count():
            pytest.skip("no GPU")
        if DEVICE != "cuda":
            pytest.skip("needs --gpu")


def pytest_sessionfinish(session, exitstatus):
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


def pytest_terminal_summary(terminalreporter):
    def count(*outcomes):
        return sum(len(terminalreporter.stats.get(outcome, [])) for outcome in outcomes)

    terminalreporter.write_line(
        f"{count('passed')} passed, {count('failed', 'error')} failed, "
        f"{count('skipped', 'xfailed')} skipped"
    )


@pytest.fixture(scope="session")
def device():
    """Either "cpu" or "cuda". Launched programs get it as LOCKSTEP_DEVICE."""
    return DEVICE


@pytest.fixture(scope="session")
def program():
    """program("lockstep-train") is the path of that program."""

    def find(name):
        return launch.find_program(name) or pytest.fail(f"{name} is not built")

    return find


@pytest.fixture(scope="session")
def run(program):
    """run("lockstep", "verify", path) runs one process, and returns its CompletedProcess.

    The exit status must be `status`, unless that is None. A None in `env` removes a variable.
    """

    def run_command(name, *arguments, env=None, status=0, timeout=120, cwd=None):
        command = [name if "/" in str(name) else program(name), *arguments]
        result = launch.run(command, launch.environment(env), timeout, cwd)
        print("$", *result.args, file=sys.stderr)
        print(result.stdout + result.stderr, file=sys.stderr)
        assert status in (None, result.returncode), f"exit status {result.returncode}"
        return result

    return run_command


@pytest.fixture
def preloading(run, tmp_path):
    """preloading("int flock(...) {...}") is an environment in which that C code comes first."""

    def compile_shim(source):
        compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
        (tmp_path / "shim.c").write_text(source + "\n")
        run(compiler, "-shared", "-fPIC", "shim.c", "-o", "shim.so", cwd=tmp_path)
        sanitizer = launch.environment()["ASAN_OPTIONS"] + ":verify_asan_link_order=0"
        return {"LD_PRELOAD": tmp_path / "shim.so", "ASAN_OPTIONS": sanitizer}

    return compile_shim


@pytest.fixture(scope="session")
def mpi_command(program):
    """mpi_command(3, "lockstep-train", ...) is the command line that `mpirun` would run."""

    def command(ranks, name, *arguments, env=None, two_hosts=False):
        if two_hosts and launch.two_hosts_obstacle():
            pytest.skip(launch.two_hosts_obstacle())
        words = [name if "/" in str(name) else program(name), *arguments]
        return launch.mpi_command(ranks, words, launch.environment(env), two_hosts)

    return command


@pytest.fixture(scope="session")
def mpirun(run, mpi_command):
    """mpirun(3, "lockstep-train", "--steps", 5) is `run` on three ranks."""

    def run_on_ranks(ranks, *command, env=None, two_hosts=False, **options):
        return run(*mpi_command(ranks, *command, env=env, two_hosts=two_hosts), env=env, **options)

    return run_on_ranks


@pytest.fixture(scope="session")
def mpistart(mpi_command):
    """`with mpistart(3, "lockstep-train", ...) as job:` gives the launcher's Popen, to signal."""

    def start(ranks, *command, env=None, two_hosts=False, cwd=None):
        words = mpi_command(ranks, *command, env=env, two_hosts=two_hosts)
        return launch.started(words, launch.environment(env), cwd)

    return start


@pytest.fixture(scope="session")
def torch_python(run):
    """An interpreter with PyTorch 2.4 or later: TORCH_PYTHON, or else this one."""
    python = os.environ.get("TORCH_PYTHON", sys.executable)
    query = "import importlib.metadata as m; print(m.version('torch'))"
    version = run(python, "-c", query, status=None).stdout.split(".")[:2]
    if len(version) < 2 or tuple(map(int, version)) < (2, 4):
        assert "TORCH_PYTHON" not in os.environ, f"{python} has no PyTorch 2.4 or later"
        pytest.skip("needs PyTorch 2.4 or later; set TORCH_PYTHON to a Python that has it")
    return python
