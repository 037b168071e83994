"""Hands gradients to the replica, and puts the reduced ones in `.grad`. Both loops use it."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable
from typing import Callable

import torch
from torch import Tensor

from .._library import c
from ..errors import Error
from ..replica import Grain
from ._module import Entry, ModuleTensors, tensor_of

PASS_FAILED = (
    "lockstep: the last backward pass failed after some of its gradients had left, so this rank "
    "cannot go on. Resume from a checkpoint."
)


class Reduction:
    def __init__(self, tensors: ModuleTensors) -> None:
        self._tensors = tensors
        self._replica = tensors.replica
        #: What the replica has been told of each parameter.
        self.frozen = [not entry.tensor.requires_grad for entry in tensors.parameters]
        #: The replica's own gradients, whose memory `.grad` has after a reduction.
        self.views = {
            entry: entry.like_tensor(tensor_of(self._replica.gradient(entry.place)))
            for entry in tensors.parameters
            if not entry.is_table
        }
        self._addresses = {entry: view.data_ptr() for entry, view in self.views.items()}
        # The same memory as the tensors that `.grad` gets, which the caller may point elsewhere.
        self._shown = {entry: view.detach() for entry, view in self.views.items()}
        self._is_on_cpu_ranks = tensors.device.type == "cpu" and self._replica.team.size > 1
        self._copies_at_once = False
        self._held: list[Tensor] = []  # What has been handed over, until the library is done.
        self.given: set[Entry] = set()  #: Those that had a gradient on this rank in this step.

        self.count = 0  #: How many reductions have left their result in `.grad`.
        self._is_finished = False  # Whether the replica still has the last of those.
        # Weakly, what the last reduction left in each `.grad`.
        self._exposed: dict[Entry, Callable[[], Tensor | None]] = {}
        self.unreduced: set[Entry] = set()  #: Those that a pass has reached outside a reduction.
        # Those whose unreduced gradient the last reduction left out, because they were frozen.
        self._passed_over: set[Entry] = set()

    # Between steps

    def start_step(self) -> None:
        """Gets the replica ready for a step's first grain."""
        self._drop_last_step(self._replica.clear)
        for index, entry in enumerate(self._tensors.parameters):
            if self.frozen[index] == entry.tensor.requires_grad:
                self.frozen[index] = not self.frozen[index]
                self._replica.freeze(entry.place, self.frozen[index])

    def start_step_unzeroed(self) -> None:
        """Like `start_step`, for a step that hands over or zeroes every gradient itself."""
        self.follow_module()
        self._drop_last_step(lambda: c.python_abandon_gradients(self._replica._handle))

    def _drop_last_step(self, drop: Callable[[], None]) -> None:
        """If the replica still has a finished step's gradient, has `drop` dispose of it."""
        if self._is_finished:
            self._move_out_of_views()
            self._tensors.enter()
            drop()
            self._is_finished = False

    def _move_out_of_views(self) -> None:
        """A `.grad` that passes are adding to must outlast the replica's next step."""
        for entry, view in self.views.items():
            if (gradient := entry.tensor.grad) is not None and self.is_view(entry, gradient):
                entry.tensor.grad = view.clone()

    def follow_module(self) -> None:
        """Tells the replica what has been frozen or thawed since the last step."""
        trains = [entry.tensor.requires_grad for entry in self._tensors.parameters]
        if any(map(operator.eq, self.frozen, trains)):
            self.start_step()

    def thaw_for_update(self, entries: list[Entry]) -> None:
        """PyTorch updates whatever has a `.grad`, even if it has been frozen since it got that."""
        if not any(self.frozen):
            return
        for entry in entries:
            if self.frozen[entry.number] and entry.tensor.grad is not None:
                self._drop_last_step(self._replica.clear)
                self.frozen[entry.number] = False
                self._replica.freeze(entry.place, False)

    def follow_replica(self) -> None:
        """A restore freezes and thaws tensors as the saved run did."""
        for index, entry in enumerate(self._tensors.parameters):
            if self.frozen[index] != self._replica.frozen(entry.place):
                self.frozen[index] = not self.frozen[index]
                entry.tensor.requires_grad_(not self.frozen[index])
            entry.tensor.grad = None

    # In a step

    def begin(self, grain: Grain | None, *, is_only_grain: bool) -> None:
        self._replica.begin(grain)
        # CPU ranks usually have to copy the gradients of a step's only grain into the replica. A
        # copy that is made at once finds each in cache, and frees it for the rest of the pass.
        self._copies_at_once = is_only_grain and self._is_on_cpu_ranks

    def hand_over(self, entry: Entry, gradient: Tensor) -> None:
        if entry.is_table:
            self._add_rows(entry, gradient)
        else:
            if self._copies_at_once and not gradient.is_sparse:
                gradient = self.views[entry].copy_(gradient.detach())
            if gradient.dtype is not entry.dtype or not gradient.is_contiguous():
                gradient = entry.as_memory(gradient)
            self._hold(gradient)
            c.replica_hand_over(self._replica._handle, entry.place, gradient.data_ptr())
        self.given.add(entry)

    def _add_rows(self, entry: Entry, gradient: Tensor) -> None:
        if not gradient.is_sparse or gradient.sparse_dim() != 1:
            raise Error(
                f"lockstep: the sparse embedding {entry.name!r} has got a dense gradient, so "
                "its weight is used elsewhere too. Make it with sparse=False."
            )
        rows, values = gradient._indices()[0].contiguous(), gradient._values().contiguous()
        self._hold(rows)
        self._hold(values)
        addresses = (rows.data_ptr(), values.data_ptr())
        c.replica_add_rows(self._replica._handle, entry.place, *addresses, len(rows), 0)

    def _hold(self, tensor: Tensor) -> None:
        """Keeps it for the library, and orders the replica's stream after its making."""
        self._held.append(tensor)
        if self._tensors.foreign_stream() is not None:
            self._tensors.enter()
            tensor.record_stream(self._tensors.stream)

    def let_go(self) -> None:
        """Says that the library is done with what was handed over."""
        self._held.clear()

    def finish(self) -> None:
        """Collective. Reduces, and adds the result to what is in `.grad`, which is usually None."""
        self._tensors.enter()
        try:
            self._replica.finish()
        finally:
            given = self.end_step()
        self._is_finished = True
        self.count += 1
        self._tensors.leave()
        for entry, frozen in zip(self._tensors.parameters, self.frozen):
            # Only a tensor that this rank has not used makes it wait for the stream.
            if not frozen and (entry in given or self._replica.used(entry.place)):
                earlier, reduced = entry.tensor.grad, self._reduced(entry)
                entry.tensor.grad = total = reduced if earlier is None else earlier + reduced
                self._exposed[entry] = weakref.ref(total)

    def end_step(self) -> set[Entry]:
        """Follows the library's end of the step. Returns those that had a gradient on this rank."""
        self.let_go()
        waiting = self._passed_over | self.unreduced
        self._passed_over = {entry for entry in waiting if self.frozen[entry.number]}
        self.unreduced.clear()
        given, self.given = self.given, set()
        return given

    def _reduced(self, entry: Entry) -> Tensor:
        parameter = entry.tensor
        if entry.is_table:
            rows, values = map(tensor_of, self._replica.rows(entry.place))
            parts = (rows[None].clone(), values.to(parameter.dtype, copy=True))
            with torch.sparse.check_sparse_tensor_invariants(False):
                return torch.sparse_coo_tensor(*parts, parameter.shape, is_coalesced=True)
        # PyTorch's fused optimizers need a gradient with its parameter's strides.
        if not parameter.is_contiguous():
            return torch.empty_like(parameter).copy_(self.views[entry])
        if self._shown[entry].data_ptr() != self._addresses[entry]:
            self._shown[entry] = self.views[entry].detach()
        return self._shown[entry]

    # What is in `.grad`

    def is_view(self, entry: Entry, gradient: Tensor) -> bool:
        """Whether a `.grad` is in the replica's memory. An assignment to its `data` ends that."""
        return not gradient.is_sparse and gradient.data_ptr() == self._addresses[entry]

    def were_assigned(self) -> bool:
        """Whether any `.grad` is a tensor of the caller's, and not from a reduction."""
        return any(
            entry.tensor.grad is not None
            and entry.tensor.grad is not self._exposed.get(entry, lambda: None)()
            for entry in self._tensors.parameters
        )

    def find_unreduced(self, stepped: Iterable[Tensor]) -> Entry | None:
        """A parameter whose `.grad` has this rank's own gradient in it.

        A frozen one counts only if it is `stepped`, since a later pass may thaw and reduce it.
        """
        if self._passed_over:
            ids = set(map(id, stepped))
            self.unreduced.update(each for each in self._passed_over if id(each.tensor) in ids)
            self._passed_over -= self.unreduced
        for entry in self.unreduced:
            gradient = entry.tensor.grad
            if (
                gradient is not None
                and (gradient._values() if gradient.is_sparse else gradient).any()
            ):
                return entry
        self.unreduced.clear()
        return None
