"""What a network refuses, and what `export` does."""

import json
import os
import re
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import lockstep
import lockstep.torch as ls
from lockstep.torch import package
from python.on_ranks import networks

FILES = Path(os.environ["TEST_NETWORKS"])


def refused(path, cause):
    return pytest.raises(lockstep.Error, match=f"(?s){re.escape(Path(path).name)}.*{cause}")


def with_manifest(path, **changes):
    with zipfile.ZipFile(FILES / "noisy.pt2") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            contents = old.read(name)
            if name.endswith("manifest.json"):
                contents = json.dumps(json.loads(contents) | changes)
            new.writestr(name, contents)
        new.comment = old.comment
    package.seal(path)


def edited(name, change):
    return lambda path: path.write_bytes(change((FILES / name).read_bytes()))


def frozen(path):
    torch.jit.freeze(torch.jit.script(networks.noisy().eval())).save(path)


FLAWS = [
    ("No such file", lambda path: None),
    ("Is a directory", Path.mkdir),
    ("is empty", Path.touch),
    ("neither a package", lambda path: path.write_text("import torch\n")),
    ("cut short", edited("noisy.pt2", lambda data: data[: len(data) // 2])),
    ("cut short", edited("noisy.pt2", lambda data: data[:-1])),
    ("cut short", edited("noisy.pt", lambda data: data[:-30])),
    ("damaged", edited("noisy.pt2", lambda data: data[:9000] + b"flaw" + data[9004:])),
    ("with PyTorch 1.9", lambda path: with_manifest(path, torch="1.9")),
    ("for a GPU of compute capability 3.5", lambda path: with_manifest(path, capability=35)),
    ("for a CPU with avx9, which", lambda path: with_manifest(path, instructions=["avx9"])),
    ("for an s390x CPU", lambda path: with_manifest(path, machine="s390x")),
    ("a newer Lockstep", lambda path: with_manifest(path, format=2)),
    ("not TorchScript", lambda path: torch.save(networks.noisy().state_dict(), path)),
    ("no parameters", frozen),
]


@pytest.mark.parametrize(("cause", "make"), FLAWS, ids=[cause for cause, _ in FLAWS])
def test_a_bad_file_is_refused_on_every_rank(team, folder, cause, make):
    path = folder.with_name(f"{folder.name} {{é}}.pt2")
    if team.rank == 0:
        make(path)
    team.barrier()
    with refused(path, cause):
        lockstep.Network(path)


def test_a_file_that_one_rank_lacks_or_has_another_of_is_refused_on_all(team):
    if team.size == 1:
        pytest.skip("needs several ranks")
    with refused("gone.pt", "No such file"):
        lockstep.Network(FILES / ("gone.pt" if team.rank == 1 else "noisy.pt"))
    with refused(".pt", "must load the same file"):
        lockstep.Network(FILES / ("untidy.pt" if team.rank == 1 else "noisy.pt"))


def test_a_wrong_loss_is_refused(team):
    with refused("noisy.pt", 'its loss "MSE" is not "mse"'):
        lockstep.Network(FILES / "noisy.pt", loss="MSE")
    with refused("noisy.pt2", "has the loss that it was exported with"):
        lockstep.Network(FILES / "noisy.pt2", loss="mse")
    net = lockstep.Network(FILES / "noisy.pt")
    net.begin()
    with refused("noisy.pt", "has no loss"):
        net.backward(*networks.noisy_batch(2))
    net.close()


@pytest.mark.parametrize("name", ["noisy.pt2", "noisy.pt"])
def test_wrong_arrays_are_refused_and_the_grain_can_go_on(team, name):
    is_package = name.endswith("2")
    net = lockstep.Network(FILES / name, loss=None if is_package else "mse")
    x, y = networks.noisy_batch(3, device=team.torch_device)
    kept = y.clone()
    with pytest.raises(lockstep.Error, match="Call begin first"):
        net.backward(x, y)
    net.begin()
    for inputs, others, of_package, of_script in [
        (x.double(), y, r"input 1 is f64\[3,5\], and must be f32\[batch,5\]", r"f64\[3,5\].*dtype"),
        (x.T.contiguous(), y, "Fortran's are the reverse", "shapes cannot be multiplied"),
        (x, y[:2], r"1 is f32\[2,2\], and must be f32\[3,2\]", None),
        (x, y[:1], r"1 is f32\[1,2\], and must be f32\[3,2\]", None),
        (x, y.double(), r"1 is f64\[3,2\], and must be f32\[3,2\]", None),
        (x, (y, y), "has 1 .*, and was given 2", None),
        ((x, x), y, "has 1 input, and was given 2", "at most 2 argument"),
        (x[:0], y[:0], "is empty", None),
    ]:
        for call in (net.forward, net.backward, net.backward_from):
            with refused(name, of_package if is_package or not of_script else of_script):
                call(inputs, others)
    with refused(name, r"input gradient 1 is f32\[3,2\], and must be f32\[3,5\]"):
        net.backward_from(x, y, y)
    assert torch.equal(y, kept)
    net.backward_from(x, torch.ones_like(y))
    net.finish()
    assert net.loss() == 0
    assert torch.from_dlpack(net.gradient("3.bias")).tolist() == [3, 3]


def test_sizes_and_thawing_that_the_compiled_code_cannot_take_are_refused(alone):
    net = lockstep.Network(FILES / "untidy.pt2", team=alone)
    with refused("untidy.pt2", r"satisfy .*input1.shape\[2\] = 5"):
        net.forward(*networks.untidy_batch(2, height=5))
    net.freeze("frozen", False)
    net.begin()
    with refused("untidy.pt2", "cannot be thawed"):
        net.backward(*networks.untidy_batch(2))
    net.close()


@pytest.mark.parametrize("later_grain", [False, True])
def test_one_ranks_wrong_array_fails_the_step_on_all(team, later_grain):
    with team.subteam(range(team.size)) as doomed:
        net = lockstep.Network(FILES / "noisy.pt2", team=doomed)
        optimizer = lockstep.Optimizer(net, lockstep.SGD(lr=1))
        x, y = networks.noisy_batch(3)
        net.begin(lockstep.Grain(last=not later_grain))
        if team.rank == team.size - 1:
            with refused("noisy.pt2", "must be"):
                net.backward(y, x)
        if later_grain:
            net.begin(lockstep.Grain(1))
            net.backward(x, y)
        with refused("noisy.pt2", r"input 1 is f32\[3,2\]"):
            optimizer.step()
            net.loss()


class FixedBatch(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(4, 5))


def test_export_refuses_before_it_compiles(team, tmp_path):
    if team.size > 1:
        pytest.skip("one rank is enough")
    net, path, example = networks.noisy(), tmp_path / "net.pt2", networks.noisy_batch(4)
    mse = nn.functional.mse_loss
    with pytest.raises(ls.InvalidArgumentError, match="either loss or objective"):
        ls.export(net, path, example)
    with pytest.raises(ls.InvalidArgumentError, match="must be a pair"):
        ls.export(net, path, example[0], loss=mse)
    with pytest.raises(ls.InvalidArgumentError, match="is on meta"):
        ls.export(nn.Linear(5, 2, device="meta"), path, example, loss=mse)
    with pytest.raises(ls.InvalidArgumentError, match="only one size of axis 0"):
        ls.export(FixedBatch(5, 2), path, example, loss=mse)
    with pytest.raises(ls.InvalidArgumentError, match="loss must be one number"):
        ls.export(net, path, example, loss=lambda output, target: output - target)
    with pytest.raises(ls.Error, match="depends on the data"):
        ls.export(net, path, example, loss=lambda output, y: output.sum() if y.sum() > 0 else y)
    assert net.training
    assert not list(tmp_path.iterdir())


def test_a_package_with_atomic_additions_cannot_be_reproducible(team):
    if team.device != "cuda":
        pytest.skip("needs a GPU")
    with refused("scientific.pt2", "use_deterministic_algorithms"):
        lockstep.Network(FILES / "scientific.pt2", reproducible=True)
