"""Joins a wrapped module and its optimizers, and decides what each of their steps is to do."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._library import c, structs
from ..errors import Error
from ..optimizer import Optimizer
from ..replica import Grain
from ._gradients import Gradients
from ._joint_optimizer import Client, JointOptimizer
from ._module import Entry, ModuleTensors

_ONLY_ANOTHERS_GRAINS = (
    "came when the module's only gradients were from another module's grains, which do not count. "
    "Call begin on each DataParallel that is to train."
)
_FINISHED_TWICE = "came twice in one step, and has cleared the gradients. Call it once."


class EngineClient(Client):
    """An optimizer that finds the engine of its parameters, whichever of the two is made first."""

    _engine: Engine | None = None
    _stepped_on = 0  # The last reduction that it has stepped on.

    def _attach(self) -> None:
        """Collective. Joins the engine of its parameters, or waits for them to be wrapped."""
        for engine in _alive(_engines):
            if engine.has_any(self._parameters()):
                engine.add(self)
                return
        _unattached.append(weakref.ref(self))

    def _attached(self) -> Engine:
        if self._is_superseded:
            raise Error(
                "lockstep: a newer optimizer or DataParallel has taken this optimizer's "
                "parameters. Each parameter has one of Lockstep's optimizers at a time."
            )
        if self._engine is None:
            raise Error(
                "lockstep: this optimizer's parameters belong to no DataParallel. Wrap their "
                "module, and keep the wrapper."
            )
        return self._engine


#: Both in the order of their making, which is the same on every rank.
_engines: list[weakref.ref[Engine]] = []
_unattached: list[weakref.ref[EngineClient]] = []


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    found = [each for reference in references if (each := reference()) is not None]
    references[:] = map(weakref.ref, found)
    return found


def active_engines() -> list[Engine]:
    return [engine for engine in _alive(_engines) if not engine.is_retired]


class Engine:
    def __init__(self, tensors: ModuleTensors) -> None:
        self.tensors, self._team = tensors, tensors.replica.team
        self.gradients, self.joint = Gradients(tensors), JointOptimizer(tensors)
        self._reduction = self.gradients.reduction
        self.uses_grains = False
        self.is_retired = False
        self._given: list[tuple[int, ...]] = []  # The gradients of the last step, for `_records`.
        self._records: Any = None
        self._stepped_on = 0  # The last reduction that any optimizer has stepped on.
        # The team's count of batches, now and when the last step with grains ended.
        self._first_drawn = self._drawn = self._team.batches_drawn

        for older in _alive(_engines):
            if older.has_any(entry.tensor for entry in tensors.parameters):
                older.retire()
        _engines.append(weakref.ref(self))
        for client in _alive(_unattached):
            if client._engine is None and self.has_any(client._parameters()):
                self.add(client)

    def has_any(self, parameters: Iterable[Tensor]) -> bool:
        return not self.is_retired and any(
            id(each) in self.tensors.of_parameter for each in parameters
        )

    def retire(self) -> None:
        self.is_retired = True
        self.gradients.remove_hooks()
        for client in self.joint.clients:
            client._is_superseded = True

    def close(self) -> None:
        """Collective."""
        self.retire()
        self.joint.close_optimizer()
        self._reduction.views.clear()
        self.tensors.replica.close()

    def add(self, client: EngineClient) -> None:
        """Collective. Takes a new client, or one whose groups have changed."""
        self.joint.add(client)
        client._engine, client._stepped_on = self, self._stepped_on
        self.joint.rebuild()

    # Steps

    def begin(self, grain: Grain) -> None:
        self.uses_grains = True
        if self.joint.clients and not self.gradients.in_grain:
            self.joint.synchronise()  # A rebuild could not come in the middle of the step.
        self.gradients.begin(grain)

    def _awaits_reduction(self, stepped_on: int) -> bool:
        """Whether a step of grains is open. A rank with no grain must infer that."""
        gradients = self.gradients
        if gradients.in_grain or gradients.passes.reduced_last:
            return gradients.in_grain
        has_drawn = self._drawn != self._team.batches_drawn
        if has_drawn and self.uses_grains:
            return True
        if all(entry.tensor.grad is None for entry in self.tensors.parameters):
            return True
        return stepped_on == self._reduction.count and not self._reduction.were_assigned()

    @contextlib.contextmanager
    def _ending_grains(self, call: str, flaw: str | None = None) -> Iterator[None]:
        """Surrounds the reduction. `flaw` is what it would mean if no rank had a grain."""
        was_idle = not self.gradients.in_grain
        if self.gradients.dropped_any:
            flaw = _ONLY_ANOTHERS_GRAINS
        yield
        self._drawn = self._team.batches_drawn
        if was_idle and (flaw or not self.uses_grains):
            if any(self.tensors.replica.used(entry.place) for entry in self.tensors.parameters):
                self.uses_grains = True
            elif flaw:
                raise Error(f"lockstep: {call} {flaw}")

    def finish(self) -> None:
        """Collective."""
        gradients = self.gradients
        is_unused = self._stepped_on != self._reduction.count
        is_same_batch = self._first_drawn < self._drawn == self._team.batches_drawn
        if (
            is_unused
            and not gradients.in_grain
            and (gradients.passes.reduced_last or is_same_batch)
        ):
            return
        if self.joint.clients and not gradients.in_grain:
            self.joint.synchronise()
        with self._ending_grains("finish", _FINISHED_TWICE if is_unused else None):
            gradients.finish()

    def before_foreign_step(self, name: str, parameters: list[Tensor]) -> None:
        if self.gradients.in_grain:
            raise Error(
                f"lockstep: {name}.step came after begin, when the gradients were not reduced yet. "
                "Call model.finish() first, on every rank, or use one of Lockstep's optimizers."
            )
        if self.gradients.dropped_any:
            raise Error(f"lockstep: {name}.step {_ONLY_ANOTHERS_GRAINS}")
        self._stepped_on = self._reduction.count
        if self._team.size > 1 and (entry := self._reduction.find_unreduced(parameters)):
            warnings.warn(_describe_unreduced(name, entry), stacklevel=4)

    def step(self, client: EngineClient) -> None:
        """Collective."""
        name = type(client).__name__
        if self._team.size > 1 and (entry := self._reduction.find_unreduced(client._parameters())):
            raise Error(_describe_unreduced(name, entry))
        optimizer, entries = self.joint.prepare_step(client)
        if not self._awaits_reduction(client._stepped_on):
            self._step_on_gradients(optimizer, entries)
        elif self._is_all_that_trains(entries):
            with self._ending_grains(f"{name}.step"):
                self._step_on_grains(optimizer)
        else:
            with self._ending_grains(f"{name}.step"):
                self.gradients.finish()
            self._step_on_gradients(optimizer, entries)
        client._stepped_on = self._stepped_on = self._reduction.count
        self.tensors.publish(entries)
        # Autograd then refuses a graph from before the step.
        _increment_versions([each.tensor for each in entries if each.tensor.requires_grad])

    def _step_on_grains(self, optimizer: Optimizer) -> None:
        self.gradients.end_grains()
        self.tensors.collect_all()
        try:
            optimizer.step()
        finally:
            self._reduction.end_step()

    def _is_all_that_trains(self, entries: list[Entry]) -> bool:
        if len(entries) == len(self.tensors.parameters):
            return True
        others = set(self.tensors.parameters).difference(entries)
        return not any(entry.tensor.requires_grad for entry in others)

    def _step_on_gradients(self, optimizer: Optimizer, entries: list[Entry]) -> None:
        held: list[Tensor] = []
        given: list[tuple[int, ...]] = []
        self._reduction.thaw_for_update(entries)
        for entry in entries:
            gradient = entry.tensor.grad
            if gradient is None:
                continue
            if entry.is_table:
                rows = (gradient if gradient.is_sparse else gradient.to_sparse(1)).coalesce()
                wide = torch.promote_types(rows.dtype, torch.float32)
                indices, values = rows.indices()[0].contiguous(), rows.values().to(wide, copy=True)
                held += [indices, values]
                given.append((entry.place, values.data_ptr(), indices.data_ptr(), len(indices)))
            else:
                if not self._reduction.is_view(entry, gradient):
                    gradient = entry.as_memory(gradient)
                    held.append(gradient)
                given.append((entry.place, gradient.data_ptr()))
        self.tensors.collect_all()
        if given != self._given:  # Building the records takes longer than comparing them.
            self._given, self._records = given, (structs["python_gradient"] * len(given))(*given)
        optimizer._run_step(c.python_step_with, self._records, len(given))
        self.tensors.leave()  # What is held goes back to the current stream's pool.


_TAKES_LISTS = torch.__version__ >= "2.5"


def _increment_versions(tensors: list[Tensor]) -> None:
    for each in [tensors] if _TAKES_LISTS else tensors:
        torch.autograd.graph.increment_version(each)


def _describe_unreduced(name: str, entry: Entry) -> str:
    return (
        f"lockstep: {name}.step came while the gradient of {entry.name!r} was this rank's own, so "
        "the ranks would drift apart. Run the last forward pass through DataParallel, outside "
        "no_sync, and add up all its losses for one backward pass. Freeze nothing before that pass."
    )
