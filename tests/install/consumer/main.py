"""Takes one step on every rank, saves it in the given folder, and names the library in use."""

import sys
from pathlib import Path

import numpy as np

import lockstep as ls

team = ls.init(device="cpu")
weight = np.zeros(1)
model = ls.Replica([ls.parameter("weight", weight)])
optimizer = ls.Optimizer(model, ls.SGD(lr=1.0))
checkpoints = ls.Checkpoints(sys.argv[1])
checkpoints.track(model=model, optimizer=optimizer)
model.replicate()
model.begin()
model.hand_over("weight", np.array([2.0 * team.rank]))
optimizer.step()
assert weight[0] == 1 - team.size
checkpoints.save(1)
checkpoints.wait()
if team.rank == 0:
    maps = Path("/proc/self/maps").read_text().splitlines()
    (library,) = {line.split(maxsplit=5)[5] for line in maps if "/liblockstep.so" in line}
    print(ls.__version__, team.size, library)
