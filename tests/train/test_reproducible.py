"""With --reproducible, checkpoints have the same bits however the run was spread out.

TEST_EPOCH_OF=/usr/share/datasets/fashion-mnist takes a whole epoch of that data set instead.
"""

import os

import pytest

from train import trainer
from train.trainer import also_on_gpu

REPRODUCIBLE = ("--reproducible", "--grain", 32)


@pytest.fixture(scope="module")
def epoch(train, tmp_path_factory):
    """Trains the default network for an epoch, whose last batch has three grains, and saves it."""
    data = os.environ.get("TEST_EPOCH_OF") or trainer.write_hdf5(
        tmp_path_factory.mktemp("data") / "images.h5",
        trainer.make_images(train=6 * 256 + 70, shape=(27, 29), classes=10),
    )

    def run(ranks, *flags, folder=None, steps=None, **options):
        folder = folder or tmp_path_factory.mktemp("run")
        length = ("--steps", steps) if steps else ("--epochs", 1)
        train(ranks, "--data", data, "--checkpoint-dir", folder, *length, *flags, **options)
        return folder

    return run


@pytest.fixture(scope="module")
def on_one_rank(epoch):
    return epoch(1, *REPRODUCIBLE)


@pytest.fixture
def identical(run):
    """The verdict of `lockstep diff`, which h5py must share."""

    def compare(*folders):
        files = [trainer.checkpoints(folder)[-1] for folder in folders]
        status = run("lockstep", "diff", *files, status=None).returncode
        assert status == (1 if trainer.differences(*folders) else 0)
        return status == 0

    return compare


@pytest.mark.parametrize("ranks", [also_on_gpu(2), also_on_gpu(3), 4, 5, 8])
def test_any_number_of_ranks(epoch, on_one_rank, identical, ranks):
    assert identical(epoch(ranks, *REPRODUCIBLE), on_one_rank)


def test_two_hosts(epoch, on_one_rank, identical):
    assert identical(epoch(5, *REPRODUCIBLE, two_hosts=True), on_one_rank)


def test_another_transport_and_bucket_size_and_the_default_grain(epoch, on_one_rank, identical):
    env = {"LOCKSTEP_TRANSPORT": "mpi", "LOCKSTEP_BUCKET": "100KiB"}
    assert identical(epoch(3, "--reproducible", env=env), on_one_rank)


@pytest.mark.gpu
def test_resumed_on_4_then_1_then_3_ranks(epoch, on_one_rank, identical):
    folder = epoch(4, *REPRODUCIBLE, steps=2)
    epoch(1, *REPRODUCIBLE, folder=folder, steps=5)
    assert identical(epoch(3, *REPRODUCIBLE, folder=folder), on_one_rank)


@pytest.mark.gpu
def test_sharded_and_clipped(epoch, on_one_rank, identical):
    clipped = epoch(1, *REPRODUCIBLE, "--clip", 1)
    assert not identical(clipped, on_one_rank)
    assert identical(epoch(3, *REPRODUCIBLE, "--shard", "--clip", 1), clipped)


@pytest.mark.parametrize("precision", ["bf16", also_on_gpu("fp16")])
def test_mixed_precision(epoch, identical, precision):
    flags = (*REPRODUCIBLE, "--precision", precision)
    assert identical(epoch(3, *flags), epoch(1, *flags))


def test_without_the_option_only_the_same_ranks_agree(epoch, identical):
    on_three = epoch(3, "--grain", 32)
    assert identical(epoch(3, "--grain", 32), on_three)
    assert not identical(epoch(1, "--grain", 32), on_three)
