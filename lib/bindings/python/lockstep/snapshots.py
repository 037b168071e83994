"""Consistent copies of a model for other threads."""

from __future__ import annotations

import ctypes
from typing import Any

from ._library import c, result
from ._lifetime import LocalHandle
from .arrays import Array, Stream, borrow, stream_address
from .errors import InvalidArgumentError
from .replica import Replica, TensorKey


class Snapshots(LocalHandle):
    """Keeps `slots` copies of a replica, so that neither a learner nor its readers ever wait."""

    _kind = "snapshots"

    def __init__(self, model: Replica, slots: int = 3) -> None:
        """Keeps `slots` copies of the model on the team's device, from 2 to 1,024.

        Local; no wait; fails here: invalid_argument, out_of_memory.
        """
        self._model = model
        self._create(c.snapshots_create, model._handle, slots)
        self._resource.needs.append(model._resource)
        self.nbytes: int = c.snapshots_bytes(self._handle)  #: The size of one snapshot.

    def offset(self, key: TensorKey) -> int:
        """Where a tensor starts within a snapshot, in bytes.

        Local; no wait; fails here: invalid_argument.
        """
        return int(c.snapshots_offset(self._handle, self._model.find(key)))

    def view(self, snapshot: Any, key: TensorKey) -> Array:
        """A tensor within an array that `read` fills.

        Local; no wait; fails here: invalid_argument.
        """
        whole, tensor = self._fitting(snapshot, None), self._model.tensors[self._model.find(key)]
        return Array(whole.address + self.offset(key), tensor.dtype, tensor.shape, whole.gpu, whole)

    def publish(self, version: int) -> bool:
        """For the thread that steps. It returns False while readers hold every spare slot.

        Local; no wait; fails here: invalid_argument, invalid_state.
        """
        return bool(result(ctypes.c_bool, c.snapshots_publish, self._handle, version))

    def read(self, to: Any, *, stream: Stream = None) -> int | None:
        """For any thread. Copies the newest snapshot, and returns its version if there is one.

        Local; waits for the stream at most, if `to` is host memory;
        fails here: invalid_argument, invalid_state.
        """
        address, on = self._fitting(to, stream).address, stream_address(stream)
        version: int = result(ctypes.c_int64, c.snapshots_read, self._handle, address, on)
        return None if version < 0 else version

    def _fitting(self, snapshot: Any, stream: Stream) -> Array:
        array = borrow(snapshot, "the array for a snapshot", stream=stream)
        if array.nbytes < self.nbytes:
            raise InvalidArgumentError(
                f"lockstep: a snapshot has {self.nbytes} bytes, and the array for it {array.nbytes}"
            )
        return array
