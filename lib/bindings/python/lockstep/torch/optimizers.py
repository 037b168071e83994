"""PyTorch's SGD, Adam and AdamW, with Lockstep's fused update."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor

from .. import rules
from ..errors import Error, InvalidArgumentError
from ._engine import Engine, EngineClient
from ._joint_optimizer import Group
from ._module import Entry, plain

#: The library's name for each entry of PyTorch's state that has another.
_SLOT_OF = {"momentum_buffer": "momentum"}
_KEY_OF = {slot: key for key, slot in _SLOT_OF.items()}


class _EmptyState(collections.defaultdict[Tensor, Any]):
    """Stands in for PyTorch's `state`, which scripts clear or replace to start afresh."""

    was_cleared = False
    #: Its truth value. If that is false, `torch.distributed.checkpoint` steps the optimizer once.
    is_filled = False

    def __bool__(self) -> bool:
        return self.is_filled

    def clear(self) -> None:
        self.was_cleared, self.is_filled = True, False

    def _refuse(self, *_arguments: Any) -> NoReturn:
        raise Error(
            "lockstep: this optimizer's `state` has no entries to read or write. Change its "
            "state_dict() and load that, or call state.clear() to start afresh.",
            "unsupported",
        )

    __missing__ = __setitem__ = __delitem__ = pop = _refuse


class Stepper(EngineClient):
    """What all of Lockstep's optimizers do."""

    _is_made = False
    state: collections.defaultdict[Tensor, Any]

    def _set_up(self, clip: float | None, shard: bool, ema: float = 0) -> None:
        self.clip, self._shard, self._ema = clip or 0, shard, ema
        if not self.clip >= 0:
            raise InvalidArgumentError(f"lockstep: clip must not be negative, but is {clip}")
        for group in self.param_groups:
            self._rule_for(group)
        self._is_made = True
        self._take_reset()
        self._attach()

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group of parameters, as in PyTorch.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: mismatch, out_of_memory; fails here: invalid_argument.
        """
        super().add_param_group(param_group)
        if self._is_made and self._engine is not None:
            try:
                self._attached().add(self)
            except InvalidArgumentError:
                self.param_groups.pop()
                raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Within a grain, it discards that grain's gradients so far.

        Local; no wait; fails here: invalid_state.
        """
        if self._engine is not None:
            self._engine.gradients.grains.zero(self._parameters())
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:  # PyTorch's own takes as long as a small update.
            for parameter in group["params"]:
                parameter.grad = None

    def __getstate__(self) -> NoReturn:
        raise TypeError("lockstep: an optimizer cannot be pickled or copied. Use its state_dict().")

    def _take_reset(self) -> bool:
        if isinstance(self.state, _EmptyState) and not self.state.was_cleared:
            return False
        self.state = _EmptyState()
        return True

    def _note_state(self) -> None:
        """Marks `state` as filled, after a step or a load."""
        assert isinstance(self.state, _EmptyState)
        self.state.is_filled = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Ends the reduction if need be, and updates each parameter with a gradient.

        The step is skipped if one of those gradients is not finite.

        Collective; waits for the ranks and the stream; fails on all: not_finite, limit, mismatch;
        fails here: invalid_state, unsupported.
        """
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        self._step()
        return loss

    def _step(self) -> None:
        self._attached().step(self)
        self._note_state()

    def _numbered_entries(self, engine: Engine) -> Iterator[tuple[int, Entry]]:
        for number, parameter in enumerate(self._parameters()):
            if (entry := engine.joint.entry_of(parameter)) is not None:
                yield number, entry

    def _load_groups(self, state_dict: dict[str, Any]) -> dict[int, Any]:
        """Returns each parameter's state, by its number in this optimizer."""
        groups = state_dict["param_groups"]
        torch.optim.Optimizer.load_state_dict(self, {"state": {}, "param_groups": groups})
        self._take_reset()
        if state_dict["state"]:
            self._note_state()
        keys = (key for group in groups for key in group["params"])
        return {number: state_dict["state"].get(key, {}) for number, key in enumerate(keys)}


class Fused(Stepper):
    """Keeps its state in the library."""

    def __init__(
        self,
        params: Any,
        *arguments: Any,
        clip: float | None = None,
        shard: bool = False,
        ema: float = 0,
        **options: Any,
    ) -> None:
        """Takes PyTorch's arguments, and `clip`, `shard` and `ema`.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: mismatch, out_of_memory; fails here: invalid_argument, unsupported.
        """
        for needless in ("fused", "foreach"):
            options.pop(needless, None)
        super().__init__(params, *arguments, **options)
        self._set_up(clip, shard, ema)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, which PyTorch's optimizer of the same name can load.

        With `shard` it is collective, and gives every rank the whole state.

        Collective with `shard`; waits for the stream, and then the ranks too;
        fails on all: mismatch.
        """
        result: dict[str, Any] = super().state_dict()
        if self._engine is None:
            return result
        engine = self._attached()
        for number, entry in self._numbered_entries(engine):
            if state := self._read(engine, entry):
                result["state"][number] = state
        return result

    def _read(self, engine: Engine, entry: Entry) -> dict[str, Tensor]:
        optimizer = engine.joint.optimizer
        assert optimizer is not None
        steps = engine.joint.whole_slot(entry, "step")
        if steps is None or steps.item() == 0:
            return {}
        state = {"step": steps.to("cpu", torch.float32)}
        wide = torch.promote_types(entry.memory.dtype, torch.float32)
        for slot in optimizer.slots(entry.place):
            if slot == "step":
                continue
            array = torch.empty_like(entry.memory, dtype=wide)
            if optimizer.sharded:
                engine.tensors.enter()
                optimizer.read_slot(entry.place, slot, array)
            elif (view := engine.joint.whole_slot(entry, slot)) is not None:
                array.copy_(view)
            # PyTorch's fused optimizers need a state with its parameter's strides.
            shaped = entry.like_tensor(array)
            state[_KEY_OF.get(slot, slot)] = torch.empty_like(
                entry.tensor, dtype=shaped.dtype
            ).copy_(shaped)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, or that of PyTorch's optimizer of the same name.

        Collective, between steps; waits for the ranks and the stream; fails on all: mismatch;
        fails here: invalid_argument.
        """
        engine = self._attached()
        states = self._load_groups(state_dict)
        engine.joint.rebuild(reset=self)
        for number, entry in self._numbered_entries(engine):
            self._write(engine, entry, states[number])
        engine.joint.state_was_written()
        engine.tensors.publish(engine.tensors.parameters)

    def _write(self, engine: Engine, entry: Entry, state: dict[str, Any]) -> None:
        optimizer = engine.joint.optimizer
        assert optimizer is not None
        given = {_SLOT_OF.get(key, key): value for key, value in state.items() if value is not None}
        slots = optimizer.slots(entry.place)
        if given and (lacking := set(slots) - {"step", "master", "ema", *given}):
            raise InvalidArgumentError(
                f"lockstep: the state of {entry.name!r} has no {' or '.join(sorted(lacking))}, "
                "so it is that of another kind of optimizer"
            )
        if given:
            optimizer.write_slot(entry.place, "step", int(given.pop("step", 1)))
        wide = torch.promote_types(entry.memory.dtype, torch.float32)
        for slot in [slot for slot in slots if slot in given]:
            array = (
                plain(given[slot].detach().to_dense()).to(entry.memory.device, wide).contiguous()
            )
            if slot == "master" and array.shape == entry.memory.shape:
                # The module's values win over a master that does not round to them.
                array = array.where(array.to(entry.memory.dtype) == entry.memory, entry.memory)
            engine.tensors.enter()
            optimizer.write_slot(entry.place, slot, array)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block, the module holds the moving average.

        Collective, between steps; waits for the ranks; fails on all: invalid_state.
        """
        self._use_average(True)
        try:
            yield
        finally:
            self._use_average(False)

    def _use_average(self, use: bool) -> None:
        engine = self._attached()
        engine.tensors.collect_all()
        engine.joint.synchronise().use_average(use)
        engine.tensors.publish(engine.tensors.parameters)


def _refuse_options(group: Group, *names: str) -> None:
    for name in names:
        if group.get(name):
            raise Error(
                f"lockstep: the fused optimizers have no {name}. Use PyTorch's optimizer, alone or "
                "through lockstep.torch.Sharded.",
                "unsupported",
            )


def _adam_rule(group: Group, decoupled: bool) -> rules.Rule:
    _refuse_options(group, "maximize", "differentiable", "capturable")
    kind = rules.AdamW if decoupled or group.get("decoupled_weight_decay") else rules.Adam
    numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
    lr, beta1, beta2, eps, weight_decay = map(float, numbers)
    return kind(lr, beta1, beta2, eps, weight_decay, group["amsgrad"])


class SGD(Fused, torch.optim.SGD):
    """`torch.optim.SGD` for the parameters of a `DataParallel`. Making one is collective.

    `clip` bounds the norm of its gradients, `shard` divides its state among the ranks, and `ema` is
    the decay of a moving average of the parameters. 16-bit parameters get f32 masters.
    """

    def _rule_for(self, group: Group) -> rules.Rule:
        _refuse_options(group, "maximize", "differentiable", "dampening")
        lr, momentum, decay = (float(group[key]) for key in ("lr", "momentum", "weight_decay"))
        return rules.SGD(lr, momentum, group["nesterov"], decay)


class Adam(Fused, torch.optim.Adam):
    """`torch.optim.Adam`, with the additions of `SGD`. A sparse embedding gets `SparseAdam`."""

    def _rule_for(self, group: Group) -> rules.Rule:
        return _adam_rule(group, decoupled=False)


class AdamW(Fused, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the additions of `SGD`."""

    def _rule_for(self, group: Group) -> rules.Rule:
        return _adam_rule(group, decoupled=True)
