"""Takes each gradient from autograd, and gives it to the loop that the caller is in."""

from __future__ import annotations

import threading
import weakref

import torch
from torch import Tensor

from ..replica import Grain
from ._grain_loop import GrainLoop
from ._module import Entry, ModuleTensors
from ._pass_loop import PassLoop
from ._reduction import Reduction


class Gradients:
    def __init__(self, tensors: ModuleTensors) -> None:
        self._tensors = tensors
        self.reduction = Reduction(tensors)
        self.passes = PassLoop(tensors, self.reduction)
        self.grains = GrainLoop(tensors, self.reduction)
        #: Whether it has dropped a gradient from another module's grain since its last step began.
        self.dropped_any = False
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._hooks = [self._hook(entry) for entry in tensors.parameters]

    @property
    def in_grain(self) -> bool:
        return self.grains.in_grain

    @property
    def serves_another(self) -> bool:
        """Whether passes through the module are for another's grain, as a GAN's critic's are."""
        return not (self.passes.reduced_last or self.in_grain) and self.grains.team_is_in_grain

    def _hook(self, entry: Entry) -> torch.utils.hooks.RemovableHandle:
        """A hook outlasts freezing and thawing, but can be added only while the tensor trains."""
        # The parameter must not keep the replica alive.
        owner, place = weakref.ref(self), entry.place

        def call(tensor: Tensor) -> None:
            if (alive := owner()) is not None and (gradient := tensor.grad) is not None:
                alive._on_gradient(place, gradient)

        trains = entry.tensor.requires_grad
        hook = entry.tensor.requires_grad_().register_post_accumulate_grad_hook(call)
        entry.tensor.requires_grad_(trains)
        return hook

    def _put_hooks_last(self) -> None:
        """They take `.grad` away, so the caller's own must run first."""
        for entry, hook in zip(self._tensors.parameters, self._hooks):
            hooks = entry.tensor._post_accumulate_grad_hooks
            if len(hooks) > 1:
                hooks[hook.id] = hooks.pop(hook.id)

    def remove_hooks(self) -> None:
        self.grains.leave()
        for hook in self._hooks:
            hook.remove()

    def _on_gradient(self, place: int, gradient: Tensor) -> None:
        entry = self._tensors.entries[place]
        with self._lock:
            if self.grains.in_grain:
                self.grains.add(entry, gradient)
            elif self.serves_another:
                entry.tensor.grad, self.dropped_any = None, True
            else:
                self.passes.add(entry, gradient)

    def follow_module(self) -> None:
        """Tells the replica what has been frozen or thawed, unless a step is open."""
        if not self.in_grain:
            self.reduction.follow_module()

    def before_forward(self) -> None:
        self._put_hooks_last()
        self.passes.before_forward()

    def enter_pass(self, _gradient: object) -> None:
        """The hook on the module's outputs.

        A parameter's hook would come too late under activation checkpointing, which runs it in a
        nested pass that ends early.
        """
        if not self.in_grain:
            self.passes.enter()

    def _start_grains(self) -> None:
        self.passes.give_way()
        self.grains.start_step()
        self.dropped_any = False

    def begin(self, grain: Grain) -> None:
        if not self.in_grain:
            self._start_grains()
            self._put_hooks_last()
        self.grains.begin(grain)

    def end_grains(self) -> None:
        """Gives the replica all that this rank has for the step, which may be no grain at all."""
        if not self.in_grain:
            self._start_grains()
        self.grains.end()

    def finish(self) -> None:
        """Collective."""
        self.end_grains()
        self.reduction.finish()
