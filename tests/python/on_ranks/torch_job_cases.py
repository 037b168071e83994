"""What a PyTorch job has beside its model: collectives, checkpoints, loaders and actors."""

import threading

import h5py
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler, TensorDataset

import lockstep
import lockstep.torch as ls
from python.on_ranks.models import MODELS, batch, loss_of, mine, pair


def test_init_has_bound_pytorch_to_the_teams_gpu_and_opened_no_other(team):
    if team.device != "cuda":
        pytest.skip("needs a GPU")
    assert torch.ones(1, device="cuda").device == team.torch_device
    opened = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    assert list(opened) == [team.gpu]


def test_cupys_arrays_are_taken_and_given_with_no_copy(team):
    if team.device != "cuda":
        pytest.skip("needs a GPU")
    cupy = pytest.importorskip("cupy")
    weights = cupy.full((2, 3), team.rank + 1, cupy.float32)
    team.allreduce(weights, "max")
    model = lockstep.Replica([lockstep.parameter("w", weights)], team=team)
    optimizer = lockstep.Optimizer(model, lockstep.SGD(lr=1))
    assert cupy.asarray(model.values("w")).data.ptr == weights.data.ptr
    model.begin()
    cupy.asarray(model.gradient("w")).fill(2 * team.rank)
    optimizer.step()
    assert weights.tolist() == [[pytest.approx(1)] * 3] * 2


def test_torch_distributed_runs_on_the_team(team):
    rank, size, device = dist.get_rank(), dist.get_world_size(), team.torch_device
    assert (rank, size) == (team.rank, team.size)
    numbers = torch.arange(1.0, size + 1, device=device)
    results = {"SUM": numbers.sum(), "AVG": numbers.mean(), "MAX": size, "PRODUCT": numbers.prod()}
    for name, expected in results.items():
        strided = torch.full((2, 3), rank + 1.0, device=device).T
        dist.all_reduce(strided, getattr(dist.ReduceOp, name), async_op=True).wait()
        assert (strided == expected).all()

    own = numbers[rank : rank + 1].clone()
    whole, parts = torch.zeros_like(numbers), [torch.zeros_like(own) for _ in range(size)]
    dist.all_gather_into_tensor(whole, own)
    dist.all_gather(parts, own)
    assert whole.equal(numbers)
    assert torch.cat(parts).equal(numbers)
    dist.reduce_scatter_tensor(own, numbers)
    assert own == size * (rank + 1)
    dist.all_to_all_single(whole, numbers * (rank + 1))
    assert whole.equal(numbers * (rank + 1))
    dist.scatter(own, list(numbers.split(1)) if rank == size - 1 else None, src=size - 1)
    dist.gather(own * 2, parts if rank == 0 else None)
    assert torch.cat(parts).equal(numbers * (2 if rank == 0 else 1))
    dist.reduce(own, 0)
    assert own == (numbers.sum() if rank == 0 else rank + 1)

    objects, note = [None] * size, [f"from {rank}"]
    dist.all_gather_object(objects, "x" * rank)
    dist.broadcast_object_list(note, src=size - 1)
    assert (objects, note) == (["x" * each for each in range(size)], [f"from {size - 1}"])
    assert list(DistributedSampler(range(2 * size), shuffle=False)) == [rank, rank + size]
    ends = dist.new_group(sorted({0, size - 1}))
    if rank in (0, size - 1):
        dist.broadcast(own.fill_(rank), size - 1, group=ends)
        assert own == size - 1
    dist.barrier()


class Job:
    """Lockstep's own loop, through a DataLoader that reads ahead."""

    def __init__(self, team, folder, kind, workers=0):
        torch.manual_seed(0)
        layers = [MODELS["channels-last"](), nn.Dropout(), nn.Linear(12, 2000), nn.Linear(2000, 2)]
        module = nn.Sequential(*layers).to(team.torch_device)
        self.model = ls.DataParallel(module, team=team, reproducible=True)
        self.optimizer = kind(self.model.parameters(), lr=0.01, clip=1.0)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5])
        self.sampler = ls.Sampler(samples=23, batch=8, grain=2, seed=7, team=team)
        data = TensorDataset(batch(team, 0, rows=23).float().cpu())
        self.loader = self.sampler.loader(data, num_workers=workers)
        self.device = team.torch_device
        self.checkpoints = ls.Checkpoints(folder, team=team)
        self.checkpoints.track(
            model=self.model, optimizer=self.optimizer, sampler=self.sampler, schedule=self.schedule
        )
        self.checkpoints.restore()

    def train_until(self, steps):
        while self.sampler.batches < steps:
            for grains in self.loader:
                for grain, (x,) in grains:
                    self.model.begin(grain)
                    loss_of(self.model, x.to(self.device)).backward()
                self.optimizer.step()
                self.schedule.step()
                if self.sampler.batches == steps:
                    break
        with self.checkpoints:
            self.checkpoints.save(steps)
        return self.model.module.state_dict()


@pytest.mark.parametrize(
    "kind",
    [
        lambda params, **options: ls.AdamW(params, shard=True, **options),
        lambda params, **options: ls.Sharded(torch.optim.RAdam, params, **options),
    ],
    ids=["fused", "sharded"],
)
def test_a_run_resumed_on_other_ranks_has_the_bits_of_one_rank(team, alone, folder, kind):
    Job(team, folder / "parts", kind, workers=1).train_until(2)
    if team.rank == 0:
        Job(alone, folder / "parts", kind).train_until(4)
    team.barrier()
    resumed = Job(team, folder / "parts", kind).train_until(7)
    unbroken = Job(alone, folder / str(team.rank), kind).train_until(7)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    with h5py.File(folder / "parts/step-000000007.h5") as file:
        for name, tensor in resumed.items():
            assert (file["parameters"][name][()] == tensor.cpu().numpy()).all()


def test_pytorchs_optimizer_and_each_ranks_random_state_come_back(team, folder):
    def train(steps, folder):
        model, _ = pair(
            team, lambda: nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.BatchNorm1d(9))
        )
        fused = ls.SGD([model.module[0].bias], momentum=0.9)
        plain = torch.optim.Adam([model.module[0].weight])
        progress = {"step": 0}
        torch.manual_seed(team.rank)
        with ls.Checkpoints(folder) as checkpoints:
            checkpoints.track(model=model, fused=fused, plain=plain, progress=progress)
            checkpoints.restore()
            if progress["step"] > 0:
                checkpoints.save(3)  # The library's optimizer is replaced while this is in flight.
            while progress["step"] < steps:
                if progress["step"] == 3:
                    fused.add_param_group({"params": model.module[2].parameters()})
                loss_of(model, mine(team, batch(team, progress["step"]))).backward()
                for optimizer in (fused, plain):
                    optimizer.step()
                model.zero_grad()
                progress["step"] += 1
            checkpoints.save(steps)
        return dict(model.module.named_parameters())

    train(2, folder / "parts")
    torch.testing.assert_close(
        train(5, folder / "parts"), train(5, folder / "whole"), rtol=0, atol=0
    )


def test_a_module_is_exported_and_loaded(team, folder):
    (first, _), (second, _) = (pair(team, MODELS["channels-last"]) for _ in range(2))
    first.module[1].weight.data.mul_(3)
    ls.export_parameters(first, folder)
    assert ls.load_parameters(second, folder) == []
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_plain_data_loader_is_refused_for_running_ahead():
    with pytest.raises(TypeError, match="sampler.loader"):
        next(iter(torch.utils.data.DataLoader(range(4), batch_sampler=ls.Sampler(4, 2))))


def test_an_actor_sees_only_whole_snapshots(team):
    layer = nn.Linear(300, 300).to(team.torch_device).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    snapshots = ls.Snapshots(ls.DataParallel(layer))
    reader, seen = snapshots.reader(), []

    def act():
        while reader.version != 50:
            if (version := reader.update()) is not None:
                seen.append(all((each == version).all() for each in reader.module.parameters()))

    actor = threading.Thread(target=act, daemon=True)
    actor.start()
    for version in range(1, 51):
        for parameter in layer.parameters():
            parameter.fill_(version)
        while not snapshots.publish(version):
            pass
    actor.join(60)
    assert reader.version == 50
    assert all(seen)
