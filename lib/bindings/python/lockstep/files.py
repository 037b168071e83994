"""Checkpoints and safetensors as files: reading, loading and exporting them."""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
import math
import os
from typing import Any, Literal

from ._library import Choices, c, integers_at, records, struct, to_c
from ._lifetime import LocalHandle
from .arrays import DTYPE, Array, host_array
from .errors import InvalidArgumentError
from .replica import Replica

Path = Any  #: A `str` or an `os.PathLike`.
ExportType = Literal["unchanged", "f16", "bf16", "f32", "f64"]

_EXPORT_TYPE = Choices("type to export", "export_unchanged", "export_")


@dataclasses.dataclass(frozen=True)
class ArrayInfo:
    """An array in a checkpoint."""

    dtype: str
    shape: tuple[int, ...]


def arrays_from(first: int | None) -> dict[str, ArrayInfo]:
    return {
        os.fsdecode(each.path): ArrayInfo(
            DTYPE[each.type], tuple(integers_at(each.shape, each.dimensions))
        )
        for each in records("array_info", first)
    }


def encode_name(name: str) -> str:
    """A name as it appears in an array's path. Local; no wait; no errors."""
    return os.fsdecode(c.encode_name(to_c(name)))


def list_checkpoints(folder: Path) -> list[str]:
    """The paths of a folder's committed checkpoints, oldest first.

    Local; waits for the disk; fails here: io.
    """
    paths = ctypes.cast(c.list_checkpoints(to_c(folder)), ctypes.POINTER(ctypes.c_char_p))
    return list(
        map(os.fsdecode, itertools.takewhile(bool, map(paths.__getitem__, itertools.count())))
    )


def rewind_folder(folder: Path, step: int) -> None:
    """Verifies the checkpoint of `step`, and sets the later ones aside. It needs no team.

    Local; waits for the disk; fails here: invalid_argument, io, corrupt.
    """
    c.rewind_folder(to_c(folder), step)


class CheckpointFile(LocalHandle):
    """Reads a checkpoint, or a folder's newest, with no team, no MPI and no GPU."""

    _kind = "checkpoint_file"

    def __init__(self, path: Path) -> None:
        """Opens the file, and checks all but its data.

        Local; waits for the disk; fails here: io, corrupt, unsupported.
        """
        self._create(c.checkpoint_file_create, to_c(path))
        handle = self._handle
        self.path = os.fsdecode(c.checkpoint_file_path(handle))
        self.nbytes: int = c.checkpoint_file_bytes(handle)
        self.step: int = c.checkpoint_file_step(handle)
        score = c.checkpoint_file_score(handle)
        self.score: float | None = None if math.isnan(score) else score
        self.ranks: int = c.checkpoint_file_ranks(handle)  #: Of the team that saved it.
        self.format_version: int = c.checkpoint_file_format_version(handle)
        self.library_version = os.fsdecode(c.checkpoint_file_library_version(handle))
        self.created = os.fsdecode(c.checkpoint_file_created(handle))
        #: By their paths, such as "/parameters/fc1.weight".
        self.arrays = arrays_from(c.checkpoint_file_arrays(handle))

    def read(self, path: str) -> Array:
        """Reads a whole array into host memory, and checks its checksums.

        Local; waits for the disk; fails here: invalid_argument, io, corrupt.
        """
        if path not in self.arrays:
            raise InvalidArgumentError(f"lockstep: {self.path!r} has no array {path!r}")
        array = host_array(self.arrays[path].dtype, self.arrays[path].shape)
        c.checkpoint_file_read(self._handle, to_c(path), array.address, 0, array.size)
        return array

    def verify(self) -> None:
        """Checks every checksum, in bounded memory.

        Local; waits for the disk; fails here: io, corrupt.
        """
        c.checkpoint_file_verify(self._handle)

    def export(
        self,
        path: Path,
        *,
        dtype: ExportType = "unchanged",
        shard_bytes: int = 0,
        group: str | None = None,
        ema: bool = False,
    ) -> None:
        """Writes a model as safetensors: the one tracked under `group`, or its moving average.

        Local; waits for the disk; fails here: invalid_argument, mismatch, io, corrupt.
        """
        options = struct(
            "export_options",
            type=_EXPORT_TYPE(dtype),
            shard_bytes=shard_bytes,
            group=to_c(group),
            ema=ema,
        )
        c.checkpoint_file_export(self._handle, to_c(path), ctypes.byref(options))


def load_parameters(
    model: Replica,
    path: Path,
    *,
    strict: bool = True,
    group: str | None = None,
    strip_prefix: str | None = None,
    skip_mismatched: bool = False,
    allow_untied: bool = False,
) -> list[str]:
    """Loads tensors by name from a checkpoint, a plain HDF5 file or safetensors.

    Returns the names of those that it left out.

    Collective, between steps; waits for the ranks, the stream and the disk;
    fails on all: invalid_argument, invalid_state, mismatch, io, corrupt.
    """
    options = struct(
        "load_options",
        strict=strict,
        group=to_c(group),
        strip_prefix=to_c(strip_prefix),
        skip_mismatched=skip_mismatched,
        allow_untied=allow_untied,
    )
    missing = (ctypes.c_bool * len(model))()
    c.replica_load(model._handle, to_c(path), ctypes.byref(options), missing)
    return [tensor.name for tensor in itertools.compress(model.tensors, missing)]


def export_parameters(
    model: Replica, path: Path, *, dtype: ExportType = "unchanged", shard_bytes: int = 0
) -> None:
    """Writes a model as safetensors, in shards of `shard_bytes` if that is not 0.

    Collective, between steps; waits for the ranks, the stream and the disk;
    fails on all: invalid_argument, io; fails here: invalid_argument.
    """
    options = struct("export_options", type=_EXPORT_TYPE(dtype), shard_bytes=shard_bytes)
    c.replica_export(model._handle, to_c(path), ctypes.byref(options))
