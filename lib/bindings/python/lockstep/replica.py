"""A rank's copy of a model, and the reduction of its gradients."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import Any, Callable, Literal, Union

from ._library import Choices, c, integers, raise_in_c, result, struct, structs, to_c
from ._lifetime import Member
from .arrays import DTYPE, Array, Stream, borrow, stream_address
from .errors import InvalidArgumentError
from .team import Team, team_or_default
from .tensors import Tensor, wide_dtype

#: A tensor's name, or its place in the list that the replica was made from.
TensorKey = Union[int, str]

KIND = Choices("kind of tensor", "kind_parameter", "kind_")
_REDUCTION = Choices("reduction", "sum")
_COMPRESSION = Choices("compression", "compress_none", "compress_")
_ACCUMULATION = Choices("accumulation", "accumulate_exact", "accumulate_")
_METHOD = Choices("way to reduce", "method_allreduce", "method_")
_EVENT = Choices("event", "event_access", "event_")
_Observer = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)


@dataclasses.dataclass(frozen=True)
class Grain:
    """A micro-batch. A sampler fills in every field; a caller without one sets the first three."""

    index: int = 0  #: Its place among the grains of the global batch.
    weight: float = 1  #: Usually its number of samples.
    last: bool = True  #: Whether it is this rank's last grain of the step.
    seed: int = 0  #: For dropout and noise. It depends on the step and `index` alone.
    samples: Any = ()  #: Indices into the data set.


@dataclasses.dataclass(frozen=True)
class StepResults:
    """The outcome of one step, for a log. `step` is 0 if no step has results yet."""

    step: int
    loss: float
    weight: float
    gradient_norm: float
    skipped_steps: int


def _record_of(tensor: Tensor, shape: Any) -> Any:
    return struct(
        "tensor",
        kind=KIND(tensor.kind),
        type=DTYPE(tensor.dtype),
        name=to_c(tensor.name),
        shape=ctypes.addressof(shape),
        dimensions=len(shape),
        gradient_type=DTYPE(tensor.gradient_dtype or tensor.dtype),
        values=tensor.values.address if tensor.values else None,
        gradient=tensor.gradient.address if tensor.gradient else None,
        max_rows=tensor.max_rows,
        frozen=tensor.frozen,
        uses=tensor.uses,
    )


class Replica(Member):
    """This rank's copy of a model. Making one is collective.

    Every rank lists the same tensors, in the order of the forward pass. A step is `begin`,
    additions to the gradients and `ready`, for each of this rank's grains; and then the optimizer's
    `step`, or `finish` and `clear`. The options are those of the manual's page on the API. All of
    the replica's work is ordered on `stream`. The results of a step wait for that stream.
    """

    _kind = "replica"

    def __init__(
        self,
        tensors: Sequence[Tensor],
        *,
        team: Team | None = None,
        stream: Stream = None,
        grain: Literal["sum", "mean"] = "sum",
        result: Literal["sum", "mean"] = "mean",
        compress: Literal["none", "bf16", "fp16"] = "none",
        error_feedback: bool = False,
        reproducible: bool = False,
        overlap: bool = True,
        bucket_bytes: int = 0,
        loss_scale: float = 0,
        loss_scale_interval: int = 2000,
        max_skipped: int = 100,
        check_every: int = 0,
        accumulation: Literal["exact", "in_place"] = "exact",
    ) -> None:
        """Allocates or adopts the tensors' memory.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: invalid_argument, mismatch, limit, unsupported, out_of_memory;
        fails here: invalid_argument.
        """
        self.team = team_or_default(team)
        self.tensors = tuple(tensors)
        self.stream = stream_address(stream)
        options = struct(
            "replica_options",
            stream=self.stream,
            grain=_REDUCTION(grain),
            result=_REDUCTION(result),
            compress=_COMPRESSION(compress),
            error_feedback=error_feedback,
            reproducible=reproducible,
            overlap=overlap,
            bucket_bytes=bucket_bytes,
            loss_scale=loss_scale,
            loss_scale_interval=loss_scale_interval,
            max_skipped=max_skipped,
            check_every=check_every,
            accumulation=_ACCUMULATION(accumulation),
        )
        self.team._members.make_room_for(self._kind)
        self._make(options)
        self._lent: list[Array] = []  # The caller's gradients, which the library may still read.
        self._resource.needs += [self.tensors, stream]
        self._ids = {tensor.name: place for place, tensor in enumerate(self.tensors)}

    def _make(self, options: Any) -> None:
        shapes = [integers(tensor.shape) for tensor in self.tensors]
        records = list(map(_record_of, self.tensors, shapes))
        listed = (structs["tensor"] * len(records))(*records)
        arguments = (self.team._handle, listed, len(records), ctypes.byref(options))
        self._join(self.team._members, c.replica_create, *arguments)

    def close(self) -> None:
        """Ends it. Its memory lasts for as long as any rank has a view of it.

        Collective; waits for the ranks; fails on all: mismatch.
        """
        if not self._resource.closed:
            self._resource.closed = True
            self._members.sweep()

    def __len__(self) -> int:
        return len(self.tensors)

    def find(self, key: TensorKey) -> int:
        """A tensor's place in `tensors`. Local; no wait; fails here: invalid_argument."""
        place = self._ids.get(key, -1) if isinstance(key, str) else key
        if not 0 <= place < len(self.tensors):
            raise InvalidArgumentError(f"lockstep: the replica has no tensor {key!r}")
        return place

    def _view(self, address: int | None, dtype: str, shape: Sequence[int]) -> Array:
        array = Array(address or 0, dtype, tuple(shape), self.team.gpu, self._resource)
        self._resource.views.add(array)
        return array

    def values(self, key: TensorKey) -> Array:
        """A tensor's memory on the team's device. No address ever changes.

        Local; no wait; fails here: invalid_argument.
        """
        place = self.find(key)
        tensor = self.tensors[place]
        return self._view(c.replica_values(self._handle, place), tensor.dtype, tensor.shape)

    def gradient(self, key: TensorKey) -> Array:
        """Add to it between `begin` and `ready`. After `finish` it is the reduced gradient.

        Local; no wait; fails here: invalid_argument.
        """
        place = self.find(key)
        tensor = self.tensors[place]
        address = c.replica_gradient(self._handle, place)
        return self._view(address, tensor.gradient_dtype or tensor.dtype, tensor.shape)

    def replicate(self, root: int = 0) -> None:
        """Copies the root's parameters, tables and buffers to every rank, in place.

        Collective, between steps; waits for the ranks, unless NCCL queues it;
        fails on all: invalid_argument.
        """
        c.replica_replicate(self._handle, root)

    def changed(self) -> None:
        """Says that every rank has written the same new values, so that f32 masters follow them.

        Local; no wait; no errors.
        """
        c.replica_changed(self._handle)

    def broadcast_buffers(self, root: int = 0) -> None:
        """Gives every rank the root's buffers.

        Collective, between steps; waits for the ranks, unless NCCL queues it;
        fails on all: invalid_argument.
        """
        c.replica_broadcast_buffers(self._handle, root)

    def average_buffers(self) -> None:
        """Averages floating-point buffers, and gives the others rank 0's values.

        Collective, between steps; waits for the ranks, unless NCCL queues it;
        fails on all: mismatch.
        """
        c.replica_average_buffers(self._handle)

    def check_identical(self) -> None:
        """Raises an error unless parameters and tables match bit for bit.

        Collective, between steps; waits for the ranks and the stream; fails on all: drift.
        """
        c.replica_check_identical(self._handle)

    def freeze(self, key: TensorKey, frozen: bool = True) -> None:
        """A frozen tensor is neither awaited nor updated. Call it on every rank, between steps.

        Local; no wait; fails here: invalid_argument, invalid_state.
        """
        c.replica_freeze(self._handle, self.find(key), frozen)

    def frozen(self, key: TensorKey) -> bool:
        """Whether a tensor is frozen now. Local; no wait; fails here: invalid_argument."""
        return bool(c.replica_frozen(self._handle, self.find(key)))

    def observe(self, observer: Callable[[str], None]) -> None:
        """Tells `observer` of each event. What it raises reaches every rank.

        "access" comes before the library uses the values, "finish" before it ends a step, and
        "update" once it has written the values.

        Local; no wait; fails here: invalid_argument.
        """

        def call(event: int, _context: int) -> int:
            try:
                observer(_EVENT[event])
            except BaseException as error:
                return raise_in_c(error)
            return 0

        callback = _Observer(call)
        self._resource.needs.append(callback)
        c.replica_observe(self._handle, callback, None)

    @property
    def reduce_method(self) -> str:
        """How steps are reduced: "allreduce", "partitioned" or "shared_memory".

        Local; no wait; no errors.
        """
        return _METHOD[c.replica_reduce_method(self._handle)]

    def begin(self, grain: Grain | None = None) -> None:
        """Opens a grain. By default it is this rank's only one, and has weight 1.

        Local; no wait;
        fails here: invalid_argument, invalid_state, unsupported, timeout, peer_failed.
        """
        grain = grain or Grain(index=self.team.rank)
        record = structs["grain"](grain.index, grain.weight, grain.last, grain.seed)
        c.replica_begin(self._handle, ctypes.byref(record))
        self._lent.clear()

    @property
    def in_grain(self) -> bool:
        """Whether this rank is between `begin` and the end of its step.

        Local; no wait; no errors.
        """
        return bool(c.replica_in_grain(self._handle))

    def set_weight(self, weight: float) -> None:
        """Changes the weight of the current grain, before its first `ready`.

        Local; no wait; fails here: invalid_argument, invalid_state, unsupported.
        """
        c.replica_set_weight(self._handle, weight)

    def add_loss(self, loss: float) -> None:
        """Adds to the current grain's loss, which is a sum or a mean as its gradient is.

        Local; no wait; fails here: invalid_state.
        """
        c.replica_add_loss(self._handle, float(loss))

    @property
    def loss_slot(self) -> Array:
        """The same for kernels: an f64 on the team's device, to add to.

        Local; no wait; no errors.
        """
        return self._view(c.replica_loss_slot(self._handle), "f64", ())

    @property
    def loss_scale(self) -> Array:
        """The factor to apply to every gradient, on the team's device. It is 1 without f16.

        Local; no wait; no errors.
        """
        return self._view(c.replica_loss_scale(self._handle), "f32", ())

    def _on(self, stream: Stream) -> int:
        return self.stream if stream is None else stream_address(stream)

    def ready(self, key: TensorKey, *, stream: Stream = None) -> None:
        """Says that the current grain adds no more to this gradient.

        Local; no wait; fails here: invalid_argument, invalid_state.
        """
        c.replica_ready_on(self._handle, self.find(key), self._on(stream))

    def hand_over(self, key: TensorKey, gradient: Any, *, stream: Stream = None) -> None:
        """Like `ready`, for a gradient in the caller's array, which the library may overwrite.

        It is the caller's again after the next `begin`, `clear`, `step` or `skip`.

        Local; no wait; fails here: invalid_argument, invalid_state.
        """
        place = self.find(key)
        array = self._gradient_for(place, gradient, self.tensors[place].shape, self._on(stream))
        self._lent.append(array)
        c.replica_hand_over_on(self._handle, place, array.address, self._on(stream))

    def add_rows(self, key: TensorKey, indices: Any, values: Any) -> None:
        """Adds a row of `values` to a table's gradient for each of the i64 `indices`.

        Local; no wait; fails here: invalid_argument, invalid_state.
        """
        place = self.find(key)
        rows = borrow(indices, "the array of indices", writes=False, stream=self.stream)
        if rows.dtype != "i64":
            raise InvalidArgumentError(f"lockstep: indices must be i64, not {rows.dtype}")
        shape = (*rows.shape, *self.tensors[place].shape[1:])
        array = self._gradient_for(place, values, shape, self.stream)
        self._lent += [rows, array]
        c.replica_add_rows(self._handle, place, rows.address, array.address, rows.size, 0)

    def _gradient_for(self, place: int, given: Any, shape: tuple[int, ...], stream: int) -> Array:
        tensor = self.tensors[place]
        what = f"the gradient of {tensor.name!r}"
        array = borrow(given, what, writes=tensor.kind != "table", stream=stream)
        dtype = tensor.gradient_dtype or tensor.dtype
        if (array.dtype, array.shape) != (dtype, shape):
            raise InvalidArgumentError(
                f"lockstep: {what} must be {dtype}{list(shape)}, and is "
                f"{array.dtype}{list(array.shape)}"
            )
        return array

    def finish(self) -> None:
        """Completes the reduction, and leaves the result in the gradients.

        Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
        fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
        """
        c.replica_finish(self._handle)

    def assess(self) -> None:
        """Gives the step's results, for a choice between `step` and `skip`.

        Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
        fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
        """
        c.replica_assess(self._handle)

    def clear(self) -> None:
        """Discards a finished gradient, so that the next step can begin.

        Local; no wait; fails here: invalid_state.
        """
        c.replica_clear(self._handle)
        self._lent.clear()

    def loss(self) -> float:
        """Of the last finished step. Like the results below, it is the same on every rank.

        Local; waits for the stream; fails here: timeout, peer_failed.
        """
        return float(result(ctypes.c_double, c.replica_loss, self._handle))

    def weight(self) -> float:
        """The total weight of the global batch.

        Local; waits for the stream; fails here: timeout, peer_failed.
        """
        return float(result(ctypes.c_double, c.replica_weight, self._handle))

    def gradient_norm(self, key: TensorKey | None = None) -> float:
        """The L2 norm before clipping: of the whole gradient, or of one tensor's.

        Local; waits for the stream; fails here: invalid_argument, invalid_state.
        """
        if key is None:
            return float(result(ctypes.c_double, c.replica_gradient_norm, self._handle))
        return float(
            result(ctypes.c_double, c.replica_gradient_norm_of, self._handle, self.find(key))
        )

    def idle(self) -> bool:
        """Whether no rank had a grain. Ranks that run out of data step until it is true.

        Local; waits for the stream; fails here: timeout, peer_failed.
        """
        return bool(result(ctypes.c_bool, c.replica_idle, self._handle))

    def used(self, key: TensorKey) -> bool:
        """Whether any rank had a gradient for a tensor.

        Local; waits for the stream; fails here: invalid_argument.
        """
        return bool(result(ctypes.c_bool, c.replica_used, self._handle, self.find(key)))

    def nonfinite_tensor(self) -> str | None:
        """The first tensor with a NaN or an infinity in its gradient, which skips the step.

        Local; waits for the stream; fails here: timeout, peer_failed.
        """
        place = result(ctypes.c_int, c.replica_nonfinite_tensor, self._handle)
        return None if place < 0 else self.tensors[place].name

    def skipped_steps(self) -> int:
        """How many steps have been skipped, for any reason.

        Local; waits for the stream; fails here: timeout, peer_failed.
        """
        return int(result(ctypes.c_int64, c.replica_skipped_steps, self._handle))

    def rows(self, key: TensorKey) -> tuple[Array, Array]:
        """A table's reduced gradient, as ascending indices and their rows. Valid until `clear`.

        Local; waits for the stream; fails here: invalid_argument, invalid_state.
        """
        place = self.find(key)
        indices, values = ctypes.c_void_p(), ctypes.c_void_p()
        outputs = (ctypes.byref(indices), ctypes.byref(values))
        count = result(ctypes.c_int64, c.replica_rows, self._handle, place, *outputs)
        tensor = self.tensors[place]
        return (
            self._view(indices.value, "i64", (count,)),
            self._view(values.value, wide_dtype(tensor.dtype), (count, *tensor.shape[1:])),
        )

    def latest(self) -> StepResults:
        """The results of the newest step that the device has got through.

        Local; no wait; fails here: timeout, peer_failed.
        """
        record = structs["step_results"].from_address(c.replica_latest(self._handle))
        return StepResults(*(getattr(record, name) for name, _ in record._fields_))
