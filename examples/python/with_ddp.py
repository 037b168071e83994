"""A DistributedDataParallel script. with_lockstep.py is the same with five lines changed.

torchrun --nproc-per-node 2 with_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")

torch.manual_seed(0)
x = torch.randn(1200, 16, device=device)
y = (x[:, :4] * x[:, 4:8]).argmax(1)
net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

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
