"""Runs Lockstep's tests on this machine, and ends with a line "N passed, N failed, N skipped"."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

from support import launch

#: The words of TEST_LAUNCHES that name a place to run, each with its device and transport.
PLACES = {
    "serial": ("cpu", "auto"),
    "cpu": ("cpu", "auto"),
    "shm": ("cpu", "shm"),
    "mpi": ("cpu", "mpi"),
    "two-hosts": ("cpu", "auto"),
    "cuda": ("cuda", "auto"),
    "nccl": ("cuda", "nccl"),
    "staged": ("cuda", "mpi"),
}
NCCL_PATHS = ("sockets", "p2p", "p2p-read", "shm")
TRAITS = ("threads", "large", "timeout")
OUTCOMES = ("passed", "failed", "skipped")
#: A last resort: a program's own watchdog ends a case that hangs much sooner.
LAUNCH_TIMEOUT = 3600


@dataclass(frozen=True)
class Launch:
    place: str
    ranks: int

    def __str__(self) -> str:
        return self.place if self.place == "serial" else f"{self.place}:{self.ranks}"

    @property
    def on_gpu(self) -> bool:
        return PLACES[self.place][0] == "cuda"


@dataclass(frozen=True)
class Result:
    tally: Counter[str]
    report: str


Job = Callable[[], Result]


def declared(program: Path) -> dict[str, list[int]]:
    """The words of a program's TEST_LAUNCHES, with their numbers."""
    words = {}
    for word in subprocess.check_output([program, "--launches"], text=True).split():
        key, _, numbers = word.partition(":")
        if key not in PLACES and key not in TRAITS:
            raise ValueError(f'{program}: unknown word "{word}" in TEST_LAUNCHES')
        words[key] = [int(number) for number in numbers.split(",")] if numbers else [1]
    return words


def selected(words: dict[str, list[int]], options: argparse.Namespace) -> Iterator[Launch]:
    if options.threads and "threads" not in words:
        return
    for place, counts in words.items():
        if place not in (options.on or PLACES):
            continue
        for each in (Launch(place, ranks) for ranks in counts):
            wanted = options.ranks is None or each.ranks in options.ranks
            if wanted and (each.on_gpu or not options.gpu):
                yield each


def obstacle(each: Launch, large: bool, options: argparse.Namespace) -> str | None:
    if large and not options.large:
        return "needs --large"
    if each.on_gpu and not launch.gpu_count():
        return "no GPU"
    if each.on_gpu and not options.gpu:
        return "needs --gpu"
    return launch.two_hosts_obstacle() if each.place == "two-hosts" else None


def summary(tally: Counter[str]) -> str:
    return ", ".join(f"{tally[outcome]} {outcome}" for outcome in OUTCOMES)


def execute(label: str, command: list[str], env: dict[str, str], verbose: bool) -> Result:
    """Runs a command that ends with a tally. Any other end is a failure."""
    start = time.monotonic()
    try:
        result = launch.run(command, env, LAUNCH_TIMEOUT)
        output, status = result.stdout + result.stderr, result.returncode
    except TimeoutError as error:
        output, status = str(error), 1
    counts = re.findall(r"^(\d+) passed, (\d+) failed, (\d+) skipped$", output, re.MULTILINE)
    tally = Counter({o: int(counts[-1][i]) for i, o in enumerate(OUTCOMES)} if counts else {})
    if status != 0 or not counts:
        tally["failed"] = max(tally["failed"], 1)

    if tally["failed"] or verbose:
        report = f"$ {' '.join(command)}\n{output.rstrip()}\n"
    else:
        report = "".join(re.findall(r"(?im)^skipped .*\n", output))
    if tally.total():
        verdict = "FAIL" if tally["failed"] else "ok"
        report += f"{verdict:4} {label}: {summary(tally)} in {time.monotonic() - start:.1f} s\n"
    return Result(tally, report)


def environment_of(place: str) -> dict[str, str]:
    device, transport = PLACES[place]
    settings = {"LOCKSTEP_DEVICE": device, "LOCKSTEP_TRANSPORT": transport}
    if place == "mpi":
        settings["LOCKSTEP_PIECE"] = "32KiB"  # So that small models take the paths of large ones.
    return launch.environment(settings)


def program_jobs(name: str, options: argparse.Namespace) -> Iterator[Job]:
    program = launch.PROGRAMS / name
    if not program.exists():
        yield partial(Result, Counter(failed=1), f"FAIL {name}: not built; run `make {name}`\n")
        return
    words = declared(program)
    for each in selected(words, options):
        if reason := obstacle(each, "large" in words, options):
            yield partial(Result, Counter(skipped=1), f"skip {name} {each}: {reason}\n")
            continue
        env = environment_of(each.place)
        command = [str(program), *([f"--run_test={options.case}"] if options.case else [])]
        if each.place != "serial":
            command = launch.mpi_command(each.ranks, command, env, each.place == "two-hosts")
        yield partial(execute, f"{name} {each}", command, env, options.verbose)


def pytest_jobs(name: str, options: argparse.Namespace) -> Iterator[Job]:
    if options.threads:
        return
    if importlib.util.find_spec("pytest") is None:
        reason = f"{sys.executable} has no pytest; set PYTHON to one that has"
        yield partial(Result, Counter(skipped=1), f"skip {name}: {reason}\n")
        return
    command = [sys.executable, "-m", "pytest", str(launch.SCRIPTS / name)]
    command += ["-k", options.case] if options.case else []
    command += ["--large"] if options.large else []
    command += ["--ranks", ",".join(map(str, options.ranks))] if options.ranks else []
    env = environment_of("nccl" if options.gpu else "cpu")
    yield partial(execute, name, command, env, options.verbose)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="lockstep-test", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help="a test, or a part of its path such as team; all by default")
    add("--list", action="store_true", help="name the tests, and run none")
    add("--gpu", action="store_true", help="run the tests of GPU ranks, and not those of the CPU")
    add("--large", action="store_true", help="add the tests that need tens of GB of memory")
    add("--threads", action="store_true", help="only the programs that use several threads")
    add("--ranks", type=numbers, metavar="N,...", help="only launches on so many ranks")
    add("--on", action="append", choices=PLACES, help="only these launches of the C++ tests")
    add("-k", "--case", help="only these cases: Boost.Test's --run_test, or pytest's -k")
    add("--nccl", choices=NCCL_PATHS, help="how NCCL ranks that share a GPU talk")
    add("--wrapper", help="a command to run each rank under, such as compute-sanitizer")
    add("-j", "--jobs", type=int, default=1, metavar="N", help="run so many launches at once")
    add("-v", "--verbose", action="store_true", help="show the output of tests that pass too")
    options = parser.parse_args()

    names = os.environ["TEST_NAMES"].split()
    for suite in options.suites:
        if not matching(names, suite):
            parser.error(f'no test matches "{suite}"; --list names them')
    chosen = {name for suite in options.suites for name in matching(names, suite)}
    options.tests = [name for name in names if name in chosen or not chosen]
    return options


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def matching(names: list[str], suite: str) -> list[str]:
    """The test at this path, as `make check` gives it, or else those with it in their path."""
    exact = [name for name in names if f"/{suite}".endswith(f"/{name}")]
    return exact or [name for name in names if suite in name]


def main() -> int:
    options = parse_arguments()
    if options.list:
        print("\n".join(options.tests))
        return 0
    if options.nccl:
        os.environ["TEST_NCCL"] = options.nccl
    if options.wrapper:
        os.environ["TEST_WRAPPER"] = options.wrapper
    jobs = [
        job
        for name in options.tests
        for job in (pytest_jobs if name.endswith(".py") else program_jobs)(name, options)
    ]
    tally: Counter[str] = Counter()
    launch.unwind_on_sigterm()
    with launch.ending_all(), ThreadPool(options.jobs) as pool:
        for result in pool.imap_unordered(lambda job: job(), jobs):
            print(result.report, end="", flush=True)
            tally += result.tally
    print(summary(tally))
    if tally["failed"]:
        return 1
    return 0 if tally["passed"] else int(os.environ.get("TEST_SKIP_STATUS", "0"))


if __name__ == "__main__":
    sys.exit(main())
