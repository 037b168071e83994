"""Sends an optimizer's state from one rank to all, with no pickle."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .. import _state
from ..arrays import host_array
from ..team import Team


def _broadcast_bytes(team: Team, data: bytes, root: int) -> bytes:
    length = torch.tensor(len(data))
    team.broadcast(length, root)
    buffer = bytearray(data) if team.rank == root else bytearray(int(length))
    team.broadcast(buffer, root)
    return bytes(buffer)


def broadcast_state(team: Team, state: Any, root: int) -> Any:
    """Collective. The root's state, with its tensors in host memory."""
    encoder = _state.Encoder("the optimizer's state", copy.deepcopy(state))
    forms = {name: (array.dtype, array.shape) for name, array in encoder.arrays.items()}
    outline = _broadcast_bytes(team, _state.to_bytes("", (encoder.text, forms)), root)
    text, forms = _state.from_bytes(outline)
    arrays = encoder.arrays if team.rank == root else {n: host_array(*f) for n, f in forms.items()}
    for array in arrays.values():
        team.broadcast(array, root)
    return _state.decode(text, arrays)
