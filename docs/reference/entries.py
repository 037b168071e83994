"""What the readers of Fortran and of Python find."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Entry:
    name: str
    declaration: str
    comment: str
    is_call: bool = True


@dataclass
class Page:
    title: str
    comment: str
    entries: list[Entry] = field(default_factory=list)
    children: list[Page] = field(default_factory=list)
