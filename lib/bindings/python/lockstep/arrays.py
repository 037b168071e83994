"""Arrays cross between Python and the library by DLPack, and are never copied."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Union

from ._library import Choices, c, integers, structs
from .errors import InvalidArgumentError

#: A CUDA stream: its address, or that of PyTorch or CuPy. None is the default stream.
Stream = Union[int, Any, None]

DTYPE = Choices("element type", "f16")
#: DLPack's codes for the kinds of number.
_CODES = {"i": 0, "u": 1, "f": 2, "bf": 4}
_COMPLEX, _BOOL = 5, 6
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_READ_ONLY = 1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("dimensions", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A prototype of our own, since those of `ctypes.pythonapi` are shared with other packages."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_capsule_name = _python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_open_capsule = _python_function(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
_new_capsule = _python_function(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)
_increment_references = _python_function("Py_IncRef", None, ctypes.py_object)
_CAPSULE_NAME = b"dltensor"  # A capsule keeps the address of its name.


def stream_address(stream: Stream) -> int:
    if stream is None or isinstance(stream, int):
        return stream or 0
    return int(stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr)


def _split(dtype: str) -> tuple[str, int]:
    """Such as ("bf", 16)."""
    kind = dtype.rstrip("0123456789")
    return kind, int(dtype[len(kind) :])


@dataclass(eq=False)
class Array:
    """Contiguous memory, usually the library's.

    `numpy.asarray`, `cupy.asarray` and any framework's `from_dlpack` give a view of it, which keeps
    it alive. NumPy has no bf16, so `asarray` shows that as uint16.
    """

    address: int
    dtype: str  #: Such as "f32" or "i64".
    shape: tuple[int, ...]
    gpu: int  #: -1 for host memory.
    owner: object  #: Whatever keeps the memory alive.

    @property
    def size(self) -> int:
        """The number of elements. Local; no wait; no errors."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes. Local; no wait; no errors."""
        return self.size * _split(self.dtype)[1] // 8

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self.gpu < 0 else (_CUDA, self.gpu)

    def __dlpack__(self, *, copy: bool | None = None, **_options: object) -> object:
        """The caller orders its own work against the replica's stream, as in C."""
        if copy:
            raise BufferError("lockstep: an Array gives only views")
        kind, bits = _split(self.dtype)
        _increment_references(self)
        tensor = c.python_make_dlpack(
            id(self),
            self.address,
            self.gpu,
            _CODES[kind],
            bits,
            len(self.shape),
            integers(self.shape),
        )
        return _new_capsule(tensor, _CAPSULE_NAME, None)

    def _interface(self, is_there: bool) -> dict[str, object]:
        if not is_there:
            raise AttributeError("the array is in another kind of memory")
        kind, bits = _split(self.dtype.replace("bf", "u"))
        # NumPy takes no null address, even for no elements.
        data = (self.address or id(self), False)
        return {"version": 3, "shape": self.shape, "typestr": f"<{kind}{bits // 8}", "data": data}

    @property
    def __array_interface__(self) -> dict[str, object]:
        return self._interface(self.gpu < 0)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return self._interface(self.gpu >= 0)


def host_array(dtype: str, shape: Sequence[int]) -> Array:
    """New memory, full of zeros."""
    array = Array(0, dtype, tuple(shape), -1, None)
    memory = (ctypes.c_uint64 * (array.nbytes // 8 + 1))()
    array.address, array.owner = ctypes.addressof(memory), memory
    return array


def _refuse(what: str, flaw: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"lockstep: {what} {flaw}")


def _capsule_of(source: Any, stream: Stream) -> object:
    options: dict[str, object] = {}
    if source.__dlpack_device__()[0] in (_CUDA, _MANAGED):
        options["stream"] = stream_address(stream) or 1  # To DLPack, 1 is the default stream.
    try:
        return source.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # That is how a producer from before DLPack 1.0 answers.
        return source.__dlpack__(**options)


def _from_buffer(source: Any, what: str, writes: bool) -> Array:
    try:
        view = memoryview(source)
    except TypeError:
        raise _refuse(what, f"is a {type(source).__name__}, not an array") from None
    letter = view.format.lstrip("@=<")
    kinds = {"f": "efd", "i": "bhilq", "u": "BHILQ?"}
    kind = next((kind for kind, letters in kinds.items() if letter in letters), None)
    if kind is None or not view.c_contiguous or (view.readonly and writes):
        raise _refuse(what, "must be a contiguous array of numbers that can be written")
    holder = ctypes.c_char * view.nbytes
    memory = holder.from_buffer_copy(view) if view.readonly else holder.from_buffer(view)
    return Array(
        ctypes.addressof(memory), f"{kind}{8 * view.itemsize}", view.shape or (), -1, memory
    )


def borrow(source: Any, what: str, *, writes: bool = True, stream: Stream = None) -> Array:
    """The caller's array, which lives as long as the result does.

    Its pending work is ordered ahead of `stream`. A boolean counts as a u8, and a complex number as
    two real ones. `what` names it in an error.
    """
    if isinstance(source, Array):
        return source
    if not hasattr(source, "__dlpack__"):
        return _from_buffer(source, what, writes)
    try:
        capsule = _capsule_of(source.detach() if hasattr(source, "detach") else source, stream)
    except BufferError as error:
        raise _refuse(what, f"cannot be shared: {error}") from None
    name = _capsule_name(capsule)
    address = _open_capsule(capsule, name)
    if name == _CAPSULE_NAME:
        tensor = _DLTensor.from_address(address)
    else:
        versioned = _DLVersioned.from_address(address)
        if writes and versioned.flags & _READ_ONLY:
            raise _refuse(what, "is read-only")
        tensor = versioned.tensor
    if tensor.device_type not in (_CPU, _CUDA, _PINNED, _MANAGED):
        raise _refuse(what, "is neither in host memory nor on a CUDA device")

    shape = tuple(tensor.shape[: tensor.dimensions]) if tensor.dimensions else ()
    if tensor.strides and 0 not in shape:
        for axis, extent in enumerate(shape):
            if extent > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
                raise _refuse(what, "is not contiguous in row-major order")
    kinds = {**{code: kind for kind, code in _CODES.items()}, _COMPLEX: "f", _BOOL: "u"}
    if tensor.code not in kinds or tensor.lanes != 1:
        raise _refuse(what, "has a type of element that the library lacks")
    bits = tensor.bits
    if tensor.code == _COMPLEX:
        shape, bits = (*shape, 2), bits // 2
    gpu = tensor.device_id if tensor.device_type in (_CUDA, _MANAGED) else -1
    return Array(
        (tensor.data or 0) + tensor.byte_offset, f"{kinds[tensor.code]}{bits}", shape, gpu, capsule
    )


class ArrayList(list[Array]):
    """Borrows an array, or a tuple or list of arrays. `records` describes them to the C API."""

    def __init__(self, arrays: Any, what: str, **options: Any) -> None:
        sources = arrays if isinstance(arrays, (tuple, list)) else [arrays]
        super().__init__(borrow(source, what, **options) for source in sources)
        self._shapes = [integers(array.shape) for array in self]
        records = (
            (array.address, DTYPE(array.dtype), len(shape), ctypes.addressof(shape))
            for array, shape in zip(self, self._shapes)
        )
        self.records = (structs["array_view"] * len(self))(*records)
