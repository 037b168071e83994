#!/usr/bin/env python3
"""Runs `lockstep bench` and PyTorch on the same work, and prints each ratio against its target.

Rows join FOLDER/results.json as each part ends, and replace those of an earlier run. A part that
fails or runs out of time is reported, and the rest go on. The exit status is 1 if one did.
A FOLDER that holds results from another machine, or with another --shrink, is refused.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import multiprocessing.connection
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import results
import targets
from results import Row

SUPPORT = Path(__file__).resolve().parents[3] / "tests" / "support"


@dataclass(frozen=True)
class Part:
    """One launch of `lockstep bench`, then one of PyTorch if `peer` is set."""

    label: str
    suite: str
    device: str
    ranks: int
    peer: bool = False
    options: tuple[str, ...] = ()
    #: How two hosts are joined, if it runs on two: a key of LINKS.
    link: str | None = None
    #: Multiplies --seconds.
    stretch: int = 1

    @property
    def name(self) -> str:
        return f"{self.label}-{self.device}-{self.ranks}"


def part_of(suite: str, device: str, ranks: int, peer: bool = False) -> Part:
    return Part(suite, suite, device, ranks, peer)


#: What starts a job on two hosts. On plain loopback the ranks' own copying sets the pace; on the
#: slow link the network does, whose 8 Gbit/s both directions share.
SLOW_LINK = 'tc qdisc add dev lo root tbf rate 8gbit burst 1mb limit 64mb && exec "$@"'
LINKS: dict[str, list[object]] = {
    "two_hosts": [SUPPORT / "two-hosts"],
    "slow_link": [SUPPORT / "two-hosts", "sh", "-c", SLOW_LINK, "sh"],
}
GRADIENTS = ("--only", "gradients")
READY = ("--only", "ready")
#: For a difference of a percent or two.
LONGER = 5
PARTS = [
    part_of("gradients", "cuda", 1, peer=True),
    *(
        Part(f"gradients-{only}", "gradients", "cpu", 2, options=("--only", only))
        for only in ("bf16_means", "f32_means", "reproducible", "threads")
    ),
    *(part_of(suite, "cuda", 1, peer=True) for suite in ("update", "step", "checkpoint")),
    *(part_of(suite, "cuda", 2, peer=True) for suite in ("replicate", "sparse")),
    Part("allreduce", "allreduce", "cuda", 2, stretch=8),
    part_of("reproducible", "cuda", 2),
    Part("ready", "growth", "cuda", 2, options=READY),
    Part("trace", "trace", "cuda", 1, stretch=LONGER),
    *(Part("allreduce", "allreduce", "cpu", n, True, GRADIENTS, stretch=4) for n in (2, 8, 16)),
    *(part_of("update", "cpu", ranks) for ranks in (2, 8)),
    *(part_of("step", "cpu", ranks, peer=True) for ranks in (2, 8)),
    *(Part("buffers", "allreduce", "cpu", n, options=("--only", "buffer")) for n in (2, 8, 16)),
    *(part_of("reproducible", "cpu", ranks) for ranks in (2, 8)),
    *(part_of(suite, "cpu", 2, peer=True) for suite in ("replicate", "sparse")),
    Part("trace", "trace", "cpu", 2, stretch=LONGER),
    part_of("growth", "cpu", 2),
    Part("two_hosts-ready", "growth", "cpu", 2, options=READY, link="two_hosts"),
    *(
        Part(f"{link}-gradients", "allreduce", "cpu", n, False, GRADIENTS, link, LONGER)
        for link, n in (("two_hosts", 2), ("two_hosts", 8), ("slow_link", 2))
    ),
    *(
        Part(f"{link}-{level}", "overlap", "cpu", 2, options=options, link=link)
        for link in LINKS
        for level, options in (("funneled", ()), ("multiple", ("--thread-multiple",)))
    ),
]


def output_of(*command: str) -> str:
    """Empty if there is no such program."""
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def gpu_names() -> list[str]:
    return output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()


def describe_machine(options: argparse.Namespace) -> dict[str, object]:
    cpu = [line for line in output_of("lscpu").splitlines() if line.startswith("Model name")]
    return {
        "cpu": cpu[0].partition(":")[2].strip() if cpu else "",
        "cores": len(os.sched_getaffinity(0)),
        "gpus": gpu_names(),
        "lockstep": output_of(options.lockstep, "--version"),
        "mpi": output_of(*options.mpiexec, "--version").partition("\n")[0],
        "torch": getattr(sys.modules.get("torch"), "__version__", None),
        "shrink": options.shrink,
    }


def obstacle_to_merging(options: argparse.Namespace) -> str | None:
    """Why this run's rows do not belong with those already in the folder, if they do not."""
    if not results.load(options.folder / "results.json"):
        return None
    path = options.folder / "machine.json"
    if not path.exists():
        return "no machine.json says where they were measured"
    theirs = {"shrink": 1, **json.loads(path.read_text(encoding="utf-8"))}
    ours = describe_machine(options)
    for key in ("cpu", "cores", "gpus", "shrink"):
        if theirs.get(key) != ours[key]:
            return f"they have {key} {theirs.get(key)!r}, and this run has {ours[key]!r}"
    return None


def run_lockstep(part: Part, options: argparse.Namespace, folder: Path) -> bool:
    command = [*options.mpiexec, "-n", part.ranks]
    if part.link:
        command = [*LINKS[part.link], *command, "--map-by", "node"]
    if part.device == "cuda" and part.ranks > len(gpu_names()):
        command.append(SUPPORT / "share-gpu")
    command += [options.lockstep, "bench", part.suite, *part.options, "--device", part.device]
    command += ["--json", folder / "rows.json", "--dir", folder]
    command += ["--seconds", part.stretch * options.seconds, "--shrink", options.shrink]
    # A launcher that is killed outright leaves its ranks running, so `timeout` asks first.
    command = ["timeout", "--foreground", "--kill-after=5", options.timeout, *command]
    words = [str(word) for word in command]
    return subprocess.run(words, stdin=subprocess.DEVNULL, check=False).returncode == 0


def run_peer(part: Part, options: argparse.Namespace, folder: Path) -> bool:
    # PyTorch takes seconds to import: this process does it once, and forks the ranks.
    import peer
    import peer_suites

    fork = multiprocessing.get_context("fork")
    peers = [
        peer.Peer(rank, part.ranks, part.device, options.seconds, options.shrink, folder)
        for rank in range(part.ranks)
    ]
    ranks = [fork.Process(target=peer_suites.run, args=(part.suite, one)) for one in peers]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + options.timeout
    while time.monotonic() < deadline and not any(rank.exitcode for rank in ranks):
        running = [rank.sentinel for rank in ranks if rank.exitcode is None]
        if not running:
            return True
        multiprocessing.connection.wait(running, deadline - time.monotonic())
    for rank in ranks:
        rank.kill()
        rank.join()
    return False


def add_peer_figures(rows: list[Row], path: Path) -> bool:
    """Whether every report found its row."""
    all_matched = True
    by_case = {row.case: row for row in rows}
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    for report in map(json.loads, lines):
        row = by_case.get(report["case"])
        if row is None or row.bytes != report["bytes"]:
            print(f"No row of Lockstep's has the same work as PyTorch's {report}")
            all_matched = False
            continue
        row.baselines.update(report["baselines"])
        row.figures.update(report["figures"])
    return all_matched


def run_part(part: Part, options: argparse.Namespace) -> tuple[list[Row], bool]:
    with_peer = part.peer and not options.no_torch
    with tempfile.TemporaryDirectory(prefix="lockstep-bench-", dir=options.dir) as name:
        folder = Path(name).resolve()
        succeeded = run_lockstep(part, options, folder)
        rows = results.load(folder / "rows.json")
        if rows and with_peer:
            succeeded &= run_peer(part, options, folder)
            succeeded &= add_peer_figures(rows, folder / "peer.jsonl")
    for row in rows:
        row.case = "/".join(filter(None, (part.link, part.suite, row.case)))
        if with_peer and (missing := targets.missing_peer_baselines(row)):
            print(f"PyTorch gave no {', '.join(missing)} for {row.case}")
            succeeded = False
    return rows, succeeded


def seconds(text: str) -> float:
    value = float(text)
    if math.isnan(value) or value < 0:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds")
    return value


def parse_options() -> tuple[argparse.Namespace, list[Part]]:
    names = " ".join(part.name for part in PARTS)
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Parts: {names}")
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="takes results.json and machine.json")
    add("parts", nargs="*", metavar="PART", help="names or patterns; by default all that fit")
    add("--lockstep", default="lockstep", help="the command to measure")
    add("--mpiexec", default="mpirun", type=shlex.split, help="the launcher, with its options")
    add("--dir", type=Path, default=".", help="a folder on the disk that checkpoints should use")
    add("--seconds", type=seconds, default=1, help="how long each case's rounds go on")
    add("--shrink", type=int, default=1, help="divides the sizes")
    add("--timeout", type=seconds, default=120, help="seconds for each launch")
    add("--budget", type=seconds, default=math.inf, help="seconds after which no part starts")
    add("--no-torch", action="store_true", help="leave PyTorch out")
    options = parser.parse_intermixed_args()

    if not options.dir.is_dir():
        parser.error(f"--dir {options.dir} is not a folder")
    if obstacle := obstacle_to_merging(options):
        parser.error(f"cannot add to the results in {options.folder}: {obstacle}. Use a new folder")
    for pattern in options.parts:
        if not any(fnmatch(part.name, pattern) for part in PARTS):
            parser.error(f"no part matches {pattern!r}; there are: {names}")
    if options.parts:
        chosen = [p for pattern in options.parts for p in PARTS if fnmatch(p.name, pattern)]
        return options, list(dict.fromkeys(chosen))
    cores, gpus = len(os.sched_getaffinity(0)), gpu_names()
    return options, [p for p in PARTS if p.ranks <= cores and (gpus or p.device == "cpu")]


def main() -> int:
    options, parts = parse_options()
    options.folder.mkdir(parents=True, exist_ok=True)
    path = options.folder / "results.json"
    measured: list[Row] = []
    unfinished = []
    start = time.monotonic()
    for part in parts:
        elapsed = time.monotonic() - start
        if elapsed > options.budget:
            unfinished.append(f"{part.name} (not started)")
            continue
        print(f"== {part.name}, at {elapsed:.0f} s", flush=True)
        rows, succeeded = run_part(part, options)
        measured += rows
        machine = json.dumps(describe_machine(options), indent=2)
        (options.folder / "machine.json").write_text(machine + "\n", encoding="utf-8")
        results.save(path, results.merged(results.load(path), rows))
        if not succeeded:
            unfinished.append(part.name)
    print(f"== after {time.monotonic() - start:.0f} s\n{targets.table(measured)}")
    if unfinished:
        print("Did not finish:", ", ".join(unfinished))
    return 1 if unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
