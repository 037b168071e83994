"""The libtorch adapter and its example, as the build has made them."""

import re

import pytest

from bindings.torch import against_pytorch

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("libtorch")]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_adapter(mpirun, device, tmp_path, ranks):
    transport = {1: {"LOCKSTEP_TRANSPORT": "auto"}, 2: {"LOCKSTEP_TRANSPORT": "mpi"}, 3: {}}[ranks]
    env = against_pytorch.FAIR | transport
    output = mpirun(ranks, "torch-adapter-test", tmp_path, env=env).stdout
    verdicts = dict(re.findall(r"(?m)^(\w+): (\w+)", output))
    skipped = {name for name, verdict in verdicts.items() if verdict != "passed"}
    assert "gan_with_torchs_own_passes_does_not_leak" in verdicts
    allowed = {"training_follows_torchs_stream"} if device == "cpu" else set()
    overlaps = ranks == (2 if device == "cpu" else 3)
    assert skipped <= allowed | (set() if overlaps else {"buckets_leave_during_the_backward_pass"})


@pytest.mark.parametrize("network", ["gru", "conv"])
def test_example_matches_ddp(program, tmp_path, network):
    ours, _ = against_pytorch.train_both(program("torch-train"), network, 30, 2, tmp_path)
    assert against_pytorch.difference(tmp_path, 30) < against_pytorch.TOLERANCE
    assert float(ours["accuracy"]) > 0.8
