"""The examples embedding and muon against NumPy, and actor_learner against control theory."""

import math
import re

import h5py
import numpy as np
import pytest

BAG_SIZE, WIDTH = 4, 128


def splitmix(keys):
    bits = (keys + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def embedding_losses(rows, steps, batch):
    """Plain SGD in fp64, on just the rows that occur."""
    bits = splitmix(np.arange(steps * batch * BAG_SIZE))
    rarity = ((bits >> np.uint64(32)) >> (bits % np.uint64(32))).astype(np.int64)
    items, places = np.unique(rows - 1 - rarity % rows, return_inverse=True)
    odd = splitmix(items[:, None] * WIDTH + np.arange(WIDTH)) % np.uint64(2)
    distance = np.where(odd, 0.125, -0.125)
    losses = {}
    for step, bags in enumerate(places.reshape(steps, batch, BAG_SIZE), start=1):
        errors = distance[bags].sum(axis=1)
        losses[step] = 0.5 * (errors**2).sum() / batch
        np.subtract.at(distance, bags, 2 * errors[:, None, :] / batch)
    return losses


def check_embedding(output, table_bytes, steps, batch):
    expected = embedding_losses(table_bytes // (4 * WIDTH), steps, batch)
    losses = {int(step): float(loss) for step, loss in re.findall(r"step=(\d+) loss=(.+)", output)}
    assert losses == pytest.approx({step: expected[step] for step in losses}, rel=1e-5)
    assert losses[steps] < 0.9 * losses[1]
    held = {purpose: float(size) for purpose, size in re.findall(r"(.+): (.+) MiB", output)}
    assert held.pop("values") == pytest.approx(table_bytes / 2**20, abs=1)
    held.pop("transport", None)
    assert sum(held.values()) < 8


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 3])
def test_embedding_follows_numpy(mpirun, ranks):
    result = mpirun(ranks, "embedding", "--size", "32MiB", "--steps", 60, "--batch", 100)
    check_embedding(result.stdout, 32 * 2**20, 60, 100)


@pytest.mark.gpu_only
@pytest.mark.large
def test_embedding_trains_a_table_of_45_gib(mpirun):
    result = mpirun(1, "embedding", "--size", "45GiB", "--steps", 60, "--batch", 100)
    check_embedding(result.stdout, 45 * 2**30, 60, 100)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_actors_and_learner_find_the_optimal_controller(mpirun, ranks):
    output = mpirun(ranks, "actor_learner").stdout
    # The solution of the Riccati equation, which the simulator's time step shifts a little.
    position_gain = math.sqrt(2) - 1
    velocity_gain = math.sqrt(1 + 2 * position_gain)
    snapshot, cost = re.search(r"step=300 snapshot=(\d+) cost=(.+)", output).groups()
    gains = [float(gain) for gain in re.search(r"gains=(.+)", output)[1].split(",")]
    assert int(snapshot) > 0
    assert float(cost) == pytest.approx(math.sqrt(2) * velocity_gain, rel=0.02)
    assert gains == pytest.approx([position_gain, velocity_gain], abs=0.1)


def muon_reference(index, shape, steps):
    """The example's Muon in fp64, with the polynomial applied to the singular values."""
    i = np.arange(math.prod(shape))
    target = (((i + index) % 1009 * (i % 997)) % 101 - 50).reshape(shape) / 1000
    values, momentum = np.zeros(shape), np.zeros(shape)
    for _ in range(steps):
        gradient = values - target
        momentum = 0.95 * momentum + gradient
        u, s, v = np.linalg.svd(gradient + 0.95 * momentum, full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        values = 0.998 * values - 0.02 * max(1, shape[0] / shape[1]) ** 0.5 * (u * s) @ v
    return values, momentum


@pytest.mark.parametrize("ranks", [1, 3])
def test_muon_follows_numpy_sharded_or_not(mpirun, tmp_path, ranks):
    flags = ("--width", 80, "--layers", 1, "--steps", 4, "--save", tmp_path)
    whole, sharded = re.findall(r"loss=(\S+)", mpirun(ranks, "muon", *flags).stdout)
    assert whole == sharded
    with h5py.File(tmp_path / "step-000000004.h5") as file:
        for index, name in enumerate(["0.attention", "0.projection", "0.up", "0.down"]):
            saved = file["parameters"][name]
            values, momentum = muon_reference(index, saved.shape, 4)
            np.testing.assert_allclose(saved, values, atol=1e-5)
            np.testing.assert_allclose(file["optimizer"][name]["momentum"], momentum, atol=1e-4)
