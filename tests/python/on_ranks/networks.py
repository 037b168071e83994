"""The modules that the tests train. As a script, it saves one to a folder."""

import sys
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional


class Untidy(nn.Module):
    """Two inputs and outputs, batch norm, forces, and tied, unused and frozen parameters."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(2, 3, 3, padding=1)
        self.norm = nn.BatchNorm2d(3)
        self.up = nn.Conv2d(5, 1, 1)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.twin = nn.Parameter(torch.zeros(3))  # Its gradient is that of second.bias.
        self.unused = nn.Parameter(torch.ones(2))
        self.frozen = nn.Parameter(torch.rand(3), requires_grad=False)
        self.register_buffer("mask", torch.tensor([True, False, True]))

    def forward(self, image: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        coarse = torch.tanh(self.norm(self.down(functional.avg_pool2d(image, 2))))
        field = self.up(torch.cat([functional.interpolate(coarse, scale_factor=2.0), image], 1))
        position = position.requires_grad_()
        hidden = torch.tanh(self.second(torch.tanh(self.first(position))) + self.twin)
        energy = (hidden * self.frozen * self.mask).sum()
        force = torch.autograd.grad([energy], [position], create_graph=True)[0]
        assert force is not None
        return field, -force


def untidy_batch(samples, height=4, width=6, seed=0, device="cpu"):
    """Inputs, and targets."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(2, height, width), (3,), (1, height, width), (3,)]
    arrays = [torch.randn(samples, *shape, generator=generator).to(device) for shape in shapes]
    return tuple(arrays[:2]), tuple(arrays[2:])


def untidy_loss(outputs, targets):
    return sum(map(functional.mse_loss, outputs, targets))


def untidy():
    torch.manual_seed(0)
    return Untidy()


def noisy():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Dropout(0.5), nn.Linear(64, 2))


def noisy_batch(samples, seed=0, device="cpu"):
    x = torch.randn(samples, 5, generator=torch.Generator().manual_seed(seed)).to(device)
    return x, x[:, :2].sin()


class Quartic(nn.Module):
    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).pow(4).mean()


class Scientific(nn.Module):
    """An embedding, attention, a Fourier layer, and a buffer that is assigned, mostly in f64."""

    def __init__(self):
        super().__init__()
        self.kinds = nn.Embedding(3, 4, dtype=torch.float64)
        self.norm = nn.BatchNorm1d(4, dtype=torch.float64)
        self.modes = nn.Parameter(torch.randn(2, dtype=torch.cfloat))
        self.register_buffer("level", torch.zeros((), dtype=torch.float64))

    def forward(self, x, kind):
        x -= 1
        if self.training:
            self.level = 0.5 * self.level + x.detach().mean()
        hidden = self.norm(x + self.kinds(kind)).view(-1, 1, 2, 2)
        hidden = functional.scaled_dot_product_attention(hidden, hidden, hidden).flatten(1).float()
        spectrum = torch.zeros(x.shape[0], 3, dtype=torch.cfloat, device=x.device)
        spectrum[:, :2] = torch.fft.rfft(hidden)[:, :2] * self.modes
        return torch.fft.irfft(spectrum, 4)


def scientific():
    torch.manual_seed(0)
    return Scientific()


def scientific_loss(scores, labels):
    return functional.cross_entropy(scores, labels) + scores[scores > 0].square().mean()


def scientific_batch(samples, device="cpu"):
    x = torch.randn(samples, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    labels = torch.arange(samples)
    return (x.to(device), (labels % 3).to(device)), (labels % 4).to(device)


def save(folder, device, name):
    import lockstep.torch as ls

    warnings.filterwarnings("error", "lockstep")
    torch.use_deterministic_algorithms(device == "cuda" and name == "noisy")
    torch.backends.cudnn.allow_tf32 = False
    if name == "untidy":
        net, example = untidy(), untidy_batch(3, 8, 12, device=device)
        options = {"loss": untidy_loss, "dynamic": (2, 3)}
        torch.jit.script(net).save(folder / "untidy.pt")
    elif name == "noisy":
        net, example = noisy(), noisy_batch(1, device=device)
        options = {"objective": lambda net, x, y: functional.mse_loss(net(x), y)}
        torch.jit.script(net).save(folder / "noisy.pt")
        torch.jit.script(Quartic()).save(folder / "quartic.pt")
    else:
        net, example = scientific(), scientific_batch(5, device)
        options = {"loss": scientific_loss}
    ls.export(net.to(device), folder / f"{name}.pt2", example, **options)


if __name__ == "__main__":
    save(Path(sys.argv[1]), *sys.argv[2:])
