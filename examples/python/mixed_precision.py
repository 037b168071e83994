"""Autocast, a GradScaler and a DistributedSampler, all PyTorch's own.

mpirun -n 2 python mixed_precision.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lockstep.torch as ls

team = ls.init()
torch.manual_seed(0)
images = torch.randn(600, 1, 8, 8)
data = TensorDataset(images, nn.functional.avg_pool2d(images, 4).flatten(1).argmax(1))
sampler: DistributedSampler[int] = DistributedSampler(data)
loader = DataLoader(data, batch_size=20, sampler=sampler, num_workers=1)

net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 4))
model = ls.DataParallel(net.to(team.torch_device).to(memory_format=torch.channels_last))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scaler = torch.amp.GradScaler(team.device)

for epoch in range(4):
    sampler.set_epoch(epoch)
    correct = torch.zeros((), device=team.torch_device)
    for batch in loader:
        x, y = (part.to(team.torch_device) for part in batch)
        with torch.autocast(team.device, torch.float16):
            logits = model(x)
            loss = nn.functional.cross_entropy(logits, y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        correct += (logits.argmax(1) == y).sum()
    dist.all_reduce(correct)
    if team.rank == 0:
        print(f"epoch={epoch} accuracy={correct / len(data):.3f}")
