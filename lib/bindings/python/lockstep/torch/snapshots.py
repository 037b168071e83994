"""Consistent copies of a wrapped module for other threads, such as actors beside a learner."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from .. import snapshots as core
from ._module import tensor_of
from .data_parallel import DataParallel


class Reader:
    """One thread's copy of the module, in evaluation mode. It changes only in `update`."""

    def __init__(self, snapshots: core.Snapshots, module: nn.Module, memory: Tensor) -> None:
        self.module = module
        self.version: int | None = None  #: That of the snapshot which it holds, if it is one.
        self._snapshots, self._memory = snapshots, memory
        # The default stream is the learner's, and may be waiting for other ranks.
        gpu = snapshots._model.team.gpu
        self._to_host = torch.cuda.Stream(gpu) if gpu >= 0 and memory.is_cpu else None

    def update(self) -> int | None:
        """Takes the newest snapshot, on a GPU by the current stream, and returns its version.

        Local; waits for the stream if it copies to the host;
        fails here: invalid_argument, invalid_state.
        """
        memory = self._memory
        stream = torch.cuda.current_stream(memory.device) if memory.is_cuda else self._to_host
        version = self._snapshots.read(memory, stream=stream)
        if self._to_host is not None:
            self._to_host.synchronize()
        self.version = self.version if version is None else version
        return self.version


class Snapshots:
    """Keeps `slots` copies of a module, so that learner and readers never wait for each other."""

    def __init__(self, model: DataParallel, slots: int = 3) -> None:
        """Keeps `slots` copies of the model on the team's device, from 2 to 1,024.

        Local; no wait; fails here: invalid_argument, out_of_memory.
        """
        self._model = model
        self._snapshots = core.Snapshots(model.replica, slots)

    def publish(self, version: int) -> bool:
        """For the learner's thread. It returns False while readers hold every spare slot.

        Local; no wait; fails here: invalid_argument, invalid_state.
        """
        tensors = self._model._live_engine().tensors
        with tensors.lent(tensors.entries):
            return self._snapshots.publish(version)

    def reader(self, device: torch.device | str | None = None) -> Reader:
        """For the learner's thread. A reader on that device, starting from the present values.

        Local; waits for the stream if it copies to the host;
        fails here: invalid_argument, invalid_state.
        """
        tensors = self._model._live_engine().tensors
        device = device or tensors.entries[0].memory.device
        memory = torch.empty(self._snapshots.nbytes, dtype=torch.uint8, device=device)
        # With these in its memo, deepcopy gives the copy views of `memory`.
        views: dict[int, object] = {}
        with tensors.lent(tensors.entries):
            for entry in tensors.entries:
                view = tensor_of(self._snapshots.view(memory, entry.place)).copy_(entry.memory)
                view = entry.like_tensor(view).view(entry.tensor.dtype)
                is_parameter = isinstance(entry.tensor, nn.Parameter)
                views[id(entry.tensor)] = nn.Parameter(view, False) if is_parameter else view
        module = copy.deepcopy(self._model.module, views).eval()
        for buffer in module.buffers():  # Those that are not saved are not in a snapshot.
            buffer.data = buffer.data.to(memory.device)
        return Reader(self._snapshots, module, memory)
