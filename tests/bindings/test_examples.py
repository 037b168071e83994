"""The C and Fortran examples, against NumPy."""

import re

import h5py
import numpy as np
import pytest


def figures(result):
    """One dictionary for each line of NAME=NUMBER pairs."""
    lines = [re.findall(r"(\w+)=(\S+)", line) for line in result.stdout.splitlines()]
    return [{name: float(value) for name, value in line} for line in lines if line]


def read(path, name):
    with h5py.File(path) as file:
        return file[name][()]


def four_heat_steps():
    one = [0.2, 1 - 2 * 0.2 - 0.05, 0.2]
    two = np.convolve(one, one)
    return np.convolve(two, two)


def heated_ring(intervals):
    field = np.zeros(1000)
    for interval in range(intervals):
        bits = (np.arange(1000, dtype=np.uint64) + np.uint64(1000 * interval + 1)) * np.uint64(
            0x9E3779B97F4A7C15
        )
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        field += (bits >> np.uint64(11)) * 2.0**-52 - 1
        field = np.convolve(np.pad(field, 4, "wrap"), four_heat_steps(), "valid")
    return field


def test_heat_learns_its_solver_across_a_restart(mpirun, tmp_path):
    folder = tmp_path / "a run"
    (early,) = figures(mpirun(3, "heat", 10, folder))
    (late,) = figures(mpirun(5, "heat", 150, folder))
    assert (early["learners"], late["learners"], late["interval"]) == (2, 3, 150)
    assert late["loss"] < 1e-20 < early["loss"]
    stencil = read(folder / "step-000000150.h5", "parameters/stencil")
    np.testing.assert_allclose(stencil, four_heat_steps(), rtol=0, atol=1e-10)
    for interval in (10, 50, 100, 150):
        field = read(folder / f"field-{interval:06}.h5", "temperature")
        np.testing.assert_allclose(field, heated_ring(interval), rtol=0, atol=1e-12)


def traces(medium, shot):
    """The example's wave equation, with its indices reversed as they are on disk."""
    now, before, recorded = np.zeros_like(medium), np.zeros_like(medium), []
    for t in range(1, 151):
        u = np.pad(now, 1)
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * now
        now, before = 2 * now - before + medium * laplacian, now
        phase = ((t - 20) / 7) ** 2
        now[3 * shot - 1, 2] += (1 - 2 * phase) * np.exp(-phase)
        recorded.append(now[:, -3])
    return np.array(recorded)


@pytest.mark.usefixtures("fortran")
def test_inversion_finds_the_lens_with_the_same_bits_on_any_ranks(mpirun, tmp_path):
    whole = figures(mpirun(1, "inversion", 20, tmp_path / "whole"))
    medium = read(tmp_path / "whole/step-000000020.h5", "parameters/medium")
    k, i = np.mgrid[1:25, 1:31]
    truth = 0.2 * (1 + np.exp(-((i - 15) ** 2 + (k - 10) ** 2) / 30) / 5)
    misfit = sum(((traces(medium, s) - traces(truth, s)) ** 2).sum() / 2 for s in range(1, 8))
    assert whole[-1]["misfit"] == pytest.approx(misfit, rel=1e-8)
    assert misfit < whole[0]["misfit"] / 1000
    # Waves that all cross from left to right smear the lens along their paths.
    assert np.linalg.norm(medium - truth) < 0.6 * np.linalg.norm(0.2 - truth)

    first = figures(mpirun(3, "inversion", 7, tmp_path / "parts"))
    second = figures(mpirun(2, "inversion", 20, tmp_path / "parts"))
    assert (first, second) == (whole[:8], whole[7:])
    resumed = read(tmp_path / "parts/step-000000020.h5", "parameters/medium")
    assert resumed.tobytes() == medium.tobytes()
