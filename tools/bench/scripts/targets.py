"""What each result should reach. Run it on a results.json to print the table again."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import results
from results import Row


@dataclass(frozen=True)
class Speedup:
    """A baseline's time over the library's. The baseline is the fastest that matches."""

    case: str
    device: str | None
    baseline: str
    least: float
    most: float = math.inf
    ranks: range = range(1, sys.maxsize)
    #: Where one link sets both times, a ratio within this fraction of `least` is a tie.
    tie: float = 0

    def fastest(self, row: Row) -> tuple[float, str] | None:
        times = [(ms, name) for name, ms in row.baselines.items() if fnmatch(name, self.baseline)]
        return min(times, default=None)

    def is_tied(self, row: Row) -> bool:
        baseline = self.fastest(row)
        level = self.least * row.ms
        return baseline is not None and abs(baseline[0] - level) < self.tie * level

    def judge(self, row: Row) -> tuple[str, bool | None]:
        if not (baseline := self.fastest(row)):
            return f"no figure for {self.baseline}", None
        ms, name = baseline
        if not (ms > 0 and row.ms > 0):
            return f"no ratio to {name} ({ms:.4g} ms): a time is not positive", False
        ratio = ms / row.ms
        wanted = f"{self.least:.3g}" + (f" to {self.most:.3g}" if self.most < math.inf else "")
        text = f"{ratio:6.2f}x {name} ({ms:.4g} ms), wanted {wanted}"
        return text, self.least <= ratio <= self.most


@dataclass(frozen=True)
class Ceiling:
    """A limit on a figure that is no time."""

    case: str
    figure: str
    most: float
    device: str | None = None
    ranks: range = range(1, sys.maxsize)

    def judge(self, row: Row) -> tuple[str, bool | None]:
        if not row.ms > 0:
            return f"no {self.figure}: the time is not positive", False
        value = row.figures[self.figure]
        return f"{value:6.4g}  {self.figure}, wanted at most {self.most:g}", value <= self.most


TARGETS: list[Speedup | Ceiling] = [
    Speedup("gradients/*f[13][62]_*", "cuda", "device_copy", 0.95),
    Speedup("gradients/*f[13][62]_*", "cuda", "torch_compile", 1),
    Speedup("gradients/*_means", "cpu", "sums", 1, tie=0.03),
    Speedup("gradients/grain_exact", "cuda", "bare_pass", 1 / 1.1),
    Speedup("gradients/reproducible_*", None, "ordinary", 1 / 1.25),
    Speedup("gradients/threads", "cpu", "one_thread", 2.5),
    Speedup("update/gpt2", "cuda", "device_copy", 0.95),
    Speedup("update/gpt2", "cuda", "torch_graph", 1.35),
    Speedup("update/resnet50", "cuda", "device_copy", 0.85),
    Speedup("update/resnet50", "cuda", "torch_graph", 1.55),
    Speedup("update/resnet50", "cpu", "mpi_allreduce_adamw", 2, ranks=range(2, 8)),
    Speedup("update/resnet50", "cpu", "mpi_allreduce_adamw", 3.5, ranks=range(8, sys.maxsize)),
    Speedup("step/network", "cuda", "torch_ddp", 10),
    Speedup("step/network", "cuda", "torch_graph", 1),
    Speedup("step/network", "cpu", "torch_ddp", 2.5),
    Speedup("allreduce/gradients", "cuda", "nccl_allreduce", 1 / 1.03),
    Speedup("allreduce/gradients", "cpu", "mpi_allreduce", 4),
    Speedup("allreduce/gradients", "cpu", "mpi_allreduce_pieces", 2),
    Speedup("allreduce/gradients", "cpu", "torch_gloo", 3),
    Speedup("allreduce/buffer_*", "cpu", "mpi_allreduce", 1),
    Speedup("two_hosts/allreduce/gradients*", "cpu", "mpi_allreduce_pieces", 1),
    Speedup("slow_link/allreduce/gradients*", "cpu", "mpi_allreduce_pieces", 1, tie=0.01),
    Speedup("replicate/gpt2", None, "torch_coalesced", 1),
    Ceiling("replicate/gpt2", "extra_mib", 32),
    Speedup("sparse/*_10M", None, "table_of_1M", 1 / 1.2, 1 / 0.8),
    Speedup("sparse/reduce_*", None, "torch_sparse", 1),
    Speedup("checkpoint/*_stall", "cuda", "torch_async_save*", 2),
    Speedup("checkpoint/*_lost", "cuda", "torch_async_save*", 2),
    Speedup("checkpoint/save_on_disk", None, "write_fsync", 1 / 1.15),
    Speedup("checkpoint/restore", None, "torch_load", 1),
    Speedup("reproducible/grains_1", None, "ordinary", 1 / 1.25),
    Speedup("trace/*", None, "untraced", 1 / 1.02),
    Speedup("growth/[bt]*", None, "linear", 1),
    Ceiling("growth/*_setup", "memory_growth", 10),
    Ceiling("*growth/ready*", "ns", 200),
]


def targets_of(row: Row) -> list[Speedup | Ceiling]:
    return [
        target
        for target in TARGETS
        if fnmatch(row.case, target.case)
        and target.device in (None, row.device)
        and row.ranks in target.ranks
        and not (isinstance(target, Speedup) and target.is_tied(row))
    ]


def missing_peer_baselines(row: Row) -> list[str]:
    """The baselines of PyTorch's that the row's targets name and the row lacks."""
    return [
        target.baseline
        for target in targets_of(row)
        if isinstance(target, Speedup) and target.baseline.startswith("torch_")
        if not target.fastest(row)
    ]


def table(rows: list[Row]) -> str:
    """Each row against each of its targets; a row that has none, with what was measured."""
    lines = []
    for row in rows:
        verdicts = [target.judge(row) for target in targets_of(row)]
        measured = ", ".join(f"{k} {v:.4g}" for k, v in {**row.baselines, **row.figures}.items())
        for text, met in verdicts or [(measured, None)]:
            mark = {True: "met", False: "SHORT", None: ""}[met]
            lines.append(
                f"{mark:5} {row.case:32} {row.device:>4} x{row.ranks:<2} {row.ms:9.4g} ms  {text}"
            )
    return "\n".join(lines)


if __name__ == "__main__":
    print(table([row for path in sys.argv[1:] for row in results.load(Path(path))]))
