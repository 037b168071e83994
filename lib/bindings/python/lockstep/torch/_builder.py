"""Traces, compiles and tries out each of a package's programs."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from ..errors import Error, InvalidArgumentError
from . import _compiler, _tracer
from ._module import plain
from ._programs import Programs, type_of

Function = Callable[..., list[Tensor]]
#: The share of their norm by which compiled results may differ. It allows for 16-bit types.
_TOLERANCE = 0.03


class Builder:
    def __init__(self, programs: Programs, dynamic: Sequence[int]) -> None:
        self._programs, self._dynamic = programs, dynamic
        self._device = programs.inputs[0].device
        self._state = [_tracer.Argument(plain(each.detach())) for each in programs.tensors.values()]
        self._inputs = self._arguments("input", programs.inputs)
        self._targets = self._arguments("target", programs.targets)
        self._scale = torch.ones((), dtype=torch.float32, device=self._device)

    def build(self, archive: str) -> dict[str, Any]:
        """Writes the archive, and returns each program's signature."""
        tracers, compiled, signatures = {}, {}, {}
        for name in ("backward", "forward", "adjoint"):
            tracers[name] = _tracer.Tracer(self._device)
            compiled[name], signatures[name] = self._compile(name, tracers[name])
        _compiler.write_archive(archive, compiled)
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            for name, signature in signatures.items():
                self._try_out(name, _compiler.load_program(archive, name), tracers[name], signature)
        return signatures

    def _arguments(self, kind: str, tensors: Sequence[Tensor]) -> list[_tracer.Argument]:
        """An array with no batch axis, such as a grid that all samples share, has none free."""
        arguments = [_tracer.Argument(plain(tensor.detach())) for tensor in tensors]
        for number, (argument, tensor) in enumerate(zip(arguments, tensors), 1):
            axes = range(tensor.dim())
            if axes and len(tensor) == len(self._programs.inputs[0]):
                others = [axes[axis] for axis in self._dynamic if -len(axes) <= axis < len(axes)]
                argument.free = {axis: f"{kind}{number}.shape[{axis}]" for axis in others}
                argument.free[0] = "batch"
        return arguments

    def _compile(self, name: str, tracer: _tracer.Tracer) -> tuple[Any, dict[str, Any]]:
        state = [tracer.stand_in(each) for each in self._state]
        arrays = [tracer.stand_in(each) for each in self._inputs]
        if name == "backward":
            arrays += [tracer.stand_in(each) for each in self._targets]
        elif name == "adjoint":
            arrays += tracer.results_of(self._programs.forward, state + arrays)
        scale = [] if name == "forward" else [tracer.stand_in(_tracer.Argument(self._scale))]
        forms: list[dict[str, Any]] = [
            {"type": type_of(each), "shape": tracer.shape_of(each)} for each in arrays
        ]
        graph = tracer.trace(getattr(self._programs, name), state + arrays + scale)
        for form, indices in zip(forms, _tracer.index_ranges(graph)[len(state) :]):
            form["indices"] = indices
        is_random = _tracer.draws_random_numbers(graph)
        self._require_free(tracer)
        files = _compiler.compile_graph(graph, state + arrays + scale)
        self._require_free(tracer)
        return files, {
            "inputs": len(self._inputs),
            "arrays": forms,
            "conditions": tracer.conditions(),
            "gradients": self._programs.gradients,
            "random": is_random,
            "atomics": _compiler.has_atomics(files),
        }

    def _require_free(self, tracer: _tracer.Tracer) -> None:
        names = collections.defaultdict(list)
        for argument in self._inputs:
            for axis, name in argument.free.items():
                names[axis].append(name)
        for axis, of_axis in names.items():
            if all(map(tracer.is_fixed, of_axis)):
                raise InvalidArgumentError(
                    f"lockstep: the module works for only one size of axis {axis}, which was to be "
                    "free. Look for a reshape with that size in it, or for len(x) in place of "
                    "x.shape[0]."
                )

    def _try_out(
        self, name: str, compiled: Function, tracer: _tracer.Tracer, signature: dict[str, Any]
    ) -> None:
        """Compares it with PyTorch, and adds to the signature's conditions if it must."""

        def agrees(batch: int | None) -> bool:
            theirs = self._trial_arguments(name, batch)
            ours = [each.clone() for each in theirs]
            expected = getattr(self._programs, name)(*theirs)
            try:
                found = compiled(*ours)
            except RuntimeError as error:
                raise Error(
                    "lockstep: PyTorch has compiled the module to code that fails, for the reason "
                    "that it has printed. A file from torch.jit.script may work.",
                    "unsupported",
                ) from error
            return signature["random"] or (_alike(found, expected) and _alike(ours, theirs))

        if not agrees(None):
            warnings.warn(
                f"lockstep: on the example, the package's {name} pass differs from PyTorch's. It "
                "keeps no state but the module's buffers, and misses assignments to `.data`.",
                stacklevel=4,
            )
        # In tracing, PyTorch assumes that a size is not 1, and makes no note of that.
        try:
            takes_one = tracer.allows_batch(1) and agrees(1)
        except (RuntimeError, ValueError, IndexError):
            takes_one = False
        if not takes_one:
            signature["conditions"].append(_tracer.at_least_two("batch"))

    def _trial_arguments(self, name: str, batch: int | None) -> list[Tensor]:
        """The example with some noise, since it may be all zeros."""

        def made_from(argument: _tracer.Argument) -> Tensor:
            array = argument.example
            for axis in argument.free:
                size = batch if axis == 0 and batch else max(array.shape[axis], 2)
                rows = torch.arange(size, device=array.device) % array.shape[axis]
                array = array.index_select(axis, rows)
            noise = torch.rand_like(array) / 8 if array.is_floating_point() else 0
            return (array + noise).contiguous()

        arguments = [each.example.contiguous().clone() for each in self._state]
        arguments += map(made_from, self._inputs)
        if name == "backward":
            arguments += map(made_from, self._targets)
        elif name == "adjoint":
            outputs = self._programs.forward(*(each.clone() for each in arguments))
            arguments += [torch.ones_like(each).contiguous() for each in outputs]
        return arguments if name == "forward" else [*arguments, self._scale]


def _alike(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    if [each.shape for each in found] != [each.shape for each in expected]:
        return False
    pairs = [
        [each.detach().double().nan_to_num() for each in pair] for pair in zip(found, expected)
    ]
    error = sum((a - b).square().sum() for a, b in pairs)
    return bool(error <= _TOLERANCE**2 * sum(b.square().sum() for _, b in pairs))
