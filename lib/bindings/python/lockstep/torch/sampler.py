"""A sampler whose indices are tensors, and which can feed a DataLoader."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .. import sampler as core
from ..errors import Error
from ..replica import Grain


class _RestOfEpoch:
    """A DataLoader's batch sampler: the indices of each of this rank's grains."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[list[int]]:
        grains = itertools.chain.from_iterable(self._sampler.preview())
        return (grain.samples.tolist() for grain in grains)


class Loader:
    """Loads a sampler's grains. Each pass over it takes the rest of the current epoch.

    The workers read ahead, but the sampler advances only as the loop takes each batch. So a
    checkpoint holds the place of the training, whatever has been prefetched.
    """

    def __init__(self, sampler: Sampler, dataset: Dataset[Any], **options: Any) -> None:
        self._sampler = sampler
        # Without a generator of its own, each pass would draw from the one that dropout uses.
        self._generator = torch.Generator()
        options.setdefault("generator", self._generator)
        self._loader = DataLoader(dataset, batch_sampler=_RestOfEpoch(sampler), **options)

    def __len__(self) -> int:
        return self._sampler.batches_per_epoch

    def __iter__(self) -> Iterator[list[tuple[Grain, Any]]]:
        sampler = self._sampler
        epoch, drawn = sampler.epoch, sampler.batches
        # The workers' seeds come from this one, which differs from rank to rank and pass to pass.
        first = next(sampler.preview())
        self._generator.manual_seed(first[0].seed if first else drawn)
        loaded = iter(self._loader)
        while sampler.epoch == epoch:
            if sampler.batches != drawn:
                raise Error(
                    "lockstep: the sampler has moved during a pass over its loader, through next "
                    "or a restore. Start a new pass."
                )
            drawn += 1
            yield [(grain, next(loaded)) for grain in sampler.next()]


class Sampler(core.Sampler):
    """Like `lockstep.Sampler`. A grain's `samples` is a tensor of indices, in host memory."""

    def _indices(self, address: int, count: int) -> Tensor:
        memory = (ctypes.c_int64 * count).from_address(address)
        return torch.frombuffer(memory, dtype=torch.int64).clone()

    def loader(self, dataset: Dataset[Any], **options: Any) -> Loader:
        """Loads the grains through a DataLoader with these options, such as `num_workers`::

        for grains in loader:  # one step, with none, one or many grains on this rank
            for grain, (x, y) in grains:
                model.begin(grain)

        Local; no wait; no errors.
        """
        return Loader(self, dataset, **options)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "lockstep: a DataLoader would run ahead of the training, so that a checkpoint would "
            "skip samples. Use sampler.loader(dataset, num_workers=...) in its place."
        )
