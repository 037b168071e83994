"""netCDF's conventions, in files that h5py lays out as netCDF-4 does."""

import h5py
import numpy as np
import pytest

from train.trainer import write_hdf5

DEFAULT_FILLS = {"u1": 255, "i2": -32767, "i4": -2147483647, "f4": 9.969209968386869e36}
DEFAULT_FILLS["f8"] = DEFAULT_FILLS["f4"]
PLACE = {"train/x": (9, 1, 2), "train/y": (9,)}


@pytest.fixture
def write(images, tmp_path):
    """write(values, **attributes) is a file in which those are /train/x, or the array `name`."""

    def write_file(values, name="train/x", **attributes):
        rest = {key: images[key] for key in PLACE if key != name}
        path = write_hdf5(tmp_path / "data.nc", rest)
        fill = attributes.get("_FillValue", DEFAULT_FILLS.get(values.dtype.str[1:]))
        with h5py.File(path, "a") as file:
            file.create_dataset(name, data=values, fillvalue=fill).attrs.update(attributes)
        return path

    return write_file


@pytest.fixture
def plain(outcome, images, tmp_path):
    def run(values):
        arrays = {"train/x": values, "train/y": images["train/y"]}
        return outcome(write_hdf5(tmp_path / "plain.h5", arrays))

    return run


@pytest.mark.parametrize(
    ("stored", "top", "attributes"),
    [
        ("i2", 30000, {"valid_range": np.array([-3.0, 27.0])}),
        ("u1", 254, {}),
        ("i1", 254, {"_Unsigned": "True", "_FillValue": np.int8(-1)}),
        ("i2", 60000, {"_Unsigned": np.bytes_("true"), "valid_range": np.array([0, -2], "i2")}),
        ("i4", 2**31 - 1, {"_FillValue": np.int32(-(2**31))}),
    ],
)
def test_packed_values_are_decoded(outcome, plain, write, images, stored, top, attributes):
    counts = images["train/x"].astype("i8") * top // 255
    path = write(counts.astype(stored), scale_factor=30 / top, add_offset=-3.0, **attributes)
    assert outcome(path) == plain(counts * (30 / top) - 3)


def test_unsigned_bytes_are_pixels(outcome, plain, write, images):
    pixels = images["train/x"]
    assert outcome(write(pixels.view("i1"), _Unsigned="true")) == plain(pixels)


@pytest.mark.parametrize(
    ("name", "dtype", "value", "attributes", "reason"),
    [
        ("train/x", "f4", -9999, {"_FillValue": np.float32(-9999)}, "its _FillValue"),
        ("train/x", "u1", 255, {"_FillValue": np.uint8(255)}, "its _FillValue"),
        ("train/x", "i2", -1, {"_FillValue": np.int16(-1), "_Unsigned": "true"}, "65535 is its"),
        ("train/x", "f4", 1e20, {"missing_value": [-1.0, 1e20]}, "its missing_value"),
        ("train/x", "f8", -99.9, {"missing_value": "-99.9"}, "its missing_value"),
        ("train/x", "f8", DEFAULT_FILLS["f8"], {}, "default fill"),
        ("train/x", "i2", -32767, {"scale_factor": 0.1}, "default fill"),
        ("train/x", "i4", -2147483647, {}, "default fill"),
        ("train/x", "f4", -1, {"valid_min": 0.0}, "valid_min"),
        ("train/x", "i2", 101, {"valid_max": np.int16(100)}, "valid_max"),
        ("train/x", "i2", 101, {"valid_range": [0.0, 10.0], "scale_factor": 0.1}, "valid_range"),
        ("train/y", "u1", 255, {}, "default fill"),
    ],
)
def test_a_missing_value_is_refused(refusal, write, images, name, dtype, value, attributes, reason):
    values = (images[name] % 101).astype(dtype)
    values[PLACE[name]] = value
    line = refusal(write(values, name, **attributes))
    assert f"has a missing value at {list(PLACE[name])}" in line
    assert reason in line


def test_a_nan_is_called_missing(refusal, write, images):
    values = images["train/x"].astype("f4")
    values[9, 1, 2] = np.nan
    assert "a missing value" in refusal(write(values, _FillValue=np.float32("nan")))


def test_white_pixels_draw_only_a_warning(train, write, images):
    errors = train(1, "--data", write(images["train/x"]), "--steps", 0).stderr
    assert errors.count("may have a missing value") == 1


def test_a_scale_that_is_no_number_is_refused(refusal, write, images):
    assert "scale_factor is not one" in refusal(write(images["train/x"], scale_factor="n/a"))
