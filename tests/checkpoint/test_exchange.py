"""safetensors in both directions, against a reader and a writer made from its specification, and
`lockstep diff` against NumPy."""

import itertools
import json
import re
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest

FIXTURE = Path(__file__).with_name("version-1.h5")
INDEX = "model.safetensors.index.json"
#: NumPy has no bf16, so such a tensor is its bits.
TYPES = {"F16": "f2", "BF16": "u2", "F32": "f4", "F64": "f8", "BOOL": "?", "F8_E4M3": "u1"}
TYPES |= {f"{kind}{8 * width}": f"{kind.lower()}{width}" for kind in "IU" for width in (1, 2, 4, 8)}


def bf16(values):
    """Rounds to the nearest, and a tie to even."""
    bits = np.asarray(values, "f4").view("u4")
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("u2")


def tensor(dtype, values):
    """In a form that `==` compares bit for bit."""
    array = bf16(values) if dtype == "BF16" else np.asarray(values).astype(TYPES[dtype])
    return dtype, list(array.shape), array.tobytes()


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def encode(tensors):
    header, data = {}, b""
    for name, (dtype, shape, contents) in tensors.items():
        offsets = [len(data), len(data) + len(contents)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += contents
    return framed(header, data)


def decode(path):
    """Also checks what the specification demands, and the alignment that readers need."""
    contents = path.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:start])
    assert header.pop("__metadata__")["format"] == "pt"
    tensors, position = {}, start
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = (start + offset for offset in entry["data_offsets"])
        assert begin == position
        assert begin % np.dtype(TYPES[entry["dtype"]]).itemsize == 0
        tensors[name], position = (entry["dtype"], entry["shape"], contents[begin:end]), end
    assert position == len(contents)
    return tensors


def decode_folder(folder):
    """As Hugging Face's loaders do, it prefers a single file to an index."""
    if (folder / "model.safetensors").exists():
        return decode(folder / "model.safetensors")
    index = json.loads((folder / INDEX).read_text())
    shards = {name: decode(folder / name) for name in set(index["weight_map"].values())}
    tensors = {name: shards[shard][name] for name, shard in index["weight_map"].items()}
    assert len(tensors) == sum(map(len, shards.values()))
    assert index["metadata"]["total_size"] == sum(len(each[2]) for each in tensors.values())
    return tensors


# Loading. Multiples of 1/8 below 32 are exact in every float. The first tensor takes several reads.
RANDOM = np.random.default_rng(2)
VALUES = {
    "fc.weight": ("F32", RANDOM.integers(0, 256, (3, 301, 299)) / 8),
    "fc.bias": ("BF16", RANDOM.integers(0, 256, 7) / 8),
    'größe/"%2F"\\': ("F64", np.float64(0.125)),
    "half": ("F16", RANDOM.integers(0, 256, 3) / 8),
    "mask": ("U8", np.array([1, 0, 1])),
    "none": ("I32", np.zeros((2, 0))),
    "count": ("I64", np.array([2**62 + 1])),
}
MODEL = {name: tensor(*entry) for name, entry in VALUES.items()}
ZEROS = {name: (dtype, shape, bytes(len(data))) for name, (dtype, shape, data) in MODEL.items()}
WHOLE = encode(MODEL)
SHARD_OF = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(MODEL)}


def single(contents, name="model.safetensors"):
    return {name: contents}


def sharded(index=None, name=INDEX):
    files = {
        shard: encode({name: MODEL[name] for name in MODEL if SHARD_OF[name] == shard})
        for shard in SHARD_OF.values()
    }
    return {**files, name: (index or json.dumps({"weight_map": SHARD_OF})).encode()}


def with_shard_of_half(shard):
    return sharded(json.dumps({"weight_map": {**SHARD_OF, "half": shard}}))


def with_floats_as(dtype):
    floats = {name: tensor(dtype, values) for name, (own, values) in VALUES.items() if "F" in own}
    return single(encode({**MODEL, **floats}))


def lone(data=bytes(8), **changes):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **changes}
    return single(framed({"w": entry}, data))


def two_at(first, second):
    header = {
        name: {"dtype": "U8", "shape": [4], "data_offsets": [start, start + 4]}
        for name, start in {"a": first, "b": second}.items()
    }
    return single(framed(header, bytes(second + 4)))


#: The files of a folder, and the path in it to load.
GOOD = {
    "a file": (single(WHOLE), "model.safetensors"),
    "a folder": ({**single(WHOLE), "other.safetensors": b"", "config.json": b"{}"}, ""),
    "the only model of a folder": (single(WHOLE, "unet.safetensors"), ""),
    "a file of any name": (single(WHOLE, "0a1b2c"), "0a1b2c"),
    "an index": (sharded(), INDEX),
    "a folder with an index": (sharded(), ""),
    "the name that an index stands for": (sharded(), "model.safetensors"),
    "an index from Windows": (
        sharded("\ufeff" + json.dumps({"weight_map": SHARD_OF}) + "\r\n"),
        "",
    ),
    "booleans": (single(encode({**MODEL, "mask": tensor("BOOL", [1, 0, 1])})), ""),
    "an extra tensor in fp8": (single(encode({**MODEL, "q": tensor("F8_E4M3", [1])})), ""),
    "saved from DDP": (single(encode({f"module.{name}": t for name, t in MODEL.items()})), ""),
    **{
        f"floats in {dtype}": (with_floats_as(dtype), "") for dtype in ("F16", "BF16", "F32", "F64")
    },
}
#: The files of a folder, and what the error must say.
BAD = {
    "empty": (single(b""), "has only 0 bytes"),
    "a Git LFS pointer": (single(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "a web page": (single(b"<!DOCTYPE html><html>"), "not a safetensors file"),
    "a negative length": (single(b"\xff" * 8 + b"{}"), "not a safetensors file"),
    "cut in the header": (single(WHOLE[:40]), "ends inside its header"),
    "cut in the data": (single(WHOLE[:-1]), "cut short"),
    "bytes after the data": (single(WHOLE + b"\0"), "follow the header"),
    "not JSON": (single(framed(b'{"w": ')), "header is not JSON"),
    "not UTF-8": (single(framed(b'{"\xff": 1}')), "header is not JSON"),
    "not an object": (single(framed(b"[]")), "not a JSON object"),
    "deep nesting": (single(framed(b'{"w":' + b"[" * 10**6 + b"]" * 10**6 + b"}")), "nested"),
    "a name twice": (single(framed(b'{"w": {}, "w": {}}')), 'has "w" twice'),
    "a tensor that is a number": (single(framed({"w": 1})), '"w": it has no "dtype"'),
    "a type that is a number": (lone(dtype=4), 'no "dtype"'),
    "a negative extent": (lone(shape=[-2]), '"shape" must be'),
    "a fractional extent": (lone(shape=[2.5]), '"shape" must be'),
    "a shape that overflows": (lone(shape=[2**63 - 1, 2**32, 2]), "past the limit"),
    "too many dimensions": (lone(shape=[1] * 17), "17 dimensions"),
    "a shape of another size": (lone(shape=[3]), "it has 8 bytes, where f32[3] takes 12"),
    "offsets in reverse": (lone(data_offsets=[8, 0]), "a start and an end"),
    "an offset that overflows": (lone(data_offsets=[2**64 - 8, 2**64]), '"data_offsets" must'),
    "a terabyte that is not there": (lone(shape=[2**38], data_offsets=[0, 2**40]), "cut short"),
    "an overlap": (two_at(0, 3), '"b" overlaps'),
    "a hole": (two_at(0, 5), '"b" follows bytes that no tensor has'),
    "fp8": (single(encode({**MODEL, "half": tensor("F8_E4M3", [1, 2, 3])})), "type F8_E4M3"),
    "another shape": (single(encode({**MODEL, "half": tensor("F16", [1])})), "f16[1] in the file"),
    "an index that is not JSON": (sharded('{\n"weight_map": {},\n}'), "line 3"),
    "an index without a map": (sharded("{}"), 'no "weight_map"'),
    "a missing shard": (with_shard_of_half("gone.safetensors"), 'gone.safetensors": No such file'),
    "the wrong shard": (with_shard_of_half("part-1.safetensors"), 'lists "half" in "part-1'),
    "a shard in another folder": (with_shard_of_half("../0/model.safetensors"), "index's folder"),
    "a shard that is null": (with_shard_of_half(None), "index's folder"),
    "a damaged shard": (
        {**sharded(), "part-2.safetensors": b"x"},
        'part-2.safetensors" is damaged',
    ),
    "two models": ({"a.safetensors": WHOLE, "b.safetensors": WHOLE}, "several models"),
}


@pytest.fixture(scope="module")
def loads(mpirun, tmp_path_factory):
    """One job of 3 ranks loads every case. Each has an outcome, and the model after it."""
    root = tmp_path_factory.mktemp("loads")
    lines = [[name, dtype.lower(), *map(str, shape)] for name, (dtype, shape, _) in MODEL.items()]
    (root / "model.txt").write_text("".join(" ".join(line) + "\n" for line in lines), "utf-8")
    cases = {**GOOD, **{case: (files, "") for case, (files, _) in BAD.items()}}
    paths = []
    for number, (files, path) in enumerate(cases.values()):
        (root / str(number)).mkdir()
        for name, contents in files.items():
            (root / str(number) / name).write_bytes(contents)
        paths += [root / str(number) / path, f"result-{number}"]
    mpirun(3, "exchange_job", "copy", "model.txt", *paths, cwd=root)
    (outcomes,) = {(root / f"outcomes-{rank}").read_text("utf-8") for rank in range(3)}
    results = (decode_folder(root / f"result-{number}") for number in range(len(cases)))
    return dict(zip(cases, zip(outcomes.split("\f"), results)))


@pytest.mark.gpu
@pytest.mark.parametrize("case", GOOD)
def test_what_is_loaded_is_exported_bit_for_bit(loads, case):
    assert loads[case] == ("loaded", MODEL)


@pytest.mark.gpu
@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_explained_on_every_rank_and_changes_nothing(loads, case):
    outcome, model = loads[case]
    assert BAD[case][1] in outcome
    assert "/loads" in outcome, "it names the file"
    assert model == ZEROS


# Exporting a checkpoint.
def edited(path, arrays):
    """A copy of the fixture with these arrays put in, or removed if None, and valid checksums."""
    xxhash = pytest.importorskip("xxhash")
    shutil.copy(FIXTURE, path)
    with h5py.File(path, "r+", libver=("v108", "v108")) as file:
        for name, values in {**arrays, "checksums": None}.items():
            if values is not None and name in file and file[name].shape == np.shape(values):
                file[name][()] = values
                continue
            file.pop(name, None)
            if values is not None:
                file[name] = values
        names = []
        file.visit(names.append)
        items = [file[name] for name in sorted(names, key=str.encode)]
        contents = [item[()].tobytes() for item in items if isinstance(item, h5py.Dataset)]
        blocks = [data[at : at + 65536] for data in contents for at in range(0, len(data), 65536)]
        file["checksums"] = np.array([xxhash.xxh3_64_intdigest(block) for block in blocks], "u8")
    return path


def saved(name):
    with h5py.File(FIXTURE) as file:
        return file[name][()]


def saved_model(floats=None):
    """The fixture's model without a prefix, as h5py reads it."""
    brain = (saved("buffers/brain").astype("u4") << 16).view("f4")
    return {
        "fc1.weight": tensor(floats or "F32", saved("parameters/fc1.weight")),
        "fc1.bias": tensor(floats or "F32", saved("parameters/fc1.bias")),
        "a/b%": tensor(floats or "F64", saved("parameters/a%2Fb%25")),
        "half": tensor(floats or "F16", saved("buffers/half")),
        "brain": tensor(floats or "BF16", brain),
        ".": tensor("U8", saved("buffers/%2E")),
        "größe": tensor("I64", saved("buffers/größe")),
    }


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("floats", [None, "F16", "BF16", "F32", "F64"])
def test_a_checkpoint_is_exported_in_any_type(run, tmp_path, floats):
    path = tmp_path / "un été" / "{0} *.safetensors"
    run("lockstep", "export", FIXTURE, path, *(["--type", floats] if floats else []))
    assert decode(path) == saved_model(floats)
    assert names_in(path.parent) == [path.name]


def test_shards_have_the_usual_names_and_replace_only_their_own_kind(run, tmp_path):
    others = ["config.json", "ema-00001-of-00002.safetensors", "model-final.safetensors"]
    for name in others:
        (tmp_path / name).touch()
    run("lockstep", "export", FIXTURE, tmp_path, "--shard-size", "4900")
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    assert names_in(tmp_path) == sorted([*others, *shards, INDEX])
    assert decode_folder(tmp_path) == saved_model()
    for tensors in (decode(tmp_path / shard) for shard in shards):
        assert len(tensors) == 1 or sum(len(each[2]) for each in tensors.values()) <= 4900
    run("lockstep", "export", FIXTURE, tmp_path, "--shard-size", "1GB")
    assert names_in(tmp_path) == sorted([*others, "model.safetensors"])


def test_a_group_is_chosen_by_its_prefix(run, tmp_path):
    run("lockstep", "export", FIXTURE, tmp_path, "--group", "critic")
    assert decode_folder(tmp_path) == {"fc1.weight": tensor("F32", [0, 1])}
    refusal = run("lockstep", "export", FIXTURE, tmp_path, "--group", "actor", status=1).stderr
    assert 'no model under "actor". Choose one of the groups "", "critic".' in refusal


def test_the_moving_average_takes_the_place_of_the_parameters(run, tmp_path):
    refusal = run("lockstep", "export", FIXTURE, tmp_path / "out", "--ema", status=1).stderr
    assert "holds no moving average" in refusal
    average = np.random.default_rng(3).normal(size=(40, 30)).astype("f4")
    slots = {"fc1.weight": average, "a%2Fb%25": 0.5, "critic/fc1.weight": np.float32([8, 9])}
    path = edited(tmp_path / "ema.h5", {f"optimizer/{n}/ema": v for n, v in slots.items()})
    warning = run("lockstep", "export", path, tmp_path / "out", "--ema", "--type", "bf16").stderr
    assert 'no moving average of 1 of the parameters, such as "fc1.bias"' in warning
    averages = {"fc1.weight": tensor("BF16", average), "a/b%": tensor("BF16", 0.5)}
    assert decode_folder(tmp_path / "out") == {**saved_model("BF16"), **averages}
    run("lockstep", "export", path, tmp_path / "out", "--ema", "--group", "critic")
    assert decode_folder(tmp_path / "out") == {"fc1.weight": tensor("F32", [8, 9])}


def test_a_damaged_checkpoint_is_not_exported(run, tmp_path):
    path = shutil.copy(FIXTURE, tmp_path)
    with h5py.File(path, "r+") as file:
        file["parameters/fc1.weight"][3, 3] += 1
    assert "checksum" in run("lockstep", "export", path, tmp_path / "out", status=1).stderr
    assert names_in(tmp_path / "out") == []


@pytest.mark.parametrize(("before", "after"), list(itertools.product([0, 4], repeat=2)))
def test_a_kill_at_each_file_call_leaves_one_whole_export(run, tmp_path, before, after):
    values = {"old": np.float32([1]), "new": np.float32([2])}
    arrays = {f"parameters/{group}/{name}": v for group, v in values.items() for name in "ab"}
    checkpoint = edited(tmp_path / "both.h5", arrays)
    models = {group: dict.fromkeys("ab", tensor("F32", v)) for group, v in values.items()}

    def export(group, folder, shard_bytes, fatal_call=0):
        command = ["exchange_job", "die", fatal_call, checkpoint, group, folder, shard_bytes]
        return run(*command, status=None).returncode

    assert export("old", tmp_path / "start", before) == 0
    found = []
    for call in itertools.count(1):
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(call))
        status = export("new", folder, after, call)
        (group,) = (group for group in models if models[group] == decode_folder(folder))
        found.append(group)
        if status == 0:
            break
        assert status == -signal.SIGKILL
        assert export("new", folder, after) == 0
        assert decode_folder(folder) == models["new"]
        assert len(names_in(folder)) == (3 if after else 1), "the next export clears up"
    assert [group for group, _ in itertools.groupby(found[:-1])] == ["old", "new"]


# Comparing checkpoints.
def differences(run, *arguments, status=1):
    *lines, summary = run("lockstep", "diff", *arguments, status=status).stdout.splitlines()
    return dict(line.split(": ", 1) for line in lines), summary


def test_diff_measures_every_type_as_numpy_does(run, tmp_path):
    random = np.random.default_rng(4)
    shapes = dict.fromkeys(sorted(set(TYPES.values()) - {"?"}), (3, 5)) | {"f4": (600, 500)}
    sides = [{}, {}]
    for (dtype, shape), arrays in itertools.product(shapes.items(), sides):
        values = random.normal(size=shape) * (1e-4 if dtype == "f2" else 30)
        arrays[f"/arrays/{dtype}"] = (abs(values) if "u" in dtype else values).astype(dtype)
    found, summary = differences(run, *(edited(tmp_path / f"{i}.h5", sides[i]) for i in (0, 1)))
    assert sorted(found) == sorted(sides[0])
    assert summary.startswith(f"{len(shapes)} of ")
    for path, line in found.items():
        a, b = (arrays[path].astype("f8") for arrays in sides)
        distance = abs(a - b)
        place = ",".join(map(str, np.unravel_index(distance.argmax(), a.shape)))
        relative = (distance[a != b] / np.maximum(abs(a), abs(b))[a != b]).max()
        assert line == (
            f"{(a != b).sum()} of {a.size} elements differ, first at {(a != b).argmax()}; "
            f"by up to {distance.max():.3g} at [{place}], and {relative:.3g} relative"
        )


def test_diff_of_values_that_subtraction_would_hide(run, tmp_path):
    a = {"arrays/large": np.uint64(2**64 - 1), "arrays/x": [0.0, np.nan, np.nan, 1.0]}
    b = {"arrays/large": np.uint64(2**64 - 2), "arrays/x": [-0.0, np.nan, 1.0, np.inf]}
    b["buffers/brain"] = bf16([0, 1, 2, 3, 4.5])
    found, _ = differences(run, edited(tmp_path / "a.h5", a), edited(tmp_path / "b.h5", b))
    assert {path: line.split("; ", 1)[1] for path, line in found.items()} == {
        "/arrays/large": "by up to 1, and 5.42e-20 relative",
        "/arrays/x": "1 only in the sign of zero; 2 with a NaN or an infinity",
        "/buffers/brain": "by up to 0.5 at [4], and 0.111 relative",
    }


def test_diff_of_chosen_groups(run, tmp_path):
    other = edited(tmp_path / "b.h5", {"text/notes": None, "rank_state/random": np.ones((2, 3))})
    assert sorted(differences(run, FIXTURE, other)[0]) == ["/rank_state/random", "/text/notes"]
    only = ["--only", "parameters", "--only", "/buffers/half"]
    assert differences(run, *only, FIXTURE, other, status=0) == ({}, "identical: 5 arrays")
    assert '"param"' in run("lockstep", "diff", FIXTURE, other, "--only", "param", status=1).stderr


def test_diff_lists_but_does_not_count_the_rows_of_another_team(run, tmp_path):
    other = edited(tmp_path / "b.h5", {"rank_state/random": np.zeros((3, 3), "u4")})
    with h5py.File(other, "r+") as file:
        file.attrs.modify("ranks", 3)
    found, summary = differences(run, FIXTURE, other, status=0)
    assert re.match(r"u32\[2,3\] against u32\[3,3\] \(not counted", found["/rank_state/random"])
    assert summary.startswith("identical")
