"""The entries that an optimizer's step writes into its own groups, such as a count of steps."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from ..errors import Error
from ..team import Team
from ._broadcast import broadcast_state
from ._joint_optimizer import Group

#: The keys of a group that are not settings.
_MEMBERS = ("params", "param_names")


def settings_of(group: Group) -> Group:
    """A copy that a step may change, even in place."""
    return {
        key: copy.deepcopy(value) if isinstance(value, (Tensor, list, dict)) else value
        for key, value in group.items()
        if key not in _MEMBERS
    }


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return bool(torch.equal(first.cpu(), second.cpu()))
    return first is second or bool(first == second)


def _changes(before: Group, after: Group) -> Group:
    return {
        key: value
        for key, value in after.items()
        if key not in _MEMBERS and (key not in before or not _is_same(before[key], value))
    }


def _broadcast_changes(team: Team, own: dict[int, Group], root: int) -> dict[int, Group]:
    on_gpu = [
        (number, key)
        for number, changes in own.items()
        for key, value in changes.items()
        if isinstance(value, Tensor) and value.is_cuda
    ]
    received = broadcast_state(team, (own, on_gpu), root)
    shared: dict[int, Group] = received[0]
    for number, key in received[1]:
        shared[number][key] = shared[number][key].cuda(team.gpu)
    return shared


class GroupChanges:
    """Each tensor is stepped with a copy of its group. This brings what changes there back."""

    def __init__(self) -> None:
        self._steps: list[tuple[int, Group, Group]] = []

    def note(self, number: int, before: Group, after: Group) -> None:
        """Follows the step of one tensor of group `number`. Neither group may change until `share`.

        They are compared there, since comparing a tensor would wait for the GPU at each call.
        """
        self._steps.append((number, before, after))

    def forget(self) -> None:
        self._steps.clear()

    def share(self, team: Team, groups: list[Group], kind: str) -> set[int]:
        """Collective. Makes the noted changes on every rank, and returns those groups' numbers."""
        steps, self._steps = self._steps, []
        noted = [(number, changes) for number, *pair in steps if (changes := _changes(*pair))]
        own = dict(noted)
        roots = torch.tensor([team.rank if number in own else -1 for number in range(len(groups))])
        team.allreduce(roots, "max")
        shared: dict[int, Group] = {}
        for root in sorted(set(roots.tolist()) - {-1}):
            shared.update(_broadcast_changes(team, own, root))
        if not shared:
            return set()
        differs = torch.tensor(any(_changes(shared[number], each) for number, each in noted)).int()
        team.allreduce(differs, "max")
        if differs:
            raise Error(
                f"lockstep: {kind} keeps a value in its group that depends on the group's tensors, "
                "so it cannot be sharded. Use it without Sharded.",
                "unsupported",
            )
        for number, changes in shared.items():
            groups[number].update(changes)
        return set(shared)
