"""Checkpoints of wrapped modules and their optimizers."""

from __future__ import annotations

import contextlib
import random
import sys
import warnings
import weakref
from typing import Any

import torch

from .. import checkpoints as core
from .. import files
from .._library import c
from .._tracked import Contents, RankState, SharedState, Tracked
from ..optimizer import Optimizer
from ._engine import Engine
from ._extra_state import ExtraState
from ._group_changes import settings_of
from .data_parallel import DataParallel
from .optimizers import Fused


class _TrackedModule(Tracked):
    def __init__(self, model: DataParallel) -> None:
        self._model = model
        self._loans = contextlib.ExitStack()

    def before_save(self, handle: int | None) -> None:
        engine = self._model._live_engine()
        engine.gradients.follow_module()
        self._loans.enter_context(engine.tensors.all_lent())

    def before_restore(self, handle: int | None, contents: Contents) -> None:
        engine = self._model._live_engine()
        engine.gradients.follow_module()
        engine.tensors.collect_all()

    def after_restore(self, handle: int | None) -> None:
        engine = self._model._live_engine()
        engine.tensors.publish(engine.tensors.entries)
        engine.gradients.reduction.follow_replica()

    def release(self, handle: int | None) -> None:
        self._loans.close()
        self._model._live_engine().tensors.leave()


class _TrackedOptimizer(Tracked):
    """Tracks the library's optimizer, which is a new one whenever the groups have changed."""

    def __init__(self, checkpoints: Checkpoints, name: str, optimizer: Fused) -> None:
        self._checkpoints, self._name, self._optimizer = weakref.ref(checkpoints), name, optimizer

    def before_save(self, handle: int | None) -> None:
        checkpoints = self._checkpoints()
        assert checkpoints is not None
        checkpoints._track_engine(self._name, self._optimizer._attached())

    def before_restore(self, handle: int | None, contents: Contents) -> None:
        self.before_save(handle)

    def after_restore(self, handle: int | None) -> None:
        self._optimizer._attached().joint.state_was_written()
        self._optimizer._note_state()


class Checkpoints(core.Checkpoints):
    """Like `lockstep.Checkpoints`, and also tracks a `DataParallel` and its optimizers.

    A module's tensors are saved under their own names. Each rank's global random state, in PyTorch,
    NumPy and Python, is saved too unless `random_state` is False.
    """

    def __init__(self, folder: files.Path, *, random_state: bool = True, **options: Any) -> None:
        """Creates the folder if need be.

        Collective, between steps; waits for the ranks and the disk;
        fails on all: invalid_argument, mismatch, io.
        """
        super().__init__(folder, **options)
        self._optimizers: list[Optimizer] = []
        if random_state:
            gpu = self.team.gpu
            accessors = (lambda: _random_state(gpu), lambda state: _set_random_state(gpu, state))
            self._tracked.append(RankState("global random state", *accessors, optional=True))

    def _track(self, name: str, item: Any) -> None:
        item = getattr(item, "_orig_mod", item)  # What torch.compile has wrapped.
        if isinstance(item, DataParallel):
            self._track_member(name, item.replica)
            self._tracked += [_TrackedModule(item), ExtraState(name, item)]
        elif isinstance(item, Fused):
            self._tracked.append(_TrackedOptimizer(self, name, item))
            accessors = (lambda: _settings_of(item), lambda saved: _set_settings(item, saved))
            self._tracked.append(SharedState(name, *accessors, optional=True))
        else:
            super()._track(name, item)

    def _tracks_module_of(self, engine: Engine) -> bool:
        modules = (each for each in self._tracked if isinstance(each, _TrackedModule))
        return any(each._model._engine is engine for each in modules)

    def _track_engine(self, name: str, engine: Engine) -> None:
        """A module's optimizers share one in the library, which is saved under the first's name."""
        optimizer = engine.joint.synchronise()
        if optimizer in self._optimizers:
            return
        if engine.tensors.has_masters and not self._tracks_module_of(engine):
            warnings.warn(
                f"lockstep: the f32 masters that {name!r} updates are saved with their "
                "DataParallel, which is not tracked, so a resumed run would start from rounded "
                "weights. Track the DataParallel, and not its module.",
                stacklevel=2,
            )
        self._track_member(name, optimizer)
        self._optimizers.append(optimizer)
        resource, tracked = self._resource, self._optimizers

        def let_go() -> None:
            tracked.remove(optimizer)
            if resource.pointer is not None:
                c.python_untrack_optimizer(resource.pointer, optimizer._handle)

        engine.joint.on_rebuild.append(let_go)


def _settings_of(optimizer: Fused) -> list[dict[str, Any]]:
    return list(map(settings_of, optimizer.param_groups))


def _set_settings(optimizer: Fused, saved: list[dict[str, Any]]) -> None:
    for group, settings in zip(optimizer.param_groups, saved):
        group.update(settings)


def _random_state(gpu: int) -> dict[str, Any]:
    state = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if gpu >= 0:
        state["cuda"] = torch.cuda.get_rng_state(gpu)
    if "numpy" in sys.modules:
        state["numpy"] = sys.modules["numpy"].random.get_state()
    return state


def _set_random_state(gpu: int, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if gpu >= 0 and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], gpu)
    if "numpy" in state:
        sys.modules["numpy"].random.set_state(state["numpy"])
