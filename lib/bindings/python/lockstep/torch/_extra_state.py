"""The part of a module's `state_dict` that its replica lacks."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._tracked import SharedState
from .data_parallel import DataParallel

#: The key that PyTorch gives to the result of `get_extra_state`.
_EXTRA = "_extra_state"


class ExtraState(SharedState):
    """What `get_extra_state` returns, and the buffers that have appeared since the wrapping."""

    def __init__(self, name: str, model: DataParallel) -> None:
        super().__init__(f"{name} extra state", self._collect, self._install, optional=True)
        self._model = model

    def before_save(self, handle: int | None) -> None:
        if self._collect():
            super().before_save(handle)

    def _owners(self) -> dict[str, nn.Module]:
        modules = self._model.module.named_modules()
        return {f"{prefix}.".replace("_orig_mod.", ""): owner for prefix, owner in modules}

    def _collect(self) -> dict[str, dict[str, Any]]:
        known = self._model._live_engine().tensors.known_keys
        state: dict[str, dict[str, Any]] = {}
        for prefix, owner in self._owners().items():
            left_out = owner._non_persistent_buffers_set | known.get(id(owner), set())
            own = {k: v for k, v in owner._buffers.items() if v is not None and k not in left_out}
            if type(owner).get_extra_state is not nn.Module.get_extra_state:
                own[_EXTRA] = owner.get_extra_state()
            if own:
                state[prefix] = own
        return state

    def _install(self, state: dict[str, dict[str, Any]]) -> None:
        owners, device = self._owners(), self._model._live_engine().tensors.device
        for prefix, own in state.items():
            for key, value in own.items():
                if key == _EXTRA:
                    owners[prefix].set_extra_state(value)
                else:
                    owners[prefix].register_buffer(key, value.to(device))
