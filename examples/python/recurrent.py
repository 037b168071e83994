"""An LSTM learns to add up a sequence, in Lockstep's own loop. Run it again and it resumes.

mpirun -n 3 python recurrent.py EPOCHS FOLDER
"""

import sys

import torch
from torch import Tensor, nn

import lockstep.torch as ls


class Adder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, sequences: Tensor) -> Tensor:
        total: Tensor = self.head(self.lstm(sequences)[0][:, -1])
        return total


epochs, folder = int(sys.argv[1]), sys.argv[2]
team = ls.init()
torch.manual_seed(0)
x = torch.rand(500, 8, 1, device=team.torch_device) - 0.5
y = x.sum(1)

model = ls.DataParallel(Adder().to(team.torch_device), reproducible=True)
optimizer = ls.AdamW(model.parameters(), lr=2e-2, clip=1.0)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30, gamma=0.5)
sampler = ls.Sampler(samples=len(x), batch=64, grain=16, seed=7)
checkpoints = ls.Checkpoints(folder, keep=3)
checkpoints.track(model=model, optimizer=optimizer, sampler=sampler, schedule=schedule)
checkpoints.restore()

while sampler.epoch < epochs:
    for grain in sampler.next():
        model.begin(grain)
        loss = nn.functional.mse_loss(model(x[grain.samples]), y[grain.samples])
        model.add_loss(loss)
        model.backward(loss)
    optimizer.step()
    schedule.step()
    if sampler.batches % sampler.batches_per_epoch == 0:
        checkpoints.save(sampler.batches)
        if team.rank == 0:
            print(f"epoch={sampler.epoch} loss={model.replica.loss()!r}")
