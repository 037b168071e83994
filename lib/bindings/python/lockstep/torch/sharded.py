"""Any optimizer of PyTorch's, with its work and its state divided among the ranks."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .. import _state, rules
from .._library import c
from ..arrays import host_array
from ..team import Team
from ._engine import Engine, Group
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
        defaults = kind([torch.zeros(1, 1, requires_grad=True)], **options).defaults
        super().__init__(params, defaults)
        self._inner: dict[Entry, torch.optim.Optimizer] = {}  # One for each tensor of this rank's.
        self._owners: dict[Entry, int] = {}
        self._carried: dict[Entry, Any] = {}
        self._custom_rule = rules.CustomRule(self._update)
        self._set_up(clip, shard=True)

    def _rule_for(self, group: Group) -> rules.Rule:
        return self._custom_rule

    def _owner(self, engine: Engine, entry: Entry) -> int:
        assert engine.optimizer is not None
        return int(c.python_owner(engine.optimizer._handle, entry.place))

    def _before_rebuild(self, *, keeps_state: bool) -> None:
        """The tensors are about to get other owners."""
        if self._owners and keeps_state:
            self._carried = self._gather()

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
            master = engine.whole_slot(entry, "master")
            stand_in = entry.like_tensor(entry.memory if master is None else master).data
            inner = self._inner[entry] = self._kind([stand_in.requires_grad_()], **self._options)
            if states.get(entry):
                inner.load_state_dict(
                    {**inner.state_dict(), "state": {0: copy.deepcopy(states[entry])}}
                )

    def _update(self, tensors: list[rules.OwnedTensor]) -> None:
        engine = self._attached()
        settings = {id(p): group for group in self.param_groups for p in group["params"]}
        engine.tensors.leave()
        for tensor in tensors:
            entry = engine.tensors.entries[tensor.id]
            (group,) = self._inner[entry].param_groups
            group.update({k: v for k, v in settings[id(entry.tensor)].items() if k not in _MEMBERS})
            group["params"][0].grad = entry.like_tensor(tensor_of(tensor.gradient))
            self._inner[entry].step()
            group["params"][0].grad = None
        engine.tensors.enter()

    def _gather(self) -> dict[Entry, Any]:
        """Collective. Every tensor's state, in host memory."""
        team = self._attached().tensors.replica.team
        return {
            entry: _broadcast_state(team, self._own_state(entry), owner)
            for entry, owner in self._owners.items()
        }

    def _own_state(self, entry: Entry) -> Any:
        return self._inner[entry].state_dict()["state"].get(0, {}) if entry in self._inner else None

    def state_dict(self) -> dict[str, Any]:
        """The whole state in host memory, which an optimizer of that kind can load.

        Collective; waits for the ranks and the stream; fails on all: mismatch.
        """
        result: dict[str, Any] = super().state_dict()
        if self._engine is not None:
            states = self._gather()
            numbered = self._numbered_entries(self._attached())
            result["state"] = {number: states[entry] for number, entry in numbered if states[entry]}
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, or that of an optimizer of that kind.

        Local; waits for the stream if it copies to a GPU;
        fails here: with PyTorch's own exceptions.
        """
        numbered = list(self._numbered_entries(self._attached()))
        states = self._load_groups(state_dict)
        self._install({entry: states[number] for number, entry in numbered})


#: The keys of a group that are not settings.
_MEMBERS = ("params", "param_names")


def _broadcast_bytes(team: Team, data: bytes, root: int) -> bytes:
    length = torch.tensor(len(data))
    team.broadcast(length, root)
    buffer = bytearray(data) if team.rank == root else bytearray(int(length))
    team.broadcast(buffer, root)
    return bytes(buffer)


def _broadcast_state(team: Team, state: Any, root: int) -> Any:
    encoder = _state.Encoder("the optimizer's state", copy.deepcopy(state))
    forms = {name: (array.dtype, array.shape) for name, array in encoder.arrays.items()}
    outline = _broadcast_bytes(team, _state.to_bytes("", (encoder.text, forms)), root)
    text, forms = _state.from_bytes(outline)
    arrays = encoder.arrays if team.rank == root else {n: host_array(*f) for n, f in forms.items()}
    for array in arrays.values():
        team.broadcast(array, root)
    return _state.decode(text, arrays)
