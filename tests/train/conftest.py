import os

import pytest

from support import launch
from train import trainer
from train.trainer import BRIEF


@pytest.fixture(scope="session")
def images():
    return trainer.make_images()


@pytest.fixture(scope="session")
def data(images, tmp_path_factory):
    return trainer.write_hdf5(tmp_path_factory.mktemp("data") / "clean.h5", images)


@pytest.fixture(scope="session")
def small(data):
    """The flags of a run whose epochs are four batches of 25 and one of 3."""
    return ["--data", data, "--hidden", "33,9", "--batch", 25]


@pytest.fixture(scope="session")
def train(mpirun, device):
    """train(3, "--steps", 5) runs lockstep-train, comparing the replicas at every fifth step."""

    def run(ranks, *flags, env=None, status=0, **options):
        env = {"LOCKSTEP_CHECK_EVERY": 5, **(env or {})}
        result = mpirun(ranks, "lockstep-train", *flags, env=env, status=status, **options)
        if status == 0:
            assert f"ranks={ranks} " in result.stdout
            assert f" device={device} " in result.stdout
            transport = {**os.environ, **env}.get("LOCKSTEP_TRANSPORT", "auto")
            assert transport == "auto" or f" transport={transport}" in result.stdout
        return result

    return run


@pytest.fixture(scope="session")
def outcome(train, tmp_path_factory):
    """outcome(data) is what a short run on that data prints, and the bits that it saves."""

    def run(data, **options):
        folder = tmp_path_factory.mktemp("run")
        output = train(1, "--data", data, *BRIEF, "--checkpoint-dir", folder, **options).stdout
        return output, trainer.saved_bits(folder)

    return run


@pytest.fixture(scope="session")
def clean(outcome, data):
    return outcome(data)


@pytest.fixture(scope="session")
def refusal(train):
    """refusal(data) is the one line with which a run refuses that data."""

    def run(data, ranks=1):
        env = launch.NO_HDF5_PLUGINS
        result = train(ranks, "--data", data, *BRIEF, env=env, status=1, timeout=30)
        (line,) = (line for line in result.stderr.splitlines() if line.startswith("lockstep"))
        assert str(data) in line
        assert "HDF5-DIAG" not in result.stderr
        return line

    return run
