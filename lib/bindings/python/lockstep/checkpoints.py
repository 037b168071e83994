"""A folder of checkpoints."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from typing import Any, Callable

from . import _state
from ._library import c, integers, result, struct, to_c
from ._lifetime import Member
from ._tracked import Contents, RankState, SharedState, Tracked
from .arrays import DTYPE, Stream, borrow
from .errors import InvalidArgumentError, MismatchError
from .files import ArrayInfo, CheckpointFile, Path, arrays_from
from .lbfgs import Lbfgs
from .optimizer import Optimizer
from .replica import Replica
from .sampler import Sampler
from .samples import Reservoir, Statistics
from .team import Team, team_or_default

#: Under these names, an object of the library's is saved with no prefix.
_USUAL_NAMES = ("model", "optimizer", "lbfgs", "sampler", "reservoir", "statistics")
_OnCommit = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)


class Rows:
    """How many rows of a tracked array are in use. A save reads `count`, and a restore sets it."""

    def __init__(self, count: int) -> None:
        """`Checkpoints.track_rows` makes these. Local; no wait; no errors."""
        self._count = ctypes.c_int64(count)

    @property
    def count(self) -> int:
        """On this rank. Local; no wait; no errors."""
        return self._count.value

    @count.setter
    def count(self, count: int) -> None:
        self._count.value = count


class Checkpoints(Member):
    """Saves what it tracks to HDF5 files in a folder, and restores it on any number of ranks.

    Making one is collective, and every rank tracks the same things. The newest `keep` checkpoints
    stay, and one for each multiple of `keep_every` steps. `interval` is for `due`. `fresh` sets
    aside what the folder holds. Closing it, or the end of the process, commits the save in flight.
    """

    _kind = "checkpoints"

    def __init__(
        self,
        folder: Path,
        *,
        keep: int = 3,
        keep_every: int = 0,
        interval: float = 0,
        fresh: bool = False,
        read_only: bool = False,
        staging_bytes: int = 0,
        gpu_staging_bytes: int = -1,
        team: Team | None = None,
    ) -> None:
        """Creates the folder if need be.

        Collective, between steps; waits for the ranks and the disk;
        fails on all: invalid_argument, mismatch, io.
        """
        self.team = team_or_default(team)
        self.folder = os.path.abspath(folder)
        options = struct(
            "checkpoint_options",
            keep=keep,
            keep_every=keep_every,
            interval=interval,
            fresh=fresh,
            read_only=read_only,
            staging_bytes=staging_bytes,
            gpu_staging_bytes=gpu_staging_bytes,
        )
        self.team._members.make_room_for(self._kind)
        arguments = (self.team._handle, to_c(folder), ctypes.byref(options))
        self._join(self.team._members, c.checkpoints_create, *arguments)
        self._items: dict[str, object] = {}
        self._tracked: list[Tracked] = []

    def track(self, **items: Any) -> None:
        """Tracks each item under its keyword.

        An item is an object of the library's; an array, or anything with a `state_dict`, that is
        the same on every rank; a dict of plain values, likewise; or a random generator, which each
        rank has for itself. Nothing is pickled. The library's objects are saved with their keyword
        as a prefix, unless that is `model`, `optimizer`, `lbfgs`, `sampler`, `reservoir` or
        `statistics`.

        Local; no wait; fails here: invalid_argument, limit.
        """
        for name, item in items.items():
            self._require_new(name)
            self._track(name, item)
            self._items[name] = item

    def track_per_rank(self, **items: Any) -> None:
        """The same for arrays, dicts and objects with a `state_dict` that differ from rank to rank.

        Each rank gets back what the rank of its number saved, and a new rank keeps what it has.

        Local; no wait; fails here: invalid_argument, limit.
        """
        for name, item in items.items():
            self._require_new(name)
            if accessors := _state.random_accessors(item) or _accessors_of(item):
                self._tracked.append(RankState(name, *accessors))
            else:
                self._track_array(c.checkpoints_track_rank_array, name, item, None)
            self._items[name] = item

    def _require_new(self, name: str) -> None:
        if name in self._items:
            raise InvalidArgumentError(f"lockstep: something is tracked as {name!r} already")

    def _track(self, name: str, item: Any) -> None:
        if isinstance(item, (Replica, Optimizer, Lbfgs, Sampler, Reservoir, Statistics)):
            self._track_member(name, item)
        elif accessors := _state.random_accessors(item):
            self._tracked.append(RankState(name, *accessors))
        elif accessors := _accessors_of(item):
            self._tracked.append(SharedState(name, *accessors))
        else:
            self._track_array(c.checkpoints_track_array, name, item, None)

    def _track_member(self, name: str, item: Member) -> None:
        prefix = None if name in _USUAL_NAMES else to_c(name)
        getattr(c, f"checkpoints_track_{item._kind}")(self._handle, prefix, item._handle)
        self._resource.needs.append(item._resource)

    def _track_array(self, function: Any, name: str, item: Any, stream: Stream, *more: Any) -> None:
        on = self.team._stream(stream)
        array = borrow(item, f"what is to be tracked as {name!r}", stream=on)
        form = (DTYPE(array.dtype), len(array.shape), integers(array.shape))
        function(self._handle, to_c(name), array.address, *form, *more, on)
        self._resource.needs += [array, more]

    def track_distributed(
        self,
        name: str,
        block: Any,
        *,
        shape: Sequence[int],
        first: Sequence[int],
        halo: Sequence[int] | None = None,
        count: Sequence[int] | None = None,
        stream: Stream = None,
    ) -> None:
        """Tracks this rank's block of a global array of that `shape`.

        `first` is the global index of its first interior element. It has `halo` elements on both
        sides of each axis, and `count` in its interior if it is allocated larger.

        Collective, between steps; waits for the ranks;
        fails on all: invalid_argument, mismatch, limit; fails here: invalid_argument.
        """
        given = {"global": shape, "first": first, "halo": halo, "count": count}
        axes = {key: integers(each) for key, each in given.items() if each is not None}
        dimensions = len(borrow(block, f"the block of {name!r}").shape)
        if any(len(each) != dimensions for each in axes.values()):
            raise InvalidArgumentError(
                f"lockstep: the block of {name!r} has {dimensions} axes, so shape, first, halo and "
                "count need as many numbers"
            )
        subdomain = struct("subdomain", **{key: ctypes.addressof(axes[key]) for key in axes})
        self._track_array(
            c.checkpoints_track_distributed, name, block, stream, ctypes.byref(subdomain)
        )
        self._items[name] = block

    def track_rows(self, name: str, array: Any, count: int = 0, *, stream: Stream = None) -> Rows:
        """Tracks the first `count` rows of an array. Other ranks get them dealt out evenly.

        Local; no wait; fails here: invalid_argument, limit.
        """
        rows = Rows(count)
        self._track_array(c.checkpoints_track_rows, name, array, stream, ctypes.byref(rows._count))
        self._items[name] = array
        return rows

    def untrack(self, name: str) -> None:
        """Forgets an array, so that it can be tracked again after it has moved or been cut anew.

        Local; no wait; fails here: invalid_argument.
        """
        c.checkpoints_untrack(self._handle, to_c(name))
        del self._items[name]

    def peek(self) -> dict[str, ArrayInfo]:
        """The arrays of the checkpoint that `restore` would try first, by path.

        Collective, between steps; waits for the ranks and the disk; fails on all: io, corrupt.
        """
        return arrays_from(result(ctypes.c_void_p, c.checkpoints_peek, self._handle))

    def peek_rows(self, name: str) -> int:
        """How many rows tracked as `name` this rank would get from that checkpoint.

        Collective, between steps; waits for the ranks and the disk;
        fails on all: invalid_argument, io, corrupt.
        """
        return int(result(ctypes.c_int64, c.checkpoints_peek_rows, self._handle, to_c(name)))

    @contextlib.contextmanager
    def _showing(self) -> Iterator[int | None]:
        handle = self._handle
        try:
            yield handle
        finally:
            for tracked in self._tracked:
                tracked.release(handle)

    def _restore(self, contents: Contents, read: Callable[[], bool]) -> bool:
        with self._showing() as handle:
            for tracked in self._tracked:
                tracked.before_restore(handle, contents)
            if not read():
                return False
            for tracked in self._tracked:
                tracked.after_restore(handle)
        return True

    def restore(self) -> bool:
        """Restores the newest good checkpoint. It is False only if there is none.

        Collective, between steps; waits for the ranks, the stream and the disk;
        fails on all: invalid_state, mismatch, io, corrupt, unsupported.
        """
        contents = self.peek() if self._tracked else {}
        try:
            return self._restore(
                contents, lambda: bool(result(ctypes.c_bool, c.checkpoints_restore, self._handle))
            )
        except MismatchError:
            # The states were sized for the newest file, which may since have been found damaged.
            if not self._tracked or self.peek() == contents:
                raise
        return self.restore()

    def rewind(self, step: int) -> None:
        """Restores `step`, and sets the later checkpoints aside.

        Collective, between steps; waits for the ranks, the stream and the disk;
        fails on all: invalid_argument, invalid_state, mismatch, io, corrupt.
        """
        self.wait()
        path = os.path.join(self.folder, f"step-{step:09}.h5")
        # If there is no such file, the library says so on every rank.
        contents = CheckpointFile(path).arrays if self._tracked and os.path.exists(path) else {}
        self._restore(contents, lambda: c.checkpoints_rewind(self._handle, step) is None)

    def save(self, step: int, *, score: float | None = None) -> None:
        """Takes a snapshot, and writes it in the background.

        The checkpoint with the lowest `score` so far, of which rank 0's counts, also stays in
        "best".

        Collective, between steps;
        waits for the ranks, the stream, and the disk if staging is full or a save is in flight;
        fails on all: invalid_argument, invalid_state, mismatch, io, out_of_memory.
        """
        with self._showing() as handle:
            for tracked in self._tracked:
                tracked.before_save(handle)
            if score is None:
                c.checkpoints_save(handle, step)
            else:
                c.checkpoints_save_scored(handle, step, float(score))

    def due(self) -> bool:
        """Whether `interval` seconds have passed since the last save or restore.

        Collective, between steps; waits for the ranks; fails on all: invalid_state.
        """
        return bool(result(ctypes.c_bool, c.checkpoints_due, self._handle))

    def on_commit(self, callback: Callable[[int], object]) -> None:
        """Has `callback(step)` called once for each committed save. It makes no collective call.

        Local; no wait; no errors.
        """
        function = _OnCommit(lambda step, _context: callback(step))
        self._resource.needs.append(function)
        c.checkpoints_on_commit(self._handle, function, None)

    def wait(self) -> None:
        """Returns once the save in flight is committed.

        Collective, between steps; waits for the ranks and the disk; fails on all: io.
        """
        c.checkpoints_wait(self._handle)

    def poll(self) -> bool:
        """Advances the save in flight, and never waits. It is True once the save is over.

        Local; no wait; fails here: timeout, peer_failed.
        """
        return bool(result(ctypes.c_bool, c.checkpoints_poll, self._handle))

    @property
    def step(self) -> int | None:
        """The step that was last restored or saved. Local; no wait; no errors."""
        step: int = c.checkpoints_step(self._handle)
        return None if step < 0 else step

    @property
    def restored_ranks(self) -> int:
        """The size of the team that saved the checkpoint last restored, or 0.

        Local; no wait; no errors.
        """
        return int(c.checkpoints_restored_ranks(self._handle))


def _accessors_of(item: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if not isinstance(item, dict):
        return _state.accessors(item)

    def replace(state: dict[Any, Any]) -> None:
        item.clear()
        item.update(state)

    return item.copy, replace
