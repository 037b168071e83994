"""Joins a wrapped module and its optimizers.

A replica has one optimizer in the library. All of a module's Python optimizers are its groups, so
it is made again, with its state, whenever those change.
"""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch import Tensor

from .. import rules
from .._library import c, structs, to_c
from ..arrays import Array
from ..errors import Error, InvalidArgumentError
from ..optimizer import Optimizer
from ..replica import Grain
from ._gradients import Gradients
from ._module import Entry, ModuleTensors, tensor_of

Group = dict[str, Any]

_ONLY_ANOTHERS_GRAINS = (
    "came when the module's only gradients were from another module's grains, which do not count. "
    "Call begin on each DataParallel that is to train."
)
_FINISHED_TWICE = "came twice in one step, and has cleared the gradients. Call it once."


class Client(torch.optim.Optimizer):
    """An optimizer whose updates an engine makes."""

    _engine: Engine | None = None
    _is_superseded = False
    _reduction = 0  # The last one that it has stepped on.
    _shard: bool
    _ema: float
    clip: float

    def _rule_for(self, group: Group) -> rules.Rule:
        raise NotImplementedError

    def _check_entry(self, entry: Entry) -> None:
        """Raises if it cannot update that tensor."""

    def _take_reset(self) -> bool:
        """Whether the caller has thrown its state away since the last call."""
        return False

    def _before_rebuild(self, *, keeps_state: bool) -> None:
        """Collective. Lets it save what it keeps outside the library."""

    def _after_rebuild(self) -> None:
        """Collective."""

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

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
_unattached: list[weakref.ref[Client]] = []


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    found = [each for reference in references if (each := reference()) is not None]
    references[:] = map(weakref.ref, found)
    return found


def active_engines() -> list[Engine]:
    return [engine for engine in _alive(_engines) if not engine.is_retired]


def _structure_of(group: Group, rule: rules.Rule) -> object:
    """What cannot be set on the library's optimizer once it is made."""
    members = tuple(map(id, group["params"]))
    if isinstance(rule, rules.SGD):
        return (members, "sgd", rule.momentum != 0, rule.nesterov)
    if isinstance(rule, rules.Adam):
        return (members, type(rule), rule.eps, rule.amsgrad)
    return members


@dataclasses.dataclass
class _Member:
    """One of a client's groups."""

    client: Client
    entries: list[Entry]
    rule: rules.Rule | None  #: As the library has it; None if that is not known.
    structure: object


class Engine:
    def __init__(self, tensors: ModuleTensors, gradients: Gradients) -> None:
        self.tensors, self.gradients, self._team = tensors, gradients, tensors.replica.team
        self.optimizer: Optimizer | None = None
        #: Each is called before `optimizer` ends, by whoever must let go of it.
        self.on_rebuild: list[Callable[[], None]] = []
        self.uses_grains = False
        self.is_retired = False
        self._clients: list[Client] = []
        self._members: list[_Member] = []
        self._clip: float | None = None
        self._has_state = False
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
        for client in self._clients:
            client._is_superseded = True

    def close(self) -> None:
        """Collective."""
        self.retire()
        self._close_optimizer()
        self.gradients.views.clear()
        self.tensors.replica.close()

    # The library's optimizer

    def entry_of(self, parameter: Tensor) -> Entry | None:
        """None for a parameter that can never train, such as one of integers."""
        entry = self.tensors.of_parameter.get(id(parameter))
        if entry is None and (parameter.is_floating_point() or parameter.is_complex()):
            raise InvalidArgumentError(
                f"lockstep: an optimizer's parameter of shape {list(parameter.shape)} is not in "
                "the same DataParallel as its others. Wrap one module that holds them all, or give "
                "it an optimizer of its own."
            )
        return entry

    def add(self, client: Client) -> None:
        """Collective. Takes a new client, or one whose groups have changed."""
        entries = list(filter(None, map(self.entry_of, client._parameters())))
        for entry in entries:
            client._check_entry(entry)
        taken = set(entries)
        for other in self._clients:
            if other is not client and taken & set(map(self.entry_of, other._parameters())):
                other._is_superseded = True
        if client not in self._clients:
            self._clients.append(client)
        client._engine = self
        client._reduction = self._stepped_on
        self.rebuild()

    def _plan(self) -> list[_Member]:
        members = []
        for client in self._clients:
            for group in client.param_groups:
                entries = [entry for entry in map(self.entry_of, group["params"]) if entry]
                rule = client._rule_for(group)
                members.append(_Member(client, entries, rule, _structure_of(group, rule)))
        return members

    def rebuild(self, *, reset: Client | None = None) -> None:
        """Collective. Each tensor that keeps its client keeps its state, unless that is `reset`."""
        self._clients = [client for client in self._clients if not client._is_superseded]
        ema = max(client._ema for client in self._clients)
        if ema and len(self._clients) > 1:
            raise Error("lockstep: ema needs a module that has just one optimizer", "unsupported")
        members = self._plan()
        for client in self._clients:
            client._before_rebuild(keeps_state=client is not reset)
        kept = self._read_state([m for m in self._members if m.client in self._clients], reset)
        self._close_optimizer()

        groups = [
            rules.Group(member.rule, [entry.place for entry in member.entries])
            for member in members
            if member.rule is not None and member.entries
        ]
        if sum(len(group.tensors) for group in groups) < len(self.tensors.parameters):
            groups.append(rules.Group(rules.SGD(lr=0)))
        self.tensors.collect(self.tensors.entries)
        shard = any(client._shard for client in self._clients)
        self.optimizer = Optimizer(self.tensors.replica, groups, shard=shard, ema=ema)
        self._members, self._clip = members, None
        for (entry, slot), array in kept.items():
            if slot in self.optimizer.slots(entry.place):
                self.optimizer.write_slot(entry.place, slot, array)
        for client in self._clients:
            client._after_rebuild()

    def _read_state(
        self, members: list[_Member], reset: Client | None
    ) -> dict[tuple[Entry, str], Array]:
        if self.optimizer is None or not self._has_state:
            return {}
        self.tensors.collect_all()
        return {
            (entry, slot): self.optimizer.read_slot(entry.place, slot)
            for member in members
            if member.client is not reset
            for entry in member.entries
            for slot in self.optimizer.slots(entry.place)
        }

    def _close_optimizer(self) -> None:
        while self.on_rebuild:
            self.on_rebuild.pop()()
        if self.optimizer is not None:
            self.optimizer.close()
        self.optimizer = None

    def synchronise(self) -> Optimizer:
        """Gives the library each change to the clients' groups. Collective if it must rebuild."""
        for client in self._clients:
            if client._take_reset():
                self.rebuild(reset=client)
        groups = [(client, group) for client in self._clients for group in client.param_groups]
        wanted = [client._rule_for(group) for client, group in groups]
        structures = [_structure_of(group, rule) for (_, group), rule in zip(groups, wanted)]
        if self.optimizer is None or structures != [member.structure for member in self._members]:
            self.rebuild()
        assert self.optimizer is not None
        used = (pair for pair in zip(self._members, wanted) if pair[0].entries)
        for place, (member, rule) in enumerate(used):
            if rule != member.rule:
                _set_rule(self.optimizer, place, rule, member.rule)
                member.rule = rule
        return self.optimizer

    def state_was_written(self) -> None:
        """A restore also overwrites the library's copy of the settings."""
        self._has_state, self._clip = True, None
        for member in self._members:
            member.rule = None

    def whole_slot(self, entry: Entry, slot: str) -> Tensor | None:
        """A view of a slot, if this rank keeps all of it."""
        assert self.optimizer is not None
        address = c.python_slot(self.optimizer._handle, entry.place, to_c(slot))
        self.tensors.leave()
        form = self.optimizer._form_of(entry.place, slot)
        return tensor_of(self.optimizer._view(address, *form)) if address else None

    # Steps

    def begin(self, grain: Grain) -> None:
        self.uses_grains = True
        if self._clients and not self.gradients.in_grain:
            self.synchronise()  # A rebuild could not come in the middle of the step.
        self.gradients.begin(grain)

    def _awaits_reduction(self, stepped_on: int) -> bool:
        """Whether a step of grains is open. A rank with no grain must infer that."""
        gradients = self.gradients
        if gradients.in_grain or gradients.reduced_in_pass:
            return gradients.in_grain
        has_drawn = self._drawn != self._team.batches_drawn
        if has_drawn and self.uses_grains:
            return True
        if all(entry.tensor.grad is None for entry in self.tensors.parameters):
            return True
        return stepped_on == gradients.reductions and not gradients.were_assigned()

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
        is_unused = self._stepped_on != gradients.reductions
        is_same_batch = self._first_drawn < self._drawn == self._team.batches_drawn
        if is_unused and not gradients.in_grain and (gradients.reduced_in_pass or is_same_batch):
            return
        if self._clients and not gradients.in_grain:
            self.synchronise()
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
        self._stepped_on = self.gradients.reductions
        if self._team.size > 1 and (entry := self.gradients.find_unreduced(parameters)):
            warnings.warn(_describe_unreduced(name, entry), stacklevel=4)

    def step(self, client: Client) -> None:
        """Collective."""
        name = type(client).__name__
        if self._team.size > 1 and (entry := self.gradients.find_unreduced(client._parameters())):
            raise Error(_describe_unreduced(name, entry))
        optimizer = self.synchronise()
        if self._clip != client.clip:
            optimizer.set_clip(client.clip)
            self._clip = client.clip
        entries = [e for member in self._members if member.client is client for e in member.entries]
        self._has_state = True
        if not self._awaits_reduction(client._reduction):
            self._step_on_gradients(optimizer, entries)
        elif self._is_all_that_trains(entries):
            with self._ending_grains(f"{name}.step"):
                self._step_on_grains(optimizer)
        else:
            with self._ending_grains(f"{name}.step"):
                self.gradients.finish()
            self._step_on_gradients(optimizer, entries)
        client._reduction = self._stepped_on = self.gradients.reductions
        self.tensors.publish(entries)
        # Autograd then refuses a graph from before the step.
        _increment_versions([each.tensor for each in entries if each.tensor.requires_grad])

    def _step_on_grains(self, optimizer: Optimizer) -> None:
        self.gradients.end_grains()
        self.tensors.collect_all()
        try:
            optimizer.step()
        finally:
            self.gradients.end_step()

    def _is_all_that_trains(self, entries: list[Entry]) -> bool:
        if len(entries) == len(self.tensors.parameters):
            return True
        others = set(self.tensors.parameters).difference(entries)
        return not any(entry.tensor.requires_grad for entry in others)

    def _step_on_gradients(self, optimizer: Optimizer, entries: list[Entry]) -> None:
        held: list[Tensor] = []
        given: list[tuple[int, ...]] = []
        self.gradients.thaw_for_update(entries)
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
                if not self.gradients.is_view(entry, gradient):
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


def _set_rule(optimizer: Optimizer, place: int, rule: rules.Rule, old: rules.Rule | None) -> None:
    if isinstance(rule, rules.CustomRule):
        return
    optimizer.set_lr(rule.lr, place)
    if old is not None and dataclasses.replace(old, lr=rule.lr) == rule:
        return
    optimizer.set_weight_decay(rule.weight_decay, place)
    if isinstance(rule, rules.Adam):
        optimizer.set_betas(rule.beta1, rule.beta2, place)
    elif isinstance(rule, rules.SGD) and rule.momentum != 0:
        optimizer.set_momentum(rule.momentum, place)


def _describe_unreduced(name: str, entry: Entry) -> str:
    return (
        f"lockstep: {name}.step came while the gradient of {entry.name!r} was this rank's own, so "
        "the ranks would drift apart. Run the last forward pass through DataParallel, outside "
        "no_sync, and add up all its losses for one backward pass. Freeze nothing before that pass."
    )
