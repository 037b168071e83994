"""Moves a module's weights from and to files."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .. import files
from ..errors import MismatchError
from ._module import plain, tensor_of
from ._programs import saved_tensors
from .data_parallel import DataParallel


def load_parameters(model: nn.Module, path: files.Path, **options: Any) -> list[str]:
    """Loads parameters and buffers by name. Returns the names of those that it left out.

    For a DataParallel it is collective, and is like `lockstep.load_parameters`. Any other module
    needs no team, and takes them from a checkpoint or a folder's newest, such as one in which a
    solver has trained it. Its options are `strict`; `group`, the prefix that it was tracked under;
    and `ema`, for the optimizer's moving average.

    Collective for a DataParallel; waits for the ranks, the stream and the disk;
    fails on all: invalid_argument, invalid_state, mismatch, io, corrupt.
    """
    if not isinstance(model, DataParallel):
        return _load_plain(model, path, **options)
    tensors = model._live_engine().tensors
    tensors.collect_all()
    missing = files.load_parameters(tensors.replica, path, **options)
    tensors.publish(tensors.entries)
    return missing


def _load_plain(
    net: nn.Module, path: files.Path, *, strict: bool = True, group: str = "", ema: bool = False
) -> list[str]:
    """Changes nothing unless everything has been read."""
    tensors = saved_tensors(getattr(net, "_orig_mod", net))
    found = {}
    with files.CheckpointFile(path) as file:
        for name, tensor in tensors.items():
            place = "/".join(files.encode_name(part) for part in (group, name) if part)
            parameter = f"/optimizer/{place}/ema" if ema else f"/parameters/{place}"
            array = next((p for p in (parameter, f"/buffers/{place}") if p in file.arrays), None)
            if array is None and not strict:
                continue
            shape = tuple(plain(tensor).shape)
            if array is None or file.arrays[array].shape != shape:
                raise MismatchError(
                    f"lockstep: {file.path!r} has no array {parameter} of the shape {list(shape)}. "
                    "If the network was tracked under a prefix, give that as `group`."
                )
            found[name] = tensor_of(file.read(array))
    with torch.no_grad():
        for name, values in found.items():
            plain(tensors[name]).copy_(values)
    return [name for name in tensors if name not in found]


def export_parameters(model: DataParallel, path: files.Path, **options: Any) -> None:
    """Like `lockstep.export_parameters`, for a wrapped module.

    Collective, between steps; waits for the ranks, the stream and the disk;
    fails on all: invalid_argument, io; fails here: invalid_argument.
    """
    with model._live_engine().tensors.all_lent():
        files.export_parameters(model.replica, path, **options)
