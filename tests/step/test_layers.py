"""Each folder of the library uses only those above it in the table of docs/architecture.md."""

import re

import pytest

from support import launch

LIBRARY = launch.SCRIPTS / "lib"
pytestmark = pytest.mark.skipif(not (LIBRARY / "base").exists(), reason="needs the source tree")


@pytest.fixture(scope="module")
def layers():
    return re.findall(
        r"^\| `lib/(\w+)` \|", (launch.SCRIPTS / "docs/architecture.md").read_text(), re.M
    )


def sources_in(folder):
    paths = (LIBRARY / folder).rglob("*")
    return [path for path in paths if path.suffix in {".cpp", ".hpp", ".cu", ".cuh"}]


def includes_from_below(text, folder, layers):
    included = re.findall(r'^#include "(?:\.\./)*(\w+)/', text, re.M)
    return [other for other in included if other not in layers[: layers.index(folder) + 1]]


def test_the_table_lists_every_folder(layers):
    assert sorted(layers) == sorted(
        p.name for p in LIBRARY.iterdir() if p.is_dir() and sources_in(p.name)
    )


def test_no_folder_includes_one_below_it(layers):
    assert includes_from_below('#include "step/judge.hpp"', "reduce", layers) == ["step"]
    for folder in layers:
        for path in sources_in(folder):
            assert not includes_from_below(path.read_text(), folder, layers), path
