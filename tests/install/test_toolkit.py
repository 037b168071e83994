"""What configure makes of a CUDA toolkit, shown with its own macros and a made-up toolkit."""

import shlex
import shutil

import pytest

from support import launch

CUDA_13 = "75 80 86 87 88 89 90 100 110 103 120 121"
CUDA_12_0 = "50 52 53 60 61 62 70 72 75 80 86 87 89 90"

CONFIGURE_AC = """
AC_INIT([toolkit], [1])
AC_PROG_CXX
AC_LANG([C++])
LOCKSTEP_CUDA
enable_programs=yes
LOCKSTEP_CUBLAS
LOCKSTEP_REQUIRE_ALL
echo "cuda=$have_cuda cublas=$have_cublas flags:$NVCC_ARCH_FLAGS"
"""

#: A runtime whose GPUs have the architectures in the variable GPUS.
RUNTIME_HEADER = """
#include <stdlib.h>
#define CUDART_VERSION 13000
enum { cudaSuccess, cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
inline int architecture(int gpu) {
  char* rest = getenv("GPUS");
  while (gpu-- > 0) strtol(rest, &rest, 10);
  return atoi(rest);
}
inline int cudaGetDeviceCount(int* count) {
  for (*count = 0; architecture(*count) > 0;) ++*count;
  return *count > 0 ? cudaSuccess : 100;
}
inline int cudaDeviceGetAttribute(int* value, int what, int gpu) {
  const int number = architecture(gpu);
  *value = what == cudaDevAttrComputeCapabilityMajor ? number / 10 : number % 10;
  return cudaSuccess;
}
"""


@pytest.fixture(scope="module")
def configure(tool, run, variable, tmp_path_factory):
    """Runs the checks of CUDA alone, which is far quicker than all of configure."""
    folder = tmp_path_factory.mktemp("toolkit")
    for name in ("bin", "include", "lib64"):
        (folder / name).mkdir()
    (folder / "bin/nvcc").write_text(
        '#!/bin/sh\n[ "$1" != --list-gpu-code ] || printf "sm_%s\\n" $KNOWN\n'
    )
    (folder / "bin/nvcc").chmod(0o755)
    (folder / "include/cuda_runtime_api.h").write_text(RUNTIME_HEADER)
    (folder / "include/cublas_v2.h").write_text("#error Hides any that the machine has.\n")
    empty_library = ["-shared", "-xc", "/dev/null", "-o", folder / "lib64/libcudart.so"]
    tool(*shlex.split(variable("CC")), *empty_library)
    shutil.copytree(launch.SCRIPTS / "m4", folder / "m4")
    (folder / "configure.ac").write_text(CONFIGURE_AC)
    shutil.copy(launch.SCRIPTS / "aclocal.m4", folder)
    tool("autoconf", cwd=folder)

    def run_configure(*options, known=CUDA_13, gpus="", status=0):
        env = {"KNOWN": known, "GPUS": gpus, "NVCC": None, "CXX": variable("CXX")}
        command = [folder / "configure", "--quiet", "--cache-file=cache", f"--with-cuda={folder}"]
        return run(*command, *options, env=env, cwd=folder, status=status)

    return run_configure


@pytest.mark.parametrize(
    ("option", "known", "gpus", "chosen"),
    [
        (None, CUDA_13, "90", [75, 80, 90, 100, 110, 120]),
        (None, CUDA_12_0, "", [75, 80, 90]),
        ("native", CUDA_13, "120 86 86", [86, 120]),
        ("native", CUDA_12_0, "100", [90]),
        ("native", CUDA_12_0, "", [75]),
        ("sm_80,90", CUDA_13, "", [80, 90]),
    ],
)
def test_chooses_architectures_and_needs_no_cublas(configure, option, known, gpus, chosen):
    options = [f"--with-cuda-arch={option}"] if option else []
    said = configure(*options, known=known, gpus=gpus).stdout.split()
    code = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in chosen]
    ptx = f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}"
    assert said == ["cuda=yes", "cublas=no", "flags:", *code, ptx]


def test_names_cublas_if_it_was_asked_for(configure):
    assert "cuBLAS: install" in configure("--with-cublas", status=1).stderr
