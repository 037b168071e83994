"""train.cpp with Python's DistributedDataParallel: the reference for its results and speed.

    mpirun -n 2 python3 ddp.py gru|conv STEPS START.h5 END.h5

It starts from a Lockstep checkpoint, and writes a plain HDF5 file. All ranks share one machine.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from pathlib import Path

import h5py
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

CLASSES, SAMPLES, BATCH = 10, 2048, 64


class Gru(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(32, 128, num_layers=2, batch_first=True)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(inputs)[0][:, -1])


class Conv(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, 3, stride=2, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(32)
        self.conv2 = nn.Conv2d(32, 64, 3, stride=2, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(64)
        self.head = nn.Linear(64 * 4 * 4, CLASSES)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = functional.silu(self.norm1(self.conv1(inputs)))
        return self.head(functional.silu(self.norm2(self.conv2(hidden))).flatten(1))


def noisy_patterns(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(1)
    patterns = torch.randn(CLASSES, *shape)
    labels = torch.randint(CLASSES, (SAMPLES,))
    clean = patterns[labels]
    return clean + 2 * torch.randn_like(clean), labels


def join(rendezvous: Path) -> torch.device:
    """Joins the ranks that Open MPI or MPICH has started, on the device in LOCKSTEP_DEVICE."""
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
    size = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["PMI_SIZE"])
    device, backend = torch.device("cpu"), "gloo"
    if os.environ.get("LOCKSTEP_DEVICE") != "cpu" and torch.cuda.is_available():
        device, backend = torch.device("cuda", rank % torch.cuda.device_count()), "nccl"
        torch.cuda.set_device(device)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=size)
    return device


def optimizer_for(net: nn.Module, device: torch.device) -> torch.optim.Optimizer:
    """PyTorch's fastest form of train.cpp's rule."""
    fastest = {"fused": True} if device.type == "cuda" else {"foreach": True}
    if isinstance(net, Gru):
        return torch.optim.AdamW(net.parameters(), lr=2e-3, **fastest)
    return torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9, **fastest)


def main(name: str, steps: int, start: Path, end: Path) -> None:
    device = join(end.resolve().with_suffix(".rendezvous"))
    rank, size = dist.get_rank(), dist.get_world_size()
    shape = (16, 32) if name == "gru" else (3, 16, 16)
    inputs, labels = (tensor.to(device) for tensor in noisy_patterns(*shape))
    net = Gru() if name == "gru" else Conv()
    with h5py.File(start) as file:
        groups = [file[group] for group in ("parameters", "buffers") if group in file]
        net.load_state_dict({key: torch.tensor(g[key][()]) for g in groups for key in g})
    model = nn.parallel.DistributedDataParallel(net.to(device), gradient_as_bucket_view=True)
    optimizer = optimizer_for(net, device)

    seconds = []
    for step in range(steps):
        began = time.perf_counter()
        first = step * BATCH % SAMPLES
        chosen = torch.arange(first, first + BATCH).chunk(size)[rank].to(device)
        optimizer.zero_grad(set_to_none=True)
        scores = model(inputs.index_select(0, chosen))
        loss = functional.cross_entropy(scores, labels.index_select(0, chosen))
        loss.backward()
        optimizer.step()
        loss.item()
        seconds.append(time.perf_counter() - began)

    if rank == 0:
        with h5py.File(end, "w") as file:
            for key, tensor in net.state_dict().items():
                file[key] = tensor.cpu().numpy()
        print(f"transport={dist.get_backend()} step_ms={1e3 * statistics.median(seconds):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 5 or sys.argv[1] not in ("gru", "conv"):
        sys.exit(__doc__)
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]))
