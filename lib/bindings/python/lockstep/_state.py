"""Turns a state dict into JSON and plain arrays, and back. Reading one runs no code."""

from __future__ import annotations

import base64
import collections
import ctypes
import importlib
import json
import random
import sys
from collections.abc import Mapping
from typing import Any, Callable

from .arrays import Array, borrow, host_array
from .errors import InvalidArgumentError

_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def _is_instance(value: object, module: str, *names: str) -> bool:
    """An object of a module's class exists only if that has been imported, so this imports none."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in names))


def accessors(item: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """The functions that get and set an object's state dict, if it has one."""
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        return item.state_dict, item.load_state_dict
    return None


def random_accessors(item: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """The same for a random generator, or for the module `random` or `numpy.random`."""
    if item is random or isinstance(item, random.Random):
        return item.getstate, item.setstate
    if _is_instance(item, "numpy.random", "Generator"):
        bits = item.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    has_get_state = (
        getattr(item, "__name__", "") == "numpy.random"
        or _is_instance(item, "numpy.random", "RandomState")
        or _is_instance(item, "torch", "Generator")
    )
    return (item.get_state, item.set_state) if has_get_state else None


class Encoder:
    """Gives `text`, and by name the `arrays` that it refers to. Those are in host memory."""

    def __init__(self, name: str, state: Any) -> None:
        self.arrays: dict[str, Array] = {}
        self._name = name
        self.text = json.dumps(self._encode(state, ()))

    def _encode(self, value: Any, keys: tuple[object, ...]) -> Any:
        if _is_instance(value, "numpy", "generic"):
            value = value.item()
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, Mapping):
            kind = type(value).__name__ if type(value) in _MAPPINGS.values() else "dict"
            pairs = value.items()
            return {kind: [[self._encode(k, keys), self._encode(v, (*keys, k))] for k, v in pairs]}
        if isinstance(value, (list, tuple, set, frozenset)):
            items = [self._encode(item, (*keys, place)) for place, item in enumerate(value)]
            kinds = (name for name, kind in _COLLECTIONS.items() if isinstance(value, kind))
            return items if isinstance(value, list) else {next(kinds): items}
        if _is_instance(value, "numpy", "ndarray") and value.dtype.kind in "biufc":
            plain = value.astype(value.dtype.newbyteorder("="), order="C")
            shared = plain.view("u1") if plain.dtype.kind == "b" else plain
            return {"numpy": [self._add(shared, keys), plain.dtype.name]}
        if _is_instance(value, "torch", "Tensor"):
            plain = value.detach().to_dense().cpu().resolve_conj().contiguous()
            return {"torch": [self._add(plain, keys), str(value.dtype).removeprefix("torch.")]}
        raise InvalidArgumentError(
            f"lockstep: {self._name}{''.join(f'[{key!r}]' for key in keys)} is a "
            f"{type(value).__name__}, which could be saved only by pickling it. A state dict may "
            "hold numbers, strings, bytes, arrays, and lists, tuples, sets and dicts of those."
        )

    def _add(self, array: Any, keys: tuple[object, ...]) -> str:
        name = f"{self._name}/{'.'.join(map(str, keys))}"
        while name in self.arrays:
            name += "'"
        self.arrays[name] = borrow(array, name, writes=False)
        return name


def decode(text: str | bytes, arrays: Mapping[str, Array]) -> Any:
    def revive(tagged: dict[str, Any]) -> Any:
        ((kind, content),) = tagged.items()
        if kind == "bytes":
            return base64.b64decode(content)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(content))
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](content)
        return _revive_array(kind, arrays[content[0]], content[1])

    return json.loads(text, object_hook=revive)


def _revive_array(framework: str, array: Array, dtype: str) -> Any:
    shape = array.shape[:-1] if dtype.startswith("complex") else array.shape
    if framework == "numpy":
        return (
            importlib.import_module("numpy").asarray(array).reshape(-1).view(dtype).reshape(shape)
        )
    torch = importlib.import_module("torch")
    return torch.from_dlpack(array).reshape(-1).view(getattr(torch, dtype)).reshape(shape)


def to_bytes(name: str, state: Any) -> bytes:
    """A state as one piece of JSON, with its arrays inside."""
    encoder = Encoder(name, state)
    arrays = {
        key: [a.dtype, a.shape, base64.b64encode(ctypes.string_at(a.address, a.nbytes)).decode()]
        for key, a in encoder.arrays.items()
    }
    return json.dumps([encoder.text, arrays]).encode()


def from_bytes(data: bytes) -> Any:
    text, described = json.loads(data)
    arrays = {}
    for key, (dtype, shape, content) in described.items():
        array = arrays[key] = host_array(dtype, shape)
        (ctypes.c_char * array.nbytes).from_address(array.address).raw = base64.b64decode(content)
    return decode(text, arrays)
