#!/usr/bin/env python3
"""Trains Fashion-MNIST for ten epochs with five seeds, and once with each of the modes.

The seeds' median test accuracy must reach 0.88, and every run 0.87. Runs go side by side.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

SEEDS = [f"--seed {seed}" for seed in range(5)]
#: These only do something between ranks.
TEAM_MODES = ["--compress bf16", "--compress fp16", "--shard"]
MODES = ["--precision bf16", "--precision fp16", "--clip 1", *TEAM_MODES]


def accuracy(options: argparse.Namespace, flags: str) -> float:
    ranks = "2" if flags in TEAM_MODES else "1"
    command = ["mpirun", "-n", ranks, "--bind-to", "none", "--oversubscribe", options.program]
    command += ["--data", options.data, "--device", options.device, *flags.split()]
    start = time.monotonic()
    result = subprocess.run(
        command,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    found = re.search(r"(team: .*?)\n.*\n(step=.*=(\S+))\n$", result.stdout, re.DOTALL)
    if result.returncode != 0 or not found:
        print(f"{flags} failed:\n{result.stdout}{result.stderr}", flush=True)
        return 0
    print(f"{flags:17} {found[2]}  {time.monotonic() - start:3.0f} s  {found[1]}", flush=True)
    return float(found[3])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--program", default="lockstep-train")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()

    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda flags: accuracy(options, flags), SEEDS + MODES))
    median = statistics.median(results[: len(SEEDS)])
    print(f"{options.device}: median of the seeds {median:.4f}, worst run {min(results):.4f}")
    return 0 if median >= 0.88 and min(results) >= 0.87 else 1


if __name__ == "__main__":
    sys.exit(main())
