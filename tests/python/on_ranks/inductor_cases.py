"""torch.compile with its default backend, which takes a while to compile."""

import torch
from torch import nn

import lockstep.torch as ls
from python.on_ranks.models import assert_alike, batch, loss_of, mine, pair, train_both


def test_a_compiled_model_trains_in_both_loops(team):
    model, reference = pair(
        team, lambda: nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2))
    )
    compiled = torch.compile(model)
    ours, theirs = ls.SGD(model.parameters(), 0.01), torch.optim.SGD(reference.parameters(), 0.01)
    train_both(team, compiled, reference, [[ours], [theirs]], range(2))
    for step in range(2, 4):
        x = batch(team, step)
        compiled.begin()
        compiled.backward(loss_of(compiled, mine(team, x)))
        ours.step()
        theirs.zero_grad()
        loss_of(reference, x).backward()
        theirs.step()
    assert_alike(model, reference)
