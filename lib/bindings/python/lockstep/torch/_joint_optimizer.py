"""A replica has one optimizer in the library, which serves all of a module's Python optimizers.

Their groups are its groups, so it is made again, with its state, whenever those change.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import Tensor

from .. import rules
from .._library import c, to_c
from ..arrays import Array
from ..errors import Error, InvalidArgumentError
from ..optimizer import Optimizer
from ._module import Entry, ModuleTensors, tensor_of

Group = dict[str, Any]


class Client(torch.optim.Optimizer):
    """An optimizer whose updates the library makes."""

    _is_superseded = False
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


class JointOptimizer:
    def __init__(self, tensors: ModuleTensors) -> None:
        self._tensors = tensors
        self.optimizer: Optimizer | None = None
        #: Each is called before `optimizer` ends, by whoever must let go of it.
        self.on_rebuild: list[Callable[[], None]] = []
        self.clients: list[Client] = []
        self._members: list[_Member] = []
        self._clip: float | None = None
        self._has_state = False

    def entry_of(self, parameter: Tensor) -> Entry | None:
        """None for a parameter that can never train, such as one of integers."""
        entry = self._tensors.of_parameter.get(id(parameter))
        if entry is None and (parameter.is_floating_point() or parameter.is_complex()):
            raise InvalidArgumentError(
                f"lockstep: an optimizer's parameter of shape {list(parameter.shape)} is not in "
                "the same DataParallel as its others. Wrap one module that holds them all, or give "
                "it an optimizer of its own."
            )
        return entry

    def add(self, client: Client) -> None:
        """Takes a new client, or one whose groups have changed. `rebuild` must follow."""
        entries = list(filter(None, map(self.entry_of, client._parameters())))
        for entry in entries:
            client._check_entry(entry)
        taken = set(entries)
        for other in self.clients:
            if other is not client and taken & set(map(self.entry_of, other._parameters())):
                other._is_superseded = True
        if client not in self.clients:
            self.clients.append(client)

    def _plan(self) -> list[_Member]:
        members = []
        for client in self.clients:
            for group in client.param_groups:
                entries = [entry for entry in map(self.entry_of, group["params"]) if entry]
                rule = client._rule_for(group)
                members.append(_Member(client, entries, rule, _structure_of(group, rule)))
        return members

    def rebuild(self, *, reset: Client | None = None) -> None:
        """Collective. Each tensor that keeps its client keeps its state, unless that is `reset`."""
        self.clients = [client for client in self.clients if not client._is_superseded]
        ema = max(client._ema for client in self.clients)
        if ema and len(self.clients) > 1:
            raise Error("lockstep: ema needs a module that has just one optimizer", "unsupported")
        members = self._plan()
        for client in self.clients:
            client._before_rebuild(keeps_state=client is not reset)
        kept = self._read_state([m for m in self._members if m.client in self.clients], reset)
        self.close_optimizer()

        groups = [
            rules.Group(member.rule, [entry.place for entry in member.entries])
            for member in members
            if member.rule is not None and member.entries
        ]
        if sum(len(group.tensors) for group in groups) < len(self._tensors.parameters):
            groups.append(rules.Group(rules.SGD(lr=0)))
        self._tensors.collect(self._tensors.entries)
        shard = any(client._shard for client in self.clients)
        self.optimizer = Optimizer(self._tensors.replica, groups, shard=shard, ema=ema)
        self._members, self._clip = members, None
        for (entry, slot), array in kept.items():
            if slot in self.optimizer.slots(entry.place):
                self.optimizer.write_slot(entry.place, slot, array)
        for client in self.clients:
            client._after_rebuild()

    def _read_state(
        self, members: list[_Member], reset: Client | None
    ) -> dict[tuple[Entry, str], Array]:
        if self.optimizer is None or not self._has_state:
            return {}
        self._tensors.collect_all()
        return {
            (entry, slot): self.optimizer.read_slot(entry.place, slot)
            for member in members
            if member.client is not reset
            for entry in member.entries
            for slot in self.optimizer.slots(entry.place)
        }

    def close_optimizer(self) -> None:
        while self.on_rebuild:
            self.on_rebuild.pop()()
        if self.optimizer is not None:
            self.optimizer.close()
        self.optimizer = None

    def synchronise(self) -> Optimizer:
        """Gives the library each change to the clients' groups. Collective if it must rebuild."""
        for client in self.clients:
            if client._take_reset():
                self.rebuild(reset=client)
        groups = [(client, group) for client in self.clients for group in client.param_groups]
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

    def prepare_step(self, client: Client) -> tuple[Optimizer, list[Entry]]:
        """Like `synchronise`, and also sets the client's clip and returns its tensors."""
        optimizer = self.synchronise()
        if self._clip != client.clip:
            optimizer.set_clip(client.clip)
            self._clip = client.clip
        self._has_state = True
        own = [member for member in self._members if member.client is client]
        return optimizer, [entry for member in own for entry in member.entries]

    def state_was_written(self) -> None:
        """A restore also overwrites the library's copy of the settings."""
        self._has_state, self._clip = True, None
        for member in self._members:
            member.rule = None

    def whole_slot(self, entry: Entry, slot: str) -> Tensor | None:
        """A view of a slot, if this rank keeps all of it."""
        assert self.optimizer is not None
        address = c.python_slot(self.optimizer._handle, entry.place, to_c(slot))
        self._tensors.leave()
        form = self.optimizer._form_of(entry.place, slot)
        return tensor_of(self.optimizer._view(address, *form)) if address else None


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
