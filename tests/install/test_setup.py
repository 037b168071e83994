"""What comes before the build: the tarball, configure and quickstart."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from support import launch


def test_the_tarball_has_every_source(make, tracked, tmp_path):
    if not tracked:
        pytest.skip("not a git checkout")
    make("distdir", f"distdir={tmp_path}/dist")
    for_developers = (".", "mypy.ini", "ruff.toml")
    wanted = [name for name in tracked if not name.startswith(for_developers)]
    missing = [name for name in wanted if not (tmp_path / "dist" / name).exists()]
    assert not missing, f"no local.mk names {' '.join(missing)}"


def test_all_starts_no_second_make_to_race_with_other_goals(make):
    assert make("--print-directory", "all").count("make[1]") == 0


@pytest.fixture
def refusal(run, tmp_path):
    """refusal("--with-cuda=/x") is what configure says as it fails."""
    if (launch.SCRIPTS / "config.status").exists():
        pytest.skip("the source tree is configured in place")

    def configure(*options):
        return run(launch.SCRIPTS / "configure", *options, cwd=tmp_path, status=1).stderr

    return configure


def test_configure_names_everything_that_is_missing(refusal, tmp_path):
    libraries = [f"{name}_LIBS=-labsent" for name in ("FMT", "HDF5", "LZF", "MPI", "ZLIB")]
    folders = [f"--with-{name}={tmp_path}" for name in ("cuda", "nccl", "hdf5", "torch")]
    said = refusal("--with-lzf", "--disable-fortran", *libraries, *folders)
    for package in ("libfmt-dev", "libhdf5-openmpi-dev", "liblzf-dev", "cuda-toolkit"):
        assert package in said
    assert "MPI 3: install libopenmpi-dev" in said
    assert "--disable-programs builds the library alone" in said
    for option in folders:
        assert f"{option}: that folder has no " in said


@pytest.fixture
def configure_library(run, variable, tmp_path):
    """Configures the library alone in `tmp_path`, with this build's tools unless told otherwise."""
    if (launch.SCRIPTS / "config.status").exists():
        pytest.skip("the source tree is configured in place")

    def configure(*changes):
        kept = ("CC", "CXX", "LDFLAGS", "MPICC", "HDF5_CPPFLAGS", "HDF5_LIBS")
        options = [f"{name}={variable(name)}" for name in kept]
        options += ["--disable-programs", "--disable-fortran", "--without-cuda", *changes]
        run(launch.SCRIPTS / "configure", *options, "--disable-dependency-tracking", cwd=tmp_path)

    return configure


def test_the_library_alone_needs_nothing_of_the_programs(configure_library, tool, tmp_path):
    absent = ("CLI11", "ZLIB", "OPENBLAS", "BOOST_TEST")
    configure_library(*(f"{name}_LIBS=-labsent" for name in absent))

    in_tree = {"cwd": tmp_path, "env": {"MAKEFLAGS": None}}
    plan = tool("make", "--dry-run", **in_tree).stdout
    assert "-o lib/liblockstep.la" in plan
    assert not re.search(r"-labsent|-o (tools|examples|tests)/", plan)
    assert "without --disable-programs" in tool("make", "check", status=2, **in_tree).stderr


def test_a_compiler_may_put_a_space_between_dash_l_and_its_folder(
    configure_library, run, variable, tmp_path
):
    compiler = tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\nexec {variable("CXX")} "$@" -Wl,-L,/usr/lib\n')
    compiler.chmod(0o755)
    configure_library(f"CXX={compiler}")

    # This needs the C++ runtime, which comes straight after that folder on the link line.
    (tmp_path / "a.cpp").write_text("void fail() { throw 1; }\n")
    libtool = [tmp_path / "libtool", "--tag=CXX"]
    run(*libtool, "--mode=compile", compiler, "-c", "a.cpp", cwd=tmp_path)
    shared = ["-rpath", "/usr/lib", "-Wl,--no-undefined", "-o", "liba.la"]
    run(*libtool, "--mode=link", compiler, "a.lo", *shared, cwd=tmp_path)
    assert (tmp_path / ".libs/liba.so").exists()


@pytest.mark.parametrize("prefix", ["/opt/a b", "/opt/a,b", "/opt/a:b", "/opt/it's", "/opt/[a]"])
def test_configure_refuses_a_prefix_that_libtool_cannot_take(refusal, prefix):
    assert "move the tree" in refusal(f"--prefix={prefix}")


def test_configure_refuses_an_hdf5_of_another_mpi(refusal):
    other_hdf5 = list(Path("/usr/lib").glob("*/pkgconfig/hdf5-openmpi.pc"))
    if not (other_hdf5 and shutil.which("mpicc.mpich")):
        pytest.skip("needs Debian's MPICH, and its HDF5 for Open MPI")
    said = refusal("MPICC=mpicc.mpich", "--with-hdf5=hdf5-openmpi", "--disable-fortran")
    assert "HDF5 is built for another MPI" in said


@pytest.fixture
def quickstart(run):
    """Runs `quickstart packages` as an ordinary user, whose PATH has only the given scripts."""

    def run_with(**scripts):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            folder.chmod(0o755)
            shutil.copy(launch.SCRIPTS / "quickstart", folder)
            for tool in ("bash", "dirname"):
                (folder / tool).symlink_to(shutil.which(tool))
            for tool, text in scripts.items():
                script = folder / tool.replace("_", "-")
                script.write_text(f"#!/bin/sh\n{text}\n")
                script.chmod(0o755)
            command = [shutil.which("env"), f"PATH={folder}", folder / "quickstart", "packages"]
            if os.geteuid() == 0:
                command = [shutil.which("setpriv"), "--reuid=65534", *command]
            return run(*command).stdout

    return run_with


LACKS_FMT = 'case "$*" in *libfmt-dev) exit 1 ;; *) printf installed ;; esac'


def test_quickstart_installs_only_what_is_missing(quickstart):
    output = quickstart(dpkg_query=LACKS_FMT, apt_get="exit 1", sudo='echo sudo "$@"')
    assert output.endswith("apt-get -qq install --no-install-recommends libfmt-dev\n")
    assert output.splitlines()[-1].startswith("sudo ")


def test_quickstart_asks_for_nothing_when_nothing_is_missing(quickstart):
    assert quickstart(dpkg_query="printf installed", apt_get="echo apt", sudo="echo sudo") == ""


@pytest.mark.parametrize("sudo", [{}, {"sudo": "exit 1"}], ids=["no sudo", "sudo refuses"])
def test_quickstart_lists_what_it_may_not_install(quickstart, sudo):
    output = quickstart(dpkg_query=LACKS_FMT, apt_get="exit 1", **sudo)
    assert output.endswith("in their place:\n  libfmt-dev\n")


def test_quickstart_lists_everything_without_apt(quickstart):
    listed = quickstart().split()
    assert {"libopenmpi-dev", "libhdf5-openmpi-dev", "dataset-fashion-mnist"} <= set(listed)
    assert not any("slurm" in word for word in listed)
