"""Traces a function of tensors, and says which arguments the result is valid for.

Like `_compiler`, it leans on PyTorch's private interfaces.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Callable

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    ShapeEnv,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..errors import Error

#: A size, or a name for a size that is free.
Axis = Any

#: sympy's functions, under the names that lib/network/torch/signature.cpp evaluates.
_OPERATIONS = {
    "Add": "+",
    "Mul": "*",
    "Pow": "**",
    "PowByNatural": "**",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Max": "max",
    "Min": "min",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "StrictGreaterThan": ">",
    "GreaterThan": ">=",
    "And": "and",
    "Or": "or",
    "Not": "not",
}


@dataclasses.dataclass
class Argument:
    """An example of an argument, and the names of its free axes."""

    example: Tensor
    free: dict[int, str] = dataclasses.field(default_factory=dict)


class _UpsampleByRepeating(TorchFunctionMode):
    """PyTorch would trace a gather, whose gradient is slow and adds in no fixed order."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not torch.nn.functional.interpolate or kwargs["mode"] != "nearest":
            return function(*args, **kwargs)
        x, factors = args[0], kwargs["scale_factor"]
        factors = factors if isinstance(factors, (tuple, list)) else [factors] * (x.dim() - 2)
        if not all(isinstance(each, (int, float)) and each % 1 == 0 for each in factors):
            return function(*args, **kwargs)
        for axis, factor in enumerate(factors, 2):
            sizes = [*x.shape[: axis + 1], int(factor), *x.shape[axis + 1 :]]
            x = x.unsqueeze(axis + 1).expand(sizes).flatten(axis, axis + 1)
        return x


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """The choice among oneDNN, cuDNN and the like depends on sizes, and is left to run time.

    Attention is spelt out, since its fused kernels have no second derivative, and fail in f64.
    """
    try:
        with _ignore_backend_decomps(), sdpa_kernel(SDPBackend.MATH), _UpsampleByRepeating():
            yield
    except (GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound) as error:
        raise Error(
            "lockstep: the module or its loss makes a choice that depends on the data, as "
            "`if x.sum() > 0` does, which cannot be compiled. Use torch.where, or a file from "
            "torch.jit.script.",
            "unsupported",
        ) from error


class Tracer:
    """Traces one function on tensors that have shapes and no data."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shapes = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._sizes: dict[str, Any] = {}
        self._names: dict[sympy.Symbol, str] = {}
        self._guards_of_tracing = 0

    def _size(self, name: str, example: int) -> Any:
        if name not in self._sizes:
            hint = max(example, 2)  # PyTorch takes sizes of 0 and 1 for constants.
            source = ConstantSource(f"size{len(self._sizes)}")
            symbol = self._shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self._sizes[name] = self._shapes.create_symintnode(symbol, hint=hint, source=source)
            self._names[symbol] = name
        return self._sizes[name]

    def stand_in(self, argument: Argument) -> Tensor:
        sizes = [
            self._size(argument.free[axis], size) if axis in argument.free else size
            for axis, size in enumerate(argument.example.shape)
        ]
        with self._mode:
            return torch.empty(sizes, dtype=argument.example.dtype, device=self._device)

    def results_of(self, function: Callable[..., list[Tensor]], given: list[Tensor]) -> Any:
        """Stand-ins for what `function` returns."""
        with self._mode, _tracing(), enable_python_dispatcher():
            return [torch.empty(r.shape, dtype=r.dtype, device=r.device) for r in function(*given)]

    def trace(self, function: Callable[..., list[Tensor]], given: list[Tensor]) -> Any:
        def dense(*arguments: Tensor) -> tuple[Tensor, ...]:
            return tuple(result.detach().contiguous() for result in function(*arguments))

        # Batch norm's schema hides that it writes its running statistics.
        aten = torch.ops.aten
        in_parts = torch._decomp.get_decompositions([aten.native_batch_norm, aten.cudnn_batch_norm])
        with _tracing():
            graph = make_fx(dense, in_parts, "symbolic", _allow_non_fake_inputs=True)(*given)
        self._guards_of_tracing = len(self._shapes.guards)
        for node in graph.graph.find_nodes(op="call_function", target=aten.detach.default):
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
        graph.recompile()
        return graph

    def shape_of(self, tensor: Tensor) -> list[Axis]:
        return [
            size if isinstance(size, int) else self._encode(size.node._expr)
            for size in tensor.shape
        ]

    def is_fixed(self, name: str) -> bool:
        """Whether the traced code has turned out to work for one size alone."""
        return bool(self._sizes[name].node.expr.is_number)

    def _assumptions(self) -> list[Any]:
        """What PyTorch has assumed of the free sizes, in tracing and in compiling."""
        assumed = [
            guard.expr
            for index, guard in enumerate(self._shapes.guards)
            if index < self._guards_of_tracing or not _is_tuning(guard.expr)
        ]
        assumed += [each.expr for each in self._shapes.deferred_runtime_asserts.get(None, [])]
        return [
            each
            for each in dict.fromkeys(assumed)
            if each.free_symbols and each.free_symbols <= self._names.keys()
        ]

    def conditions(self) -> list[dict[str, Any]]:
        """The assumptions, for the manifest. Whether a batch may have one sample is not known."""
        readable = {symbol: sympy.Symbol(name) for symbol, name in self._names.items()}
        return [at_least_two(name) for name in self._sizes if name != "batch"] + [
            {"text": str(each.xreplace(readable)), "test": self._encode(each)}
            for each in self._assumptions()
        ]

    def allows_batch(self, samples: int) -> bool:
        """Whether the assumptions hold for the example with that many samples."""
        sizes = {
            symbol: sympy.Integer(samples if name == "batch" else self._sizes[name].node.hint)
            for symbol, name in self._names.items()
        }
        return all(each.xreplace(sizes) for each in self._assumptions())

    def _encode(self, expression: Any) -> Axis:
        if expression.is_Integer:
            return int(expression)
        if expression in self._names:
            return self._names[expression]
        if (operation := _OPERATIONS.get(type(expression).__name__)) is None:
            raise Error(
                f"lockstep: the module computes a size as {expression}, which a package cannot "
                "check. Leave that axis out of `dynamic`.",
                "unsupported",
            )
        return [operation, *map(self._encode, expression.args)]


def _is_tuning(guard: Any) -> bool:
    """Whether one of Inductor's guards only chose among kernels that are right for any size.

    Its thresholds do, except for that below which it uses 32-bit indices.
    """
    is_threshold = not isinstance(guard, (sympy.Eq, sympy.Ne))
    return is_threshold and all(number < 2**30 for number in guard.atoms(sympy.Integer))


def draws_random_numbers(graph: torch.fx.GraphModule) -> bool:
    seeded = torch.Tag.nondeterministic_seeded
    return any(seeded in getattr(node.target, "tags", ()) for node in graph.graph.nodes)


def index_ranges(graph: torch.fx.GraphModule) -> list[dict[str, int] | None]:
    """For each argument that an embedding or a classifier's loss takes as indices: their range."""
    aten = torch.ops.aten
    views = (aten.clone, aten.view, aten._unsafe_view, aten._to_copy, aten.squeeze, aten.unsqueeze)
    found = {}
    for node in graph.graph.nodes:
        operation = getattr(node.target, "overloadpacket", None)
        if operation is aten.embedding:
            limits = {"end": node.args[0].meta["val"].shape[0], "ignored": 0}
        elif operation in (aten.nll_loss_forward, aten.nll_loss2d_forward):
            scores = node.args[0].meta["val"]
            limits = {"end": scores.shape[min(scores.dim() - 1, 1)], "ignored": node.args[4]}
        else:
            continue
        source = node.args[1]
        while getattr(source.target, "overloadpacket", None) in views:
            source = source.args[0]
        if isinstance(limits["end"], int):
            found[source] = limits
    return [found.get(node) for node in graph.graph.find_nodes(op="placeholder")]


def at_least_two(name: str) -> dict[str, Any]:
    return {"text": f"{name} >= 2", "test": [">=", name, 2]}
