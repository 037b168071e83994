"""Parameters from files as h5py writes them. One job loads them all, and each case checks one."""

import fcntl
import shutil
from collections import namedtuple
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import launch

pytestmark = pytest.mark.gpu

# Multiples of 1/8 below 32, which f16 and bf16 hold exactly. The first takes several reads.
RANDOM = np.random.default_rng(1)
MODEL = {
    "fc1.weight": RANDOM.integers(0, 256, (7, 301, 299)) / 8,
    "fc1.bias": RANDOM.integers(0, 256, 7) / 8,
    "fc2.weight": RANDOM.integers(0, 256, (3, 7)) / 8,
    "norm/count": np.int64(12),
}


def write(file, dtype="f4", path=lambda name: name, names=MODEL, scale=1, **storage):
    for name in names:
        if name == "norm/count":
            file[path(name)] = MODEL[name].astype(np.dtype(dtype).byteorder + "i8")
        else:
            file.create_dataset(path(name), data=MODEL[name] * scale, dtype=dtype, **storage)


def two_models(file):
    write(file, path=lambda name: f"generator/{name}")
    write(file, path=lambda name: f"critic/{name}", scale=2)


def untidy(file):
    write(file, names=["fc1.weight", "norm/count"])
    file["fc1.bias"] = MODEL["fc1.bias"].reshape(7, 1)
    file["shared"] = MODEL["fc2.weight"]
    file["fc2.weight"] = h5py.SoftLink("/shared")
    file["dangling"] = h5py.SoftLink("/nothing")
    file["config"] = "text"
    file["nothing at all"] = h5py.Empty("f4")
    file.attrs["format"] = "pt"
    write(file, path=lambda name: f"ema/{name}", scale=2)


def replacing(name, value):
    def make(file):
        write(file, names=[other for other in MODEL if other != name])
        file[name] = value

    return make


def with_a_broken_chunk(compression, chunk):
    def make(file):
        write(file, names=["fc1.weight", "fc1.bias", "norm/count"])
        dataset = file.create_dataset("fc2.weight", (3, 7), "f4", compression=compression)
        dataset.id.write_direct_chunk((0, 0), chunk)

    return make


def with_an_unknown_filter(file):
    write(file, names=["fc1.weight", "fc1.bias", "norm/count"])
    file.create_dataset("fc2.weight", (3, 7), "f4", compression=400, allow_unknown_filter=True)


def with_fc2(create):
    """The model, with an "fc2.weight" that `create(file, name)` makes."""

    def make(file):
        write(file, names=["fc1.weight", "fc1.bias", "norm/count"])
        create(file, "fc2.weight")

    return make


def half_written(file, name):
    file.create_dataset(name, (3, 7), "f4", chunks=(2, 7), compression="gzip")[:2] = 1


def virtual(*sources):
    """Row i comes from row i of the i-th source, which is a file and a dataset."""

    def create(file, name):
        layout = h5py.VirtualLayout((3, 7), "f4")
        for row, source in enumerate(sources):
            layout[row] = h5py.VirtualSource(*source, shape=(3, 7))[row]
        file.create_virtual_dataset(name, layout)

    return with_fc2(create)


def all_virtual(file):
    """The large tensor is interleaved from two files, and the others are mapped whole."""
    for name, values in MODEL.items():
        layout = h5py.VirtualLayout(values.shape, values.dtype)
        if name == "fc1.weight":
            for start, source in enumerate(["f16", "gzip"]):
                layout[:, start::2] = h5py.VirtualSource(source, name, values.shape)[:, start::2]
        else:
            layout[...] = h5py.VirtualSource("f32", name, values.shape)
        file.create_virtual_dataset(name, layout)


def stored_outside(size):
    def create(file, name):
        raw = Path(file.filename + ".raw")
        raw.write_bytes(MODEL[name].astype("f4").tobytes()[:size])
        file.create_dataset(name, (3, 7), "f4", external=[(str(raw), 0, 84)])

    return with_fc2(create)


def linking(**targets):
    def make(file):
        for name, target in targets.items():
            file[name] = h5py.ExternalLink(target, "/")

    return make


def beside(make_more):
    return lambda file: (write(file), make_more(file))


def with_a_broken_group(file):
    write(file, names=["fc1.weight", "fc1.bias", "norm/count"])
    file["fc2"] = h5py.ExternalLink("gone", "/")


# The files of the cases "f32" and "f16" are locked while the job runs, as by a notebook.
GOOD, OTHER = ("f32", "fc2.weight"), ("f16", "fc2.weight")
UNREADABLE = "is damaged: HDF5 cannot read /fc2.weight"
Case = namedtuple("Case", "make how lacks error", defaults=("strict", (), None))
CASES = {
    "f32": Case(write),
    "f16": Case(lambda file: write(file, "f2")),
    "big-endian f64": Case(lambda file: write(file, ">f8")),
    "long double": Case(lambda file: write(file, np.longdouble)),
    "gzip": Case(lambda file: write(file, compression="gzip", shuffle=True, fletcher32=True)),
    "lzf": Case(lambda file: write(file, ">f4", compression="lzf")),
    "nested": Case(lambda file: write(file, path=lambda name: "a b/é/" + name.replace(".", "/"))),
    "untidy": Case(untidy),
    "chosen group": Case(two_models, "generator"),
    "in part": Case(
        lambda file: write(file, names=["fc1.bias", "norm/count"]),
        "partial",
        ["fc1.weight", "fc2.weight"],
    ),
    "two groups": Case(two_models, error="both in /critic/ and in /generator/"),
    "lacking": Case(lambda file: write(file, names=["fc1.bias"]), error='"fc1.weight" is not in /'),
    "unrelated": Case(lambda file: file.create_group("x"), "partial", error="none of the model's"),
    "transposed": Case(
        replacing("fc2.weight", MODEL["fc2.weight"].T),
        "partial",
        error="/fc2.weight is f64[7,3] in the file, and f64[3,7] here",
    ),
    "integers": Case(replacing("fc1.bias", np.arange(7)), error="/fc1.bias is i64[7] in the file"),
    "wrapped": Case(lambda file: write(file, path=lambda name: "module." + name)),
    "extra": Case(beside(lambda file: file.create_dataset("fc3.weight", data=[1.0]))),
    "bool": Case(replacing("fc1.bias", np.ones(7, bool)), error="/fc1.bias has the type bool"),
    "complex": Case(replacing("fc1.bias", np.ones(7, "c8")), error="has the type complex"),
    "optional bool": Case(replacing("fc1.bias", np.ones(7, bool)), "partial", ["fc1.bias"]),
    "unwritten": Case(
        with_fc2(lambda file, name: file.create_dataset(name, (3, 7), "f4")),
        error="/fc2.weight was created, but never written",
    ),
    "half written": Case(with_fc2(half_written), error="1 of the 2 chunks of /fc2.weight"),
    "link": Case(replacing("fc2.weight", h5py.ExternalLink(*GOOD))),
    "linked group": Case(linking(model="f32")),
    "unrelated links": Case(beside(linking(notes="gone", again="unrelated links"))),
    "broken link": Case(
        replacing("fc1.bias", h5py.ExternalLink("f32", "/b")),
        "partial",
        error='external link to /b in "f32"',
    ),
    "broken group": Case(with_a_broken_group, "partial", error='external link to / in "gone"'),
    "broken root": Case(linking(model="gone"), error='external link to / in "gone"'),
    "virtual": Case(virtual(GOOD, OTHER, ("link", "fc2.weight"))),
    "all virtual": Case(all_virtual),
    "virtual of virtual": Case(virtual(GOOD, GOOD, ("virtual", "fc2.weight"))),
    "no source file": Case(virtual(GOOD, ("gone", "w"), GOOD), error='source w in "gone"'),
    "no source": Case(virtual(GOOD, GOOD, ("f32", "w")), error='source w in "f32"'),
    "small source": Case(virtual(GOOD, GOOD, ("f32", "fc1.bias")), error="smaller than"),
    "unwritten source": Case(virtual(*[("unwritten", "fc2.weight")] * 3), error="never written"),
    "own source": Case(virtual((".", "fc2.weight")), error="without end"),
    "hole": Case(virtual(GOOD, GOOD), error="7 of its 21 elements have no source"),
    "stored outside": Case(stored_outside(84)),
    "cut outside": Case(stored_outside(80), error='cut outside.raw": it has only 80'),
    "broken chunk": Case(with_a_broken_chunk("gzip", b"not deflate"), error=UNREADABLE),
    "short lzf chunk": Case(with_a_broken_chunk("lzf", b"\x03abcd"), error=UNREADABLE),
    "unknown filter": Case(with_an_unknown_filter, error="filter 400"),
}


def load_all(mpirun, ranks, folder, requests):
    """For each request, what the job said and the model that it was left with."""
    words = [word for request in requests for word in request]
    job = mpirun(ranks, "checkpoint_job", "load", folder, *words, env=launch.NO_HDF5_PLUGINS)
    said = job.stdout.split("\f\n")[:-1]
    for index, (path, _) in enumerate(requests):
        said[index] += "".join(line for line in job.stderr.splitlines() if f'"{path}"' in line)
    return list(zip(said, sorted(folder.glob("step-*.h5")), strict=True))


def check_model(path, lacks):
    with h5py.File(path) as file:
        found = {**file["parameters"], "norm/count": file["buffers/norm%2Fcount"]}
        for name, values in MODEL.items():
            np.testing.assert_array_equal(found[name][()], -1 if name in lacks else values, name)
        rounded = (file["arrays/bias"][()].astype("u4") << 16).view("f4")
        np.testing.assert_array_equal(rounded, found["fc1.bias"][()])


@pytest.fixture(scope="module")
def outcomes(mpirun, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, case in CASES.items():
        with h5py.File(folder / name, "w", userblock_size=512 * (name == "untidy")) as file:
            case.make(file)
    requests = [(folder / name, case.how) for name, case in CASES.items()]
    ranks = 3 if device == "cpu" else 2
    with (folder / "f32").open() as first, (folder / "f16").open() as second:
        for file in (first, second):
            fcntl.flock(file, fcntl.LOCK_EX)
        return dict(zip(CASES, load_all(mpirun, ranks, folder / "loaded", requests), strict=True))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.with_lzf) if "lzf" in name else name for name in CASES],
)
def test_a_plain_file(outcomes, name):
    case, (said, path) = CASES[name], outcomes[name]
    assert (case.error or f"lacks [{','.join(case.lacks)}]") in said
    check_model(path, MODEL if case.error else case.lacks)


def test_what_was_left_out_is_reported(outcomes):
    assert outcomes["extra"][0].endswith("not loaded: /fc3.weight")
    assert "has the type bool" in outcomes["optional bool"][0]
    assert outcomes["f32"][0] == "lacks []"


@pytest.mark.without_lzf
def test_lzf_is_refused_with_its_remedy(outcomes):
    said, path = outcomes["lzf"]
    assert "compressed with LZF" in said
    assert "liblzf-dev" in said
    check_model(path, MODEL)


def test_a_checkpoint_is_verified_and_any_other_file_refused(mpirun, outcomes, tmp_path):
    good = outcomes["f32"][1]
    (tmp_path / "run").mkdir()
    shutil.copy(good, tmp_path / "run")
    for name in ("damaged", "annotated", "relabelled"):
        with h5py.File(shutil.copy(good, tmp_path / name), "r+") as file:
            file["parameters/fc1.weight"][6, 300, 298] += 1
            if name == "annotated":
                file["note"] = "hello"
            if name == "relabelled":
                file.attrs["format"] = "lockstep"
    with h5py.File(shutil.copy(good, tmp_path / "disowned"), "r+") as file:
        file["note"] = "hello"
        del file.attrs["format"]
    (tmp_path / "text").write_text("not HDF5")
    errors = {
        "damaged": "match their checksum",
        "annotated": 'delete its attribute "format"',
        "relabelled": "match their checksum",
        "text": "is not an HDF5 file",
        "absent": "No such file",
    }

    names = ["run", "disowned", *errors]
    requests = [(tmp_path / name, "strict") for name in names]
    results = load_all(mpirun, 2, tmp_path / "loaded", requests)
    for name, (said, path) in zip(names, results, strict=True):
        assert errors.get(name, "lacks []") in said
        check_model(path, MODEL if name in errors else [])
