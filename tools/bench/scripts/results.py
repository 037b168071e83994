"""The rows that `lockstep bench --json` writes, each case named SUITE/CASE, in one file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Row:
    case: str
    bytes: int
    ranks: int
    device: str
    ms: float
    baselines: dict[str, float]
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str, int]:
        return self.case, self.device, self.ranks


def load(path: Path) -> list[Row]:
    """No rows if there is no such file."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [Row(**row) for row in json.loads(text or "[]")]


def save(path: Path, rows: list[Row]) -> None:
    """One row a line, so that a change of results reads well as a diff."""
    lines = ",\n".join(json.dumps(asdict(row)) for row in rows)
    partial = path.with_suffix(".partial")
    partial.write_text(f"[\n{lines}\n]\n", encoding="utf-8")
    partial.replace(path)


def merged(old: list[Row], new: list[Row]) -> list[Row]:
    """A new row replaces an old one whole: a ratio never mixes two runs."""
    return list({row.key: row for row in old + new}.values())
