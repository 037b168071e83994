"""Actor threads play a bandit with a recent policy, while the learner trains it. Neither waits.

mpirun -n 2 python actors.py
"""

import queue
import threading

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import lockstep.torch as ls
from lockstep.torch.snapshots import Reader

team = ls.init()
device = team.torch_device
model = ls.DataParallel(nn.Linear(4, 4).to(device))
optimizer = ls.Adam(model.parameters(), lr=0.05)
snapshots = ls.Snapshots(model)
episodes: "queue.Queue[tuple[Tensor, ...]]" = queue.Queue(maxsize=4)
done = threading.Event()


def act(reader: Reader) -> None:
    """The reward is 1 for choosing the largest of four numbers."""
    stream = torch.cuda.Stream(device) if team.device == "cuda" else None
    with torch.cuda.stream(stream):
        while not done.is_set():
            reader.update()
            states = torch.randn(64, 4, device=device)
            actions = Categorical(logits=reader.module(states)).sample()
            rewards = (actions == states.argmax(1)).float()
            episodes.put((states.cpu(), actions.cpu(), rewards.cpu()))


actors = [threading.Thread(target=act, args=[snapshots.reader()]) for _ in range(2)]
for actor in actors:
    actor.start()
try:
    for step in range(1, 151):
        states, actions, rewards = (part.to(device) for part in episodes.get())
        chances = Categorical(logits=model(states)).log_prob(actions)
        optimizer.zero_grad()
        ((rewards.mean() - rewards) * chances).mean().backward()
        optimizer.step()
        snapshots.publish(step)
        if step % 50 == 0 and team.rank == 0:
            print(f"step={step} reward={rewards.mean():.2f}")
finally:
    done.set()
    while not episodes.empty():  # An actor may be waiting for room.
        episodes.get()
    for actor in actors:
        actor.join()
