"""Saves a network for lockstep-bench-network, as a package and as TorchScript.

    python networks.py mlp|unet cpu|cuda FOLDER

It prints the arguments for that program.
"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

import torch
from torch import Tensor, nn

import lockstep.torch as ls


def convolutions(inputs: int, outputs: int) -> nn.Module:
    first, second = (nn.Conv2d(each, outputs, 3, padding=1) for each in (inputs, outputs))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


class UNet(nn.Module):
    """Two levels below the top, with 16, 32 and 64 channels."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([convolutions(4, 16), convolutions(16, 32)])
        self.bottom = convolutions(32, 64)
        self.up = nn.ModuleList([convolutions(64 + 32, 32), convolutions(32 + 16, 16)])
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level in self.down:
            skips.append(level(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for level in self.up:
            x = level(torch.cat([nn.functional.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return self.head(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["mlp", "unet"])
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    layers = [nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 20)]
    net = (nn.Sequential(*layers) if options.name == "mlp" else UNet()).to(options.device)
    shape = (64, 20) if options.name == "mlp" else (64, 4, 32, 32)
    x = torch.randn(shape, device=options.device)
    stem = options.folder / options.name
    torch.jit.script(net).save(f"{stem}.pt")
    ls.export(net, f"{stem}.pt2", (x, x), loss=nn.functional.mse_loss)
    sizes = ",".join(map(str, shape))
    print(shlex.join([str(stem), "--input", sizes, "--target", sizes]))


if __name__ == "__main__":
    main()
