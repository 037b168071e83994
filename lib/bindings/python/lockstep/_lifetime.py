"""When the library's objects end.

Ranks collect garbage at different times, but must end their objects in one order. So the collector
ends nothing. An object ends in its `close`. If it is dropped instead, it ends when the next object
of its kind is made, if every rank has dropped it by then, or else with its team.
"""

from __future__ import annotations

import ctypes
import gc
import os
import weakref
from types import TracebackType
from typing import Any, ClassVar, TypeVar

from ._library import c
from .arrays import DTYPE, Array
from .errors import Error

SomeHandle = TypeVar("SomeHandle", bound="Handle")

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class Resource:
    """A handle of the C API, and what must outlive it."""

    def __init__(self, kind: str, pointer: int, wrapper: object) -> None:
        self.kind = kind
        self.pointer: int | None = pointer
        self.closed = False
        #: Memory and callbacks that it uses, and the resources of which it holds a part.
        self.needs: list[object] = []
        #: Arrays of its memory that the caller may still use.
        self.views: weakref.WeakSet[Array] = weakref.WeakSet()
        self._wrapper = weakref.ref(wrapper)
        self._born = _forks

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that made it, and so must leave it alone."""
        return self._born != _forks

    @property
    def unused(self) -> bool:
        return (self.closed or self._wrapper() is None) and not self.views

    def destroy(self) -> None:
        pointer, self.pointer, self.closed = self.pointer, None, True
        if pointer is not None and not self.inherited:
            getattr(c, f"{self.kind}_destroy")(ctypes.byref(ctypes.c_void_p(pointer)))


class Handle:
    """An object of the library's. A `with` block closes it."""

    _kind: ClassVar[str]
    _resource: Resource

    def _create(self, function: Any, *arguments: object) -> None:
        pointer = ctypes.c_void_p()
        function(*arguments, ctypes.byref(pointer))
        assert pointer.value is not None
        self._resource = Resource(self._kind, pointer.value, self)

    @property
    def _handle(self) -> int | None:
        resource = self._resource
        if resource.inherited:
            raise Error(
                f"lockstep: this {type(self).__name__} belongs to the process that made it, and "
                "cannot be used in a forked one, such as a DataLoader's worker"
            )
        if resource.closed:
            raise Error(f"lockstep: this {type(self).__name__} has been closed")
        return resource.pointer

    def close(self) -> None:
        """Ends it. Closing it again does nothing.

        Local; waits for the streams of a snapshot's unfinished reads; no errors.
        """
        self._resource.destroy()

    def _close_after(self, error: BaseException) -> None:
        self.close()

    def __enter__(self: SomeHandle) -> SomeHandle:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        is_success = error is None or (isinstance(error, SystemExit) and not error.code)
        self.close() if is_success or error is None else self._close_after(error)

    def __reduce__(self) -> Any:
        raise TypeError(f"lockstep: a {type(self).__name__} cannot be copied or pickled")


class LocalHandle(Handle):
    """One that concerns no other rank, so that the collector may end it."""

    def _create(self, function: Any, *arguments: object) -> None:
        super()._create(function, *arguments)
        weakref.finalize(self, self._resource.destroy).atexit = False


class Members:
    """The objects that have been made from one team, in the same order on every rank."""

    def __init__(self, team: Resource) -> None:
        self._team = team
        self.resources: list[Resource] = []

    def make_room_for(self, *kinds: str) -> None:
        """Collective. A dropped object may hold memory, a folder or a replica that is wanted."""
        if any(resource.kind in kinds for resource in self.resources):
            gc.collect()
            self.sweep()

    def sweep(self) -> None:
        """Collective. Ends the objects that no rank uses any more."""
        flags = [resource.unused for resource in self.resources]
        unused = (ctypes.c_uint8 * len(flags))(*flags)
        if self._team.pointer is not None and c.python_team_usable(self._team.pointer):
            minimum = 1
            c.team_allreduce(self._team.pointer, unused, len(flags), DTYPE("u8"), minimum, None)
        for resource, ends in reversed(list(zip(self.resources, unused))):
            if ends:
                self.end(resource)

    def end(self, resource: Resource) -> None:
        if resource in self.resources:
            self.resources.remove(resource)
        resource.destroy()


class Member(Handle):
    """An object that all ranks of a team make and close together."""

    _members: Members

    def _join(self, members: Members, function: Any, *arguments: object) -> None:
        self._create(function, *arguments)
        self._members = members
        members.resources.append(self._resource)

    def close(self) -> None:
        """Ends it. Closing it again does nothing.

        Collective; waits for the ranks and the disk if a save or a vote is in flight;
        fails on all: io.
        """
        self._members.end(self._resource)

    def _close_after(self, error: BaseException) -> None:
        """The other ranks may not be coming, so its end waits for a later collective call."""
        self._resource.closed = True
