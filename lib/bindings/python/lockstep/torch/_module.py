"""A module's parameters and buffers as the tensors of a replica."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import tensors as core
from ..arrays import Array
from ..errors import Error, InvalidArgumentError
from ..replica import Replica
from .team import Team


def plain(tensor: Tensor) -> Tensor:
    """A view in a type of the library's. A complex number is two real ones."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def tensor_of(array: Array) -> Tensor:
    return torch.from_dlpack(array)


class Entry:
    """One of the module's tensors.

    The replica adopts its memory if that is contiguous. Otherwise, as with channels-last weights,
    or once the module has moved it, as an RNN does on a GPU, the replica has a contiguous twin.
    """

    def __init__(self, name: str, holder: dict[str, Any], key: str, place: int) -> None:
        self.name, self.place = name, place
        self._holder, self._key = holder, key
        self.tensor: Tensor = holder[key]
        # A weight that is mapped from a safetensors file may start at any byte.
        if self.tensor.data_ptr() % self.tensor.itemsize != 0:
            self.tensor.data = self.tensor.data.clone()
        self.memory = plain(self.tensor.detach()).contiguous()
        self._address, self.dtype = self.memory.data_ptr(), self.memory.dtype
        self.is_twin = not self.tensor.is_contiguous()
        self.trains = isinstance(self.tensor, nn.Parameter) and (
            self.tensor.is_floating_point() or self.tensor.is_complex()
        )
        self.has_master = self.trains and self.memory.itemsize == 2
        #: The name and the place of each further use of a buffer that modules share.
        self.aliases: list[tuple[str, dict[str, Any], str]] = []
        self.is_table = False
        self.number = -1  #: Its place among the parameters.

    def describe(self) -> core.Tensor:
        if not self.trains:
            return core.buffer(self.name, self.memory)
        kind = core.table if self.is_table else core.parameter
        return kind(self.name, self.memory, frozen=not self.tensor.requires_grad)

    def like_tensor(self, array: Tensor) -> Tensor:
        """An array of the replica's, as complex numbers if the tensor has those."""
        return torch.view_as_complex(array) if self.tensor.is_complex() else array

    def as_memory(self, gradient: Tensor) -> Tensor:
        """A gradient in the layout and the type of the replica's."""
        return plain(gradient.to_dense()).to(self.dtype).contiguous()

    def has_moved(self) -> bool:
        """Whether the module has left the memory that the replica adopted."""
        tensor = self._holder.get(self._key)
        return not self.is_twin and (
            tensor is not self.tensor or tensor.data_ptr() != self._address
        )

    def check_aliases(self) -> None:
        for name, holder, key in self.aliases:
            if holder.get(key) is not self._holder.get(self._key):
                raise Error(
                    f"lockstep: the buffers {self.name!r} and {name!r} were one tensor when "
                    "DataParallel was made, and are now two. Give each module its own clone."
                )

    def collect(self) -> None:
        """Brings the replica's memory up to date with a tensor that is no longer in it."""
        tensor = self._holder.get(self._key)
        if tensor is None or (self.trains and tensor is not self.tensor):
            raise self._changed("has been replaced or removed")
        values = plain(tensor.detach())
        form = (values.shape, values.dtype, values.device)
        if form != (self.memory.shape, self.memory.dtype, self.memory.device):
            raise self._changed(f"has become {tensor.dtype}{list(tensor.shape)} on {tensor.device}")
        self.tensor, self.is_twin = tensor, True
        self.memory.data.copy_(values)

    def publish(self) -> None:
        """The reverse. Like the library's own writes, it does not count for autograd's versions."""
        plain(self.tensor.data).copy_(self.memory)

    def _changed(self, how: str) -> Error:
        return Error(
            f"lockstep: {self.name!r} {how} since DataParallel was made. Convert, move and "
            "resize a module before you wrap it. If it sizes itself, run one forward pass first."
        )


def _check(name: str, tensor: Tensor, team: Team) -> None:
    if nn.parameter.is_lazy(tensor):
        flaw = "has no shape yet. Run one forward pass before you wrap the module."
    elif tensor.device != team.torch_device:
        flaw = (
            f"is on {tensor.device}, and the team is on {team.torch_device}. Wrap "
            "module.to(team.torch_device)."
        )
    elif tensor.layout != torch.strided:
        flaw = "is not a dense tensor."
    else:
        return
    raise InvalidArgumentError(f"lockstep: {name!r} {flaw}")


def _check_distinct(parameters: Iterable[Entry]) -> None:
    starts: dict[int, Entry] = {}
    for entry in parameters:
        other = starts.setdefault(entry.tensor.data_ptr(), entry)
        if other is not entry and entry.tensor.numel() > 0:
            raise InvalidArgumentError(
                f"lockstep: {other.name!r} and {entry.name!r} are two Parameters in one memory. "
                "Tie them by sharing one Parameter, and transpose it in forward if need be."
            )


class ModuleTensors:
    """Makes the replica, and keeps it and the module alike. A tied tensor has its first name."""

    def __init__(self, module: nn.Module, team: Team, **options: Any) -> None:
        self.entries: list[Entry] = []
        self._team, self.device = team, team.torch_device
        self._module = weakref.ref(module)
        self.known_keys: dict[int, set[str]] = {}  #: Of each submodule's tensors, by its `id`.
        by_tensor: dict[int, Entry] = {}
        unsaved: list[Tensor] = []
        for prefix, owner in module.named_modules():
            for holder in (owner._parameters, owner._buffers):
                for key, tensor in holder.items():
                    if tensor is None:
                        continue
                    name = f"{prefix}.{key}" if prefix else key
                    name = name.replace("_orig_mod.", "")  # torch.compile adds that.
                    _check(name, tensor, team)
                    self.known_keys.setdefault(id(owner), set()).add(key)
                    is_sparse = isinstance(owner, (nn.Embedding, nn.EmbeddingBag)) and owner.sparse
                    if key in owner._non_persistent_buffers_set:
                        unsaved.append(tensor)
                    elif id(tensor) in by_tensor:
                        by_tensor[id(tensor)].is_table &= is_sparse
                        if holder is owner._buffers:
                            by_tensor[id(tensor)].aliases.append((name, holder, key))
                    else:
                        entry = by_tensor[id(tensor)] = Entry(name, holder, key, len(self.entries))
                        entry.is_table = is_sparse
                        self.entries.append(entry)
        self.parameters = [entry for entry in self.entries if entry.trains]
        for number, entry in enumerate(self.parameters):
            entry.number = number
        _check_distinct(self.parameters)
        self.buffers = [entry for entry in self.entries if not entry.trains]
        self._shared_buffers = [entry for entry in self.entries if entry.aliases]
        self.of_parameter = {id(entry.tensor): entry for entry in self.parameters}
        self.has_masters = any(entry.has_master for entry in self.parameters)

        self.stream = torch.cuda.current_stream(team.gpu) if team.gpu >= 0 else None
        described = [entry.describe() for entry in self.entries]
        # Loss scaling is GradScaler's job, so the library's scale stays 1.
        fixed: dict[str, Any] = {"grain": "mean", "loss_scale": 1, "loss_scale_interval": 0}
        self.replica = Replica(described, team=team, stream=self.stream, **fixed, **options)
        self.replica.replicate()
        self.publish(self.entries)
        for tensor in unsaved:
            dense = tensor.detach().contiguous()
            team.broadcast(dense)
            tensor.data.copy_(dense)

    def name_among(self, ids: set[int]) -> str | None:
        """The name of one of the module's present parameters whose `id` is among those."""
        module = self._module()
        parameters = () if module is None else module.named_parameters()
        return next((name for name, each in parameters if id(each) in ids), None)

    def foreign_stream(self) -> torch.cuda.Stream | None:
        """The current stream, unless the replica works on that one."""
        if self.stream is None or self._raw_stream() == self.replica.stream:
            return None
        return torch.cuda.current_stream(self._team.gpu)

    @functools.cached_property
    def _raw_stream(self) -> Any:
        """Far quicker than `current_stream`, which matters in a hook that runs for each tensor."""
        return functools.partial(torch._C._cuda_getCurrentRawStream, self._team.gpu)

    def enter(self) -> None:
        """Orders the replica's next work after what is on the current stream."""
        if (current := self.foreign_stream()) is not None and self.stream is not None:
            self.stream.wait_stream(current)

    def leave(self) -> None:
        """Orders the current stream's next work after the replica's."""
        if (current := self.foreign_stream()) is not None:
            current.wait_stream(self.stream)

    def collect(self, entries: Iterable[Entry]) -> None:
        """Goes ahead of each call in which the library reads or writes these tensors."""
        for entry in self._shared_buffers:
            entry.check_aliases()
        for entry in entries:
            if entry.is_twin or entry.has_moved():
                entry.collect()
        self.enter()

    def collect_all(self) -> None:
        self.collect(self.entries)
        self._refresh_masters()

    def _refresh_masters(self) -> None:
        """A write through `.data` leaves no trace, so the masters always look for one."""
        if self.has_masters:
            self.replica.changed()

    @contextlib.contextmanager
    def lent(self, entries: Sequence[Entry]) -> Iterator[None]:
        """Like `collect`, for a call that may come while other values have been swapped in.

        A script that swaps `.data` for an average keeps its trained weights in the replica's
        memory, so that gets its contents back.
        """
        displaced = [(entry, entry.memory.clone()) for entry in entries if entry.has_moved()]
        try:
            self.collect(entries)
            yield
        finally:
            self.leave()
            for entry, contents in displaced:
                entry.memory.data.copy_(contents)
                entry.is_twin = False

    @contextlib.contextmanager
    def all_lent(self) -> Iterator[None]:
        """Likewise for `collect_all`."""
        with self.lent(self.entries):
            self._refresh_masters()
            yield

    def publish(self, entries: Iterable[Entry]) -> None:
        """Follows each call in which the library writes them."""
        self.leave()
        for entry in entries:
            if entry.is_twin:
                entry.publish()
