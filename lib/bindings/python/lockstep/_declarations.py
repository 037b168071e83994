"""Reads the C API's declarations for ctypes, so that the package and the library cannot differ."""

from __future__ import annotations

import ctypes
import re
from typing import Any

_SCALARS: dict[str, Any] = {
    "void": None,
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "size_t": ctypes.c_size_t,
    "double": ctypes.c_double,
    "lockstep_stream": ctypes.c_void_p,
    "lockstep_signals": ctypes.c_int * 8,
}


class Declarations:
    """The constants, structs and functions of some headers. Their names lose the `lockstep_`.

    A pointer to `char` is a C string, and any other pointer is a `c_void_p`. What holds an
    `MPI_Comm` is left out, since that type differs from one MPI to the next.
    """

    def __init__(self, headers: str) -> None:
        text = re.sub(
            r"/\*.*?\*/|^#[^\n]*|\bconst\b|\bstruct (?=\w+\*)", " ", headers, flags=re.S | re.M
        )
        self._types = dict(_SCALARS)
        self._types.update(dict.fromkeys(re.findall(r"typedef int (\w+);", text), ctypes.c_int))
        self._types.update(
            dict.fromkeys(re.findall(r"typedef \w+ \(\*(\w+)", text), ctypes.c_void_p)
        )

        #: Each enumeration's names, in lower case and in the order of their values.
        self.enumerations = [
            re.findall(r"lockstep_(\w+)", body.lower())
            for body in re.findall(r"enum \{(.*?)\}", text, re.S)
        ]
        self.structs: dict[str, Any] = {
            name: type(name, (ctypes.Structure,), {"_fields_": self._fields(body)})
            for name, body in re.findall(r"typedef struct lockstep_(\w+) \{(.*?)\}", text, re.S)
            if "MPI_Comm" not in body
        }
        #: For each function: whether it returns a status, its result, and its arguments.
        self.functions = {
            name: (result == "lockstep_status", self._type_of(result), self._arguments(arguments))
            for result, name, arguments in re.findall(
                r"LOCKSTEP_API\s+([^(]*?)\s*\blockstep_(\w+)\((.*?)\);", text, re.S
            )
            if "MPI_Comm" not in arguments
        }

    def _type_of(self, declaration: str) -> Any:
        base, stars = declaration.replace("*", " ").split()[0], declaration.count("*")
        if stars == 0:
            return self._types[base]
        return ctypes.c_char_p if (base, stars) == ("char", 1) else ctypes.c_void_p

    def _fields(self, body: str) -> list[tuple[str, Any]]:
        fields = []
        for member in body.split(";")[:-1]:
            base, declarators = re.findall(r"(\w+)(.*)", member, re.S)[0]
            for declarator in declarators.split(","):
                fields.append((declarator.strip(" \n*"), self._type_of(f"{base} {declarator}")))
        return fields

    def _arguments(self, text: str) -> list[Any]:
        flat = re.sub(r"\(\*\w+\)\([^)]*\)", "*", text)  # A callback is a pointer.
        return [] if flat == "void" else [self._type_of(each) for each in flat.split(",")]
