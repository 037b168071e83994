"""Compiles a traced function ahead of time with Inductor, through PyTorch's private interfaces."""

from __future__ import annotations

import pathlib
import warnings
from collections.abc import Sequence
from typing import Any, Callable
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import cpp_builder
from torch._inductor.package import package_aoti
from torch.utils.cpp_extension import library_paths

_OPTIONS = {
    "aot_inductor.package": True,
    "cpp.dynamic_threads": True,  # A rank's threads are known only when it runs.
    # The size of a kernel's blocks must not depend on timings, since its sums' order does.
    "deterministic": True,
}


def _make_complex_zeros_from_real(graph: torch.fx.Graph) -> None:
    """Compiled code would fill an array of complex64 as one of complex128."""
    aten = torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.full.default):
        value = node.meta["val"]
        if not value.is_complex() or node.args[1] != 0:
            continue
        dtype = value.dtype.to_real()
        with graph.inserting_before(node), value.fake_mode:
            arguments = ([*node.args[0], 2], 0), {**node.kwargs, "dtype": dtype}
            real = graph.call_function(aten.full.default, *arguments)
            real.meta["val"] = value.new_empty([*value.shape, 2], dtype=dtype)
            view = graph.call_function(aten.view_as_complex.default, (real,))
            view.meta["val"] = torch.view_as_complex(real.meta["val"])
        node.replace_all_uses_with(view)
        graph.erase_node(node)


def compile_graph(graph: torch.fx.GraphModule, given: Sequence[Tensor]) -> Any:
    """Returns the files that belong in a package."""
    includes, folders = cpp_builder._get_python_related_args()
    # Python's library folder would come first, and on Debian it may hold another libtorch.
    paths = (includes, [*library_paths(), *folders])
    torch_first = mock.patch.object(cpp_builder, "_get_python_related_args", return_value=paths)
    options = {**_OPTIONS, "post_grad_custom_post_pass": _make_complex_zeros_from_real}
    with torch_first, torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's own use of it.
        return torch._inductor.aot_compile(graph, tuple(given), options=options)


def has_atomics(files: Sequence[Any]) -> bool:
    """Whether the GPU's kernels, which the C++ quotes, add in no fixed order."""
    sources = [pathlib.Path(each) for each in files if str(each).endswith(".cpp")]
    return any(b"tl.atomic_add" in source.read_bytes() for source in sources)


def write_archive(path: str, programs: dict[str, Any]) -> None:
    package_aoti(path, programs)


def load_program(path: str, name: str) -> Callable[..., list[Tensor]]:
    loader = torch._C._aoti.AOTIModelPackageLoader(path, name, False, 1, -1)
    return lambda *arguments: list(loader.run(list(arguments)))
