"""Compiles a function of tensors ahead of time, and says which shapes the result is valid for.

This is the one module that leans on PyTorch's private interfaces.
"""

from __future__ import annotations

import dataclasses
import pathlib
import warnings
from collections.abc import Sequence
from typing import Any, Callable
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._inductor import cpp_builder
from torch._inductor.package import package_aoti
from torch._subclasses import FakeTensorMode
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils.cpp_extension import library_paths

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

_OPTIONS = {
    "aot_inductor.package": True,
    "cpp.dynamic_threads": True,  # A rank's threads are known only when it runs.
    # The size of a kernel's blocks must not depend on timings, since its sums' order does.
    "deterministic": True,
}


@dataclasses.dataclass
class Argument:
    """An example of an argument, and the names of its free axes."""

    example: Tensor
    free: dict[int, str] = dataclasses.field(default_factory=dict)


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
        with self._mode, _ignore_backend_decomps(), enable_python_dispatcher():
            return [torch.empty(r.shape, dtype=r.dtype, device=r.device) for r in function(*given)]

    def trace(self, function: Callable[..., list[Tensor]], given: list[Tensor]) -> Any:
        def dense(*arguments: Tensor) -> tuple[Tensor, ...]:
            return tuple(result.detach().contiguous() for result in function(*arguments))

        # Batch norm's schema hides that it writes its running statistics.
        aten = torch.ops.aten
        in_parts = torch._decomp.get_decompositions([aten.native_batch_norm, aten.cudnn_batch_norm])
        # The choice among oneDNN, cuDNN and the like depends on sizes, and is left to run time.
        with _ignore_backend_decomps():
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

    def conditions(self) -> list[dict[str, Any]]:
        """What PyTorch has assumed of the free sizes, in tracing and in compiling."""
        assumed = [
            guard.expr
            for index, guard in enumerate(self._shapes.guards)
            if index < self._guards_of_tracing or not _is_tuning(guard.expr)
        ]
        assumed += [each.expr for each in self._shapes.deferred_runtime_asserts.get(None, [])]
        readable = {symbol: sympy.Symbol(name) for symbol, name in self._names.items()}
        return [
            {"text": str(each.xreplace(readable)), "test": self._encode(each)}
            for each in dict.fromkeys(assumed)
            if each.free_symbols and each.free_symbols <= self._names.keys()
        ]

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
    def draws(node: torch.fx.Node) -> bool:
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
            return False
        # Attention has that tag for its dropout, which is usually off.
        names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
        return "dropout_p" not in names or bool(dict(zip(names, node.args)).get("dropout_p"))

    return any(map(draws, graph.graph.nodes))


def compile_graph(graph: torch.fx.GraphModule, given: Sequence[Tensor]) -> Any:
    """Returns the files that belong in a package."""
    includes, folders = cpp_builder._get_python_related_args()
    # Python's library folder would come first, and on Debian it may hold another libtorch.
    paths = (includes, [*library_paths(), *folders])
    torch_first = mock.patch.object(cpp_builder, "_get_python_related_args", return_value=paths)
    with torch_first, torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's own use of it.
        return torch._inductor.aot_compile(graph, tuple(given), options=dict(_OPTIONS))


def has_atomics(files: Sequence[Any]) -> bool:
    """Whether the compiled code adds in no fixed order. Its C++ quotes the GPU's kernels too."""
    sources = [pathlib.Path(each) for each in files if str(each).endswith(".cpp")]
    return any(b"atomic_add" in source.read_bytes() for source in sources)


def write_archive(path: str, programs: dict[str, Any]) -> None:
    package_aoti(path, programs)
