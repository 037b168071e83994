"""Loads liblockstep, and calls it. ctypes releases the GIL for the length of each call."""

from __future__ import annotations

import ctypes
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._declarations import Declarations
from .errors import InvalidArgumentError, error_of

_HERE = Path(__file__).parent
#: The build writes these two files.
_DECLARED = Declarations((_HERE / "declarations.h").read_text(encoding="utf-8"))
_PATH = str(_HERE / os.fsdecode((_HERE / "library_path").read_bytes().rstrip(b"\n")))


def _load_shared_cuda_libraries() -> None:
    """A process gets one NCCL and one CUDA runtime: whichever it loads first.

    PyTorch's wheel brings its own, and fails on older ones. Lockstep works with any, so it takes
    those if they are installed, even if PyTorch has not been imported yet.
    """
    spec = importlib.util.find_spec("nvidia")
    for folder in spec.submodule_search_locations or [] if spec else []:
        for name in ("libcudart.so.*", "libnccl.so.2"):
            for path in sorted(Path(folder).glob(f"*/lib/{name}")):
                ctypes.CDLL(str(path))


_load_shared_cuda_libraries()
_LIBRARY = ctypes.CDLL(_PATH)
_LIBRARY.lockstep_last_message.restype = ctypes.c_char_p
#: ctypes keeps the GIL for this one, and raises the exception that it sets.
_raise_interrupt = ctypes.PyDLL(_PATH).lockstep_python_raise_interrupt


class Choices:
    """An enumeration of the C API, whose values Python gives by name."""

    def __init__(self, what: str, first: str, prefix: str = "") -> None:
        (names,) = (names for names in _DECLARED.enumerations if names[0] == first)
        self._what = what
        self._names: list[str] = [name.removeprefix(prefix) for name in names]

    def __getitem__(self, value: int) -> str:
        return self._names[value]

    def __call__(self, name: str) -> int:
        if name not in self._names:
            raise InvalidArgumentError(
                f"lockstep: {name!r} is not a valid {self._what}: expected {', '.join(self._names)}"
            )
        return self._names.index(name)


STATUS = Choices("status", "ok", "error_")


def _check_status(status: int, *_call: object) -> None:
    if status != 0:
        message = os.fsdecode(_LIBRARY.lockstep_last_message())
        _raise_interrupt()
        raise error_of(STATUS[status], message)


def _check_accessor(value: Any, *_call: object) -> Any:
    _check_status(_LIBRARY.lockstep_last_status())
    return value


class _Functions:
    """`c.team_barrier(team)` calls `lockstep_team_barrier`, and raises its failure."""

    def __getattr__(self, name: str) -> Any:
        if name not in _DECLARED.functions:
            raise AttributeError(name)
        function: Any = _LIBRARY["lockstep_" + name]
        returns_status, function.restype, function.argtypes = _DECLARED.functions[name]
        function.errcheck = _check_status if returns_status else _check_accessor
        setattr(self, name, function)
        return function


c = _Functions()
structs = _DECLARED.structs


def struct(name: str, /, **fields: object) -> Any:
    """One of the C API's structs. It knows its size, and the fields that are not given are zero."""
    kind = structs[name]
    made = kind(size=ctypes.sizeof(kind)) if hasattr(kind, "size") else kind()
    for field, value in fields.items():
        if not hasattr(kind, field):
            raise AttributeError(f"{name} has no field {field}")
        try:
            setattr(made, field, value)
        except TypeError as error:
            raise TypeError(f"lockstep: {field} cannot be {value!r}: {error}") from None
    return made


def records(name: str, address: int | None) -> Iterator[Any]:
    """The structs of a list that the library has linked through `next`."""
    while address:
        record = structs[name].from_address(address)
        yield record
        address = record.next


def result(kind: Any, function: Any, *arguments: object) -> Any:
    """Calls a function whose last argument takes its result."""
    output = kind()
    function(*arguments, ctypes.byref(output))
    return output.value


def integers(numbers: Any, kind: Any = ctypes.c_int64) -> Any:
    """A C array."""
    numbers = list(numbers)
    return (kind * len(numbers))(*numbers)


def integers_at(address: int | None, count: int) -> list[int]:
    return (ctypes.c_int64 * count).from_address(address)[:] if address and count else []


def to_c(text: str | os.PathLike[str] | None) -> bytes | None:
    """A C string would end at a NUL, and so name something else."""
    if text is None:
        return None
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise InvalidArgumentError(f"lockstep: {text!r} has a NUL character")
    return encoded


def raise_in_c(error: BaseException) -> int:
    """For a callback: makes an exception the failure that it returns to the library."""
    message = f"{type(error).__name__}: {error}".encode(errors="replace").replace(b"\0", b"")
    return int(_LIBRARY.lockstep_raise(STATUS("invalid_state"), message))


def _attach() -> None:
    addresses = {
        name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p)
        for name, _ in structs["python_functions"]._fields_
    }
    c.python_attach(ctypes.byref(struct("python_functions", **addresses)))


_attach()
