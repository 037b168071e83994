"""Compiles a module, with its loss and gradients, for a solver that has no Python."""

from __future__ import annotations

import collections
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
from ..arrays import borrow
from ..errors import Error, InvalidArgumentError
from ._module import plain
from ._programs import Objective, Programs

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
    # The folder is made first, so that a bad path is refused before a minute of compiling.
    with tempfile.TemporaryDirectory(dir=os.path.dirname(os.path.abspath(path))) as folder:
        draft = os.path.join(folder, "package.pt2")
        with torch.enable_grad():
            signatures = _compile(programs, device, dynamic, draft)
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


def _free_axes(tensor: Tensor, what: str, batch: int, dynamic: Sequence[int]) -> dict[int, str]:
    """An array with no batch axis, such as a grid that all samples share, has none."""
    axes = range(tensor.dim())
    if not axes or len(tensor) != batch:
        return {}
    others = [axes[axis] for axis in dynamic if -len(axes) <= axis < len(axes)]
    return {**{axis: f"{what}.shape[{axis}]" for axis in others}, 0: "batch"}


def _compile(
    programs: Programs, device: torch.device, dynamic: Sequence[int], archive: str
) -> dict[str, Any]:
    """Writes the archive, and returns each program's signature."""
    from . import _compiler  # It takes seconds to import.

    def arguments(kind: str, tensors: Sequence[Tensor]) -> list[_compiler.Argument]:
        batch = len(programs.inputs[0])
        return [
            _compiler.Argument(plain(each), _free_axes(each, f"{kind}{i + 1}", batch, dynamic))
            for i, each in enumerate(tensors)
        ]

    state = [_compiler.Argument(plain(each.detach())) for each in programs.tensors.values()]
    inputs, targets = arguments("input", programs.inputs), arguments("target", programs.targets)
    scale = _compiler.Argument(torch.ones((), dtype=torch.float32))
    compiled, signatures = {}, {}
    for name in ("backward", "forward", "adjoint"):
        tracer = _compiler.Tracer(device)
        weights = [tracer.stand_in(each) for each in state]
        arrays = [tracer.stand_in(each) for each in inputs]
        if name == "backward":
            arrays += [tracer.stand_in(each) for each in targets]
        elif name == "adjoint":
            arrays += tracer.results_of(programs.forward, weights + arrays)
        given = weights + arrays + ([] if name == "forward" else [tracer.stand_in(scale)])
        forms = [{"type": _type_of(each), "shape": tracer.shape_of(each)} for each in arrays]
        graph = tracer.trace(getattr(programs, name), given)
        _require_free(inputs, tracer.is_fixed)
        is_random = _compiler.draws_random_numbers(graph)
        compiled[name] = _compiler.compile_graph(graph, given)
        _require_free(inputs, tracer.is_fixed)
        signatures[name] = {
            "inputs": len(inputs),
            "arrays": forms,
            "conditions": tracer.conditions(),
            "gradients": programs.gradients,
            "random": is_random,
            "atomics": _compiler.has_atomics(compiled[name]),
        }
    _compiler.write_archive(archive, compiled)
    return signatures


def _require_free(inputs: Sequence[Any], is_fixed: Callable[[str], bool]) -> None:
    names = collections.defaultdict(list)
    for argument in inputs:
        for axis, name in argument.free.items():
            names[axis].append(name)
    for axis, of_axis in names.items():
        if all(map(is_fixed, of_axis)):
            raise InvalidArgumentError(
                f"lockstep: the module works for only one size of axis {axis}, which was to be "
                "free. Look for a reshape with that size in it, or for len(x) in place of "
                "x.shape[0]."
            )


def _type_of(tensor: Tensor) -> str:
    return borrow(torch.empty(1, dtype=tensor.dtype), f"a tensor of {tensor.dtype}").dtype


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
                    "type": _type_of(values),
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
