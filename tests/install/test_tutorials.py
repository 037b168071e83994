"""Follows docs/tutorials against an installed Lockstep, as a reader would.

A comment before a fence says what the reader does with the block:

    <!-- file: train.py -->     saves it under that name
    <!-- run -->                runs it in a shell; `run: status 75` if that is how it ends
    <!-- submit -->             runs it on SLURM, and waits for the job

A block of text straight after a command is what the command prints. Its numbers may differ, and
a line of three dots stands for any lines.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import launch

TUTORIALS = launch.SCRIPTS / "docs/tutorials"
BLOCK = re.compile(
    r"^<!-- (?P<action>file|run|submit)(?:: (?P<detail>[^\n]*))? -->\n```\w+\n(?P<code>.*?)^```\n"
    r"(?:```text\n(?P<output>.*?)^```\n)?",
    re.S | re.M,
)
pytestmark = pytest.mark.skipif(not TUTORIALS.exists(), reason="needs the source tree")

#: Runs its argument, which submits job 1. A stop file ends the job's first run, as the warning
#: before the time limit would, but without a race against the end of so short a job.
INTERRUPT_ONCE = """
await() {
  until [[ $(scontrol show job 1) == *$1*$2* ]]; do
    ((SECONDS < 100)) || { scontrol show job 1; cat slurm-1.out; exit 1; }
    sleep 0.2
  done
}
export LOCKSTEP_STOP_FILE=$PWD/stop
touch stop
eval "$1" || exit
await JobState=PENDING Restarts=1
rm stop
sleep 2
scontrol update JobId=1 StartTime=now  # SLURM would hold a requeued job back for longer.
await JobState=COMPLETED Restarts=1
"""


def blocks_of(page):
    return list(BLOCK.finditer((TUTORIALS / page).read_text()))


def files_of(page):
    return {b["detail"]: b["code"] for b in blocks_of(page) if b["action"] == "file"}


def pattern_of(output):
    def line_pattern(line):
        words = (re.split(r"\d+(?:\.\d+)?(?:e[-+]\d+)?", word) for word in line.split())
        return " *" + " +".join(r"[-+.e\d]+".join(map(re.escape, w)) for w in words) + " *\n"

    lines = output.splitlines()
    return "".join(r"(?:.*\n)*" if line == "..." else line_pattern(line) for line in lines)


@dataclass
class Reader:
    """Someone in an empty folder, who has done a tutorial's step of installing."""

    run: object
    folder: Path
    env: dict

    def has(self, name, *command):
        """Makes the tutorials' word `name` run the command that this build uses for it."""
        program = shutil.which(command[0]) or pytest.skip(f"{command[0]} is not installed")
        path = self.folder / "bin" / name
        path.write_text(f'#!/bin/sh\nexec {shlex.join([program, *command[1:]])} "$@"\n')
        path.chmod(0o755)

    def shell(self, code, status=0):
        # mpirun may put its own folder first on the ranks' PATH, and that may have another Python.
        code = code.replace("python ", shlex.quote(str(self.folder / "bin/python")) + " ")
        command = [shutil.which("bash"), "-e", "-c", code]
        return self.run(*command, env=self.env, cwd=self.folder, status=status, timeout=300).stdout

    def submit(self, code):
        """Returns the log of a job that has stopped, requeued itself and finished."""
        slurm = launch.SUPPORT / "private-slurm"
        if not launch.is_open_mpi():
            pytest.skip("the rest needs Open MPI")
        command = [slurm, "bash", "-c", INTERRUPT_ONCE, "bash", code]
        result = self.run(*command, env=self.env, cwd=self.folder, status=None, timeout=200)
        if re.search("must be run as root|is not installed|cannot create namesp", result.stderr):
            pytest.skip(result.stderr.strip())
        assert result.returncode == 0
        return (self.folder / "slurm-1.out").read_text()

    def follow(self, page, commands=None):
        """Runs the page's commands, or only so many, and returns what they have printed."""
        for name, text in files_of(page).items():
            (self.folder / name).write_text(text)
        printed = ""
        for block in [block for block in blocks_of(page) if block["action"] != "file"][:commands]:
            if block["action"] == "submit":
                output = self.submit(block["code"])
            else:
                output = self.shell(block["code"], int((block["detail"] or "0").split()[-1]))
            if block["output"]:
                # Open MPI may add a report of its own about an exit status.
                assert re.match(pattern_of(block["output"]), output), block["output"]
            printed += output
        return printed


@pytest.fixture
def reader(run, installed, tmp_path):
    if not (installed.lib / "liblockstep.so").exists():
        pytest.skip("built without a shared library")
    # The installed tree has a space in its name, which `$(pkg-config ...)` would split.
    (tmp_path / "tree").symlink_to(installed.root)
    lib = tmp_path / "tree" / installed.lib.relative_to(installed.root)
    (tmp_path / "bin").mkdir()
    env = {
        "PATH": f"{tmp_path}/bin:{installed.bin}:{os.environ['PATH']}",
        "PKG_CONFIG_PATH": lib / "pkgconfig",
        "PYTHONPATH": lib / "lockstep/python",
        "SCRATCH": tmp_path,
        "LD_LIBRARY_PATH": None,
        "LOCKSTEP_TRANSPORT": None,
    }
    reader = Reader(run, tmp_path, env)
    reader.has("mpirun", *launch.MPIEXEC)
    return reader


def assert_resumes_where_it_stopped(printed):
    (step,) = re.findall(r"stopped at step (\d+)", printed)
    assert int(step) > 0
    assert re.findall(r"resumed at step (\d+)", printed) == [step]


def test_pytorch(reader, torch_python):
    reader.has("python", torch_python)
    assert_resumes_where_it_stopped(reader.follow("pytorch.md"))
    reader.shell("lockstep diff run unbroken --only /parameters --only /optimizer")


def test_fortran(reader, installed, variable, torch_python):
    for library in ("liblockstep_fortran.so", "liblockstep_torch.so"):
        if not list(installed.lib.rglob(library)):
            pytest.skip(f"this build has no {library}")
    reader.has("python", torch_python)
    reader.has("gfortran", *shlex.split(variable("FC")))
    printed = reader.follow("fortran.md")
    assert_resumes_where_it_stopped(printed)
    assert float(re.findall(r"mean error (\S+)", printed)[-1]) < 0.04

    assert_resumes_where_it_stopped(reader.submit("sbatch --ntasks-per-node=1 job.sbatch"))
    reader.shell("lockstep diff run-1 unbroken")


@pytest.fixture
def cuda_reader(reader, variable):
    if not variable("CUDA_LIBS"):
        pytest.skip("this build has no CUDA")
    reader.has("nvcc", *shlex.split(f"{variable('NVCC')} {variable('NVCCFLAGS')}"))
    return reader


def test_cuda_builds(cuda_reader):
    cuda_reader.follow("cuda.md", commands=1)
    assert (cuda_reader.folder / "train").exists()


@pytest.mark.gpu_only
def test_cuda(cuda_reader):
    printed = cuda_reader.follow("cuda.md")
    assert_resumes_where_it_stopped(printed)
    assert float(re.findall(r"loss (\S+)", printed)[-1]) < 1e-3


def test_site(reader):
    reader.has("python", sys.executable)
    printed = reader.follow("site.md")
    stops = re.findall(r"stopped early .*\nstep=(\d+)", printed)
    assert len(stops) == 2
    assert re.findall(r"resumed at step (\d+)", printed) == stops
    assert "ranks=4 nodes=2" in printed


@pytest.mark.parametrize(
    ("page", "program"), [("pytorch.md", "python train.py"), ("cuda.md", "./train")]
)
def test_the_other_job_scripts_are_the_one_that_ran(page, program):
    ran = files_of("fortran.md")["job.sbatch"]
    assert files_of(page)["job.sbatch"] == ran.replace("./solver", program)
