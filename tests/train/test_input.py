"""Files as users have them give the clean file's bits, and bad ones get one clear message."""

import gzip
import struct

import h5py
import numpy as np
import pytest

from train import trainer
from train.trainer import write_hdf5, write_idx

IMAGES = "train-images-idx3-ubyte"


def changed(arrays, x=lambda x: x, y=lambda y: y):
    return {name: (x if name[-1] == "x" else y)(values) for name, values in arrays.items()}


def one_hot(labels, dtype="f4"):
    return np.eye(7)[labels].astype(dtype)


def as_matlab(path, arrays):
    """Doubles with samples along MATLAB's first axis, after the header of a version 7.3 file."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in changed(arrays, lambda x: x.T / 255, lambda y: y[None] * 1.0).items():
            file.create_dataset(name, data=values, compression="gzip")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return path


def in_folders_of_their_own(path, arrays):
    for file in list(write_idx(path, arrays).iterdir()):
        contents = file.read_bytes()
        file.unlink()
        file.mkdir()
        (file / file.name).write_bytes(contents)
    return path


def hdf5_of(x=lambda x: x, y=lambda y: y, **options):
    return lambda path, arrays: write_hdf5(path, changed(arrays, x, y), **options)


VARIANTS = {
    "idx": write_idx,
    "idx.gz": lambda path, arrays: write_idx(path, arrays, suffix=".gz"),
    "dotted idx": lambda path, arrays: write_idx(path, arrays, separator="."),
    "dotted idx.gz of floats": lambda path, arrays: write_idx(
        path, changed(arrays, lambda x: x / 255, lambda y: y.astype("i4")), ".", ".gz"
    ),
    "idx in folders": in_folders_of_their_own,
    "flat f32, i64 column": hdf5_of(
        lambda x: x.reshape(len(x), -1).astype("f4") / 255, lambda y: y.astype("i8")[:, None]
    ),
    "big-endian": hdf5_of(lambda x: (x / 255).astype(">f8"), lambda y: y.astype(">u2")),
    "a channel axis, f16 labels": hdf5_of(lambda x: x[..., None], lambda y: y.astype("f2")),
    "gzip, one-hot": hdf5_of(y=one_hot, compression="gzip", shuffle=True, fletcher32=True),
    "lzf, one-hot booleans": hdf5_of(
        lambda x: x / 255, lambda y: one_hot(y, bool), compression="lzf"
    ),
    "growable, signed labels": hdf5_of(y=lambda y: y.astype("i1"), chunks=True),
    "matlab": as_matlab,
    "fortran": hdf5_of(lambda x: x.T, lambda y: y.astype("i4")),
    "fortran, one-hot": hdf5_of(lambda x: x.reshape(len(x), -1).T, lambda y: one_hot(y).T),
}


def marked(name):
    if name in ("lzf, one-hot booleans", "cannot read /train/x"):
        return pytest.param(name, marks=pytest.mark.with_lzf)
    if name == "Install liblzf-dev":
        return pytest.param(name, marks=pytest.mark.without_lzf)
    return trainer.also_on_gpu(name) if name == "big-endian" else name


@pytest.mark.parametrize("variant", [marked(name) for name in VARIANTS])
def test_variant(outcome, clean, images, tmp_path, variant):
    output, bits = outcome(VARIANTS[variant](tmp_path / "données {de} l'été 100%", images))
    assert (" (transposed)" in output) == variant.startswith(("matlab", "fortran"))
    assert (output.replace(" (transposed)", ""), bits) == clean


@pytest.mark.parametrize("counts", [(103, 20), (20, 40)])
def test_a_square_split_lies_as_the_other_does(outcome, tmp_path, counts):
    arrays = changed(trainer.make_images(*counts), lambda x: x.reshape(len(x), -1))
    output, bits = outcome(as_matlab(tmp_path / "a", arrays))
    assert (output.replace(" (transposed)", ""), bits) == outcome(
        write_hdf5(tmp_path / "b", arrays)
    )


@pytest.mark.parametrize(("dtype", "unit"), [(">i2", 1), ("i1", 255)])
def test_only_8_bit_inputs_are_scaled(outcome, images, tmp_path, dtype, unit):
    integers = changed(images, lambda x: (x.astype(int) - 128).astype(dtype))
    floats = changed(integers, lambda x: x / unit)
    assert outcome(write_hdf5(tmp_path / "a", integers)) == outcome(
        write_hdf5(tmp_path / "b", floats)
    )


@pytest.mark.parametrize("empty", [{}, {"test/x": np.zeros((0, 20)), "test/y": np.zeros(0)}])
def test_the_test_set_is_optional(outcome, clean, images, tmp_path, empty):
    arrays = {"train/x": images["train/x"], "train/y": images["train/y"], **empty}
    output, bits = outcome(write_hdf5(tmp_path / "data.h5", arrays))
    assert output.endswith(" test_accuracy=nan\n")
    assert bits == clean[1]


@pytest.mark.parametrize(("first", "last"), [(100, 102), (30, 59)])
def test_zeros_that_may_be_unwritten_draw_a_warning(train, images, tmp_path, first, last):
    data = setting("train/x", slice(first, last + 1), 0)(tmp_path / "data.h5", images)
    assert f"in samples {first} to {last}" in train(1, "--data", data, "--steps", 0).stderr


def edited_idx(edit, suffix=""):
    def write(path, arrays):
        file = write_idx(path, arrays, suffix=suffix) / (IMAGES + suffix)
        file.write_bytes(edit(file.read_bytes()))
        return path

    return write


def claiming(count):
    return lambda contents: contents[:4] + struct.pack(">I", count) + contents[8:]


def replacing(name, change):
    return lambda path, arrays: write_hdf5(path, {**arrays, name: change(arrays[name])})


def setting(name, place, value, dtype="f8"):
    def change(values):
        values = values.astype(dtype)
        values[place] = value
        return values

    return replacing(name, change)


def without(name, write):
    return lambda path, arrays: write(path, {key: arrays[key] for key in arrays if key != name})


def unwritten(shape, rows=0, **options):
    def write(path, arrays):
        with h5py.File(without("train/x", write_hdf5)(path, arrays), "a") as file:
            dataset = file.create_dataset("train/x", shape, "u1", **options)
            if rows:
                dataset[:rows] = 1
        return path

    return write


def half_of_hdf5(path, arrays):
    contents = write_hdf5(path, arrays).read_bytes()
    path.write_bytes(contents[: len(contents) // 2])
    return path


def bad_lzf(path, arrays):
    with h5py.File(write_hdf5(path, arrays, compression="lzf"), "a") as file:
        file["train/x"].id.write_direct_chunk((0, 0, 0), b"\x00a\xff\xff\xff")
    return path


BAD = {
    "is neither a folder nor a file": lambda path, arrays: path,
    "has no t10k-labels-idx1-ubyte": without("test/y", write_idx),
    "name the folder": lambda path, arrays: write_idx(path, arrays) / IMAGES,
    "ends within its header": edited_idx(lambda contents: b""),
    "is 2060 bytes, and it holds 2059": edited_idx(lambda contents: contents[:-1]),
    "gzip stream has no end": edited_idx(lambda contents: contents[:-4], ".gz"),
    "damaged gzip": edited_idx(lambda contents: contents[:-8] + bytes(4) + contents[-4:], ".gz"),
    "is not an IDX file": edited_idx(lambda contents: gzip.compress(b"<html>Not found</html>")),
    "claims the shape [40000000, 4, 5]": edited_idx(claiming(40_000_000)),
    "holds more than the shape [100, 4, 5]": edited_idx(claiming(100)),
    "is empty": edited_idx(claiming(0)),
    "has 5 labels": lambda path, arrays: write_idx(
        path, {**arrays, "train/y": arrays["train/y"][:5]}
    ),
    '" is empty': replacing("train/x", lambda x: x[:0]),
    "truncated file": half_of_hdf5,
    "has no /test/y": without("test/y", write_hdf5),
    "103 samples, and /train/y": replacing("train/y", lambda y: y[:-1]),
    "20 features and test samples have 16": replacing("test/x", lambda x: x[..., :4]),
    "sample 5 the label -1": setting("train/y", 5, -1, "i1"),
    "sample 6 the label 2.5": setting("test/y", 6, 2.5),
    "sample 7 the label nan": setting("train/y", 7, np.nan),
    "labels must be whole numbers from 0 to 99999": setting("train/y", 0, 2**40, "i8"),
    "not one-hot at sample 0": replacing("train/y", lambda y: one_hot(y) * 0.9 + 0.1 / 7),
    "a NaN at sample 9, feature 7": setting("train/x", (9, 1, 2), np.nan),
    "too large for f32 at sample 0": setting("test/x", 0, 1e300),
    "neither integers nor floating-point": replacing("train/y", lambda y: y.astype("S3")),
    "never written": unwritten((103, 20)),
    "some or all of it": unwritten((103, 20), rows=50, chunks=(10, 20)),
    "in samples 50 to 102": unwritten((103, 20), rows=50, fillvalue=7),
    "more than this machine's": unwritten((2**31, 2**31), chunks=(1, 1)),
    "cannot read /train/x": bad_lzf,
    "Install liblzf-dev": hdf5_of(compression="lzf"),
}


@pytest.mark.parametrize("message", [marked(message) for message in BAD])
def test_bad_input(refusal, images, tmp_path, message):
    ranks = 3 if list(BAD).index(message) % 6 == 0 else 1
    assert message in refusal(BAD[message](tmp_path / "bad input", images), ranks)
