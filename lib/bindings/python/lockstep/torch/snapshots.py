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

    def update(self) -> int | None:
        """Takes the newest snapshot, on this thread's current stream, and returns its version."""
        device = self._memory.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        version = self._snapshots.read(self._memory, stream=stream)
        if stream is None and self._snapshots._model.team.gpu >= 0:
            torch.cuda.default_stream(self._snapshots._model.team.gpu).synchronize()
        self.version = self.version if version is None else version
        return self.version


class Snapshots:
    """Keeps `slots` copies of a module, so that learner and readers never wait for each other."""

    def __init__(self, model: DataParallel, slots: int = 3) -> None:
        self._model = model
        self._snapshots = core.Snapshots(model.replica, slots)

    def publish(self, version: int) -> bool:
        """For the learner's thread. It returns False while readers hold every spare slot."""
        tensors = self._model._live_engine().tensors
        tensors.collect(tensors.entries)
        published = self._snapshots.publish(version)
        tensors.leave()
        return published

    def reader(self, device: torch.device | str | None = None) -> Reader:
        """For the learner's thread. A reader on that device, starting from the present values."""
        tensors = self._model._live_engine().tensors
        tensors.collect(tensors.entries)
        device = device or tensors.entries[0].memory.device
        memory = torch.empty(self._snapshots.nbytes, dtype=torch.uint8, device=device)
        # With these in its memo, deepcopy gives the copy views of `memory`.
        views: dict[int, object] = {}
        for entry in tensors.entries:
            view = tensor_of(self._snapshots.view(memory, entry.place)).copy_(entry.memory)
            view = entry.like_tensor(view).view(entry.tensor.dtype)
            is_parameter = isinstance(entry.tensor, nn.Parameter)
            views[id(entry.tensor)] = nn.Parameter(view, False) if is_parameter else view
        module = copy.deepcopy(self._model.module, views).eval()
        for buffer in module.buffers():  # Those that are not saved are not in a snapshot.
            buffer.data = buffer.data.to(memory.device)
        return Reader(self._snapshots, module, memory)
