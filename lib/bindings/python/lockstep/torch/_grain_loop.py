"""The loop with `begin`, in which backward passes only add up.

A grain's sums leave at the next `begin` or at the step's end, unless the caller says which pass is
the grain's final one.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..errors import Error
from ..replica import Grain
from ._module import Entry, ModuleTensors
from ._reduction import PASS_FAILED, Reduction

_in_grain: weakref.WeakSet[GrainLoop] = weakref.WeakSet()


def _refuse_clipping_in_grains() -> None:
    """In a grain `.grad` is None, so `clip_grad_norm_` would find nothing to clip, and go on.

    PyTorch has no hook for it. From 2.6 on it calls a function of its module, which this wraps.
    """
    module: Any = torch.nn.utils.clip_grad
    clip = getattr(module, "_clip_grads_with_norm_", None)
    if clip is None or hasattr(clip, "knows_grains"):
        return

    def checked(parameters: Any, *arguments: Any, **named: Any) -> Any:
        for loop in _in_grain:
            if any(id(each) in loop._tensors.of_parameter for each in parameters):
                raise Error(
                    "lockstep: clip_grad_norm_ came after begin, when the gradients were not "
                    "reduced yet. Give Lockstep's optimizer `clip`, or call model.finish() first."
                )
        return clip(parameters, *arguments, **named)

    checked.knows_grains = True  # type: ignore[attr-defined]
    module._clip_grads_with_norm_ = checked


class GrainLoop:
    def __init__(self, tensors: ModuleTensors, reduction: Reduction) -> None:
        self._tensors, self._reduction = tensors, reduction
        self.in_grain = False
        self._sums: dict[Entry, Tensor] = {}
        self._in_final_pass = self._final_pass_failed = False
        self._gone: set[Entry] = set()  # Those that this grain's final pass has handed over.

    @property
    def team_is_in_grain(self) -> bool:
        """Whether any module of the team is."""
        team = self._tensors.replica.team
        return any(loop._tensors.replica.team is team for loop in _in_grain)

    def start_step(self) -> None:
        for entry in self._tensors.parameters:
            entry.tensor.grad = None
        self._reduction.start_step()

    def begin(self, grain: Grain) -> None:
        if self.in_grain:
            self._hand_over_sums()
        else:
            _refuse_clipping_in_grains()
        self._tensors.enter()
        self._reduction.begin(grain, is_only_grain=not self.in_grain and grain.last)
        self._tensors.leave()
        self._reduction.let_go()
        self._gone.clear()
        self.in_grain = True
        _in_grain.add(self)

    def end(self) -> None:
        """Ends the step's last grain, if this rank has had any."""
        self._hand_over_sums()
        self.leave()

    def leave(self) -> None:
        self.in_grain = False
        _in_grain.discard(self)

    def run_final_pass(self, loss: Tensor) -> None:
        """A backward pass that hands each of the grain's sums over as soon as it has reached it."""
        self._in_final_pass = True
        try:
            loss.backward()
        except BaseException:
            self._final_pass_failed = bool(self._gone)
            raise
        finally:
            self._in_final_pass = False

    def zero(self, parameters: Iterable[Tensor]) -> None:
        """What `zero_grad` means within a grain, whose sums are not in `.grad`."""
        if not self.in_grain:
            return
        for parameter in parameters:
            if entry := self._tensors.of_parameter.get(id(parameter)):
                if entry in self._gone:
                    raise Error(
                        "lockstep: zero_grad came after model.backward, when the gradients had "
                        "left. To discard a grain's gradients, use loss.backward()."
                    )
                self._sums.pop(entry, None)

    def add(self, entry: Entry, gradient: Tensor) -> None:
        entry.tensor.grad = None
        if entry in self._gone:
            raise Error(
                f"lockstep: {entry.name!r} got another gradient after model.backward had sent its "
                "first. Use loss.backward() for all but a grain's final pass, and for a weight "
                "that several reentrant checkpoints share."
            )
        if gradient.requires_grad:
            gradient = gradient.detach()
        if (earlier := self._sums.pop(entry, None)) is not None:
            # A sparse gradient can be added to a dense one, but not the reverse.
            gradient = gradient + earlier if earlier.is_sparse else earlier + gradient
        if self._in_final_pass:
            self._hand_over_sum(entry, gradient)
            self._gone.add(entry)
        else:
            self._sums[entry] = gradient

    def _hand_over_sum(self, entry: Entry, gradient: Tensor) -> None:
        if self._reduction.frozen[entry.number]:
            raise Error(f"lockstep: {entry.name!r} was thawed after begin. Do so between steps.")
        self._reduction.hand_over(entry, gradient)

    def _hand_over_sums(self) -> None:
        if self._final_pass_failed:
            raise Error(PASS_FAILED)
        sums, self._sums = self._sums, {}
        for entry, gradient in sums.items():
            self._hand_over_sum(entry, gradient)
