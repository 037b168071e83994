"""Tests the adapter with this Python's PyTorch, and compares it with DistributedDataParallel.

It builds the adapter's tests and examples/torch against an installed Lockstep, with nothing but a
C++ compiler, and runs them. GPU ranks that outnumber the GPUs share them through NCCL.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

TOP = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(TOP / "tests"))
from support import launch  # noqa: E402

SOURCES = {
    "torch-adapter-test": TOP / "tests/bindings/torch/adapter_test.cpp",
    "torch-train": TOP / "examples/torch/train.cpp",
}
#: The largest difference from DDP, as a fraction of how far training has moved the tensor.
TOLERANCE = 1e-3
#: One thread a rank, and no TF32, whose rounding is far coarser than that of a reduction.
FAIR = {"OMP_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1, "NVIDIA_TF32_OVERRIDE": 0}


def torch_flags() -> list[str]:
    import torch

    root = Path(torch.__file__).parent
    root = root if (root / "include/torch").exists() else Path("/usr")
    flags = [f"-isystem{root}/include/torch/csrc/api/include"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    if root != Path("/usr"):
        flags += [f"-isystem{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    flags += ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
    if torch.version.cuda:
        cuda = os.environ.get("CUDA_HOME", "/usr/local/cuda")
        flags += [f"-isystem{cuda}/include", "-ltorch_cuda", "-lc10_cuda"]
    return flags


def build(folder: Path, prefix: Path, mpi_flags: str | None) -> None:
    mpi_flags = (
        mpi_flags or subprocess.check_output(["mpicc", "-show"], text=True).partition(" ")[2]
    )
    flags = [f"-I{prefix}/include", f"-I{TOP}/tests", "-DOMPI_SKIP_MPICXX", *torch_flags()]
    flags += [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-llockstep", *shlex.split(mpi_flags)]
    compiler = [*shlex.split(os.environ.get("CXX", "g++")), "-std=c++20", "-pthread"]
    folder.mkdir(parents=True, exist_ok=True)
    jobs = [
        subprocess.Popen(
            [
                *compiler,
                "-O2" if name == "torch-train" else "-O0",
                source,
                "-o",
                folder / name,
                *flags,
            ]
        )
        for name, source in SOURCES.items()
    ]
    if {job.wait() for job in jobs} != {0}:
        sys.exit("the build failed")


def mpirun(ranks: int, *command: object) -> str:
    env = launch.environment(FAIR)
    result = launch.run(launch.mpi_command(ranks, command, env), env, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def figures(output: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\S+)", output))


def tensors(path: Path) -> dict[str, np.ndarray]:
    with h5py.File(path) as file:
        groups = [file[name] for name in ("parameters", "buffers") if name in file] or [file]
        return {name: group[name][()] for group in groups for name in group}


def train_both(
    program: Path, network: str, steps: int, ranks: int, folder: Path
) -> tuple[dict[str, str], dict[str, str]]:
    """The last lines of Lockstep's run and of DDP's, from the same start."""
    ours = mpirun(ranks, program, network, steps, folder)
    start, end = folder / "step-000000000.h5", folder / "ddp.h5"
    theirs = mpirun(
        ranks, sys.executable, TOP / "examples/torch/ddp.py", network, steps, start, end
    )
    return figures(ours), figures(theirs)


def difference(folder: Path, steps: int) -> float:
    """The worst over parameters and buffers, in the terms of TOLERANCE."""
    names = ("step-000000000.h5", f"step-{steps:09}.h5", "ddp.h5")
    start, ours, theirs = (tensors(folder / name) for name in names)
    assert ours.keys() == theirs.keys()
    return float(
        np.max([abs(ours[k] - theirs[k]).max() / abs(theirs[k] - start[k]).max() for k in ours])
    )


def compare(program: Path, network: str, options: argparse.Namespace, scratch: Path) -> bool:
    runs, differences = [], []
    for repeat in range(options.repeats):
        folder = scratch / f"{network}-{repeat}"
        runs.append(train_both(program, network, options.steps, options.ranks, folder))
        differences.append(difference(folder, options.steps))
    ours, theirs = (statistics.median(float(run[i]["step_ms"]) for run in runs) for i in (0, 1))
    print(
        f"{network}: Lockstep ({runs[0][0]['transport']}) {ours:.2f} ms a step, "
        f"DDP ({runs[0][1]['transport']}) {theirs:.2f} ms, ratio {ours / theirs:.2f}; "
        f"difference {np.max(differences):.1e} after {options.steps} steps"
    )
    return bool(np.max(differences) < TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prefix", type=Path, help="the installed Lockstep; without it, nothing is built")
    add("--build", type=Path, required=True, help="a folder for the two programs")
    add("--mpi-flags", help="to compile and link with MPI, if there is no mpicc")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--ranks", type=int, default=2, choices=[1, 2, 4, 8], help="DDP needs an even split")
    add("--steps", type=int, default=60)
    add("--repeats", type=int, default=3, help="of each comparison, whose median is given")
    options = parser.parse_args()
    os.environ["LOCKSTEP_DEVICE"] = options.device
    if options.device == "cuda":
        os.environ.setdefault("LOCKSTEP_TRANSPORT", "nccl")

    folder = options.build.resolve()
    if options.prefix:
        build(folder, options.prefix.resolve(), options.mpi_flags)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        agree = [compare(folder / "torch-train", net, options, scratch) for net in ("gru", "conv")]
        print(mpirun(options.ranks, folder / "torch-adapter-test", scratch), end="")
    return 0 if all(agree) else 1


if __name__ == "__main__":
    sys.exit(main())
