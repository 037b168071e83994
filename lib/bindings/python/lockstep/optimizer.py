"""Updates a replica in one fused pass."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from . import rules
from ._library import Choices, c, integers, raise_in_c, records, result, struct, structs, to_c
from ._lifetime import Member
from .arrays import DTYPE, Array, borrow, host_array
from .errors import Error, InvalidArgumentError
from .replica import Replica, TensorKey
from .tensors import wide_dtype

_RULE = Choices("rule", "rule_sgd", "rule_")
_SCHEDULE = Choices("schedule", "schedule_constant", "schedule_")
_SHARDING = Choices("choice of sharding", "shard_auto", "shard_")
_RULES = {rules.SGD: "sgd", rules.Adam: "adam", rules.AdamW: "adamw", rules.Adagrad: "adagrad"}
_SCHEDULES = {
    rules.Constant: "constant",
    rules.Linear: "linear",
    rules.Cosine: "cosine",
    rules.StepDecay: "step_decay",
}
_Update = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_Cost = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int, ctypes.c_void_p)


class Optimizer(Member):
    """Updates a replica by one rule, or by a list of groups. Making one is collective.

    `shard` divides the state among the ranks; None does so where it is also faster. `clip` bounds
    the gradient's norm, and `skip_above` skips a step with a larger one. `ema` is the decay of a
    moving average of the parameters. Every rank makes the same changes to the settings.
    """

    _kind = "optimizer"

    def __init__(
        self,
        model: Replica,
        rule: rules.Rule | Sequence[rules.Group],
        *,
        shard: bool | None = None,
        clip: float = 0,
        ema: float = 0,
        skip_above: float = 0,
    ) -> None:
        """Attaches to a replica, which has at most one optimizer at a time.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: invalid_argument, invalid_state, mismatch, unsupported, out_of_memory;
        fails here: invalid_argument.
        """
        self.model = model
        self._groups = list(rule) if isinstance(rule, Sequence) else [rules.Group(rule)]
        self._rule_error: BaseException | None = None
        sharding = _SHARDING("auto" if shard is None else "on" if shard else "off")
        options = struct(
            "optimizer_options", shard=sharding, clip=clip, ema=ema, skip_above=skip_above
        )
        needs: list[object] = [model._resource]
        groups = [self._record_of(place, needs) for place in range(len(self._groups))]
        listed = (structs["group"] * len(groups))(*groups)
        model._members.make_room_for(self._kind, "lbfgs")
        arguments = (model._handle, listed, len(groups), ctypes.byref(options))
        self._join(model._members, c.optimizer_create, *arguments)
        self._resource.needs += needs

    def _record_of(self, place: int, needs: list[object]) -> Any:
        group = self._groups[place]
        ids = integers(map(self.model.find, group.tensors), ctypes.c_int)
        needs.append(ids)
        members = {"tensors": ctypes.addressof(ids), "count": len(ids)}
        rule = group.rule
        if not isinstance(rule, rules.CustomRule):
            if type(rule) not in _RULES:
                raise InvalidArgumentError(f"lockstep: {rule!r} is not a rule")
            settings = dataclasses.asdict(rule)
            return struct("group", rule=_RULE(_RULES[type(rule)]), **settings, **members)

        if isinstance(rule.slots, str) or any(len(slot.split()) != 1 for slot in rule.slots):
            raise InvalidArgumentError(f"lockstep: {rule.slots!r} is not a list of slots' names")
        # The library's callbacks must not keep this object alive.
        this = weakref.proxy(self)
        callbacks = {"update": _Update(lambda first, _: this._apply_custom_rule(place, first))}
        if rule.cost is not None:
            costs = {id: float(rule.cost(id)) for id in ids or self._unlisted_tensors()}
            callbacks["cost"] = _Cost(lambda id, _: costs[id])
        needs.append(callbacks)
        return struct(
            "group",
            rule=_RULE("custom"),
            lr=rule.lr,
            weight_decay=rule.weight_decay,
            slots=to_c(" ".join(rule.slots)),
            **{name: ctypes.cast(each, ctypes.c_void_p) for name, each in callbacks.items()},
            **members,
        )

    def _unlisted_tensors(self) -> list[int]:
        listed = {self.model.find(key) for group in self._groups for key in group.tensors}
        kinds = enumerate(tensor.kind for tensor in self.model.tensors)
        return [id for id, kind in kinds if kind == "parameter" and id not in listed]

    def _apply_custom_rule(self, place: int, first: int) -> int:
        rule = self._groups[place].rule
        assert isinstance(rule, rules.CustomRule)
        try:
            rule.update([self._show(record, rule) for record in records("owned_tensor", first)])
        except BaseException as error:
            self._rule_error = error
            return raise_in_c(error)
        return 0

    def _show(self, record: Any, rule: rules.CustomRule) -> rules.OwnedTensor:
        tensor = self.model.tensors[record.id]
        addresses = (ctypes.c_void_p * record.slot_count).from_address(record.slots or 0)
        values, gradient, *slots = (
            self._view(address, DTYPE[record.type], tensor.shape)
            for address in (record.values, record.gradient, *addresses)
        )
        named = dict(zip(rule.slots, slots))
        settings = (record.step, record.lr, record.weight_decay)
        return rules.OwnedTensor(record.id, tensor.name, values, gradient, named, *settings)

    def _view(self, address: int, dtype: str, shape: tuple[int, ...]) -> Array:
        """Valid until the optimizer ends."""
        return Array(address, dtype, shape, self.model.team.gpu, self._resource)

    def _run_step(self, function: Any, *arguments: object) -> None:
        """Raises a custom rule's own exception, in place of the library's report of it."""
        try:
            function(self._handle, *arguments)
        except Error:
            error, self._rule_error = self._rule_error, None
            if error is None:
                raise
            raise error from None

    def step(self) -> None:
        """Finishes the reduction, updates, and clears the gradients.

        Collective;
        waits for the ranks, unless NCCL queues it, and the stream with tables or a custom rule;
        fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
        """
        self._run_step(c.optimizer_step)
        self.model._lent.clear()

    def skip(self) -> None:
        """Takes the place of `step`, usually after `assess`, and discards the step.

        Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
        fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
        """
        c.optimizer_skip(self._handle)
        self.model._lent.clear()

    def replayed(self) -> None:
        """Call it after each launch of a CUDA graph that captured a step.

        Collective, between steps; waits for the ranks, unless NCCL queues it;
        fails on all: not_finite, limit; fails here: invalid_state.
        """
        c.optimizer_replayed(self._handle)

    @property
    def steps(self) -> int:
        """Steps so far. Skipped ones count. Local; no wait; no errors."""
        return int(c.optimizer_steps(self._handle))

    def updates(self) -> int:
        """The steps that were not skipped, which a schedule counts.

        Local; waits for the stream; fails here: timeout, peer_failed.
        """
        return int(result(ctypes.c_int64, c.optimizer_updates, self._handle))

    @property
    def sharded(self) -> bool:
        """Whether each rank keeps only its share of the state. Local; no wait; no errors."""
        return bool(c.optimizer_sharded(self._handle))

    def _set(self, setting: str, group: int | None, *values: float) -> None:
        if group is None:
            getattr(c, f"optimizer_set_{setting}")(self._handle, *values)
        else:
            getattr(c, f"optimizer_set_group_{setting}")(self._handle, group, *values)

    def set_lr(self, lr: float, group: int | None = None) -> None:
        """Sets the rate of one group, or of all. Local; no wait; fails here: invalid_argument."""
        self._set("lr", group, lr)

    def set_weight_decay(self, decay: float, group: int | None = None) -> None:
        """Sets the weight decay of one group, or of all.

        Local; no wait; fails here: invalid_argument.
        """
        self._set("weight_decay", group, decay)

    def set_betas(self, beta1: float, beta2: float, group: int | None = None) -> None:
        """Sets the betas of one group, or of all that have them.

        Local; no wait; fails here: invalid_argument.
        """
        self._set("betas", group, beta1, beta2)

    def set_momentum(self, momentum: float, group: int | None = None) -> None:
        """Sets the momentum of one group, or of all that have one.

        Local; no wait; fails here: invalid_argument.
        """
        self._set("momentum", group, momentum)

    def set_clip(self, clip: float) -> None:
        """Sets the largest norm of the gradient, or 0 for none.

        Local; no wait; fails here: invalid_argument.
        """
        self._set("clip", None, clip)

    def set_schedule(self, schedule: rules.Schedule) -> None:
        """Has the schedule multiply every group's rate from now on.

        Local; no wait; fails here: invalid_argument.
        """
        if type(schedule) not in _SCHEDULES:
            raise InvalidArgumentError(f"lockstep: {schedule!r} is not a schedule")
        kind = _SCHEDULE(_SCHEDULES[type(schedule)])
        record = struct("schedule", kind=kind, **dataclasses.asdict(schedule))
        c.optimizer_set_schedule(self._handle, ctypes.byref(record))

    def lr(self, group: int = 0) -> float:
        """The rate that the schedule multiplies. Local; no wait; fails here: invalid_argument."""
        return float(c.optimizer_lr(self._handle, group))

    def scheduled_lr(self, group: int = 0) -> float:
        """The rate of the next update.

        Local; waits for the stream; fails here: invalid_argument.
        """
        return float(result(ctypes.c_double, c.optimizer_scheduled_lr, self._handle, group))

    def reduce_on_plateau(
        self,
        score: float,
        *,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0,
    ) -> bool:
        """Lowers the rates, and returns True, once the scores have stopped falling.

        Collective, between steps; waits for the ranks; fails on all: invalid_argument, mismatch.
        """
        options = struct(
            "plateau_options",
            factor=factor,
            patience=patience,
            threshold=threshold,
            cooldown=cooldown,
            min_lr=min_lr,
        )
        arguments = (self._handle, float(score), ctypes.byref(options))
        return bool(result(ctypes.c_bool, c.optimizer_reduce_on_plateau, *arguments))

    def use_average(self, use: bool = True) -> None:
        """Puts the moving average into the parameters, or the trained ones back.

        Collective, between steps; waits for the ranks; fails on all: invalid_state.
        """
        c.optimizer_use_average(self._handle, use)

    @property
    def using_average(self) -> bool:
        """Whether the parameters hold the moving average. Local; no wait; no errors."""
        return bool(c.optimizer_using_average(self._handle))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block, the parameters hold the moving average.

        Collective, between steps; waits for the ranks; fails on all: invalid_state.
        """
        self.use_average()
        try:
            yield
        finally:
            self.use_average(False)

    def slots(self, key: TensorKey) -> list[str]:
        """The names of the state that is kept for a tensor.

        Local; no wait; fails here: invalid_argument.
        """
        names: str = c.optimizer_slots(self._handle, self.model.find(key)).decode()
        return names.split()

    def _form_of(self, place: int, slot: str) -> tuple[str, tuple[int, ...]]:
        tensor = self.model.tensors[place]
        return ("i64", ()) if slot == "step" else (wide_dtype(tensor.dtype), tensor.shape)

    def read_slot(self, key: TensorKey, slot: str, to: Any = None) -> Array:
        """Copies a whole slot into `to`, or into new host memory, and returns that.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: invalid_argument, mismatch; fails here: invalid_argument.
        """
        place = self.model.find(key)
        array = host_array(*self._form_of(place, slot)) if to is None else to
        into = borrow(array, "the array for the slot", stream=self.model.stream)
        arguments = (place, to_c(slot), into.address, into.size, DTYPE(into.dtype))
        c.optimizer_read_slot(self._handle, *arguments)
        return into

    def write_slot(self, key: TensorKey, slot: str, source: Any) -> None:
        """Overwrites a whole slot. Every rank passes the same. "step" takes an int.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: invalid_argument, mismatch; fails here: invalid_argument.
        """
        given = integers([source]) if isinstance(source, int) else source
        data = borrow(given, "the array for the slot", writes=False, stream=self.model.stream)
        arguments = (self.model.find(key), to_c(slot), data.address, data.size, DTYPE(data.dtype))
        c.optimizer_write_slot(self._handle, *arguments)

    def set_steps(self, steps: int) -> None:
        """Sets `steps` and `updates`, for a run that began elsewhere.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: invalid_argument, mismatch.
        """
        c.optimizer_set_steps(self._handle, steps)
