"""Networks, against one process of plain PyTorch."""

import copy
import os
import resource
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import lockstep
import lockstep.torch as ls
from python.on_ranks import networks

FILES = Path(os.environ["TEST_NETWORKS"])
torch.backends.cudnn.allow_tf32 = False
both_kinds = pytest.mark.parametrize("suffix", [".pt2", ".pt"])


def load(name, suffix, **options):
    loss = "mse" if suffix == ".pt" else None
    return lockstep.Network(FILES / f"{name}{suffix}", loss=loss, **options)


def values_of(net):
    return {each.name: torch.from_dlpack(net.values(each.name)).clone() for each in net.tensors}


def assert_gradients(net, reference):
    for name, parameter in reference.named_parameters():
        assert net.used(name) == (parameter.grad is not None), name
        if parameter.grad is not None:
            assert_close(torch.from_dlpack(net.gradient(name)), parameter.grad, msg=name)


@both_kinds
def test_training_follows_pytorch(team, suffix):
    device = team.torch_device
    net, reference = load("untidy", suffix), networks.untidy().to(device)
    optimizer = lockstep.Optimizer(net, lockstep.SGD(lr=0.1, momentum=0.9), shard=True)
    stock = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    # Batch norm sees one grain at a time, so each rank's running statistics are its own.
    sizes = [1, 40, 5, 2][: team.size + 1]
    for step, (height, width) in enumerate([(4, 6), (32, 20), (6, 4)]):
        total = 0
        for index, samples in enumerate(sizes):
            inputs, targets = networks.untidy_batch(samples, height, width, step + index, device)
            is_mine = team.rank == max(index - 1, 0)
            if is_mine:
                net.begin(lockstep.Grain(index, samples, last=index > 0))
                net.backward(inputs, targets)
            buffers = copy.deepcopy(reference.norm._buffers)
            loss = networks.untidy_loss(reference(*inputs), targets) * samples / sum(sizes)
            loss.backward()
            total += loss.item()
            if not is_mine:
                reference.norm._buffers.update(buffers)
        optimizer.step()
        stock.step()
        stock.zero_grad()
        assert net.loss() == pytest.approx(total, rel=1e-5)
    for name, value in values_of(net).items():
        assert_close(value, reference.state_dict()[name].to(value.dtype), msg=name)

    inputs, outputs = networks.untidy_batch(7, seed=9, device=device)
    net.forward(inputs, outputs)
    assert_close(outputs, reference.eval()(*inputs))


@both_kinds
def test_the_adjoint_adds_up_over_a_grain_and_gives_the_inputs_gradients(team, suffix):
    device = team.torch_device
    net = load("untidy", suffix, result="sum", loss_scale=8)
    reference = networks.untidy().to(device).eval()
    net.begin()
    for call in range(2 * team.size):
        inputs, seeds = networks.untidy_batch(3 + call, seed=call, device=device)
        leaves = [each.clone().requires_grad_() for each in inputs]
        torch.autograd.backward(reference(*leaves), seeds)
        if call == 2 * team.rank:
            net.backward_from(inputs, seeds)
        elif call == 2 * team.rank + 1:
            found = [torch.empty_like(each) for each in inputs]
            net.backward_from(inputs, seeds, found)
            assert_close(found, [leaf.grad for leaf in leaves])
    net.finish()
    assert_gradients(net, reference)


def test_a_package_of_a_scientific_model_follows_pytorch_and_refuses_what_it_would(alone):
    net = load("scientific", ".pt2", team=alone)
    reference = networks.scientific().to(alone.torch_device)
    (x, kind), labels = networks.scientific_batch(9, alone.torch_device)
    net.begin()
    for wrong, cause in [
        (((x[:1], kind[:1]), labels[:1]), "batch >= 2"),
        (((x, kind.cpu() + 1), labels), "input 2 has the index 3"),
        (((x, kind), labels.cpu() + 1), "target 1 has the index 4"),
    ]:
        with pytest.raises(lockstep.Error, match=cause):
            net.backward(*wrong)
    net.backward((x, kind), labels)
    net.finish()
    networks.scientific_loss(reference(x, kind), labels).backward()  # It changes x.
    gradients = [torch.from_dlpack(net.gradient(name)) for name in ("modes", "kinds.weight")]
    expected = [torch.view_as_real(reference.modes.grad), reference.kinds.weight.grad]
    assert_close(gradients, expected, rtol=1e-5, atol=1e-6)
    assert_close(values_of(net)["level"], reference.level)


@both_kinds
def test_host_arrays_and_misaligned_ones_give_the_same_and_are_left_alone(team, suffix):
    net = load("noisy", suffix, reproducible=True)
    x, _ = networks.noisy_batch(33)
    results = []
    for device in {"cpu", team.device}:
        for offset in (0, 1):
            shifted = torch.empty(x.numel() + 1, device=device)[offset:][: x.numel()].view_as(x)
            y = torch.empty(33, 2, device=device)
            net.forward(shifted.copy_(x), y)
            results.append(y.cpu())
            assert torch.equal(shifted.cpu(), x)
    assert all(torch.equal(each, results[0]) for each in results)
    assert_close(results[0], networks.noisy().eval()(x))


@both_kinds
def test_dropout_follows_the_grains_seed(alone, suffix):
    net = load("noisy", suffix, team=alone)
    x, y = networks.noisy_batch(1, device=alone.torch_device)

    def dropped(seed):
        net.begin(lockstep.Grain(seed=seed))
        net.backward(x, y)
        net.finish()
        mask = (torch.from_dlpack(net.gradient("3.weight"))[0] == 0).tolist()
        net.clear()
        return mask

    masks = [dropped(seed) for seed in (5, 6, 5, 0, 0)]
    assert masks[0] == masks[2]
    assert len(set(map(tuple, masks))) == 4
    assert all(16 < sum(mask) < 48 for mask in masks)


def train_noisy(team, suffix, folder, steps):
    """Resumes from the folder."""
    net = load("noisy", suffix, team=team, reproducible=True)
    optimizer = lockstep.Optimizer(net, lockstep.AdamW(lr=0.01), ema=0.9, clip=1)
    sampler = lockstep.Sampler(100, 30, grain=7, seed=3, team=team)
    x, y = networks.noisy_batch(100, device=team.torch_device)
    with lockstep.Checkpoints(folder, team=team) as checkpoints:
        checkpoints.track(model=net, optimizer=optimizer, sampler=sampler)
        checkpoints.restore()
        while sampler.batches < steps:
            for grain in sampler.next():
                # Every other step has no seeds, and so takes the network's own.
                seed = grain.seed * (sampler.batches % 2)
                net.begin(lockstep.Grain(grain.index, grain.weight, grain.last, seed))
                net.backward(x[grain.samples], y[grain.samples])
            optimizer.step()
        checkpoints.save(steps)
    return net, optimizer


@both_kinds
def test_a_resumed_run_on_any_ranks_has_the_bits_of_one_and_goes_back_to_pytorch(
    team, alone, suffix, folder
):
    whole, _ = train_noisy(alone, suffix, folder / f"alone {team.rank}", 10)
    train_noisy(team, suffix, folder / "parts", 5)
    net, optimizer = train_noisy(team, suffix, folder / "parts", 10)
    trained = values_of(net)
    assert_close(trained, values_of(whole), rtol=0, atol=0)

    module = networks.noisy().to(team.torch_device)
    assert not torch.equal(module[0].weight, trained["0.weight"])
    assert ls.load_parameters(module, folder / "parts") == []
    assert_close(dict(module.state_dict()), trained, rtol=0, atol=0)

    ls.load_parameters(module, folder / "parts", ema=True)
    x, y = networks.noisy_batch(4, device=team.torch_device)
    optimizer.use_average()
    net.forward(x, y)
    assert_close(y, module.eval()(x))
    assert not torch.equal(module[0].weight, trained["0.weight"])
    with pytest.raises(ls.MismatchError, match="/parameters/twin"):
        ls.load_parameters(networks.untidy(), folder / "parts")


def test_snapshots_and_freezing_work_as_on_any_replica(team):
    net = load("noisy", ".pt2")
    optimizer, snapshots = lockstep.Optimizer(net, lockstep.SGD(lr=1)), lockstep.Snapshots(net)
    before = values_of(net)
    net.freeze("0.weight")
    net.begin()
    net.backward(*networks.noisy_batch(8, device=team.torch_device))
    optimizer.step()
    after = values_of(net)
    assert [torch.equal(after[name], before[name]) for name in after] == [True, False, False, False]
    assert snapshots.publish(1)
    net.loss()
    copied = torch.empty(snapshots.nbytes, dtype=torch.uint8, device=team.torch_device)
    assert snapshots.read(copied) == 1
    assert torch.equal(
        copied[snapshots.offset("3.bias") :][:8].view(torch.float32), after["3.bias"]
    )


class Counting(torch.nn.Linear):
    def __init__(self):
        super().__init__(5, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        x -= 1
        return functional.linear(x, self.weight, self.bias)


@pytest.mark.parametrize("loss", ["l1", "quartic.pt"])
def test_torchscript_takes_other_losses_and_keeps_buffers_that_are_assigned(alone, tmp_path, loss):
    module = Counting().to(alone.torch_device)
    torch.jit.script(module).save(tmp_path / "net.pt")
    net = lockstep.Network(
        tmp_path / "net.pt", loss=loss if loss == "l1" else FILES / loss, team=alone
    )
    x, y = networks.noisy_batch(6, device=alone.torch_device)
    net.begin()
    for _ in range(2):
        net.backward(x, y)
        (functional.l1_loss if loss == "l1" else networks.Quartic())(
            module(x.clone()), y
        ).backward()
    net.finish()
    assert_gradients(net, module)
    assert values_of(net)["calls"] == 2


class Stochastic(torch.nn.Linear):
    def forward(self, x):
        return functional.linear(x + torch.randn_like(x), self.weight, self.bias)


def test_noise_in_evaluation_differs_between_calls_and_ranks_and_has_no_adjoint(team, folder):
    if team.rank == 0:
        torch.jit.script(Stochastic(1, 1)).save(folder)
    team.barrier()
    net = lockstep.Network(folder)
    x, outputs = torch.zeros(1, 1), torch.zeros(team.size, 2, 1, 1)
    for output in outputs[team.rank]:
        net.forward(x, output)
    team.allreduce(outputs)
    assert len(outputs.unique()) == 2 * team.size
    net.begin()
    with pytest.raises(lockstep.Error, match="noise as an input"):
        net.backward_from(x, x)
    net.close()


def test_a_traced_dropout_is_reported(alone, tmp_path, capfd):
    load("noisy", ".pt", team=alone)
    assert "torch.jit.trace" not in capfd.readouterr().err
    torch.jit.trace(networks.noisy().eval(), torch.zeros(2, 5)).save(tmp_path / "net.pt")
    lockstep.Network(tmp_path / "net.pt", team=alone)
    assert "torch.jit.trace" in capfd.readouterr().err


@pytest.mark.parametrize("whole_step", [True, False])
def test_a_cuda_graph_trains_as_the_calls_do(team, whole_step):
    if team.device != "cuda":
        pytest.skip("needs a GPU")
    stream = pytest.importorskip("cupy").cuda.Stream(non_blocking=True)
    inputs, targets = networks.untidy_batch(6, seed=team.rank, device=team.torch_device)
    torch.cuda.synchronize()
    arrays = [[lockstep.arrays.borrow(each, "") for each in part] for part in (inputs, targets)]
    results = []
    for captures in (False, True):
        net = load("untidy", ".pt2", stream=stream)
        optimizer = lockstep.Optimizer(net, lockstep.SGD(lr=0.1, momentum=0.9))
        graph = None
        for step in range(5):
            is_captured = captures and step == 1
            if is_captured and whole_step:
                stream.begin_capture()
            if not (graph and whole_step):
                net.begin()
                if is_captured and not whole_step:
                    stream.begin_capture()
                if not graph:
                    net.backward(*arrays)
            if is_captured:
                optimizer.step() if whole_step else None
                graph = stream.end_capture()
            if graph:
                with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                    others = [torch.ones(size, device="cuda") for size in (3, 54, 500) * 9]
                graph.launch(stream)
                stream.synchronize()
                assert all(each.eq(1).all() for each in others)
            optimizer.replayed() if graph and whole_step else optimizer.step()
        stream.synchronize()
        results.append(values_of(net))
        del graph
    assert_close(*results)


@both_kinds
def test_memory_does_not_grow(team, suffix):
    if team.size > 1:
        pytest.skip("one rank is enough")
    net = load("noisy", suffix)
    optimizer = lockstep.Optimizer(net, lockstep.Adam(lr=1e-4))
    x, y = (
        lockstep.arrays.borrow(a, "") for a in networks.noisy_batch(4, device=team.torch_device)
    )

    def held_after(steps):
        for _ in range(steps):
            net.begin()
            net.backward(x, y)
            optimizer.step()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * resource.getpagesize() + torch.cuda.memory_allocated()

    settled = held_after(500)
    assert held_after(5000) - settled < 100_000
