"""Data for lockstep-train, and readers for what it prints and saves."""

import gzip
import os
import re
import struct
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import launch

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
BRIEF = ("--hidden", 6, "--batch", 40, "--epochs", 1)
ENDLESS = 10**9
IDX_TYPES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}

needs_avx = pytest.mark.skipif(" avx " not in Path("/proc/cpuinfo").read_text(), reason="needs AVX")


def also_on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def make_images(train=103, test=40, shape=(4, 5), classes=7):
    """Noisy copies of one random image a class, with a blank first row for compressors to find."""
    random = np.random.default_rng(1)
    prototypes = random.integers(0, 256, (classes, *shape))
    arrays = {}
    for split, count in (("train", train), ("test", test)):
        labels = random.permutation(np.arange(count) % classes)
        images = prototypes[labels] + random.normal(0, 60, (count, *shape))
        images[:, 0] = 0
        arrays[f"{split}/x"] = images.clip(0, 255).astype("u1")
        arrays[f"{split}/y"] = labels.astype("u1")
    return arrays


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options)
    return path


def idx_bytes(values):
    header = bytes([0, 0, IDX_TYPES[values.dtype.str[1:]], values.ndim])
    extents = struct.pack(f">{values.ndim}I", *values.shape)
    return header + extents + values.astype(values.dtype.newbyteorder(">")).tobytes()


def write_idx(folder, arrays, separator="-", suffix=""):
    folder.mkdir()
    for name, values in arrays.items():
        split = "train" if name.startswith("train") else "t10k"
        kind = f"images{separator}idx3" if name.endswith("x") else f"labels{separator}idx1"
        contents = gzip.compress(idx_bytes(values)) if suffix else idx_bytes(values)
        (folder / f"{split}-{kind}-ubyte{suffix}").write_bytes(contents)
    return folder


def last_line(output):
    """The step, loss and test accuracy."""
    pattern = r"step=(\d+) loss=(\d+\.\d{4}) test_accuracy=(\d\.\d{4}|nan)"
    found = re.fullmatch(pattern, output.splitlines()[-1])
    assert found, output
    return int(found[1]), float(found[2]), float(found[3])


def checkpoints(folder):
    return sorted(Path(folder).glob("step-*.h5"))


def newest_step(folder):
    return max((int(path.stem[5:]) for path in checkpoints(folder)), default=0)


def saved_state(folder, groups=("parameters", "optimizer")):
    """The arrays of the newest checkpoint, as h5py reads them."""
    arrays = {}
    with h5py.File(checkpoints(folder)[-1], "r") as file:
        for group in groups:
            names = []
            file[group].visit(names.append)
            for name in names:
                if isinstance(file[group][name], h5py.Dataset):
                    arrays[f"{group}/{name}"] = file[group][name][()]
    assert "parameters/fc1.weight" in arrays
    return arrays


def saved_bits(folder):
    return {name: values.tobytes() for name, values in saved_state(folder).items()}


def differences(folder, other):
    """The names of the arrays that are not bit-identical."""
    ours, theirs = saved_bits(folder), saved_bits(other)
    return sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))


def rank_processes(launcher):
    """The process IDs of a launcher's ranks, in rank order. MPICH starts them through a proxy."""
    return sorted(launch.childless_descendants(launcher.pid))


def wait_until(condition, job, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert job.poll() is None, job.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)
