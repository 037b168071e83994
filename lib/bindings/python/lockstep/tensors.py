"""Descriptions of the tensors that make up a replica."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from .arrays import Array, borrow
from .errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """Make one with `parameter`, `buffer`, `table` or `rank_state`."""

    kind: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: Array | None = None
    gradient: Array | None = None
    gradient_dtype: str | None = None
    max_rows: int = 0
    frozen: bool = False
    uses: int = 1


def _describe(
    kind: str, name: str, values: Any, dtype: str | None, shape: Sequence[int] | None
) -> Tensor:
    if values is not None and dtype is None and shape is None:
        array = borrow(values, f"the array for {name!r}")
        return Tensor(kind, name, array.dtype, array.shape, array)
    if values is None and dtype is not None and shape is not None:
        return Tensor(kind, name, dtype, tuple(shape))
    raise InvalidArgumentError(f"lockstep: {name!r} takes either an array, or a dtype and a shape")


def parameter(
    name: str,
    values: Any = None,
    *,
    dtype: str | None = None,
    shape: Sequence[int] | None = None,
    gradient: Any = None,
    gradient_dtype: str | None = None,
    frozen: bool = False,
    uses: int = 1,
) -> Tensor:
    """Replicated and trained, with a dense gradient.

    The replica adopts `values` and `gradient` where they lie, on the team's device. With a `dtype`,
    such as "f32", and a `shape`, it allocates zeros. A 16-bit tensor may have f32 gradients. `uses`
    is how often a grain makes it ready, as for tied weights.

    Local; no wait; fails here: invalid_argument.
    """
    tensor = _describe("parameter", name, values, dtype, shape)
    adopted = None if gradient is None else borrow(gradient, f"the gradient of {name!r}")
    if adopted is not None:
        if adopted.shape != tensor.shape or gradient_dtype not in (None, adopted.dtype):
            raise InvalidArgumentError(
                f"lockstep: the gradient of {name!r} has another shape or type"
            )
        gradient_dtype = adopted.dtype
    return dataclasses.replace(
        tensor, gradient=adopted, gradient_dtype=gradient_dtype, frozen=frozen, uses=uses
    )


def buffer(
    name: str, values: Any = None, *, dtype: str | None = None, shape: Sequence[int] | None = None
) -> Tensor:
    """Replicated and saved, never trained. Local; no wait; fails here: invalid_argument."""
    return _describe("buffer", name, values, dtype, shape)


def table(
    name: str,
    values: Any = None,
    *,
    dtype: str | None = None,
    shape: Sequence[int] | None = None,
    max_rows: int = 0,
    gradient_dtype: str | None = None,
    frozen: bool = False,
) -> Tensor:
    """Replicated and trained, with a gradient of up to `max_rows` rows a rank, or of any number.

    Local; no wait; fails here: invalid_argument.
    """
    tensor = _describe("table", name, values, dtype, shape)
    return dataclasses.replace(
        tensor, max_rows=max_rows, gradient_dtype=gradient_dtype, frozen=frozen
    )


def rank_state(
    name: str, values: Any = None, *, dtype: str | None = None, shape: Sequence[int] | None = None
) -> Tensor:
    """Saved for each rank, never replicated. Local; no wait; fails here: invalid_argument."""
    return _describe("rank_state", name, values, dtype, shape)


def wide_dtype(dtype: str) -> str:
    """The type in which gradients are summed, and in which an optimizer keeps its state."""
    return "f64" if dtype == "f64" else "f32"
