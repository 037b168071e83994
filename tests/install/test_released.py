"""Programs that were written for release 0.1.0, or compiled against it, work with this library."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from support import launch

RELEASE = "8ebf970"
#: From `nm --dynamic --defined-only --format=just-symbols` of the release's liblockstep.so.
SYMBOLS = Path(__file__).parent / "released-symbols.txt"

#: Each example's compiler, its sources under examples/, and its arguments.
EXAMPLES = {
    "minimal": ("CXX", ["minimal.cpp"], []),
    "actor_learner": (
        "CXX",
        ["actor_learner/actor_learner.cpp", "actor_learner/actor_stream_no_cuda.cpp"],
        [],
    ),
    "embedding": (
        "CXX",
        ["embedding/embedding.cpp", "embedding/bags_no_cuda.cpp"],
        ["--size", "32MiB", "--steps", 60, "--batch", 100],
    ),
    "heat": ("CC", ["heat/heat.c"], [150, "run"]),
    "inversion": ("FC", ["inversion/waves.f90", "inversion/inversion.f90"], [7, "run"]),
}
RANKS = 3
#: The last value of a figure that each prints, as the release itself gives it.
FIGURES = {
    "minimal": (r"y = (\S+)x", pytest.approx(3, abs=1e-3)),
    "actor_learner": (r"cost=(\S+)", pytest.approx(1.912, rel=0.02)),
    "embedding": (r"loss=(\S+)", pytest.approx(3.09577, rel=1e-4)),
    "heat": (r"loss=(\S+)", pytest.approx(0, abs=1e-20)),
    "inversion": (r"misfit= *(\S+)", pytest.approx(0.4587647078, rel=1e-6)),
}


@pytest.fixture(scope="module")
def release(tool, tmp_path_factory):
    """The release's sources."""
    git = ["git", "-C", launch.SCRIPTS]
    in_checkout = (launch.SCRIPTS / ".git").exists() and shutil.which("git")
    if not in_checkout or tool(*git, "cat-file", "-e", RELEASE, status=None).returncode != 0:
        pytest.skip(f"needs a git checkout that has commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    parts = ["examples", "include", "lib/bindings/fortran"]
    tool(*git, "archive", f"--output={folder}/sources.tar", RELEASE, *parts)
    tool("tar", "--extract", "--file=sources.tar", cwd=folder)
    return folder


def require_library(installed, name):
    if not (installed.lib / name).exists():
        pytest.skip(f"this build has no {name}")
    return installed.lib / name


@pytest.mark.parametrize("headers", ["today's", "released"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_released_example_runs(
    release, installed, variable, tool, pkg_config, mpirun, tmp_path, name, headers
):
    language, sources, arguments = EXAMPLES[name]
    compiler = [*shlex.split(variable(language)), "-O0"]
    if language == "FC":
        require_library(installed, "liblockstep_fortran.so")
        flags = pkg_config("--cflags", "--libs", "lockstep-fortran")
        if headers == "released":
            # Such a program keeps the release's Fortran library, which calls today's C API. The
            # release's module files stay in the folder, where the compiler looks first.
            binding = release / "lib/bindings/fortran"
            mpi_flags = shlex.split(variable("MPI_FCFLAGS"))
            tool(*compiler, "-c", binding / "lockstep.f90", *mpi_flags, cwd=tmp_path)
            c_flags = [f"-I{release}/include", *pkg_config("--cflags", "lockstep")]
            tool(*shlex.split(variable("CC")), "-c", binding / "glue.c", *c_flags, cwd=tmp_path)
            flags = ["lockstep.o", "glue.o", *(f for f in flags if f != "-llockstep_fortran")]
    else:
        require_library(installed, "liblockstep.so")
        flags = [f"-I{release}/include"] if headers == "released" else []
        flags += pkg_config("--cflags", "--libs", "lockstep")
        if language == "CC":
            flags += shlex.split(f"{variable('HDF5_CPPFLAGS')} {variable('HDF5_LIBS')} -lm")
        else:
            flags += ["-std=c++20", "-pthread", *shlex.split(variable("CLI11_CPPFLAGS"))]
    sources = [release / "examples" / source for source in sources]
    tool(*compiler, *sources, *flags, "-o", name, cwd=tmp_path)

    result = mpirun(RANKS, tmp_path / name, *arguments, cwd=tmp_path, env={"LD_LIBRARY_PATH": None})
    pattern, expected = FIGURES[name]
    assert float(re.findall(pattern, result.stdout)[-1]) == expected
    assert "lockstep:" not in result.stderr


def test_released_symbols_are_still_exported(installed, tool):
    require_library(installed, "liblockstep.so")
    path = installed.lib / "liblockstep.so.0"
    communicator = "P19ompi_communicator_t" if launch.is_open_mpi() else "i"  # MPICH's is an int.
    released = set(SYMBOLS.read_text().replace("P19ompi_communicator_t", communicator).split())
    listing = tool("nm", "--dynamic", "--defined-only", "--with-symbol-versions", path).stdout
    exported = {line.split()[-1].replace("@@", "@") for line in listing.splitlines()}
    assert len(released) > 200
    assert sorted(released - exported) == []
