"""Trains an embedding that takes more than half of the GPU, and so can have no dense gradient.

mpirun -n 2 python embedding.py [SIZE, such as 45GiB]
"""

import sys

import torch
from torch import nn

import lockstep
import lockstep.torch as ls

WIDTH = 128

team = ls.init()
device = team.torch_device
size = torch.tensor(team.free_bytes() // 7 * 4 if team.device == "cuda" else 2**26)
team.allreduce(size, "min")
rows = (lockstep.parse_bytes(sys.argv[1]) if sys.argv[1:] else int(size)) // (4 * WIDTH)

zeros = torch.zeros(rows, WIDTH, device=device)
model = ls.DataParallel(nn.EmbeddingBag.from_pretrained(zeros, freeze=False, sparse=True))
optimizer = ls.SGD(model.parameters(), lr=2000)

torch.manual_seed(team.rank)
for step in range(1, 61):
    # A few items are far more common than the rest, and the batches grow.
    items = rows - (rows ** torch.rand(10 * step, 4, dtype=torch.float64) ** 4).long()
    wanted = (items % 2).float().mean(1, keepdim=True).to(device)
    model.begin()
    loss = (model(items.to(device)) - wanted).square().mean() / 10
    model.add_loss(loss)
    loss.backward()
    optimizer.step()
    if step in (1, 60) and team.rank == 0:
        print(f"step={step} loss={model.replica.loss():.5f}")

if team.rank == 0:
    others = [use for use in team.memory() if use["purpose"] != "transport"]
    held = sum(use["device_bytes"] + use["host_bytes"] for use in others)
    print(f"table_mib={rows * WIDTH * 4 / 2**20:.0f} library_mib={held / 2**20:.1f}")
