"""The functions that a package holds. Each maps a flat list of tensors to a flat list of tensors.

All take the module's tensors first, so the compiled code has no weights of its own. Their other
arguments, and their results, are those that lib/network/engine.hpp lists.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ..arrays import borrow
from ..errors import InvalidArgumentError
from ._module import plain

#: `objective(net, inputs, targets)` returns the loss.
Objective = Callable[[nn.Module, Any, Any], Tensor]


def as_tuple(value: Any, what: str) -> tuple[Tensor, ...]:
    parts = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if not all(isinstance(part, Tensor) for part in parts):
        raise InvalidArgumentError(f"lockstep: {what} must be a tensor or a tuple of tensors")
    return parts


def type_of(tensor: Tensor) -> str:
    """The library's name for its type."""
    return borrow(torch.empty(1, dtype=tensor.dtype), f"a tensor of {tensor.dtype}").dtype


def saved_tensors(net: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and persistent buffers. A tied tensor has its first name."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in net.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def _like(arrays: Sequence[Tensor], originals: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The reverse of `plain`."""
    return tuple(
        torch.view_as_complex(array) if original.is_complex() else array.to(original.dtype)
        for array, original in zip(arrays, originals)
    )


def _copies(arrays: Sequence[Tensor], originals: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The module may write to these. The compiler drops a copy that nothing writes to."""
    return _like([array.clone() for array in arrays], originals)


@contextlib.contextmanager
def _in_mode(net: nn.Module, training: bool) -> Iterator[None]:
    """A part that is in evaluation mode within a module that trains stays so.

    Afterwards the modules have their attributes back, and none of the tracer's tensors.
    """
    attributes = {module: dict(vars(module)) for module in net.modules()}
    if net.training != training or not training:
        net.train(training)
    try:
        yield
    finally:
        for module, own in attributes.items():
            vars(module).clear()
            vars(module).update(own)


class _Caller(nn.Module):
    """Lets `functional_call` run any function of the module, and not only its `forward`."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Programs:
    def __init__(self, net: nn.Module, inputs: Any, targets: Any, objective: Objective) -> None:
        self._net, self._objective = net, objective
        self._is_bare = (isinstance(inputs, Tensor), isinstance(targets, Tensor))
        self.tensors = saved_tensors(net)
        self.inputs = as_tuple(inputs, "the example's inputs")
        self.targets = as_tuple(targets, "the example's targets")
        #: The tensors whose gradients the program that was traced last returns.
        self.gradients: list[int] = []

    def _call(self, state: Sequence[Tensor], training: bool, function: Callable[[], Any]) -> Any:
        tensors = _like(state, list(self.tensors.values()))
        named = {f"net.{name}": tensor for name, tensor in zip(self.tensors, tensors)}
        saved = set(map(id, self.tensors.values()))
        constants = {
            f"net.{name}": buffer.clone()
            for name, buffer in self._net.named_buffers()
            if id(buffer) not in saved
        }
        versions = {name: constant._version for name, constant in constants.items()}
        current = named | constants
        with _in_mode(self._net, training):
            result = torch.func.functional_call(_Caller(self._net), current, (function,))
        for name, constant in constants.items():
            if constant._version != versions[name]:
                raise InvalidArgumentError(
                    f"lockstep: the module changes its buffer {name[4:]!r}, so that must be "
                    "persistent"
                )
        # The module may have assigned a new tensor to a buffer.
        for array, (name, before) in zip(state, named.items()):
            if current[name] is not before:
                array.copy_(plain(current[name].detach()))
        return result

    def _split(self, arguments: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        """The module's tensors, the inputs, and the rest."""
        end_of_state = len(self.tensors)
        end_of_inputs = end_of_state + len(self.inputs)
        state = [
            array.detach().requires_grad_() if tensor.requires_grad else array
            for array, tensor in zip(arguments, self.tensors.values())
        ]
        # A network that gives forces differentiates by its inputs.
        inputs = [
            array.detach().requires_grad_(array.is_floating_point())
            for array in arguments[end_of_state:end_of_inputs]
        ]
        return state, inputs, list(arguments[end_of_inputs:])

    def _outputs(self, state: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = self._call(state, False, lambda: self._net(*_copies(inputs, self.inputs)))
        return [plain(output) for output in as_tuple(outputs, "what the module returns")]

    def _differentiate(
        self,
        outputs: Sequence[Tensor],
        seeds: Sequence[Tensor],
        state: Sequence[Tensor],
        inputs: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """The gradients of the tensors that have any, and then those of all `inputs`."""
        roots = [pair for pair in zip(outputs, seeds) if pair[0].requires_grad]
        leaves = [leaf for leaf in (*state, *inputs) if leaf.requires_grad]
        found: dict[int, Tensor | None] = {}
        if roots:
            ends, starts = zip(*roots)
            gradients = torch.autograd.grad(ends, leaves, starts, allow_unused=True)
            found = dict(zip(map(id, leaves), gradients))
        results = [found.get(id(leaf)) for leaf in (*state, *inputs)]
        if any(result is not None and result.is_sparse for result in results):
            raise InvalidArgumentError("lockstep: export needs embeddings with sparse=False")
        self.gradients = [i for i in range(len(state)) if results[i] is not None]
        of_inputs = [
            torch.zeros_like(leaf) if result is None else result
            for leaf, result in zip(inputs, results[len(state) :])
        ]
        return [result for result in results[: len(state)] if result is not None] + of_inputs

    def forward(self, *arguments: Tensor) -> list[Tensor]:
        state, inputs, _ = self._split(arguments)
        self.gradients = []
        return self._outputs(state, inputs)

    def backward(self, *arguments: Tensor) -> list[Tensor]:
        state, inputs, (*targets, scale) = self._split(arguments)
        both = (_copies(inputs, self.inputs), _copies(targets, self.targets))
        x, y = (each[0] if is_bare else each for each, is_bare in zip(both, self._is_bare))
        loss = self._call(state, True, lambda: self._objective(self._net, x, y))
        if not isinstance(loss, Tensor) or loss.dim() != 0 or not loss.requires_grad:
            raise InvalidArgumentError(
                "lockstep: the loss must be one number, a mean over the batch, that depends on the "
                "module's parameters"
            )
        return [*self._differentiate([loss], [scale.to(loss.dtype)], state), loss]

    def adjoint(self, *arguments: Tensor) -> list[Tensor]:
        state, inputs, (*seeds, scale) = self._split(arguments)
        outputs = self._outputs(state, inputs)
        results = self._differentiate(outputs, [seed * scale for seed in seeds], state, inputs)
        used = len(self.gradients)
        return results[:used] + [(each / scale).to(each.dtype) for each in results[used:]]
