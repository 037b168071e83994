"""The ranks that train together, and collectives on the caller's arrays."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from . import _process
from ._library import Choices, c, integers, records, result, structs, to_c
from ._lifetime import Handle, Members
from .arrays import DTYPE, Array, Stream, borrow, stream_address
from .errors import Error, InvalidArgumentError

Op = Literal["sum", "min", "max"]
Device = Literal["auto", "cpu", "cuda"]
Transport = Literal["auto", "nccl", "mpi", "shm"]

_OP = Choices("operation", "op_sum", "op_")
_DEVICE = Choices("device", "device_auto", "device_")
_TRANSPORT = Choices("transport", "transport_auto", "transport_")


def _as_dict(record: Any) -> dict[str, Any]:
    values = {name: getattr(record, name) for name, _ in record._fields_ if name != "next"}
    return {name: os.fsdecode(v) if isinstance(v, bytes) else v for name, v in values.items()}


def versions() -> dict[str, str]:
    """Of Lockstep, MPI, CUDA, NCCL and HDF5, as loaded. That of a part that was not built is "".

    Local; no wait; no errors.
    """
    return _as_dict(structs["version_info"].from_address(c.versions()))


class Team(Handle):
    """The ranks of a communicator, each bound to its own GPU if there are any.

    Making one is collective, and starts MPI if need be. `comm` is a communicator of mpi4py's, or
    None for all ranks; `parent` is the one that it was split from. An option left at its default is
    read from its LOCKSTEP_* variable. A team that is never closed ends with the process.

    Collectives work in place, on any array that has DLPack or Python's buffer protocol. On the host
    they return when they are done. On a GPU they are ordered on `stream`, and may return sooner.
    """

    _kind = "team"
    batches_drawn = 0  #: By all of its samplers together, in this process.

    def __init__(
        self,
        comm: Any = None,
        *,
        device: Device = "auto",
        gpu: int | None = None,
        transport: Transport = "auto",
        timeout: float | datetime.timedelta = 0,
        trace: str | os.PathLike[str] | None = None,
        abort_when_stuck: bool = True,
        parent: Any = None,
    ) -> None:
        """Makes a team of the ranks of `comm`.

        Collective; waits for the ranks;
        fails on all: invalid_argument, device, transport, unsupported;
        fails here: invalid_argument.
        """
        if isinstance(timeout, datetime.timedelta):
            timeout = timeout.total_seconds()
        _process.start_mpi()
        handles = [_process.fortran_handle(each, versions()["mpi"]) for each in (comm, parent)]
        placement = (_DEVICE(device), -1 if gpu is None else gpu, _TRANSPORT(transport))
        self._start(
            c.python_team_create, *handles, *placement, abort_when_stuck, timeout, to_c(trace)
        )

    def _start(self, function: Any, *arguments: object) -> None:
        self._create(function, *arguments)
        self._members = Members(self._resource)
        _process.open_teams.append(self)
        handle = self._handle
        c.python_watch_signals(handle)
        # These are plain attributes, so that a DataLoader's worker can read them too.
        self.rank: int = c.team_rank(handle)
        self.size: int = c.team_size(handle)
        self.local_rank: int = c.team_local_rank(handle)
        self.local_size: int = c.team_local_size(handle)
        self.nodes: int = c.team_nodes(handle)
        self.host = os.fsdecode(c.team_host(handle))
        self.device = _DEVICE[c.team_device(handle)]  #: "cpu" or "cuda"
        self.gpu: int = c.team_gpu(handle)  #: The bound CUDA device, or -1.
        self.threads: int = c.team_threads(handle)  #: Of this rank's passes over its replicas.
        self.transport = _TRANSPORT[c.team_transport(handle)]

    def subteam(self, ranks: Sequence[int]) -> Team:
        """A team of them, in that order, on the same devices.

        Collective over `ranks` alone; waits for the ranks; fails on all: device, transport;
        fails here: invalid_argument.
        """
        if self.rank not in ranks or len(set(ranks) & set(range(self.size))) != len(ranks):
            raise InvalidArgumentError(
                f"lockstep: a subteam needs distinct ranks below {self.size}, with this rank "
                f"({self.rank}) among them, and got {list(ranks)}"
            )
        team = object.__new__(type(self))
        team._start(
            c.python_subteam_create, self._handle, integers(ranks, ctypes.c_int), len(ranks)
        )
        return team

    def close(self) -> None:
        """Commits the saves in flight, and ends the team and all that it has made.

        Collective; waits for the ranks and the disk; fails on all: mismatch, io.
        """
        if self._resource.closed:
            return
        try:
            self._end_with_process()
        finally:
            for resource in reversed(self._members.resources):
                resource.closed = True
            self._members.sweep()
            self._resource.destroy()

    def _end_with_process(self) -> None:
        """Ends all communication. It frees no replica, since other exit handlers may read one."""
        _process.open_teams.remove(self)
        for resource in self._members.resources[::-1]:
            if resource.kind in ("checkpoints", "stop"):
                self._members.end(resource)
        if c.python_team_usable(self._handle):
            c.python_team_close(self._handle)

    def _close_after(self, error: BaseException) -> None:
        if not self._resource.closed:
            self.fail(f"{type(error).__name__}: {error}")
        with contextlib.suppress(Error):  # The first failure is the one to report.
            self.close()

    def fail(self, reason: str) -> None:
        """Gives up on this rank alone. The others raise `PeerFailedError`, with `reason`.

        Local; no wait; no errors.
        """
        c.team_fail(self._handle, reason.encode(errors="replace"))

    def _stream(self, stream: Stream) -> int:
        return stream_address(stream)

    def broadcast(self, array: Any, root: int = 0, *, stream: Stream = None) -> None:
        """Copies the root's array to every rank.

        Collective; waits for the ranks, unless NCCL queues it; fails on all: invalid_argument;
        fails here: invalid_argument.
        """
        on = self._stream(stream)
        data = borrow(array, "the array to broadcast", writes=self.rank != root, stream=on)
        c.team_broadcast(self._handle, data.address, data.size, DTYPE(data.dtype), root, on)

    def allreduce(self, array: Any, op: Op = "sum", *, stream: Stream = None) -> None:
        """Reduces an array over the ranks, in place. Every rank gets the same bits.

        Collective; waits for the ranks, unless NCCL queues it;
        fails on all: invalid_argument, unsupported; fails here: invalid_argument.
        """
        on = self._stream(stream)
        data = borrow(array, "the array to reduce", stream=on)
        c.team_allreduce(self._handle, data.address, data.size, DTYPE(data.dtype), _OP(op), on)

    def allgather(self, mine: Any, everyones: Any, *, stream: Stream = None) -> None:
        """`everyones` gets each rank's array, back to back.

        Collective;
        waits for the ranks, unless NCCL queues it, and the stream if only one array is on a GPU;
        fails on all: invalid_argument; fails here: invalid_argument.
        """
        on = self._stream(stream)
        part = borrow(mine, "the array to gather", writes=False, stream=on)
        whole = borrow(everyones, "the array to gather into", stream=on)
        _require_size(whole, part.dtype, part.size * self.size, "the array to gather into")
        c.team_allgather(
            self._handle, part.address, whole.address, part.size, DTYPE(part.dtype), on
        )

    def allgatherv(self, array: Any, counts: Sequence[int], *, stream: Stream = None) -> None:
        """Rank `r` fills in its part of `array`, which has `counts[r]` elements.

        Collective; waits for the ranks, unless NCCL queues it; fails on all: invalid_argument;
        fails here: invalid_argument.
        """
        on = self._stream(stream)
        data = borrow(array, "the array to gather", stream=on)
        c.team_allgatherv(
            self._handle, data.address, self._cut(data, counts), DTYPE(data.dtype), on
        )

    def reduce_scatter(
        self, array: Any, counts: Sequence[int], op: Op = "sum", *, stream: Stream = None
    ) -> None:
        """With `array` cut likewise, each rank's own part is reduced over the ranks.

        Collective; waits for the ranks, unless NCCL queues it;
        fails on all: invalid_argument, unsupported; fails here: invalid_argument.
        """
        on = self._stream(stream)
        data = borrow(array, "the array to reduce", stream=on)
        parts = self._cut(data, counts)
        c.team_reduce_scatter(self._handle, data.address, parts, DTYPE(data.dtype), _OP(op), on)

    def alltoall(
        self,
        sent: Any,
        send_counts: Sequence[int],
        received: Any,
        receive_counts: Sequence[int],
        *,
        stream: Stream = None,
    ) -> None:
        """Sends `send_counts[r]` elements to rank `r`, and gets `receive_counts[r]`.

        Collective; waits for the ranks; fails on all: invalid_argument, mismatch;
        fails here: invalid_argument.
        """
        on = self._stream(stream)
        out = borrow(sent, "the array to send", writes=False, stream=on)
        into = borrow(received, "the array to receive into", stream=on)
        _require_size(into, out.dtype, sum(receive_counts), "the array to receive into")
        sends, receives = self._cut(out, send_counts), self._cut(into, receive_counts)
        c.team_alltoall(
            self._handle, out.address, sends, into.address, receives, DTYPE(out.dtype), on
        )

    def ordered_sum(self, terms: Any, first: int, total: Any, *, stream: Stream = None) -> None:
        """Adds up `terms[i]`, numbered from `first`, to the same bits on any ranks.

        Collective; waits for the ranks, and the stream unless NCCL queues it;
        fails on all: invalid_argument, mismatch; fails here: invalid_argument.
        """
        on = self._stream(stream)
        data = borrow(terms, "the array of terms", writes=False, stream=on)
        into = borrow(total, "the array for the sum", stream=on)
        count = data.shape[0] if data.shape else 1
        _require_size(data, into.dtype, count * into.size, "the array of terms")
        c.team_ordered_sum(
            self._handle, data.address, first, count, into.address, into.size, DTYPE(into.dtype), on
        )

    def _cut(self, array: Array, counts: Sequence[int]) -> Any:
        if len(counts) != self.size or sum(counts) != array.size:
            raise InvalidArgumentError(
                f"lockstep: {list(counts)} does not cut {array.size} elements into a part for each "
                f"of {self.size} ranks"
            )
        return integers(counts)

    def mean(self, value: float, weight: float = 1) -> float:
        """The weighted mean of the ranks' values. It is NaN if every weight is 0.

        Collective; waits for the ranks; fails on all: invalid_argument.
        """
        return float(result(ctypes.c_double, c.team_mean, self._handle, float(value), weight))

    def barrier(self) -> None:
        """Waits for every rank.

        Collective; waits for the ranks; fails on all: mismatch.
        """
        c.team_barrier(self._handle)

    def wait(self) -> None:
        """Waits until this rank's collectives are done and checked.

        Local; waits for the ranks to complete this rank's collectives;
        fails here: mismatch, timeout, peer_failed.
        """
        c.team_wait(self._handle)

    def copy(self, to: Any, source: Any, *, stream: Stream = None) -> None:
        """Copies between any two kinds of memory, in order on `stream`, and waits for the copy.

        Local; waits for the stream; fails here: invalid_argument.
        """
        on = self._stream(stream)
        into = borrow(to, "the array to copy to", stream=on)
        data = borrow(source, "the array to copy", writes=False, stream=on)
        _require_size(into, data.dtype, data.size, "the array to copy to")
        c.team_copy(self._handle, into.address, data.address, data.nbytes, on)

    @contextlib.contextmanager
    def patience(self, seconds: float) -> Iterator[None]:
        """Extends the deadline within the block, at whose end all ranks meet.

        Collective, between steps; waits for the ranks; fails on all: invalid_argument.
        """
        c.team_begin_patience(self._handle, seconds)
        yield
        c.team_end_patience(self._handle)

    def declare_gpu(self, gpu: int) -> None:
        """Allows this process a context on another GPU, for snapshots and for the audit.

        Local; no wait; fails here: invalid_argument.
        """
        c.team_declare_gpu(self._handle, gpu)

    def audit(self) -> str:
        """Names this process's contexts on GPUs that are neither bound nor declared, if any.

        Local; no wait; fails here: device.
        """
        return os.fsdecode(c.team_audit(self._handle))

    def gpus(self) -> list[dict[str, Any]]:
        """The GPUs that this process sees. Local; no wait; fails here: device."""
        return [_as_dict(gpu) for gpu in records("gpu_info", c.team_gpus(self._handle))]

    def memory(self) -> list[dict[str, Any]]:
        """The bytes that the library holds on this rank, by their purpose.

        Local; no wait; no errors.
        """
        return [_as_dict(use) for use in records("memory_use", c.team_memory(self._handle))]

    def counters(self) -> dict[str, Any]:
        """Steps, buckets, bytes and seconds so far. Local; no wait; no errors."""
        return _as_dict(structs["counters"].from_address(c.team_counters(self._handle)))

    def free_bytes(self) -> int:
        """Free memory on the bound device. Local; no wait; fails here: device."""
        return int(c.team_free_bytes(self._handle))

    def slowest_rank(self) -> int:
        """The rank that has spent the longest on its grains.

        Collective, between steps; waits for the ranks; fails on all: mismatch.
        """
        return int(result(ctypes.c_int, c.team_slowest_rank, self._handle))


def _require_size(array: Array, dtype: str, size: int, what: str) -> None:
    if (array.dtype, array.size) != (dtype, size):
        raise InvalidArgumentError(
            f"lockstep: {what} must have {size} elements of {dtype}, and has {array.size} of "
            f"{array.dtype}"
        )


def init(comm: Any = None, **options: Any) -> Team:
    """Makes a `Team`. Objects that are given no team take the oldest open one.

    Collective; waits for the ranks; fails on all: invalid_argument, device, transport, unsupported;
    fails here: invalid_argument.
    """
    return Team(comm, **options)


def team_or_default(team: Team | None) -> Team:
    if team is not None:
        return team
    if not _process.open_teams:
        raise Error("lockstep: there is no team yet. Call init() first, on every rank.")
    oldest: Team = _process.open_teams[0]
    return oldest
