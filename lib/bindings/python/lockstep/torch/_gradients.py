"""Takes gradients from autograd to the replica, and the reduced ones back to `.grad`.

There are two loops. Without `begin`, a backward pass hands each gradient over as it arrives, and
ends with the reduction. After `begin`, passes only add up, until the next `begin` or the step's
end, unless the caller says which pass is the grain's final one.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Any, Callable

import torch
from torch import Tensor

from .._library import c
from ..errors import Error
from ..replica import Grain
from ._module import Entry, ModuleTensors, tensor_of

_PASS_FAILED = (
    "lockstep: the last backward pass failed after some of its gradients had left, so this rank "
    "cannot go on. Resume from a checkpoint."
)

_in_grain: weakref.WeakSet[Gradients] = weakref.WeakSet()


def refuse_clipping_in_grains() -> None:
    """In a grain `.grad` is None, so `clip_grad_norm_` would find nothing to clip, and go on.

    PyTorch has no hook for it. From 2.6 on it calls a function of its module, which this wraps.
    """
    module: Any = torch.nn.utils.clip_grad
    clip = getattr(module, "_clip_grads_with_norm_", None)
    if clip is None or hasattr(clip, "knows_grains"):
        return

    def checked(parameters: Any, *arguments: Any, **named: Any) -> Any:
        for gradients in _in_grain:
            if any(id(each) in gradients._tensors.of_parameter for each in parameters):
                raise Error(
                    "lockstep: clip_grad_norm_ came after begin, when the gradients were not "
                    "reduced yet. Give Lockstep's optimizer `clip`, or call model.finish() first."
                )
        return clip(parameters, *arguments, **named)

    checked.knows_grains = True  # type: ignore[attr-defined]
    module._clip_grads_with_norm_ = checked


class Gradients:
    def __init__(self, tensors: ModuleTensors) -> None:
        self._tensors = tensors
        self._replica = tensors.replica
        self._frozen = [not entry.tensor.requires_grad for entry in tensors.parameters]
        #: The replica's own gradients, whose memory `.grad` has after a reduction.
        self.views = {
            entry: entry.like_tensor(tensor_of(self._replica.gradient(entry.place)))
            for entry in tensors.parameters
            if not entry.is_table
        }
        self._addresses = {entry: view.data_ptr() for entry, view in self.views.items()}
        # The same memory as the tensors that `.grad` gets, which the caller may point elsewhere.
        self._shown = {entry: view.detach() for entry, view in self.views.items()}
        self._is_on_cpu_ranks = tensors.device.type == "cpu" and self._replica.team.size > 1
        self._copies_at_once = False
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._held: list[Tensor] = []  # What has been handed over, until the library is done.
        self._given: set[Entry] = set()  # Those that had a gradient on this rank in this step.

        self.reductions = 0  #: How many have left their result in `.grad`.
        self._is_finished = False  # Whether the replica still has the last of those.
        # Weakly, what the last reduction left in each `.grad`.
        self._exposed: dict[Entry, Callable[[], Tensor | None]] = {}
        self.reduced_in_pass = False  #: Whether the last reduction was one of DDP's loop.
        self.expects_pass = False  #: Whether a forward pass outside no_sync awaits its backward.
        self._in_pass = False  # Whether a backward pass that ends with a reduction is running.
        self._is_reducing = False  # Whether that has reached a parameter.
        self._late: set[Entry] = set()  # Those that it has reached a second time.
        self._unreduced: set[Entry] = set()  # Those that a pass has reached outside a reduction.
        # Those whose unreduced gradient the last reduction left out, because they were frozen.
        self._passed_over: set[Entry] = set()

        self.in_grain = False
        self._grain_sums: dict[Entry, Tensor] = {}
        self._in_final_pass = self._final_pass_failed = False
        self._gone: set[Entry] = set()  # Those that this grain's final pass has handed over.
        #: Whether it has dropped a gradient from another module's grain since its last step began.
        self.dropped_any = False

        self._hooks = [self._hook(entry) for entry in tensors.parameters]

    @property
    def serves_another(self) -> bool:
        """Whether passes through the module are for another's grain, as a GAN's critic's are."""
        if self.reduced_in_pass or self.in_grain:
            return False
        return any(other._replica.team is self._replica.team for other in _in_grain)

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

    def put_hooks_last(self) -> None:
        """They take `.grad` away, so the caller's own must run first."""
        for entry, hook in zip(self._tensors.parameters, self._hooks):
            hooks = entry.tensor._post_accumulate_grad_hooks
            if len(hooks) > 1:
                hooks[hook.id] = hooks.pop(hook.id)

    def remove_hooks(self) -> None:
        self._leave_grain()
        for hook in self._hooks:
            hook.remove()

    def _on_gradient(self, place: int, gradient: Tensor) -> None:
        entry = self._tensors.entries[place]
        with self._lock:
            if self._is_reducing and entry not in self._given:
                self._take(entry, gradient)
            elif self.in_grain:
                self._add_to_grain(entry, gradient)
            elif self.serves_another:
                entry.tensor.grad, self.dropped_any = None, True
            elif not self._in_pass and not self.expects_pass:
                self._unreduced.add(entry)
            elif entry in self._given:
                self._late.add(entry)
            else:
                self.enter_pass()
                self._start_reducing()
                self._take(entry, entry.tensor.grad)

    # What the two loops share

    def _start_step(self) -> None:
        """Gets the replica ready for a step's first grain."""
        self._drop_last_step(self._replica.clear)
        for index, entry in enumerate(self._tensors.parameters):
            if self._frozen[index] == entry.tensor.requires_grad:
                self._frozen[index] = not self._frozen[index]
                self._replica.freeze(entry.place, self._frozen[index])

    def _drop_last_step(self, drop: Callable[[], None]) -> None:
        """If the replica still has a finished step's gradient, has `drop` dispose of it."""
        if self._is_finished:
            self._move_out_of_views()
            self._tensors.enter()
            drop()
            self._is_finished = False

    def _move_out_of_views(self) -> None:
        """A `.grad` that passes are adding to must outlast the replica's next step."""
        for entry, view in self.views.items():
            if (gradient := entry.tensor.grad) is not None and self.is_view(entry, gradient):
                entry.tensor.grad = view.clone()

    def _has_frozen_or_thawed(self) -> bool:
        trains = [entry.tensor.requires_grad for entry in self._tensors.parameters]
        return any(map(operator.eq, self._frozen, trains))

    def is_view(self, entry: Entry, gradient: Tensor) -> bool:
        """Whether a `.grad` is in the replica's memory. An assignment to its `data` ends that."""
        return not gradient.is_sparse and gradient.data_ptr() == self._addresses[entry]

    def follow_module(self) -> None:
        """Between steps. Tells the replica what has been frozen or thawed since the last one."""
        if not self.in_grain and self._has_frozen_or_thawed():
            self._start_step()

    def thaw_for_update(self, entries: list[Entry]) -> None:
        """PyTorch updates whatever has a `.grad`, even if it has been frozen since it got that."""
        if not any(self._frozen):
            return
        for entry in entries:
            if self._frozen[entry.number] and entry.tensor.grad is not None:
                self._drop_last_step(self._replica.clear)
                self._frozen[entry.number] = False
                self._replica.freeze(entry.place, False)

    def follow_replica(self) -> None:
        """A restore freezes and thaws tensors as the saved run did."""
        for index, entry in enumerate(self._tensors.parameters):
            if self._frozen[index] != self._replica.frozen(entry.place):
                self._frozen[index] = not self._frozen[index]
                entry.tensor.requires_grad_(not self._frozen[index])
            entry.tensor.grad = None

    def _begin(self, grain: Grain | None = None) -> None:
        # CPU ranks usually have to copy the gradients of a step's only grain into the replica. A
        # copy that is made at once finds each in cache, and frees it for the rest of the pass.
        is_only_grain = not self.in_grain and (grain is None or grain.last)
        self._replica.begin(grain)
        self._copies_at_once = is_only_grain and self._is_on_cpu_ranks

    def _hand_over(self, entry: Entry, gradient: Tensor) -> None:
        if entry.is_table:
            self._add_rows(entry, gradient)
        else:
            if self._copies_at_once and not gradient.is_sparse:
                gradient = self.views[entry].copy_(gradient.detach())
            if gradient.dtype is not entry.dtype or not gradient.is_contiguous():
                gradient = entry.as_memory(gradient)
            self._hold(gradient)
            c.replica_hand_over(self._replica._handle, entry.place, gradient.data_ptr())
        self._given.add(entry)

    def _add_rows(self, entry: Entry, gradient: Tensor) -> None:
        if not gradient.is_sparse or gradient.sparse_dim() != 1:
            raise Error(
                f"lockstep: the sparse embedding {entry.name!r} has got a dense gradient, so "
                "its weight is used elsewhere too. Make it with sparse=False."
            )
        rows, values = gradient._indices()[0].contiguous(), gradient._values().contiguous()
        self._hold(rows)
        self._hold(values)
        addresses = (rows.data_ptr(), values.data_ptr())
        c.replica_add_rows(self._replica._handle, entry.place, *addresses, len(rows), 0)

    def _hold(self, tensor: Tensor) -> None:
        """Keeps it for the library, and orders the replica's stream after its making."""
        self._held.append(tensor)
        if self._tensors.foreign_stream() is not None:
            self._tensors.enter()
            tensor.record_stream(self._tensors.stream)

    def _finish(self) -> None:
        """Collective. Reduces, and adds the result to what is in `.grad`, which is usually None."""
        self._tensors.enter()
        try:
            self._replica.finish()
        finally:
            given = self.end_step()
        self._is_finished = True
        self.reductions += 1
        self._tensors.leave()
        for entry, frozen in zip(self._tensors.parameters, self._frozen):
            # Only a tensor that this rank has not used makes it wait for the stream.
            if not frozen and (entry in given or self._replica.used(entry.place)):
                earlier, reduced = entry.tensor.grad, self._reduced(entry)
                entry.tensor.grad = total = reduced if earlier is None else earlier + reduced
                self._exposed[entry] = weakref.ref(total)

    def were_assigned(self) -> bool:
        """Whether any `.grad` is a tensor of the caller's, and not from a reduction."""
        return any(
            entry.tensor.grad is not None
            and entry.tensor.grad is not self._exposed.get(entry, lambda: None)()
            for entry in self._tensors.parameters
        )

    def end_step(self) -> set[Entry]:
        """Says that the library is done with what was handed over. Returns whose that was."""
        self._held.clear()
        waiting = self._passed_over | self._unreduced
        self._passed_over = {entry for entry in waiting if self._frozen[entry.number]}
        self._unreduced.clear()
        given, self._given = self._given, set()
        return given

    def _reduced(self, entry: Entry) -> Tensor:
        parameter = entry.tensor
        if entry.is_table:
            rows, values = map(tensor_of, self._replica.rows(entry.place))
            parts = (rows[None].clone(), values.to(parameter.dtype, copy=True))
            with torch.sparse.check_sparse_tensor_invariants(False):
                return torch.sparse_coo_tensor(*parts, parameter.shape, is_coalesced=True)
        # PyTorch's fused optimizers need a gradient with its parameter's strides.
        if not parameter.is_contiguous():
            return torch.empty_like(parameter).copy_(self.views[entry])
        if self._shown[entry].data_ptr() != self._addresses[entry]:
            self._shown[entry] = self.views[entry].detach()
        return self._shown[entry]

    # The loop without `begin`

    def before_forward(self) -> None:
        self.put_hooks_last()
        if not self._in_pass or torch._C._current_graph_task_id() != -1:
            return
        if self._is_reducing:
            raise Error(_PASS_FAILED)
        self._in_pass = False

    def enter_pass(self, _gradient: object = None) -> None:
        """Has the running backward pass end with the reduction.

        The module's outputs call this. A parameter's hook would come too late under activation
        checkpointing, which runs it in a nested pass that ends early.
        """
        if not self._in_pass and not self.in_grain:
            self._in_pass = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def _start_reducing(self) -> None:
        if self._has_frozen_or_thawed():
            self._start_step()
        # A hand-over replaces the last step's gradient. `_take_the_rest` zeroes the others.
        self._drop_last_step(lambda: c.python_abandon_gradients(self._replica._handle))
        self.reduced_in_pass = True
        self._begin()
        self._is_reducing = True

    def _take(self, entry: Entry, gradient: Tensor | None) -> None:
        if gradient is not None:
            entry.tensor.grad = None
            self._hand_over(entry, gradient)

    def _take_the_rest(self) -> None:
        """A `.grad` from earlier passes is reduced again, which keeps a mean as it is."""
        unused = []
        for entry, frozen in zip(self._tensors.parameters, self._frozen):
            if frozen or entry in self._given:
                continue
            if (gradient := entry.tensor.grad) is not None:
                self._take(entry, gradient)
            elif not entry.is_table:
                unused.append(self.views[entry])
        if unused:
            torch._foreach_zero_(unused)

    def _end_pass(self) -> None:
        self._in_pass = False
        while self._is_reducing:
            self._is_reducing = self.expects_pass = False
            self._take_the_rest()
            self._finish()
            if self._late:
                self._late.clear()
                # A rank that has no such gradient must not take the second reduction for its next.
                self._replica.team.barrier()
                self._start_reducing()

    def find_unreduced(self, stepped: Iterable[Tensor]) -> Entry | None:
        """A parameter whose `.grad` has this rank's own gradient in it.

        A frozen one counts only if it is `stepped`, since a later pass may thaw and reduce it.
        """
        if self._passed_over:
            ids = set(map(id, stepped))
            self._unreduced.update(each for each in self._passed_over if id(each.tensor) in ids)
            self._passed_over -= self._unreduced
        for entry in self._unreduced:
            gradient = entry.tensor.grad
            if (
                gradient is not None
                and (gradient._values() if gradient.is_sparse else gradient).any()
            ):
                return entry
        self._unreduced.clear()
        return None

    # The loop with `begin`

    def begin(self, grain: Grain) -> None:
        if self.in_grain:
            self._hand_over_grain()
        else:
            self._start_grains()
            self.put_hooks_last()
            refuse_clipping_in_grains()
        self._tensors.enter()
        self._begin(grain)
        self._tensors.leave()
        self._held.clear()
        self._gone.clear()
        self.in_grain = True
        _in_grain.add(self)

    def _leave_grain(self) -> None:
        self.in_grain = False
        _in_grain.discard(self)

    def _start_grains(self) -> None:
        if self._is_reducing:
            raise Error(_PASS_FAILED)
        for entry in self._tensors.parameters:
            entry.tensor.grad = None
        self._start_step()
        self.expects_pass = self.reduced_in_pass = self.dropped_any = False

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

    def zero_grain(self, parameters: Iterable[Tensor]) -> None:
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
                self._grain_sums.pop(entry, None)

    def _add_to_grain(self, entry: Entry, gradient: Tensor) -> None:
        entry.tensor.grad = None
        if entry in self._gone:
            raise Error(
                f"lockstep: {entry.name!r} got another gradient after model.backward had sent its "
                "first. Use loss.backward() for all but a grain's final pass, and for a weight "
                "that several reentrant checkpoints share."
            )
        if gradient.requires_grad:
            gradient = gradient.detach()
        if (earlier := self._grain_sums.pop(entry, None)) is not None:
            # A sparse gradient can be added to a dense one, but not the reverse.
            gradient = gradient + earlier if earlier.is_sparse else earlier + gradient
        if self._in_final_pass:
            self._hand_over_sum(entry, gradient)
            self._gone.add(entry)
        else:
            self._grain_sums[entry] = gradient

    def _hand_over_sum(self, entry: Entry, gradient: Tensor) -> None:
        if self._frozen[entry.number]:
            raise Error(f"lockstep: {entry.name!r} was thawed after begin. Do so between steps.")
        self._hand_over(entry, gradient)

    def _hand_over_grain(self) -> None:
        if self._final_pass_failed:
            raise Error(_PASS_FAILED)
        sums, self._grain_sums = self._grain_sums, {}
        for entry, gradient in sums.items():
            self._hand_over_sum(entry, gradient)

    def end_grains(self) -> None:
        """Gives the replica all that this rank has for the step, which may be no grain at all."""
        self._hand_over_grain() if self.in_grain else self._start_grains()
        self._leave_grain()

    def finish(self) -> None:
        """Collective."""
        self.end_grains()
        self._finish()
