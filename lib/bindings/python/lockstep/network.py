"""A compiled PyTorch module as a replica, as a solver in another language sees it."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from ._library import c, integers_at, structs, to_c
from .arrays import DTYPE, ArrayList
from .files import Path
from .replica import KIND, Replica
from .tensors import Tensor


class Network(Replica):
    """Loads a package from `lockstep.torch.export`, or a TorchScript file. Collective.

    A TorchScript file needs a `loss`: "mse", "l1", or another TorchScript file. `options` are those
    of `Replica`. Each argument of a pass is an array, or a tuple or list of arrays. The passes are
    not collective, and wait for the stream only if an array is in host memory.
    """

    def __init__(self, path: Path, *, loss: Path | None = None, **options: Any) -> None:
        """Loads the module, with its weights.

        Collective, between steps; waits for the ranks, the stream and the disk;
        fails on all: invalid_argument, mismatch, io, corrupt, unsupported, out_of_memory;
        fails here: invalid_argument.
        """
        self._files = (to_c(path), to_c(loss))
        super().__init__((), **options)

    def _make(self, options: Any) -> None:
        path, loss = self._files
        arguments = (self.team._handle, path, ctypes.byref(options), loss)
        self._join(self.team._members, c.network_create, *arguments)
        addresses = [c.replica_tensor(self._handle, i) for i in range(c.replica_size(self._handle))]
        self.tensors = tuple(
            Tensor(
                KIND[record.kind],
                os.fsdecode(record.name),
                DTYPE[record.type],
                tuple(integers_at(record.shape, record.dimensions)),
                frozen=record.frozen,
            )
            for record in map(structs["tensor"].from_address, addresses)
        )

    def _run(self, function: Any, *lists: ArrayList) -> None:
        function(self._handle, *(part for each in lists for part in (each.records, len(each))))

    def _read(self, arrays: Any, what: str) -> ArrayList:
        return ArrayList(arrays, what, writes=False, stream=self.stream)

    def forward(self, inputs: Any, outputs: Any) -> None:
        """Writes the module's outputs, in evaluation mode and with the current weights.

        Local; waits for the stream if an array is in host memory;
        fails here: invalid_argument, invalid_state.
        """
        written = ArrayList(outputs, "an output", stream=self.stream)
        self._run(c.network_forward, self._read(inputs, "an input"), written)

    def backward(self, inputs: Any, targets: Any) -> None:
        """Adds the loss and its gradient, in training mode, to the current grain.

        Local; waits for the stream if an array is in host memory;
        fails here: invalid_argument, invalid_state.
        """
        lists = (self._read(inputs, "an input"), self._read(targets, "a target"))
        self._run(c.network_backward, *lists)

    def backward_from(self, inputs: Any, output_gradients: Any, input_gradients: Any = ()) -> None:
        """The adjoint of `forward`. It adds to the current grain, and writes `input_gradients`.

        Local; waits for the stream if an array is in host memory;
        fails here: invalid_argument, invalid_state.
        """
        lists = (self._read(inputs, "an input"), self._read(output_gradients, "an output gradient"))
        written = ArrayList(input_gradients, "an input gradient", stream=self.stream)
        self._run(c.network_backward_from, *lists, written)
