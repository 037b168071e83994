#!/usr/bin/env python3
"""Draws speedups.svg and sizes.svg beside a results.json of compare.py's."""

from __future__ import annotations

import argparse
from pathlib import Path

import matplotlib
import results
import targets
from matplotlib.figure import Figure
from results import Row

FASTER, SLOWER = "#2a6f97", "#e07a1f"
#: Suites that measure an overhead or a growth, not a lead over a peer.
NOT_DRAWN = ("allreduce/buffer", "growth/", "trace/", "reproducible/")


def speedups(rows: list[Row]) -> Figure:
    bars = [
        (row, *baseline)
        for row in rows
        for target in targets.targets_of(row)
        if isinstance(target, targets.Speedup) and not row.case.startswith(NOT_DRAWN)
        if (baseline := target.fastest(row)) and row.ms > 0 and "table_of" not in target.baseline
    ]
    figure = Figure(figsize=(9, 1 + 0.26 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (row, ms, _) in enumerate(bars):
        ratio = ms / row.ms
        axes.barh(place, ratio - 1, left=1, color=FASTER if ratio >= 1 else SLOWER)
        axes.text(1.06 * max(ratio, 1), place, f"{ratio:.2f}", va="center")
    labels = [f"{row.case}, {row.device} x{row.ranks}: {name}" for row, _, name in bars]
    axes.set_yticks(range(len(bars)), labels)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="The baseline's time over Lockstep's", ylim=(len(bars), -1))
    axes.set_xlim(right=1.4 * axes.get_xlim()[1])
    return figure


def sizes(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    buffers = [row for row in rows if row.case.startswith("allreduce/buffer")]
    for ranks in sorted({row.ranks for row in buffers}):
        line = [row for row in buffers if row.ranks == ranks]
        ratios = [row.baselines["mpi_allreduce"] / row.ms for row in line]
        axes.plot([row.bytes for row in line], ratios, "o-", label=f"{ranks} ranks")
    axes.axhline(1, color="k", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks(
        [2**n for n in range(10, 31, 5)], ["1 KiB", "32 KiB", "1 MiB", "32 MiB", "1 GiB"]
    )
    axes.set(title="Team::allreduce on one node", ylabel="MPI_Allreduce's time over Lockstep's")
    axes.set_ylim(bottom=0)
    axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    path = parser.parse_args().results
    rows = results.load(path)
    if not rows:
        parser.error(f"{path} has no results")
    # Text stays text, and the same results give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    has_sizes = any(row.case.startswith("allreduce/buffer") for row in rows)
    for chart in (speedups, sizes) if has_sizes else (speedups,):
        chart(rows).savefig(path.with_name(f"{chart.__name__}.svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
