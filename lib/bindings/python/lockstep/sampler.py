"""Which samples each rank gets."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

from ._library import c, integers_at, result, struct, structs
from ._lifetime import LocalHandle, Member
from .replica import Grain
from .team import Team, team_or_default


class _Preview(LocalHandle):
    _kind = "python_preview"

    def __init__(self, sampler: Sampler) -> None:
        self._create(c.python_preview_create, sampler._handle)


class Sampler(Member):
    """Splits a seeded shuffle among the ranks. Making one is collective.

    Each of the `samples` comes once an epoch, in global batches of `batch` that are the same on any
    number of ranks. A grain has `grain` samples; by default each rank gets one grain.
    """

    _kind = "sampler"

    def __init__(
        self,
        samples: int,
        batch: int,
        *,
        grain: int = 0,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        team: Team | None = None,
    ) -> None:
        """Makes a sampler. Every rank passes the same options.

        Collective, between steps; waits for the ranks; fails on all: invalid_argument, mismatch.
        """
        self.team = team_or_default(team)
        options = struct(
            "sampler_options",
            samples=samples,
            batch=batch,
            grain=grain,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
        )
        self._join(self.team._members, c.sampler_create, self.team._handle, ctypes.byref(options))

    def _indices(self, address: int, count: int) -> Any:
        return integers_at(address, count)

    def _draw(self, function: Any, handle: int | None) -> list[Grain] | None:
        first = ctypes.c_void_p()
        count = result(ctypes.c_int64, function, handle, ctypes.byref(first))
        if count <= 0:
            return None if count < 0 else []
        return [
            Grain(g.index, g.weight, g.last, g.seed, self._indices(g.samples, g.count))
            for g in (structs["grain"] * count).from_address(first.value)
        ]

    def next(self) -> list[Grain]:
        """This rank's grains of the next batch: none, one or many. All ranks call it each step.

        Local; no wait; no errors.
        """
        self.team.batches_drawn += 1
        return self._draw(c.sampler_next, self._handle) or []

    def preview(self) -> Iterator[list[Grain]]:
        """What `next` will return for the rest of this epoch. It leaves the sampler where it is.

        Local; no wait; no errors.
        """
        copy = _Preview(self)
        return iter(lambda: self._draw(c.python_preview_next, copy._handle), None)

    @property
    def epoch(self) -> int:
        """The epochs whose every batch has been drawn. Local; no wait; no errors."""
        return int(c.sampler_epoch(self._handle))

    @property
    def batches(self) -> int:
        """The batches that have been drawn since the start of the run.

        Local; no wait; no errors.
        """
        return int(c.sampler_batches(self._handle))

    @property
    def batches_per_epoch(self) -> int:
        """The same on any number of ranks. Local; no wait; no errors."""
        return int(c.sampler_batches_per_epoch(self._handle))
