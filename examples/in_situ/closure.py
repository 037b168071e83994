"""Compiles the closure for in_situ.f90, for the GPU if there is one: python closure.py FILE"""

import sys

import torch
from torch import nn

import lockstep.torch as ls

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

if __name__ == "__main__":
    example = torch.zeros(64, 4, device=device), torch.zeros(64, 1, device=device)
    ls.export(net.to(device), sys.argv[1], example, loss=nn.functional.mse_loss)
