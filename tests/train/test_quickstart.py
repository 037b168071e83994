"""What ./quickstart passes on, with stand-ins for apt, configure and make."""

import os
import re
import shlex
import shutil

import pytest

from support import launch
from train import trainer

pytestmark = pytest.mark.skipif(
    not (launch.SCRIPTS / "quickstart").exists(), reason="needs the source tree"
)


@pytest.fixture
def quickstart(run, program, images, tmp_path):
    makefile = f"MPIEXEC = {' '.join(launch.MPIEXEC)}"
    scripts = {
        "bin/dpkg-query": "printf installed",
        "bin/make": "",
        "configure": f'echo "configure $*"; echo {shlex.quote(makefile)} >Makefile',
        "build/lockstep-test": 'echo "tests with $OPENBLAS_CORETYPE"',
        "build/examples/train/lockstep-train": (
            f'exec {shlex.quote(str(program("lockstep-train")))} "$@" --hidden 8'
        ),
    }
    for name, text in scripts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    script = shutil.copy(launch.SCRIPTS / "quickstart", tmp_path)
    data = trainer.write_idx(tmp_path / "data", images)

    def start(*arguments, status=0, **env):
        env |= {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "FASHION_MNIST": data}
        return run(script, *arguments, env=env, status=status)

    return start


@trainer.needs_avx
def test_an_unknown_cpu_gets_its_vector_kernels(quickstart):
    result = quickstart(OPENBLAS_CORETYPE="Prescott")
    kernels = re.search(r"openblas=(\w+)", result.stdout)[1]
    assert kernels in ("SkylakeX", "Haswell", "Sandybridge")
    assert "warning" not in result.stderr
    assert f"tests with {kernels}" in quickstart("test", OPENBLAS_CORETYPE="Prescott").stdout


@trainer.needs_avx
def test_a_choice_of_vector_kernels_stands(quickstart):
    assert "tests with Sandybridge" in quickstart("test", OPENBLAS_CORETYPE="Sandybridge").stdout


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("", "--with-cuda-arch=native"),
        ("--enable-werror", "--with-cuda-arch=native --enable-werror"),
        ("CXX=g++ --with-cuda-arch=80,90", "CXX=g++ --with-cuda-arch=80,90"),
    ],
)
def test_cuda_code_is_for_this_machine_unless_told(quickstart, given, passed):
    assert f"configure --quiet {passed}\n" in quickstart("test", *given.split()).stdout


@pytest.mark.parametrize("modules_suffice", [True, False])
def test_without_apt_it_tries_the_modules_and_then_conda(quickstart, tmp_path, modules_suffice):
    works = "true" if modules_suffice else "case $PWD in *conda) ;; *) exit 1 ;; esac"
    scripts = {
        "bin/dpkg-query": "exit 1",
        "bin/apt-get": "exit 1",
        "bin/sudo": "exit 1",
        "bin/micromamba": 'echo "micromamba $*"; cp -r build build-conda',
        "configure": f'{works}; echo "configured with $PATH"; echo >Makefile',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    output = quickstart("test").stdout
    assert "tests with" in output
    assert ("--channel conda-forge" in output) != modules_suffice
    assert (f"configured with {tmp_path}/build-conda/env/bin:" in output) != modules_suffice
    if not modules_suffice:
        assert "micromamba" not in quickstart("test", "--conda").stdout
        assert "openmpi or mpich" in quickstart("--conda=intel", status=1).stderr
