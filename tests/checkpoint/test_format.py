"""The file as h5py sees it, and the commands that read one."""

import hashlib
import json
import os
import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path

import h5py
import numpy as np
import pytest

FIXTURE = Path(__file__).with_name("version-1.h5")
BLOCK = 65536


def datasets(path):
    found = {}
    with h5py.File(path) as file:

        def add(name, item):
            if isinstance(item, h5py.Dataset):
                found["/" + name] = np.asarray(item[()])

        file.visititems(add)
    return found


def ramp(dtype, *shape):
    return (np.arange(np.prod(shape, dtype=int)) % 101).reshape(shape).astype(dtype)


def check_sample(path, ranks):
    """Adam's first step moves every element by its rate. The gradient was 2."""
    found = datasets(path)
    expected = {
        "/parameters/fc1.weight": ramp("f4", 40, 30) - 0.25,
        "/parameters/fc1.bias": ramp("f4", 40) - 0.25,
        "/parameters/a%2Fb%25": np.float64(-0.25),
        "/parameters/critic/fc1.weight": ramp("f4", 2),
        "/buffers/half": ramp("f2", 5),
        "/buffers/brain": (ramp("f4", 5).view("u4") >> 16).astype("u2"),
        "/buffers/%2E": ramp("u1", 70_000),
        "/buffers/größe": ramp("i8", 2, 0),
        "/optimizer/fc1.weight/exp_avg": np.full((40, 30), 0.2, "f4"),
        "/optimizer/fc1.weight/exp_avg_sq": np.full((40, 30), 0.004, "f4"),
        "/rank_state/random": np.add.outer(np.arange(ranks), np.arange(3)).astype("u4"),
        "/arrays/best": np.float64(0.875),
    }
    for name, values in expected.items():
        assert (found[name].dtype, found[name].shape) == (values.dtype, values.shape), name
        np.testing.assert_allclose(found[name], values, rtol=1e-5, err_msg=name)
    assert found["/optimizer/fc1.weight/step"] == 1
    assert found["/text/notes"].tobytes().decode() == "naïve\n"


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copy(FIXTURE, tmp_path / "step-000000007.h5"))


# 18 ranks are the fewest whose reports reach rank 0 through another rank.
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.gpu), 18])
def test_h5py_reads_what_was_saved(mpirun, run, tmp_path, ranks):
    mpirun(ranks, "checkpoint_job", "sample", tmp_path)
    path = tmp_path / "step-000000007.h5"
    check_sample(path, ranks)
    run("lockstep", "verify", path)
    with h5py.File(path) as file:
        assert file.attrs["format"] == b"lockstep"
        assert [file.attrs[name] for name in ("format_version", "step", "ranks")] == [1, 7, ranks]
        version = file.attrs["library_version"].decode()
        assert run("lockstep", "--version").stdout == f"lockstep {version}\n"
        created = datetime.strptime(file.attrs["created"].decode(), "%Y-%m-%dT%H:%M:%S%z")
        assert abs(datetime.now(timezone.utc) - created) < timedelta(minutes=10)
        assert file["buffers/brain"].attrs["dtype"] == b"bf16"
        assert file["parameters/fc1.weight"].id.get_offset() % 4096 == 0


def test_the_checksums_are_as_documented():
    xxhash = pytest.importorskip("xxhash")
    found = datasets(FIXTURE)
    stored = found.pop("/checksums")
    arrays = [found[path].tobytes() for path in sorted(found, key=str.encode)]
    blocks = [data[at : at + BLOCK] for data in arrays for at in range(0, len(data), BLOCK)]
    assert stored.tolist() == [xxhash.xxh3_64_intdigest(block) for block in blocks]


def test_h5dump_needs_no_plug_in(run):
    h5dump = shutil.which("h5dump") or pytest.skip("no h5dump")
    assert "0.875" in run(h5dump, FIXTURE).stdout


@pytest.mark.gpu
def test_the_version_1_file_still_restores(mpirun, run, copy):
    assert hashlib.sha256(FIXTURE.read_bytes()).hexdigest()[:16] == "5eea1c5b3c3e5f3e"
    check_sample(FIXTURE, 2)
    mpirun(2, "checkpoint_job", "sample", copy.parent)
    again = datasets(copy.with_name("step-000000008.h5"))
    for name, values in datasets(FIXTURE).items():
        assert name == "/checksums" or again[name].tobytes() == values.tobytes(), name
    assert "identical" in run("lockstep", "diff", FIXTURE, copy.parent).stdout


def test_inspect(run, copy):
    report = json.loads(run("lockstep", "inspect", copy, "--json").stdout)
    assert (report["step"], report["ranks"], report["bytes"]) == (7, 2, copy.stat().st_size)
    arrays = {array.pop("path"): array for array in report["arrays"]}
    assert set(arrays) == set(datasets(copy)) - {"/checksums"}
    assert arrays["/buffers/brain"] == {"type": "bf16", "shape": [5], "bytes": 10}
    assert "f32[40,30]" in run("lockstep", "inspect", copy).stdout

    assert "step 7" in run("lockstep", "inspect", copy.parent).stdout
    copy.with_name("step-000000009.h5").write_text("no checkpoint")
    report = json.loads(run("lockstep", "inspect", copy.parent, "--json", status=1).stdout)
    good, bad = report["checkpoints"]
    assert good["step"] == 7
    assert "step-000000009.h5" in bad["error"]


def test_diff_names_what_differs(mpirun, run, tmp_path):
    mpirun(1, "checkpoint_job", "load", tmp_path, FIXTURE, "strict")
    said = run("lockstep", "diff", FIXTURE, tmp_path, status=1).stdout
    assert "/parameters/fc1.weight: f32[40,30] against f32[7,301,299]" in said
    assert f"/buffers/half: only in {FIXTURE}" in said


def test_diff_finds_one_bit(run, copy):
    xxhash = pytest.importorskip("xxhash")
    with h5py.File(copy, "r+") as file:
        array = file["optimizer/fc1.weight/exp_avg_sq"]
        before = xxhash.xxh3_64_intdigest(array[()].tobytes())
        array[1, 2] = np.nextafter(array[1, 2], np.float32(1))
        checksums = file["checksums"][()]
        checksums[checksums == np.uint64(before)] = xxhash.xxh3_64_intdigest(array[()].tobytes())
        file["checksums"][()] = checksums
    said = run("lockstep", "diff", FIXTURE, copy, status=1).stdout
    assert "/optimizer/fc1.weight/exp_avg_sq: 1 of 1200 elements differ, first at 32" in said


def change_a_value(file):
    file["buffers/%2E"][69_999] += 1


def link_outside(file):
    del file["buffers/half"]
    file["buffers/half"] = h5py.ExternalLink(str(FIXTURE), "/buffers/half")


def store_outside(file):
    file.create_dataset("buffers/outside", (8,), "u1", external=[(str(FIXTURE), 0, 8)])


def map_outside(file):
    layout = h5py.VirtualLayout((5,), "f2")
    layout[:] = h5py.VirtualSource(str(FIXTURE), "buffers/half", (5,))
    file.create_virtual_dataset("buffers/virtual", layout)


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (change_a_value, "bytes 65536 to 69999 of /buffers/%2E"),
        (link_outside, "/buffers/half is an external link"),
        (store_outside, "/buffers/outside keeps its data in external files"),
        (map_outside, "/buffers/virtual keeps its data in external files"),
        (lambda file: file.attrs.create("format_version", 2), "format version 2"),
        (lambda file: file.attrs.create("step", [1, 2]), '"step" is missing or out of range'),
        (lambda file: file.attrs.pop("format"), "not a checkpoint"),
        (lambda file: file.pop("checksums"), "lacks /checksums"),
        (lambda file: file.pop("arrays"), "some were changed"),
        (lambda file: file.create_dataset("a", (2**40,), "f4"), "the file does not hold"),
        (lambda file: file.create_dataset("a", (2**30,) * 2, "u1", chunks=(1, 1)), "absurd size"),
        (lambda file: file.create_dataset("a", data=[1], compression="gzip"), "compressed"),
        (lambda file: file.create_dataset("a", data="text"), "not an array of numbers"),
        (lambda file: file.create_group("a/" * 5000 + "a"), "nest more than 64 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_verify_refuses(run, copy, edit, phrase):
    with h5py.File(copy, "r+") as file:
        edit(file)
    said = run("lockstep", "verify", copy, status=1, timeout=20).stderr
    assert phrase in said
    assert str(copy) in said
    assert said.count("\n") == 1


def test_a_cycle_of_groups_ends(run, copy):
    with h5py.File(copy, "r+") as file:
        file["buffers/up"] = file["buffers/again"] = file["/"]
        file["buffers/loop"] = h5py.SoftLink("/buffers/loop")
    run("lockstep", "verify", copy, timeout=20)


def test_a_healthy_file_of_another_kind_is_not_called_damaged(run, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = [1]
    (tmp_path / "notes").write_text("some text")
    for name, phrase in {"data.h5": "but not a checkpoint", "notes": "not an HDF5 file"}.items():
        said = run("lockstep", "inspect", tmp_path / name, status=1).stderr
        assert phrase in said
        assert "is damaged" not in said


def test_what_is_no_file_at_all(run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in run("lockstep", "verify", tmp_path / "pipe", status=1).stderr
    assert "No such file" in run("lockstep", "inspect", tmp_path / "none", status=1).stderr
    assert "holds no checkpoint" in run("lockstep", "verify", tmp_path, status=1).stderr
    assert "[OPTIONS] A B" in run("lockstep", "diff", tmp_path, status=2).stderr


def test_a_newer_format_is_neither_passed_over_nor_set_aside(mpirun, copy):
    newer = Path(shutil.copy(copy, copy.with_name("step-000000009.h5")))
    with h5py.File(newer, "r+") as file:
        file.attrs.update(format="lockstep", format_version=2)
        del file["checksums"]
    said = mpirun(2, "checkpoint_job", "sample", copy.parent, status=1).stderr
    assert "format version 2" in said
    assert sorted(copy.parent.glob("step-*")) == [copy, newer]


def test_a_file_under_the_name_of_another_step_is_refused(mpirun, copy):
    renamed = copy.rename(copy.with_name("step-000001000.h5"))
    said = mpirun(2, "checkpoint_job", "sample", copy.parent, status=1).stderr
    assert f"holds step 7, not step 1000. Give it back its name, {copy.name}" in said
    assert list(copy.parent.glob("step-*")) == [renamed]
