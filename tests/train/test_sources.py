"""Data that lies in other files is read in full, or refused with the name of what is missing."""

import contextlib
import fcntl
import os

import h5py
import pytest

from train.trainer import BRIEF, write_hdf5

HALF = 50


def write_virtual(path, name, shape, sources):
    """`sources` lists (rows, VirtualSource)."""
    layout = h5py.VirtualLayout(shape, "u1")
    for rows, source in sources:
        layout[rows] = source
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset(name, layout)


def virtual(data, x, rows=slice(HALF, None)):
    """The second source also has rows that are not mapped, and were never written."""
    write_hdf5(data.with_name("first 100%.h5"), {"x": x[:HALF]})
    with h5py.File(data.with_name("part.h5"), "w") as file:
        file.create_dataset("x", (200, 4, 5), "u1", chunks=(10, 4, 3), maxshape=(None, 4, 5))
        file["x"][: len(x) - HALF] = x[HALF:]
    first = h5py.VirtualSource("first 100%%.h5", "x", x[:HALF].shape)
    second = h5py.VirtualSource("part.h5", "x", (200, 4, 5))[: len(x[rows])]
    write_virtual(data, "train/x", x.shape, [(slice(HALF), first), (rows, second)])


def nested(data, x):
    """Through a name that was absolute on another machine, and through the file's own name."""
    write_hdf5(data.with_name("part.h5"), {"x": x})
    moved = h5py.VirtualSource("/no/such/folder/part.h5", "x", x.shape)
    write_virtual(data, "inner", x.shape, [(..., moved)])
    write_virtual(data, "train/x", x.shape, [(..., h5py.VirtualSource(".", "inner", x.shape))])


def growing(data, x, series=False):
    """A mapping without an end: to one file that may grow, or to one numbered dataset a sample."""
    unlimited = h5py.h5s.UNLIMITED
    space = h5py.h5s.create_simple((0, 4, 5), (unlimited, 4, 5))
    space.select_hyperslab((0, 0, 0), (unlimited, 1, 1), block=(1, 4, 5))
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if series:
        write_hdf5(data.with_name("part.h5"), {f"x{i}": row for i, row in enumerate(x)})
        layout.set_virtual(space, b"part.h5", b"x%b", h5py.h5s.create_simple((4, 5)))
    else:
        write_hdf5(data.with_name("part.h5"), {"x": x}, maxshape=(None, 4, 5))
        layout.set_virtual(space, b"part.h5", b"x", space)
    with h5py.File(data, "a") as file:
        h5py.h5d.create(file["train"].id, b"x", h5py.h5t.NATIVE_UINT8, space, layout)


def linked(data, x):
    write_hdf5(data.with_name("part.h5"), {"x": x})
    with h5py.File(data, "a") as file:
        file["train/x"] = h5py.ExternalLink("part.h5", "x")


def external(data, x):
    data.with_name("part.h5").write_bytes(b"header" + x.tobytes())
    with h5py.File(data, "a") as file:
        file.create_dataset("train/x", x.shape, "u1", external=[("part.h5", 6, x.size)])


KINDS = {
    "virtual": virtual,
    "nested": nested,
    "growing": growing,
    "series": lambda data, x: growing(data, x, series=True),
    "linked": linked,
    "external": external,
}


@pytest.fixture
def make(images, tmp_path):
    """make(kind) is a file whose /train/x lies, at least partly, in part.h5 beside it."""

    def write(kind, **options):
        rest = {name: values for name, values in images.items() if name != "train/x"}
        data = write_hdf5(tmp_path / "data.h5", rest)
        KINDS[kind](data, images["train/x"], **options)
        return data

    return write


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_is_read_even_while_locked_and_named_once_it_is_gone(
    outcome, clean, refusal, make, tmp_path, kind
):
    data = make(kind)
    with contextlib.ExitStack() as held:
        for path in tmp_path.iterdir():
            fcntl.flock(held.enter_context(path.open()), fcntl.LOCK_EX)
        assert outcome(data) == clean
    (tmp_path / "part.h5").unlink()
    assert 'part.h5"' in refusal(data)


def test_sources_are_read_where_flock_fails(run, clean, make, preloading):
    env = preloading(
        "#include <errno.h>\nint flock(int file, int how) { return errno = ENOLCK, -1; }"
    )
    output = run("lockstep-train", "--data", make("virtual"), *BRIEF, env=env).stdout
    assert output.splitlines()[-1] == clean[0].splitlines()[-1]


def test_a_source_that_is_being_written_in_swmr_mode_is_read(outcome, clean, images, make):
    data = make("nested")
    with h5py.File(data.with_name("part.h5"), "w", libver="latest") as file:
        file.create_dataset("x", data=images["train/x"], chunks=True)
        file.swmr_mode = True
        assert outcome(data) == clean


def test_a_source_that_a_notebook_has_open_is_read(outcome, clean, make):
    data = make("virtual")
    with h5py.File(data.with_name("part.h5"), "r+"):
        assert outcome(data) == clean


def test_sources_are_found_through_hdf5s_variable(outcome, clean, make, tmp_path):
    data = make("virtual")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "part.h5").rename(tmp_path / "elsewhere/part.h5")
    assert outcome(data, env={"HDF5_VDS_PREFIX": "${ORIGIN}/elsewhere"}) == clean


def edited(edit):
    def damage(part):
        with h5py.File(part, "a") as file:
            edit(file)

    return damage


def unwrite(file):
    del file["x"]
    file.create_dataset("x", (200, 4, 5), "u1", chunks=(10, 4, 5))[:50] = 1


def cut_short(part):
    os.truncate(part, part.stat().st_size - 1)


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("virtual", edited(lambda file: file.move("x", "y")), "cannot be found"),
        ("virtual", edited(lambda file: file["x"].resize(52, axis=0)), "has only 1040"),
        ("virtual", edited(unwrite), "never written"),
        ("virtual", cut_short, "truncated"),
        ("linked", edited(lambda file: file.move("x", "y")), "which links to x in"),
        ("external", cut_short, "has 2065 bytes and should have 2066"),
    ],
)
def test_a_source_that_is_incomplete_is_named(refusal, make, kind, damage, message):
    data = make(kind)
    damage(data.with_name("part.h5"))
    line = refusal(data)
    assert message in line
    assert 'part.h5"' in line


def test_a_gap_between_sources_is_refused_on_every_rank(refusal, make):
    data = make("virtual", rows=slice(HALF + 1, None))
    assert "no source for its element [50, 0, 0]" in refusal(data, ranks=2)


def test_a_test_set_behind_a_broken_link_is_not_taken_as_absent(refusal, make):
    data = make("linked")
    with h5py.File(data, "a") as file:
        del file["test"]
        file["test"] = h5py.ExternalLink("gone.h5", "/test")
    assert 'links to /test in "gone.h5"' in refusal(data)
