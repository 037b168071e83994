"""`torch.distributed` on a team, so that a script's collectives need no second communicator."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Callable, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

from ..errors import Error, InvalidArgumentError
from ..team import Op, Team

BACKEND = "lockstep"
_NATIVE: dict[Any, Op] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "sum",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
}
_LOCAL = {
    dist.ReduceOp.PRODUCT: torch.mul,
    dist.ReduceOp.BAND: torch.bitwise_and,
    dist.ReduceOp.BOR: torch.bitwise_or,
    dist.ReduceOp.BXOR: torch.bitwise_xor,
}


def _done(result: object) -> dist.Work:
    """On the host the work is done. On a GPU it is ordered on the current stream."""
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _in_place(tensor: Tensor, collective: Callable[[Tensor], None]) -> None:
    if tensor.layout != torch.strided:
        raise InvalidArgumentError("lockstep: torch.distributed takes only dense tensors here")
    dense = tensor.detach().contiguous()
    collective(dense)
    if not tensor.is_contiguous():
        tensor.detach().copy_(dense)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
        tensor.detach().copy_(part.view(tensor.shape))


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    """To the team, a complex number is two elements."""
    return [tensor.numel() * (2 if tensor.is_complex() else 1) for tensor in tensors]


class ProcessGroup(dist.ProcessGroup):
    """The methods are those that `torch.distributed` calls."""

    def __init__(self, team: Team) -> None:
        super().__init__(team.rank, team.size)
        self._team = team

    def getBackendName(self) -> str:
        return BACKEND

    @property
    def group_name(self) -> str:
        return str(dist.distributed_c10d._world.pg_names[self])

    def _reduce(self, tensor: Tensor, op: Any) -> None:
        team = self._team
        if op.op in _LOCAL:
            everyones = tensor.new_empty((team.size, *tensor.shape))
            team.allgather(tensor, everyones)
            tensor.copy_(functools.reduce(_LOCAL[op.op], everyones))
        elif op.op in _NATIVE:
            is_or = tensor.dtype == torch.bool and op.op == dist.ReduceOp.SUM
            team.allreduce(tensor, "max" if is_or else _NATIVE[op.op])
            self._average(tensor, op)
        else:
            raise InvalidArgumentError(f"lockstep: torch.distributed cannot reduce by {op.op} here")

    def _average(self, total: Tensor, op: Any) -> None:
        if op.op == dist.ReduceOp.AVG:
            exact = total.is_floating_point() or total.is_complex()
            total.div_(self._team.size, rounding_mode=None if exact else "trunc")

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> dist.Work:
        op = (options or dist.AllreduceOptions()).reduceOp
        for tensor in tensors:
            _in_place(tensor, lambda dense: self._reduce(dense, op))
        return _done(tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], options: Any) -> dist.Work:
        is_root = self._team.rank == options.rootRank
        self.allreduce([tensor if is_root else tensor.clone() for tensor in tensors], options)
        return _done(tensors)

    def broadcast(self, tensors: list[Tensor], options: Any = None) -> dist.Work:
        root = options.rootRank if options else 0
        for tensor in tensors:
            _in_place(tensor, lambda dense: self._team.broadcast(dense, root))
        return _done(tensors)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any = None
    ) -> dist.Work:
        rank = self._team.rank
        for parts, mine in zip(outputs, inputs):
            flat = _flatten([*parts[:rank], mine, *parts[rank + 1 :]])
            self._team.allgatherv(flat, _counts(parts))
            _unflatten(flat, parts)
        return _done(outputs)

    def _allgather_base(self, output: Tensor, mine: Tensor, options: Any = None) -> dist.Work:
        _in_place(output, lambda dense: self._team.allgather(mine.contiguous(), dense))
        return _done(output)

    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any = None
    ) -> dist.Work:
        for output, mine in zip(outputs, inputs):
            self._allgather_base(output, mine)
        return _done(outputs)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any
    ) -> dist.Work:
        op, rank = options.reduceOp, self._team.rank
        for output, parts in zip(outputs, inputs):
            flat = _flatten(parts)
            mine = flat.split([part.numel() for part in parts])[rank]
            if op.op in _NATIVE and flat.dtype != torch.bool:
                self._team.reduce_scatter(flat, _counts(parts), _NATIVE[op.op])
                self._average(mine, op)
            else:
                self._reduce(flat, op)
            _unflatten(mine, [output])
        return _done(outputs)

    def _reduce_scatter_base(self, output: Tensor, whole: Tensor, options: Any) -> dist.Work:
        parts = whole.reshape(self._team.size, -1).unbind()
        return self.reduce_scatter([output], [list(parts)], options)

    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any
    ) -> dist.Work:
        for output, whole in zip(outputs, inputs):
            self._reduce_scatter_base(output, whole, options)
        return _done(outputs)

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any = None
    ) -> dist.Work:
        sent = _flatten(inputs)
        received = sent.new_empty(sum(output.numel() for output in outputs))
        self._team.alltoall(sent, _counts(inputs), received, _counts(outputs))
        _unflatten(received, outputs)
        return _done(outputs)

    def alltoall_base(
        self,
        output: Tensor,
        sent: Tensor,
        output_rows: list[int],
        sent_rows: list[int],
        options: Any = None,
    ) -> dist.Work:
        def cut(tensor: Tensor, rows: list[int]) -> list[Tensor]:
            return list(tensor.split(rows) if rows else tensor.tensor_split(self._team.size))

        return self.alltoall(cut(output, output_rows), cut(sent, sent_rows))

    def _only(self, rank: int, tensor: Tensor) -> list[Tensor]:
        """A part for each rank, of which all but that one's are empty."""
        parts = list(itertools.repeat(tensor.new_empty(0), self._team.size))
        parts[rank] = tensor
        return parts

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> dist.Work:
        parts = outputs[0] if outputs else self._only(0, inputs[0].new_empty(0))
        return self.alltoall(parts, self._only(options.rootRank, inputs[0]))

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> dist.Work:
        parts = inputs[0] if inputs else self._only(0, outputs[0].new_empty(0))
        return self.alltoall(self._only(options.rootRank, outputs[0]), parts)

    def barrier(self, *_options: Any, **_named: Any) -> dist.Work:
        self._team.barrier()
        return _done(None)

    def send(self, *_arguments: Any) -> NoReturn:
        raise Error(
            "lockstep: a team has only collectives. For send and recv, use mpi4py, or broadcast in "
            "a group of the two ranks from torch.distributed.new_group.",
            "unsupported",
        )

    recv = recv_anysource = send


class _PrivateStore(dist.Store):
    """Another backend would wait in it for ever, for keys that its peers have set in their own."""

    def set(self, key: str, value: Any) -> None:
        pass

    def get(self, *_arguments: Any) -> NoReturn:
        raise Error(
            "lockstep: a group with another backend needs a store that the ranks share, and there "
            "is none. Call new_group with no backend: its group takes tensors on any device.",
            "unsupported",
        )

    add = check = wait = get


_store = _PrivateStore()
#: The team of the default group, while there is one.
_world: list[Team] = []


def _make_group(options: Any, _backend_options: Any) -> ProcessGroup:
    """The default group lists no ranks."""
    (team,) = _world
    ranks = list(options.global_ranks_in_group or range(team.size))
    return ProcessGroup(team if ranks == list(range(team.size)) else team.subteam(ranks))


def start(team: Team) -> None:
    """Makes the team the default group. The ranks have met already, so they share no store."""
    if not _world:
        dist.Backend.register_backend(
            BACKEND, _make_group, extended_api=True, devices=["cpu", "cuda"]
        )
    _world[:] = [team]
    dist.init_process_group(BACKEND, store=_store, rank=team.rank, world_size=team.size)
