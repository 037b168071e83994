"""Update rules and schedules. Formulas and defaults are PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable, Union

from .arrays import Array
from .replica import TensorKey


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent."""

    lr: float = 1e-3
    momentum: float = 0
    nesterov: bool = False
    weight_decay: float = 0


@dataclass(frozen=True)
class Adam:
    """Adam. For a table it is PyTorch's SparseAdam."""

    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose weight decay shrinks the values, and does not join the gradient."""

    weight_decay: float = 1e-2


@dataclass(frozen=True)
class Adagrad:
    """Adagrad."""

    lr: float = 1e-2
    eps: float = 1e-10
    weight_decay: float = 0


@dataclass(frozen=True)
class OwnedTensor:
    """A whole tensor that this rank is to update. Its arrays are f32, or f64 if it is."""

    id: int
    name: str
    values: Array  #: For a 16-bit tensor, its master.
    gradient: Array  #: Reduced, unscaled and clipped. The rule may overwrite it.
    slots: dict[str, Array]
    step: int  #: The number of this update of the tensor, counted from 1.
    lr: float  #: With the schedule applied.
    weight_decay: float


@dataclass(frozen=True)
class CustomRule:
    """An update rule of the caller's. The library deals the tensors out, and saves the slots.

    `update` gets those of the group's tensors that this rank owns and that have a gradient. It
    makes no collective call. `cost` gives the work on the tensor of that id, if not its size.
    """

    update: Callable[[list[OwnedTensor]], None]
    slots: Sequence[str] = ()
    lr: float = 1e-3
    weight_decay: float = 0
    cost: Callable[[int], float] | None = None


Rule = Union[SGD, Adam, AdamW, Adagrad, CustomRule]


@dataclass(frozen=True)
class Group:
    """Tensors that share a rule. One group may list none, and takes all that no other lists."""

    rule: Rule
    tensors: Sequence[TensorKey] = ()


@dataclass(frozen=True)
class Constant:
    """The rate rises in a straight line for `warmup` updates, and then stays."""

    warmup: int = 0


@dataclass(frozen=True)
class Linear:
    """After the warm-up, the rate falls in a straight line to `end` times itself at `total`."""

    warmup: int = 0
    total: int = 0
    end: float = 0


@dataclass(frozen=True)
class Cosine(Linear):
    """Like `Linear`, along half a period of a cosine."""


@dataclass(frozen=True)
class StepDecay:
    """After the warm-up, the rate is multiplied by `factor` at intervals of `every` updates."""

    warmup: int = 0
    every: int = 0
    factor: float = 0.1


Schedule = Union[Constant, Linear, Cosine, StepDecay]
