"""An installed Lockstep works from any folder, and programs in each language build against it."""

import dataclasses
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

CONSUMER = Path(__file__).parent / "consumer"
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
NO_HELP = {"LD_LIBRARY_PATH": None}

#: For each language, as CMake calls it: its compiler's variable, source, standard and package.
LANGUAGES = {
    "C": ("CC", "main.c", "-std=c99", "lockstep"),
    "CXX": ("CXX", "main.cpp", "-std=c++17", "lockstep"),
    "Fortran": ("FC", "main.f90", "-std=f2018", "lockstep-fortran"),
}
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


@pytest.fixture
def check_consumer(mpirun, tool, installed, tmp_path):
    def check(program, shared):
        assert (str(installed.root) in tool("ldd", program, env=NO_HELP).stdout) == shared
        folder = tmp_path / f"{program.name}.run"
        mpirun(3, program, folder, env=NO_HELP)
        assert [path.name for path in folder.glob("*.h5")] == ["step-000000006.h5"]

    return check


def require(installed, language, suffix):
    name = f"liblockstep{'_fortran' if language == 'Fortran' else ''}.{suffix}"
    if not (installed.lib / name).exists():
        pytest.skip(f"this build has no {name}")


@pytest.mark.parametrize("suffix", ["so", "a"])
@pytest.mark.parametrize("language", LANGUAGES)
def test_builds_with_pkg_config(
    installed, variable, tool, pkg_config, check_consumer, tmp_path, language, suffix
):
    require(installed, language, suffix)
    compiler, source, standard, package = LANGUAGES[language]
    flags = pkg_config("--cflags", package)
    flags += pkg_config("--libs" if suffix == "so" else "--variable=static_libs", package)
    program = tmp_path / "consumer"
    tool(*shlex.split(variable(compiler)), standard, CONSUMER / source, *flags, "-o", program)
    check_consumer(program, shared=suffix == "so")


def test_builds_with_nvcc(installed, variable, tool, pkg_config, mpirun, tmp_path):
    require(installed, "CXX", "so")
    if not variable("CUDA_LIBS"):
        pytest.skip("this build has no CUDA")
    # nvcc splits the options of the linker at spaces.
    (tmp_path / "tree").symlink_to(installed.root)
    lib = tmp_path / "tree" / installed.lib.relative_to(installed.root)
    flags = pkg_config("--cflags", "--libs", "lockstep", lib=lib)
    nvcc = shlex.split(f"{variable('NVCC')} {variable('NVCCFLAGS')}")
    tool(*nvcc, CONSUMER / "main.cu", *flags, "-o", tmp_path / "a")
    assert mpirun(2, tmp_path / "a", env=NO_HELP).stdout == "3\n3\n"


@pytest.mark.parametrize(
    "spelling",
    [
        "-Wl,-rpath -Wl,{0} -Wl,-rpath -Wl,{1} -Wl,--enable-new-dtags",
        "-Xlinker -rpath -Xlinker {0} -Xlinker -rpath -Xlinker {1}",
        "-Wl,-rpath,{0},-rpath={1}",
    ],
    ids=["Open MPI", "Intel MPI", "one word"],
)
def test_keeps_every_run_path_of_mpi(
    installed, make, variable, tool, pkg_config, tmp_path, spelling
):
    require(installed, "C", "so")
    root = Path(shutil.copytree(installed.root, tmp_path / "tree", symlinks=True))
    lib = root / installed.lib.relative_to(installed.root)
    paths = [tmp_path / "hwloc", tmp_path / "libevent"]
    flags = f"MPI_LIBS={spelling.format(*paths)} {variable('MPI_LIBS')}"
    for file in (lib / "pkgconfig/lockstep.pc", lib / "cmake/lockstep/lockstep-config.cmake"):
        file.unlink()
        make(flags, f"package_folder={file.parent}", file)

    flags = pkg_config("--cflags", "--libs", "lockstep", lib=lib)
    assert not [flag for flag in flags if flag.startswith("-Wl,")], "nvcc would refuse these"
    tool(
        *shlex.split(variable("CC")),
        CONSUMER / "main.c",
        *flags,
        "-o",
        tmp_path / "with_pkg_config",
    )
    copy = dataclasses.replace(installed, bin=root / installed.bin.relative_to(installed.root))
    configure_consumer(tool, variable, copy, tmp_path, "C", ["lockstep"], "")
    tool("cmake", "--build", tmp_path, env={"MAKEFLAGS": None})
    for program in ("with_pkg_config", "with_lockstep"):
        header = tool("readelf", "--dynamic", tmp_path / program).stdout
        recorded = re.search(r"PATH\).*\[(.*)\]", header)[1].split(":")
        assert {lib, *paths} <= {Path(os.path.normpath(path)) for path in recorded}


def configure_consumer(tool, variable, installed, folder, language, targets, version, **options):
    compiler, source, _, _ = LANGUAGES[language]
    settings = {
        "CMAKE_PREFIX_PATH": installed.bin.parent,
        "LANGUAGE": language,
        "SOURCE": source,
        "TARGETS": ";".join(targets),
        "WANTED_VERSION": version,
    }
    arguments = [f"-D{name}={value}" for name, value in settings.items()]
    env = {compiler: variable(compiler), "MAKEFLAGS": None}
    return tool("cmake", "-S", CONSUMER, "-B", folder, *arguments, env=env, **options)


@pytest.mark.parametrize("language", LANGUAGES)
def test_builds_with_cmake(installed, variable, tool, check_consumer, tmp_path, language):
    require(installed, language, "so")
    targets = ["fortran", "fortran_static"] if language == "Fortran" else ["lockstep", "static"]
    if not (installed.lib / "liblockstep.a").exists():
        targets.pop()
    configure_consumer(tool, variable, installed, tmp_path, language, targets, variable("VERSION"))
    tool("cmake", "--build", tmp_path, env={"MAKEFLAGS": None})
    for target in targets:
        check_consumer(tmp_path / f"with_{target}", shared="static" not in target)


def test_a_fortran_program_with_64_bit_integers_builds_both_ways(
    installed, variable, tool, pkg_config, check_consumer, tmp_path
):
    require(installed, "Fortran", "so")
    flag = variable("FC_I8_FLAG") or pytest.skip("the Fortran compiler has no flag for that")
    flags = pkg_config("--cflags", "--libs", "lockstep-fortran-i8")
    tool(*variable("FC").split(), flag, CONSUMER / "main.f90", *flags, "-o", tmp_path / "plain")
    check_consumer(tmp_path / "plain", shared=True)
    configure_consumer(tool, variable, installed, tmp_path, "Fortran", ["fortran_i8"], "")
    tool("cmake", f"-DCMAKE_Fortran_FLAGS={flag}", tmp_path)
    tool("cmake", "--build", tmp_path, env={"MAKEFLAGS": None})
    check_consumer(tmp_path / "with_fortran_i8", shared=True)


@pytest.mark.parametrize(
    ("target", "version", "message"),
    [
        ("lockstep", "99", "requested version"),
        ("lockstep", "0.0.1...0.0.2", "requested version"),
        ("cobol", "", "built without cobol"),
    ],
)
def test_cmake_refuses_what_is_not_there(
    installed, variable, tool, tmp_path, target, version, message
):
    result = configure_consumer(
        tool, variable, installed, tmp_path, "C", [target], version, status=1
    )
    assert message in " ".join(result.stderr.split())


@pytest.mark.parametrize(("language", "pattern"), [("CXX", "*.h*"), ("C", "*.h")])
def test_each_header_compiles_alone(
    installed, variable, tool, pkg_config, tmp_path, language, pattern
):
    compiler, source, standard, _ = LANGUAGES[language]
    for header in (installed.include / "lockstep").rglob(pattern):
        name = header.relative_to(installed.include)
        if not str(name).startswith("lockstep/torch"):
            path = tmp_path / f"{header.name}.{source}"
            path.write_text(f"#include <{name}>\nextern int not_empty;\n")
    flags = [standard, *STRICT, "-fsyntax-only", *pkg_config("--cflags", "lockstep")]
    tool(*shlex.split(variable(compiler)), *flags, *tmp_path.iterdir())


def exported(tool, library):
    listing = tool("nm", "--dynamic", "--defined-only", "--demangle", library).stdout
    symbols = [line.split(maxsplit=2)[1:] for line in listing.splitlines()]
    return [name for kind, name in symbols if kind != "A"]


def test_exports_the_api_and_nothing_else(installed, tool):
    require(installed, "C", "so")
    names = exported(tool, installed.lib / "liblockstep.so")
    ours = re.compile(r"((typeinfo|typeinfo name|vtable) for )?lockstep(_|::)")
    assert [name for name in names if not ours.match(name)] == []

    headers = "".join(path.read_text() for path in installed.include.rglob("*.h*"))
    in_detail = {
        match[1] for name in names if (match := re.match(r"lockstep::detail::(\w+)", name))
    }
    assert {
        name for name in in_detail if not re.search(rf"LOCKSTEP_API .*\b{name}\b", headers)
    } == set()
    declared = set(re.findall(r"LOCKSTEP_API [^;(]*\b(lockstep_\w+)\(", headers))
    assert declared
    assert declared - {name.split("@")[0] for name in names} == set()


def test_the_fortran_library_exports_only_its_own(installed, tool):
    require(installed, "Fortran", "so")
    names = exported(tool, installed.lib / "liblockstep_fortran.so")
    assert names
    assert [name for name in names if not name.lstrip("_").startswith("lockstep")] == []


def test_has_a_versioned_soname_and_needs_no_driver(installed, variable, tool):
    require(installed, "C", "so")
    current, _, age = map(int, variable("ABI_VERSION").split(":"))
    header = tool("readelf", "--dynamic", installed.lib / "liblockstep.so").stdout
    assert f"soname: [liblockstep.so.{current - age}]" in header
    assert not re.search(r"libcuda\.so|libcublas|libtorch|libopenblas", header)


def test_installed_programs_train_and_verify(installed, mpirun, run, tool, tmp_path):
    if not FASHION_MNIST.is_dir():
        pytest.skip("dataset-fashion-mnist is not installed")
    if (installed.lib / "liblockstep.so").exists():
        for program in installed.bin.iterdir():
            assert str(installed.root) in tool("ldd", program, env=NO_HELP).stdout
    arguments = ["--data", FASHION_MNIST, "--steps", 100, "--checkpoint-dir", tmp_path]
    output = mpirun(2, installed.bin / "lockstep-train", *arguments, env=NO_HELP).stdout
    assert float(re.search(r"step=100 .* test_accuracy=(\S+)\n$", output)[1]) > 0.75
    run(installed.bin / "lockstep", "verify", tmp_path, env=NO_HELP)


def test_the_installed_suite_runs_and_uninstall_leaves_no_file(make, variable, run, tmp_path):
    make("install-tests", f"DESTDIR={tmp_path}")
    runner = tmp_path / variable("bindir").lstrip("/") / "lockstep-test"
    suites = ("base_test", "optimizer/test_examples.py", "--ranks", 1)
    output = run(runner, *suites, env={**NO_HELP, "PYTHONPATH": None}).stdout
    assert re.search(r"^ok .*test_examples.py: [1-9]", output, re.MULTILINE)

    make("uninstall", f"DESTDIR={tmp_path}")
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []
