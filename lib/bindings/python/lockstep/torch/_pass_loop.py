"""DDP's loop: a backward pass hands over each gradient as it arrives, and then reduces."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import Error
from ._module import Entry, ModuleTensors
from ._reduction import PASS_FAILED, Reduction


class PassLoop:
    def __init__(self, tensors: ModuleTensors, reduction: Reduction) -> None:
        self._tensors, self._reduction = tensors, reduction
        self.reduced_last = False  #: Whether the last reduction was one of this loop's.
        self.expects_pass = False  #: Whether a forward pass outside no_sync awaits its backward.
        self._in_pass = False  # Whether a backward pass that ends with a reduction is running.
        self._is_reducing = False  # Whether that has reached a parameter.
        self._late: set[Entry] = set()  # Those that it has reached a second time.

    def before_forward(self) -> None:
        """Notices a backward pass that has failed, since that never comes to its end."""
        if not self._in_pass or torch._C._current_graph_task_id() != -1:
            return
        if self._is_reducing:
            raise Error(PASS_FAILED)
        self._in_pass = False

    def give_way(self) -> None:
        """The next step is one of grains."""
        if self._is_reducing:
            raise Error(PASS_FAILED)
        self.expects_pass = self.reduced_last = False

    def enter(self) -> None:
        """Has the running backward pass end with the reduction."""
        if not self._in_pass:
            self._in_pass = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def add(self, entry: Entry, gradient: Tensor) -> None:
        """Follows autograd's addition to a `.grad`."""
        if not self._in_pass and not self.expects_pass:
            self._reduction.unreduced.add(entry)
        elif entry in self._reduction.given:
            self._late.add(entry)
        elif self._is_reducing:
            self._take(entry, gradient)
        else:
            self.enter()
            self._start_reducing()
            self._take(entry, entry.tensor.grad)

    def _start_reducing(self) -> None:
        self._reduction.start_step_unzeroed()
        self.reduced_last = True
        self._reduction.begin(None, is_only_grain=True)
        self._is_reducing = True

    def _take(self, entry: Entry, gradient: Tensor | None) -> None:
        if gradient is not None:
            entry.tensor.grad = None
            self._reduction.hand_over(entry, gradient)

    def _take_the_rest(self) -> None:
        """A `.grad` from earlier passes is reduced again, which keeps a mean as it is."""
        unused = []
        for entry, frozen in zip(self._tensors.parameters, self._reduction.frozen):
            if frozen or entry in self._reduction.given:
                continue
            if (gradient := entry.tensor.grad) is not None:
                self._take(entry, gradient)
            elif not entry.is_table:
                unused.append(self._reduction.views[entry])
        if unused:
            torch._foreach_zero_(unused)

    def _end_pass(self) -> None:
        self._in_pass = False
        while self._is_reducing:
            self._is_reducing = self.expects_pass = False
            self._take_the_rest()
            self._reduction.finish()
            if self._late:
                self._late.clear()
                # A rank that has no such gradient must not take the second reduction for its next.
                self._tensors.replica.team.barrier()
                self._start_reducing()
