"""Compiles a module, with its loss and gradients, for a solver that has no Python."""

from __future__ import annotations

import ctypes
import json
import os
import pathlib
import platform
import re
import tempfile
import zipfile
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor, nn

from .. import files
from .._library import c
from ..errors import Error, InvalidArgumentError
from ._module import plain
from ._programs import Objective, Programs, type_of

_FORMAT = 1
#: The archive's comment ends the file. It is this, and then the hash of all before the hash.
_SEAL = b"lockstep package "
_HASH_DIGITS = 16
#: The flags in /proc/cpuinfo that a compiler makes use of.
_INSTRUCTIONS = r"(sse|ssse|avx|amx|fma|bmi|f16c|gfni|movbe|popcnt|abm|asimd|sve|bf16|i8mm)\w*"


def export(
    net: nn.Module,
    path: files.Path,
    example: tuple[Any, Any],
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    objective: Objective | None = None,
    dynamic: Sequence[int] = (),
) -> None:
    """Writes a package that a `Network` trains in C++, C or Fortran. It needs no team.

    `example` is `(inputs, targets)`, each a tensor or a tuple. Its device is the package's. The
    first axis is the batch, which may have any size; `dynamic` lists other axes that may change.

    Give either `loss(outputs, targets)` or `objective(net, inputs, targets)`. Both return a mean
    over the batch. The package runs only with this release of PyTorch, on this kind of CPU and GPU.

    Local; waits for the compiler and the disk; fails here: invalid_argument, unsupported.
    """
    if torch.__version__ < "2.11":
        raise Error("lockstep: export needs PyTorch 2.11 or later", "unsupported")
    if (loss is None) == (objective is None):
        raise InvalidArgumentError("lockstep: export takes either loss or objective")
    if not isinstance(example, (tuple, list)) or len(example) != 2:
        raise InvalidArgumentError("lockstep: example must be a pair, (inputs, targets)")

    def of_loss(net: nn.Module, inputs: Any, targets: Any) -> Tensor:
        assert loss is not None
        return loss(net(inputs) if isinstance(inputs, Tensor) else net(*inputs), targets)

    programs = Programs(getattr(net, "_orig_mod", net), *example, objective or of_loss)
    device = _check(programs)
    from ._builder import Builder  # It takes seconds to import.

    # The folder is made first, so that a bad path is refused before a minute of compiling.
    with tempfile.TemporaryDirectory(dir=os.path.dirname(os.path.abspath(path))) as folder:
        draft = os.path.join(folder, "package.pt2")
        with torch.enable_grad():
            signatures = Builder(programs, dynamic).build(draft)
        _add_contents(draft, programs.tensors, {**_platform_of(device), "programs": signatures})
        os.replace(draft, path)


def _check(programs: Programs) -> torch.device:
    """Returns the example's device."""
    if not programs.inputs or programs.inputs[0].dim() == 0:
        raise InvalidArgumentError("lockstep: the example's first input needs a batch axis")
    device = programs.inputs[0].device
    if any(each.device != device for each in programs.inputs + programs.targets):
        raise InvalidArgumentError("lockstep: the example's tensors must all be on one device")
    for name, tensor in programs.tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise InvalidArgumentError(f"lockstep: {name!r} has no shape yet. Run the module once.")
        if tensor.device != device:
            raise InvalidArgumentError(
                f"lockstep: {name!r} is on {tensor.device}, and the example is on {device}"
            )
    return device


def _platform_of(device: torch.device) -> dict[str, Any]:
    flags = re.findall(
        r"(?m)^(?:flags|Features)\s*:(.*)", pathlib.Path("/proc/cpuinfo").read_text()
    )
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return {
        "torch": ".".join(torch.__version__.split(".")[:2]),
        "capability": 10 * major + minor,
        "machine": platform.machine(),
        "instructions": [each for each in flags[0].split() if re.fullmatch(_INSTRUCTIONS, each)],
    }


def _add_contents(path: str, tensors: dict[str, Tensor], manifest: dict[str, Any]) -> None:
    """Adds the manifest and the weights to the archive, and seals it."""
    described = []
    with zipfile.ZipFile(path, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        for index, (name, tensor) in enumerate(tensors.items()):
            values = plain(tensor.detach()).cpu().contiguous()
            contents = ctypes.string_at(values.data_ptr(), values.nbytes)
            archive.writestr(f"{root}/lockstep/tensors/{index}", contents)
            trains = isinstance(tensor, nn.Parameter) and values.is_floating_point()
            described.append(
                {
                    "name": name,
                    "type": type_of(values),
                    "shape": list(values.shape),
                    "parameter": trains,
                    "frozen": trains and not tensor.requires_grad,
                }
            )
        whole = {"format": _FORMAT, **manifest, "tensors": described}
        archive.writestr(f"{root}/lockstep/manifest.json", json.dumps(whole))
        archive.comment = _SEAL + b"0" * _HASH_DIGITS
    seal(path)


def seal(path: files.Path) -> None:
    """Writes the hash that ends a package."""
    with open(path, "r+b") as file:
        contents = file.read(os.path.getsize(path) - _HASH_DIGITS)
        file.write(b"%016x" % c.python_hash(contents, len(contents)))
