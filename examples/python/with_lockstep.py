"""with_ddp.py with five lines changed.

mpirun -n 2 python with_lockstep.py
"""

import torch
import torch.distributed as dist
from torch import nn

import lockstep.torch as ls

team = ls.init()
device = team.torch_device

torch.manual_seed(0)
x = torch.randn(1200, 16, device=device)
y = (x[:, :4] * x[:, 4:8]).argmax(1)
net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
model = ls.DataParallel(net)
optimizer = ls.AdamW(model.parameters(), lr=1e-2)

rank, ranks = dist.get_rank(), dist.get_world_size()
for epoch in range(5):
    for rows in torch.randperm(len(x))[rank::ranks].split(60 // ranks):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    with torch.no_grad():
        loss = nn.functional.cross_entropy(model(x[rank::ranks]), y[rank::ranks])
    dist.all_reduce(loss)
    if rank == 0:
        print(f"epoch={epoch} loss={loss / ranks:.5f}")
dist.destroy_process_group()
