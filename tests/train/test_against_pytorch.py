"""Twenty steps on several ranks end where one process of PyTorch does."""

import numpy as np
import pytest

from train import trainer
from train.trainer import also_on_gpu

torch = pytest.importorskip("torch")

from train.oracle import NearKink, Oracle, trained_off_the_kink  # noqa: E402

RATES = {"adamw": 0.01, "adam": 0.01, "sgd": 0.2, "amsgrad": 0.05}
ROUNDING = 2e-5


@pytest.fixture
def compare(train, images, tmp_path):
    """Checks each tensor's error, relative to how far it has moved, and returns the largest."""

    def run(
        ranks,
        optimizer,
        *flags,
        within=ROUNDING,
        arrays=images,
        batch=25,
        clip=None,
        env=None,
        **more,
    ):
        oracle = trained_off_the_kink(
            arrays, (33, 9), 20, batch, 11, optimizer, RATES[optimizer], clip, **more
        )
        start = oracle.start
        result = train(
            ranks,
            *("--data", trainer.write_hdf5(tmp_path / "data.h5", arrays)),
            *("--init-from", trainer.write_hdf5(tmp_path / "start.h5", start)),
            *("--hidden", "33,9", "--batch", batch, "--steps", 20, "--seed", 11),
            *("--optimizer", optimizer, "--lr", RATES[optimizer], *flags),
            *(("--clip", clip) if clip else ()),
            *("--checkpoint-dir", tmp_path / "run"),
            env=env,
        )
        saved = trainer.saved_state(tmp_path / "run")
        errors = {
            name: np.linalg.norm(saved[f"parameters/{name}"] - expected)
            / np.linalg.norm(expected - start[name])
            for name, expected in oracle.parameters().items()
        }
        assert all(error < within for error in errors.values()), errors

        for name, expected in oracle.average.items() if "ema" in more else ():
            error = np.linalg.norm(saved[f"optimizer/{name}/ema"] - expected)
            assert error < within * np.linalg.norm(expected - start[name])

        step, loss, accuracy = trainer.last_line(result.stdout)
        assert step == 20
        assert loss == pytest.approx(oracle.loss().item(), abs=1e-4 + within / 4)
        if within == ROUNDING:
            assert accuracy == pytest.approx(oracle.accuracy(), abs=1e-4)
        return max(errors.values())

    return run


@pytest.mark.parametrize(
    ("ranks", "optimizer"),
    [
        also_on_gpu(*case) if case in [(1, "adam"), (2, "sgd"), (4, "adamw")] else case
        for case in [
            (ranks, optimizer) for ranks in (1, 2, 3, 4) for optimizer in ("adamw", "adam", "sgd")
        ]
    ],
)
def test_uneven_batches(compare, ranks, optimizer):
    compare(ranks, optimizer)


@pytest.mark.gpu
def test_amsgrad(compare, tmp_path):
    compare(3, "amsgrad")
    saved = trainer.saved_state(tmp_path / "run")
    largest, latest = (saved[f"optimizer/fc1.weight/{s}exp_avg_sq"] for s in ("max_", ""))
    assert (largest > latest * 1.001).any()  # Otherwise Adam would pass too.


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "name", "fall"),
    [(1, "linear", lambda x: 1 - x), (3, "cosine", lambda x: (1 + np.cos(np.pi * x)) / 2)],
    ids=["linear", "cosine"],
)
def test_a_schedule_an_average_and_whole_batches(compare, ranks, name, fall):
    flags = ("--schedule", name, "--warmup", 4, "--ema", 0.8, "--drop-last")

    def schedule(t):
        return (t + 1) / 4 if t < 4 else fall((t - 4) / 16)

    compare(ranks, "adamw", *flags, schedule=schedule, ema=0.8, drop_last=True)


def test_more_ranks_than_samples(compare):
    compare(4, "sgd", arrays=trainer.make_images(train=3))


@pytest.mark.gpu
def test_a_batch_of_many_hundreds_and_many_classes(compare):
    compare(1, "sgd", arrays=trainer.make_images(train=1500, test=300, classes=70), batch=600)


def test_the_same_with_the_kernels_for_an_unknown_cpu(compare):
    arrays = trainer.make_images(train=1500, test=300, classes=70)
    compare(1, "sgd", arrays=arrays, batch=600, env={"OPENBLAS_CORETYPE": "Prescott"})


def test_the_oracle_refuses_data_on_a_kink(images):
    oracle = Oracle(images, hidden=(33, 9))
    with torch.no_grad():
        oracle.model.fc1.bias[5] -= oracle.model.fc1(oracle.data["train/x"][17])[5]
    with pytest.raises(NearKink):
        oracle.train(1, 103, 11, "sgd", 0.2)


@pytest.mark.gpu
def test_grains_shards_and_clipping(compare):
    compare(3, "adamw", "--grain", 4, "--shard", clip=0.02)


@pytest.mark.gpu
def test_through_mpi(compare):
    compare(2, "adamw", env={"LOCKSTEP_TRANSPORT": "mpi"})


@pytest.mark.parametrize(
    ("ranks", "flag", "narrow", "within"),
    [
        also_on_gpu(1, "--precision", "bf16", 0.1),
        (3, "--precision", "bf16", 0.1),
        also_on_gpu(2, "--compress", "bf16", 0.03),
        (3, "--compress", "fp16", 0.01),
    ],
)
def test_16_bits_come_close(compare, ranks, flag, narrow, within):
    assert compare(ranks, "sgd", flag, narrow, within=within) > ROUNDING


@pytest.mark.parametrize("ranks", [also_on_gpu(1), 3])
def test_fp16_skips_steps_until_its_loss_scale_fits(train, small, ranks):
    output = train(ranks, *small, "--precision", "fp16", "--lr", 0.01, "--epochs", 20).stdout
    assert "steps skipped" in output
    _, loss, accuracy = trainer.last_line(output)
    assert loss < 0.2
    assert accuracy > 0.8


def test_16_bit_runs_start_from_the_nearest_values(train, data, tmp_path):
    def start(precision):
        flags = ("--steps", 0, "--precision", precision, "--checkpoint-dir", tmp_path / precision)
        train(1, "--data", data, *flags)
        return torch.tensor(trainer.saved_state(tmp_path / precision)["parameters/fc2.weight"])

    exact = start("fp32")
    assert torch.equal(start("bf16"), exact.bfloat16().float())
    assert torch.equal(start("fp16"), exact.half().float())


@pytest.mark.skipif(not trainer.FASHION_MNIST.is_dir(), reason="needs dataset-fashion-mnist")
def test_one_epoch_of_fashion_mnist(train):
    output = train(2, "--data", trainer.FASHION_MNIST, "--epochs", 1, "--hidden", 64).stdout
    assert "60000 training and 10000 test samples, 784 features, 10 classes" in output
    step, _, accuracy = trainer.last_line(output)
    assert step == 235
    assert accuracy > 0.8
