"""What lockstep-train should compute, in one process of PyTorch and in f64."""

import contextlib
import functools
import itertools

import numpy as np
import torch

OPTIMIZERS = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}
OPTIMIZERS["amsgrad"] = functools.partial(torch.optim.Adam, amsgrad=True)
#: Over ten times the rounding error of a pre-activation in f32.
KINK_MARGIN = 2e-6


class NearKink(AssertionError):
    """A ReLU's input is so close to 0 that the BLAS's rounding would decide its gradient."""


def require_off_kink(_relu, inputs):
    distance = inputs[0].abs().min().item()
    if distance < KINK_MARGIN:
        raise NearKink(distance)


def scramble(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def derive(seed, index):
    return scramble(scramble(seed) + (index + 1) * 0x9E3779B97F4A7C15)


def shuffled(count, seed, epoch):
    """The sampler's order. Checkpoints of every release rely on it, so this also pins it."""
    keys = [derive(derive(derive(seed, 0), epoch), turn) for turn in range(8)]
    bits = max((count - 1).bit_length(), 6)
    low_size, high_size = 2 ** (bits // 2), 2 ** (bits - bits // 2)

    def place(value):
        while True:
            high, low = divmod(value, low_size)
            for first, second in zip(keys[::2], keys[1::2]):
                high ^= scramble(low + first) % high_size
                low ^= scramble(high + second) % low_size
            value = high * low_size + low
            if value < count:
                return value

    return [place(position) for position in range(count)]


def batches(count, batch, seed, drop_last=False):
    end = count - count % batch if drop_last else count
    for epoch in itertools.count():
        order = shuffled(count, seed, epoch)
        yield from (order[first : first + batch] for first in range(0, end, batch))


class Oracle:
    def __init__(self, images, hidden, seed=0):
        torch.manual_seed(seed)
        torch.set_num_threads(1)
        self.data = {
            name: torch.tensor(values.reshape(len(values), -1) / 255)
            if name.endswith("x")
            else torch.tensor(values.astype(np.int64))
            for name, values in images.items()
        }
        classes = 1 + max(int(images["train/y"].max()), int(images["test/y"].max()))
        widths = [self.data["train/x"].shape[1], *hidden, classes]
        self.model = torch.nn.Sequential()
        for number, (inputs, outputs) in enumerate(zip(widths, widths[1:]), 1):
            if number > 1:
                self.model.add_module(f"relu{number}", torch.nn.ReLU())
            self.model.add_module(f"fc{number}", torch.nn.Linear(inputs, outputs).double())
        # Values that every precision holds exactly. Weights times pixels then sum to a multiple of
        # 1 / (256 * 255), which a bias that is an odd multiple of 1 / 512 cannot cancel.
        for name, parameter in self.model.named_parameters():
            half = 0.5 if name == "fc1.bias" else 0
            parameter.data = ((parameter.data * 256).round() + half) / 256
        self.start = self.parameters()

    def parameters(self):
        return {name: values.numpy().copy() for name, values in self.model.state_dict().items()}

    def loss(self, samples=slice(None)):
        logits = self.model(self.data["train/x"][samples])
        return torch.nn.functional.cross_entropy(logits, self.data["train/y"][samples])

    def accuracy(self):
        guesses = self.model(self.data["test/x"]).argmax(1)
        return (guesses == self.data["test/y"]).double().mean().item()

    def train(
        self, steps, batch, seed, optimizer, lr, clip=None, schedule=None, ema=0, drop_last=False
    ):
        relus = [layer for layer in self.model if isinstance(layer, torch.nn.ReLU)]
        checks = [relu.register_forward_pre_hook(require_off_kink) for relu in relus]
        rule = OPTIMIZERS[optimizer](self.model.parameters(), lr=lr)
        scheduler = torch.optim.lr_scheduler.LambdaLR(rule, schedule or (lambda _: 1))
        self.average = self.parameters()
        order = batches(len(self.data["train/y"]), batch, seed, drop_last)
        for samples in itertools.islice(order, steps):
            rule.zero_grad()
            self.loss(samples).backward()
            if clip:
                assert torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip) > clip
            rule.step()
            scheduler.step()
            for name, values in self.parameters().items():
                self.average[name] = ema * self.average[name] + (1 - ema) * values
        for check in checks:
            check.remove()


def trained_off_the_kink(images, hidden, *training, **options):
    """The oracle after `train(*training)`, from the first start that keeps clear of every kink."""
    for seed in range(200):
        oracle = Oracle(images, hidden, seed)
        with contextlib.suppress(NearKink):
            oracle.train(*training, **options)
            return oracle
    raise NearKink("from every start: use fewer samples or steps")
