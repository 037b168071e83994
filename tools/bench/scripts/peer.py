"""One PyTorch rank: its process group, its clock and its input, as `lockstep bench` has them."""

from __future__ import annotations

import json
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

Work = Callable[[], object]
Shape = tuple[int, ...]


def nothing() -> None:
    pass


def gpt2_shapes() -> list[Shape]:
    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(outputs, inputs), (outputs,)]

    width = 768
    norm: list[Shape] = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    perceptron = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(50257, width), (1024, width), *12 * (attention + perceptron), *norm]


def resnet50_shapes() -> list[Shape]:
    def convolution(inputs: int, outputs: int, kernel: int) -> list[Shape]:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes, channels = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(channels, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            shapes += convolution(channels, 4 * width, 1) if block == 0 else []
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def check(right: object, what: str) -> None:
    if not right:
        raise RuntimeError(f"PyTorch's {what} came out wrong")


@dataclass
class CapturedWork:
    graph: torch.cuda.CUDAGraph
    #: Keeps alive the tensors that the graph uses, whose memory PyTorch would give to others.
    work: Work

    def __call__(self) -> None:
        self.graph.replay()


@dataclass
class Peer:
    rank: int
    ranks: int
    device: str
    seconds: float
    shrink: int
    #: Holds the ranks' rendezvous, the checkpoints and the reports.
    folder: Path

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def join(self) -> None:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if self.on_gpu:
            torch.cuda.set_device(self.rank % torch.cuda.device_count())
            if self.ranks > torch.cuda.device_count():
                # As tests/support/share-gpu does for the library.
                os.environ.update(NCCL_HOSTID=f"rank{self.rank}", NCCL_IB_DISABLE="1")
        torch.set_num_threads(self.cores)
        torch.manual_seed(self.rank)
        store = (self.folder / "store").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=self.rank, world_size=self.ranks)

    @property
    def cores(self) -> int:
        return max(1, len(os.sched_getaffinity(0)) // self.ranks)

    def group(self) -> dist.ProcessGroup:
        """NCCL for GPUs, Gloo for CPUs."""
        return dist.new_group(backend="nccl") if self.on_gpu else dist.group.WORLD

    def shrunk(self, size: int) -> int:
        return math.ceil(size / self.shrink)

    def noise(self, shapes: Iterable[Shape]) -> list[torch.Tensor]:
        sizes = [(self.shrunk(first), *rest) for first, *rest in shapes]
        return [torch.empty(size, device=self.device).uniform_(-1, 1) for size in sizes]

    def adamw(
        self, parameters: Iterable[torch.Tensor], captured: bool = False
    ) -> torch.optim.AdamW:
        """The fused kernel, wherever this version has one."""
        if torch.__version__ >= "2.4":
            return torch.optim.AdamW(parameters, fused=True, capturable=captured and self.on_gpu)
        return torch.optim.AdamW(parameters, foreach=True)

    def capture(self, work: Work) -> Work:
        """The launch of `work` as a CUDA graph; on the CPU, `work` itself."""
        if not self.on_gpu:
            return work
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                work()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return CapturedWork(graph, work)

    def largest(self, value: float) -> float:
        if self.ranks == 1:
            return value
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return float(tensor)

    def time(self, work: Work) -> float:
        """Starts the ranks together, and returns the slowest one's milliseconds."""
        self.largest(0)
        if not self.on_gpu:
            begun = time.perf_counter()
            work()
            return self.largest(1e3 * (time.perf_counter() - begun))
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        stop.record()
        stop.synchronize()
        return self.largest(start.elapsed_time(stop))

    def median(self, work: Work, prepare: Work = nothing) -> float:
        """After a round to warm up, from 3 to 201 rounds, as many as fit the time."""

        def once() -> float:
            prepare()
            return self.time(work)

        once()
        deadline = time.monotonic() + self.seconds / 2
        times = [once() for _ in range(3)]
        while len(times) < 201 and self.largest(time.monotonic() - deadline) < 0:
            times.append(once())
        return statistics.median(times)

    def report(self, case: str, size: int, name: str, ms: float, **figures: float) -> None:
        if self.rank == 0:
            line = {"case": case, "bytes": size, "baselines": {name: ms}, "figures": figures}
            with (self.folder / "peer.jsonl").open("a", encoding="utf-8") as file:
                print(json.dumps(line), file=file)
