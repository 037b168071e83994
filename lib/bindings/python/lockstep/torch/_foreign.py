"""Watches the optimizers that are not Lockstep's, for steps that would let the ranks drift."""

from __future__ import annotations

import warnings

import torch

from ._engine import Engine, active_engines
from ._joint_optimizer import Client

#: An optimizer's attribute, with a hash of the parameters that were last searched for added layers.
_SEARCHED = "_lockstep_searched"


def before_any_step(optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
    """PyTorch calls this before the step of every optimizer in the process."""
    if isinstance(optimizer, Client) or not (engines := active_engines()):
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for engine in engines:
        if engine.has_any(parameters):
            engine.before_foreign_step(type(optimizer).__name__, parameters)
    present = hash(tuple(map(id, parameters)))
    if getattr(optimizer, _SEARCHED, None) != present:
        setattr(optimizer, _SEARCHED, present)
        _warn_of_added_layers(engines, parameters)


def _warn_of_added_layers(engines: list[Engine], parameters: list[torch.Tensor]) -> None:
    wrapped = (engine.tensors.of_parameter for engine in engines)
    unwrapped = set(map(id, parameters)).difference(*wrapped)
    if not unwrapped:
        return
    for engine in engines:
        if name := engine.tensors.name_among(unwrapped):
            warnings.warn(
                f"lockstep: {name!r} was added after DataParallel was made, so each rank trains "
                "its own copy. Wrap the module again.",
                stacklevel=4,
            )
