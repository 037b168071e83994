"""Any optimizer of PyTorch's, with its work and its state divided among the ranks."""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch

from .. import rules
from .._library import c
from ..errors import InvalidArgumentError
from ._broadcast import broadcast_state
from ._engine import Engine
from ._group_changes import GroupChanges, settings_of
from ._joint_optimizer import Group
from ._module import Entry, tensor_of
from .optimizers import Stepper


class Sharded(Stepper):
    """Runs `kind(params, **options)` on whole tensors, each on one rank. Making one is collective.

    It suits any optimizer that treats each tensor alone and needs no closure, such as Muon,
    Adafactor or RMSprop. `clip` bounds the norm of its gradients. 16-bit parameters get f32
    masters.
    """

    def __init__(
        self,
        kind: type[torch.optim.Optimizer],
        params: Any,
        *,
        clip: float | None = None,
        **options: Any,
    ) -> None:
        """Deals the parameters out to the ranks.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: mismatch, out_of_memory; fails here: invalid_argument, unsupported.
        """
        self._kind, self._options = kind, options
        # The defaults must be known before any state is allocated. Some kinds take only matrices.
        sample = kind([torch.zeros(1, 1, requires_grad=True)], **options)
        super().__init__(params, sample.defaults)
        self._first_keys = set(sample.param_groups[0])
        self._inner: dict[Entry, torch.optim.Optimizer] = {}  # One for each tensor of this rank's.
        self._owners: dict[Entry, int] = {}
        self._carried: dict[Entry, Any] = {}
        self._group_changes = GroupChanges()
        self._custom_rule = rules.CustomRule(self._update)
        self._set_up(clip, shard=True)

    def _rule_for(self, group: Group) -> rules.Rule:
        return self._custom_rule

    def _check_entry(self, entry: Entry) -> None:
        if entry.is_table:
            raise InvalidArgumentError(
                f"lockstep: Sharded takes only dense gradients, and {entry.name!r} is a sparse "
                "embedding. Give it to ls.Adam, ls.SGD or one of PyTorch's optimizers."
            )

    def _step(self) -> None:
        self._group_changes.forget()  # Those of a step that failed.
        super()._step()
        team, name = self._attached().tensors.replica.team, self._kind.__name__
        changed = self._group_changes.share(team, self.param_groups, name)
        if 0 < len(changed) < len(self.param_groups):
            # Such an optimizer may also count in a group that had no gradient.
            numbers = self._group_numbers()
            for number, entry in {numbers[id(each.tensor)]: each for each in self._inner}.items():
                if number not in changed:
                    self._step_inner(entry, number, None)
            self._group_changes.share(team, self.param_groups, name)

    def _owner(self, engine: Engine, entry: Entry) -> int:
        assert engine.joint.optimizer is not None
        return int(c.python_owner(engine.joint.optimizer._handle, entry.place))

    def _before_rebuild(self, *, keeps_state: bool) -> None:
        """The tensors are about to get other owners."""
        if self._owners and keeps_state:
            self._carried = self._gather(self._inner_state)

    def _after_rebuild(self) -> None:
        engine = self._attached()
        self._owners = {e: self._owner(engine, e) for _, e in self._numbered_entries(engine)}
        self._install(self._carried)
        self._carried = {}

    def _install(self, states: dict[Entry, Any]) -> None:
        engine = self._attached()
        self._inner = {}
        for entry, owner in self._owners.items():
            if owner != engine.tensors.replica.team.rank:
                continue
            master = engine.joint.whole_slot(entry, "master")
            stand_in = entry.like_tensor(entry.memory if master is None else master).data
            inner = self._inner[entry] = self._kind([stand_in.requires_grad_()], **self._options)
            if states.get(entry):
                inner.load_state_dict(
                    {**inner.state_dict(), "state": {0: copy.deepcopy(states[entry])}}
                )

    def _group_numbers(self) -> dict[int, int]:
        """The number of each parameter's group, by the parameter's `id`."""
        return {id(p): n for n, group in enumerate(self.param_groups) for p in group["params"]}

    def _update(self, tensors: list[rules.OwnedTensor]) -> None:
        engine, numbers = self._attached(), self._group_numbers()
        engine.tensors.leave()
        for tensor in tensors:
            entry = engine.tensors.entries[tensor.id]
            gradient = entry.like_tensor(tensor_of(tensor.gradient))
            self._step_inner(entry, numbers[id(entry.tensor)], gradient)
        engine.tensors.enter()

    def _step_inner(self, entry: Entry, number: int, gradient: torch.Tensor | None) -> None:
        (group,) = self._inner[entry].param_groups
        for key in group.keys() - self._first_keys:
            del group[key]
        group.update(settings_of(self.param_groups[number]))
        before = {**group, **self.param_groups[number]}
        group["params"][0].grad = gradient
        self._inner[entry].step()
        group["params"][0].grad = None
        self._group_changes.note(number, before, group)

    def _gather(self, own_state: Callable[[Entry], Any]) -> dict[Entry, Any]:
        """Collective. What each tensor's owner gives for it, in host memory."""
        team = self._attached().tensors.replica.team
        return {
            entry: broadcast_state(team, own_state(entry) if owner == team.rank else None, owner)
            for entry, owner in self._owners.items()
        }

    def _inner_state(self, entry: Entry) -> Any:
        return self._inner[entry].state_dict()["state"].get(0, {})

    def _state_with_master(self, entry: Entry) -> Any:
        """A master that equals the 16-bit values is left out, so a fresh state stays empty."""
        master = self._attached().joint.whole_slot(entry, "master")
        if master is None or master.equal(entry.memory.to(master.dtype)):
            return self._inner_state(entry)
        return {**self._inner_state(entry), "master": master}

    def state_dict(self) -> dict[str, Any]:
        """The whole state in host memory, which an optimizer of that kind can load.

        Collective; waits for the ranks and the stream; fails on all: mismatch.
        """
        result: dict[str, Any] = super().state_dict()
        if self._engine is not None:
            states = self._gather(self._state_with_master)
            numbered = self._numbered_entries(self._attached())
            result["state"] = {number: states[entry] for number, entry in numbered if states[entry]}
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, or that of an optimizer of that kind.

        Local; waits for the stream if it copies to a GPU;
        fails here: with PyTorch's own exceptions.
        """
        engine = self._attached()
        by_number = self._load_groups(state_dict)
        states = {entry: dict(by_number[n]) for n, entry in self._numbered_entries(engine)}
        for entry, state in states.items():
            master = engine.joint.whole_slot(entry, "master")
            saved = state.pop("master", None) if entry.has_master else None
            if master is not None and saved is not None:
                master.copy_(saved)  # The next step drops one that does not round to the values.
        engine.tensors.enter()
        self._install(states)
