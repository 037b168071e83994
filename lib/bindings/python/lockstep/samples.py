"""Samples from a running solver: a reservoir of them, and their statistics."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from ._library import c, integers, integers_at, result, struct, structs, to_c
from ._lifetime import Member
from .arrays import DTYPE, Array, ArrayList, Stream, borrow, host_array, stream_address
from .errors import InvalidArgumentError
from .replica import Grain
from .team import Team, team_or_default


class Reservoir(Member):
    """Keeps a random selection of samples, and deals out batches. Making one is collective.

    `fields` gives the type and the shape of each part of a sample, as in `{"x": ("f32", [20])}`.
    `capacity` and `batch` count the samples of all ranks. With a `horizon`, it draws on about so
    many of the latest samples. Its batches do not depend on the decomposition.
    """

    _kind = "reservoir"

    def __init__(
        self,
        fields: Mapping[str, tuple[str, Sequence[int]]],
        capacity: int,
        batch: int,
        *,
        grain: int = 0,
        horizon: int = 0,
        seed: int = 0,
        stream: Stream = None,
        team: Team | None = None,
    ) -> None:
        """Makes an empty reservoir. Every rank passes the same fields and options.

        Collective, between steps; waits for the ranks;
        fails on all: invalid_argument, mismatch, out_of_memory; fails here: invalid_argument.
        """
        self.team = team_or_default(team)
        self.stream = stream_address(stream)
        self._fields = len(fields)
        shapes = [integers(shape) for _, shape in fields.values()]
        records = [
            (to_c(name), DTYPE(dtype), len(shape), ctypes.addressof(shape))
            for (name, (dtype, _)), shape in zip(fields.items(), shapes)
        ]
        listed = (structs["sample_field"] * len(records))(*records)
        sizes = {"capacity": capacity, "batch": batch, "grain": grain, "horizon": horizon}
        options = struct("reservoir_options", **sizes, seed=seed, stream=self.stream)
        members = self.team._members
        members.make_room_for(self._kind)
        arguments = (self.team._handle, listed, len(records), ctypes.byref(options))
        self._join(members, c.reservoir_create, *arguments)

    def add(self, *samples: Any, keys: Any = None) -> None:
        """Offers this rank's samples, as an array for each field.

        `keys` is an i64 array in host memory, with a distinct number for each sample that does not
        depend on the decomposition. Without it, samples are taken in the order of the ranks.

        Collective, between steps; waits for the ranks, and the stream if the samples are on a GPU;
        fails on all: invalid_argument; fails here: invalid_argument.
        """
        arrays = ArrayList(samples, "an array of samples", writes=False, stream=self.stream)
        numbers = None if keys is None else borrow(keys, "the array of keys", writes=False)
        if numbers and arrays and (numbers.dtype, numbers.shape) != ("i64", arrays[0].shape[:1]):
            raise InvalidArgumentError("lockstep: keys must have an i64 for each sample")
        c.reservoir_add(self._handle, arrays.records, len(arrays), numbers and numbers.address)

    def next(self) -> list[Grain]:
        """This rank's grains of the next batch: none, one or many.

        Collective, between steps; waits for the ranks; fails on all: mismatch.
        """
        first = ctypes.c_void_p()
        count = result(ctypes.c_int64, c.reservoir_next, self._handle, ctypes.byref(first))
        self.team.batches_drawn += 1
        return [
            Grain(g.index, g.weight, g.last, g.seed, integers_at(g.samples, g.count))
            for g in (structs["grain"] * count).from_address(first.value or 0)
        ]

    def samples(self, grain: Grain) -> list[Array]:
        """A copy of each field of a grain of the last batch, in host memory.

        Local; no wait; fails here: invalid_argument.
        """
        record = struct("grain", index=grain.index, seed=grain.seed)
        arrays = []
        for field in range(self._fields):
            address = c.reservoir_samples(self._handle, field, ctypes.byref(record))
            view = structs["array_view"].from_address(address)
            arrays.append(host_array(DTYPE[view.type], integers_at(view.shape, view.dimensions)))
            ctypes.memmove(arrays[-1].address, view.data, arrays[-1].nbytes)
        return arrays

    @property
    def size(self) -> int:
        """The samples that all ranks hold. Local; no wait; no errors."""
        return int(c.reservoir_size(self._handle))

    @property
    def seen(self) -> int:
        """The samples that all ranks have offered since the start of the run.

        Local; no wait; no errors.
        """
        return int(c.reservoir_seen(self._handle))

    @property
    def batches(self) -> int:
        """The batches that have been drawn since the start of the run.

        Local; no wait; no errors.
        """
        return int(c.reservoir_batches(self._handle))


class Statistics(Member):
    """The running mean and variance of each feature, over all ranks. Making one is collective.

    It takes f32 or f64 arrays of the shape [samples, features, ...]. Its bits do not depend on the
    decomposition. `stream` orders all of its work on device memory.
    """

    _kind = "statistics"

    def __init__(self, features: int, *, stream: Stream = None, team: Team | None = None) -> None:
        """Starts with no samples.

        Collective, between steps; waits for the ranks;
        fails on all: invalid_argument, mismatch, out_of_memory.
        """
        self.team = team_or_default(team)
        self.stream = stream_address(stream)
        self._join(
            self.team._members, c.statistics_create, self.team._handle, features, self.stream
        )

    def _call(self, function: Any, samples: Any, writes: bool) -> None:
        arrays = ArrayList([samples], "the array of samples", writes=writes, stream=self.stream)
        function(self._handle, arrays.records)

    def add(self, samples: Any) -> None:
        """Takes in this rank's samples, which must be finite.

        Collective, between steps; waits for the ranks, and the stream if the samples are on a GPU;
        fails on all: invalid_argument; fails here: invalid_argument.
        """
        self._call(c.statistics_add, samples, writes=False)

    def normalise(self, samples: Any) -> None:
        """Subtracts each mean in place, and divides by the standard deviation unless that is 0.

        Local; no wait; fails here: invalid_argument, invalid_state.
        """
        self._call(c.statistics_normalise, samples, writes=True)

    def denormalise(self, samples: Any) -> None:
        """The reverse. Local; no wait; fails here: invalid_argument, invalid_state."""
        self._call(c.statistics_denormalise, samples, writes=True)

    def _numbers(self, function: Any) -> list[float]:
        features = c.statistics_features(self._handle)
        return list((ctypes.c_double * features).from_address(function(self._handle)))

    @property
    def count(self) -> int:
        """The values of each feature that have been added since the start of the run.

        Local; no wait; no errors.
        """
        return int(c.statistics_count(self._handle))

    @property
    def mean(self) -> list[float]:
        """That of each feature. Local; no wait; no errors."""
        return self._numbers(c.statistics_mean)

    @property
    def variance(self) -> list[float]:
        """The mean of each feature's squared deviations. Local; no wait; no errors."""
        return self._numbers(c.statistics_variance)
