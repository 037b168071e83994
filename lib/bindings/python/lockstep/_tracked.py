"""Python objects in a checkpoint. The library knows only memory, so they take part in each call."""

from __future__ import annotations

import ctypes
import urllib.parse
from collections.abc import Mapping
from typing import Any, Callable

from . import _state
from ._library import c, integers, to_c
from .arrays import DTYPE, Array, host_array
from .files import ArrayInfo, encode_name

Contents = Mapping[str, ArrayInfo]


class Tracked:
    """Each method gets the C handle of the checkpoints. `release` ends each save and restore."""

    def before_save(self, handle: int | None) -> None:
        """Shows the library the present state."""

    def before_restore(self, handle: int | None, contents: Contents) -> None:
        """Makes room for the state in a checkpoint that has these arrays."""

    def after_restore(self, handle: int | None) -> None:
        """Gives the object the state that has been read."""

    def release(self, handle: int | None) -> None:
        """Takes back what was shown."""


class _State(Tracked):
    """A state that has accessors. An `optional` one stays as it is if the checkpoint lacks it."""

    def __init__(
        self,
        name: str,
        get: Callable[[], Any],
        put: Callable[[Any], object],
        *,
        optional: bool = False,
    ) -> None:
        self._name, self._get, self._put, self._optional = name, get, put, optional
        self._shown: list[str] = []

    def release(self, handle: int | None) -> None:
        while self._shown:
            c.checkpoints_untrack(handle, to_c(self._shown.pop()))


class SharedState(_State):
    """The same on every rank. It is saved as /text/NAME, and its arrays beside the other arrays."""

    _arrays: Mapping[str, Array] = {}

    def _show(self, handle: int | None, text: str, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        c.checkpoints_set_text(handle, to_c(self._name), text.encode())
        self._shown.append(self._name)
        for name, array in arrays.items():
            form = (DTYPE(array.dtype), len(array.shape), integers(array.shape))
            c.checkpoints_track_array(handle, to_c(name), array.address, *form, None)
            self._shown.append(name)

    def before_save(self, handle: int | None) -> None:
        encoder = _state.Encoder(self._name, self._get())
        self._show(handle, encoder.text, encoder.arrays)

    def before_restore(self, handle: int | None, contents: Contents) -> None:
        if self._optional and f"/text/{encode_name(self._name)}" not in contents:
            return
        prefix = f"/arrays/{encode_name(self._name + '/')}"
        arrays = {
            urllib.parse.unquote(path.removeprefix("/arrays/")): host_array(info.dtype, info.shape)
            for path, info in contents.items()
            if path.startswith(prefix)
        }
        self._show(handle, "", arrays)

    def after_restore(self, handle: int | None) -> None:
        if self._shown:
            self._put(_state.decode(c.checkpoints_text(handle, to_c(self._name)), self._arrays))

    def release(self, handle: int | None) -> None:
        super().release(handle)
        self._arrays = {}


class RankState(_State):
    """Each rank's own. A rank that the saved run did not have keeps what it has."""

    def _show(self, handle: int | None, data: bytes) -> None:
        c.checkpoints_set_rank_bytes(handle, to_c(self._name), data, len(data))
        self._shown.append(self._name)

    def before_save(self, handle: int | None) -> None:
        self._show(handle, _state.to_bytes(self._name, self._get()))

    def before_restore(self, handle: int | None, contents: Contents) -> None:
        name = encode_name(self._name)
        if not self._optional or any(name in path.split("/")[2:] for path in contents):
            self._show(handle, b"")

    def after_restore(self, handle: int | None) -> None:
        length = ctypes.c_int64()
        # JSON has no NUL, so the bytes are a whole C string.
        if self._shown and (
            data := c.checkpoints_rank_bytes(handle, to_c(self._name), ctypes.byref(length))
        ):
            self._put(_state.from_bytes(data))
