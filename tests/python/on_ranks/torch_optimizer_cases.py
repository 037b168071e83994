"""lockstep.torch's optimizers, against those of PyTorch."""

import copy
import functools
import io
import itertools

import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import lockstep.torch as ls
from python.on_ranks.models import (
    MODELS,
    Bags,
    assert_alike,
    batch,
    loss_of,
    mine,
    pair,
    train_both,
)

RULES = {
    "SGD": {"lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3},
}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_a_state_dict_goes_to_pytorchs_optimizer_and_comes_from_it(team, name, shard):
    model, reference = pair(team, MODELS["mlp" if shard else "channels-last"])
    ours = getattr(ls, name)(model.parameters(), shard=shard, **RULES[name])
    theirs = getattr(optim, name)(reference.parameters(), **RULES[name])
    assert ours.state_dict()["state"] == {}
    train_both(team, model, reference, [[ours], [theirs]], range(2))
    states = [through_a_file(each.state_dict()) for each in (ours, theirs)]

    ours = getattr(ls, name)(model.parameters(), shard=shard)
    theirs = getattr(optim, name)(reference.parameters())
    ours.load_state_dict(states[1])
    theirs.load_state_dict(states[0])
    train_both(team, model, reference, [[ours], [theirs]], range(2, 4))


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_scheduler_that_also_cycles_the_momentum(team, name):
    model, reference = pair(team)
    optimizers = [
        getattr(kind, name)(each.parameters()) for kind, each in ((ls, model), (optim, reference))
    ]
    schedules = [optim.lr_scheduler.OneCycleLR(each, 0.01, total_steps=6) for each in optimizers]
    for step in range(5):
        train_both(team, model, reference, [[each] for each in optimizers], [step])
        for schedule in schedules:
            schedule.step()


@pytest.mark.parametrize("shard", [False, True])
def test_a_group_is_added_and_a_fixed_setting_changed_without_losing_state(team, shard):
    model, reference = pair(team)
    ours = ls.AdamW(model.module[2].parameters(), lr=0.01, shard=shard)
    theirs = optim.AdamW(reference[2].parameters(), lr=0.01)
    train_both(team, model, reference, [[ours], [theirs]], range(2))
    for optimizer, module in ((ours, model.module), (theirs, reference)):
        optimizer.add_param_group({"params": module[0].parameters(), "lr": 0.1, "weight_decay": 0})
    train_both(team, model, reference, [[ours], [theirs]], range(2, 4))
    ours.param_groups[0]["eps"] = theirs.param_groups[0]["eps"] = 0.1
    train_both(team, model, reference, [[ours], [theirs]], range(4, 6))


@pytest.mark.parametrize("shard", [False, True])
def test_the_whole_gradient_decides_the_clipping_and_whether_to_skip(team, shard):
    model, reference = pair(team)
    ours = ls.SGD(model.parameters(), 0.1, clip=0.5, shard=shard)
    theirs = optim.SGD(reference.parameters(), 0.1)
    for step, spoiled in enumerate([None, *model.parameters(), None]):
        x = batch(team, step)
        loss_of(model, mine(team, x)).backward()
        if spoiled is None:
            loss_of(reference, x).backward()
            assert nn.utils.clip_grad_norm_(reference.parameters(), 0.5) > 0.5
        else:
            spoiled.grad.view(-1)[-1] = torch.inf
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        assert_alike(model, reference, atol=1e-6)


@pytest.mark.parametrize("grains", [False, True])
def test_several_optimizers_each_clip_their_own_part(team, grains):
    model, reference = pair(team)
    first, last = model.module[0], model.module[2]
    ours = [ls.Adam([first.weight], clip=0.01), ls.SGD([last.weight], 0.1, clip=0.5)]
    ours.append(optim.RMSprop([first.bias]))
    theirs = [optim.Adam([reference[0].weight]), optim.SGD([reference[2].weight], 0.1)]
    theirs.append(optim.RMSprop([reference[0].bias]))
    for step in range(3):
        x = batch(team, step)
        if grains:
            model.begin()
        loss_of(model, mine(team, x)).backward()
        loss_of(reference, x).backward()
        nn.utils.clip_grad_norm_(reference[0].weight, 0.01)
        nn.utils.clip_grad_norm_(reference[2].weight, 0.5)
        for optimizer in ours + theirs:
            optimizer.step()
            optimizer.zero_grad()
    assert_alike(model, reference)


@pytest.mark.parametrize("name", ["RMSprop", "Adafactor"])
def test_any_optimizer_is_sharded_by_whole_tensors(team, name):
    if (kind := getattr(optim, name, None)) is None:
        pytest.skip(f"this PyTorch has no {name}")
    model, reference = pair(team)
    ours = ls.Sharded(kind, model.module[0].parameters(), lr=0.01)
    theirs = kind(reference[0].parameters(), lr=0.01)
    train_both(team, model, reference, [[ours], [theirs]], range(2))
    for optimizer, module in ((ours, model.module), (theirs, reference)):
        optimizer.param_groups[0]["lr"] = 0.02
        optimizer.add_param_group({"params": module[2].parameters()})
    train_both(team, model, reference, [[ours], [theirs]], range(2, 4))
    kept = torch.tensor(len(ours._inner))
    team.allreduce(kept)
    assert kept == 4

    states = [through_a_file(each.state_dict()) for each in (ours, theirs)]
    ours.load_state_dict(states[1])
    theirs.load_state_dict(states[0])
    train_both(team, model, reference, [[ours], [theirs]], range(4, 6))


class Counting(optim.Optimizer):
    """Counts its steps in its groups, as a number or in place."""

    def __init__(self, params, **defaults):
        super().__init__(params, {"lr": 0.01, **defaults})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            if "counts" in group:
                group["counts"][0] += 1
                count = group["counts"][0]
            else:
                count = group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter -= group["lr"] * count * parameter.grad


@pytest.mark.parametrize("form", ["absent", "number", "list", "tensor"])
def test_a_sharded_optimizer_may_count_in_its_groups(team, form):
    def groups(module):
        first = {
            "absent": {},
            "number": {"step": 0},
            "list": {"counts": [0]},
            "tensor": {"counts": torch.zeros(1, dtype=torch.float64, device=team.torch_device)},
        }[form]
        return [{"params": module[n].parameters(), **copy.deepcopy(first)} for n in (0, 2)]

    model, reference = pair(team)
    ours, theirs = ls.Sharded(Counting, groups(model.module)), Counting(groups(reference))
    for step in range(4):
        for module, optimizer in ((model.module, ours), (reference, theirs)):
            module[0].requires_grad_(step > 1)
            if step == 3:
                optimizer.param_groups[1].pop("step", None)
        train_both(team, model, reference, [[ours], [theirs]], [step])
    if form == "tensor":
        assert ours.param_groups[0]["counts"].device == team.torch_device
    state = through_a_file(ours.state_dict())
    ours = ls.Sharded(Counting, groups(model.module))
    ours.load_state_dict(state)
    train_both(team, model, reference, [[ours], [theirs]], range(4, 6))


def test_a_sharded_optimizer_goes_on_after_a_step_that_failed(team):
    if team.size > 1:
        pytest.skip("on several ranks a failed update fails the team")
    calls = itertools.count()

    class Failing(Counting):
        def step(self):
            if next(calls) == 1:
                raise MemoryError
            super().step()

    model, _ = pair(team)
    ours = ls.Sharded(Failing, model.parameters())

    def step():
        ours.zero_grad()
        sum(each.sum() for each in model.parameters()).backward()
        ours.step()

    with pytest.raises(MemoryError):
        step()
    ours.param_groups[0]["lr"] = 0.005
    step()
    assert (ours.param_groups[0]["step"], ours.param_groups[0]["lr"]) == (1, 0.005)


def test_a_sharded_optimizer_is_saved_while_an_average_is_swapped_in(team):
    model, reference = pair(team)
    ours = ls.Sharded(optim.RMSprop, model.parameters())
    theirs = optim.RMSprop(reference.parameters())
    train_both(team, model, reference, [[ours], [theirs]], [0])
    weight = model.module[0].weight
    trained, weight.data = weight.data, torch.zeros_like(weight)
    ours.load_state_dict(ours.state_dict())
    weight.data = trained
    assert_alike(model, reference)


def test_what_cannot_be_sharded_is_refused(team):
    class Adapting(Counting):
        def step(self):
            for group in self.param_groups:
                group["distance"] = sum(each.grad.norm().item() for each in group["params"])

    model, _ = pair(team)
    optimizer = ls.Sharded(Adapting, model.parameters())
    loss_of(model, batch(team, 0)).backward()
    with pytest.raises(ls.Error, match="Adapting keeps a value in its group that depends"):
        optimizer.step()
    model, _ = pair(team, Bags)
    with pytest.raises(ls.Error, match="'items.weight' is a sparse embedding. Give it to ls.Adam"):
        ls.Sharded(optim.SparseAdam, model.module.items.parameters())


def bf16_run(team, kind):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2))
    model = ls.DataParallel(module.to(team.torch_device, torch.bfloat16))
    optimizer = kind(model.parameters(), lr=2e-4)

    def train(steps):
        for step in steps:
            optimizer.zero_grad()
            loss_of(model, mine(team, batch(team, step)).bfloat16()).backward()
            optimizer.step()

    return model, optimizer, train


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_a_sharded_optimizers_state_has_the_masters(team, kind):
    sharded = functools.partial(ls.Sharded, kind)
    model, optimizer, train = bf16_run(team, sharded)
    assert optimizer.state_dict()["state"] == {}
    train(range(5))
    resumed, its_optimizer, go_on = bf16_run(team, sharded)
    its_optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.load_state_dict(model.state_dict())
    train(range(5, 15))
    go_on(range(5, 15))
    assert_alike(resumed, model.module, atol=0)


def test_tracking_the_inner_module_warns_that_the_masters_would_be_lost(team, folder):
    model, optimizer, _ = bf16_run(team, ls.AdamW)
    with ls.Checkpoints(folder) as checkpoints:
        checkpoints.track(model=model.module, optimizer=optimizer)
        with pytest.warns(UserWarning, match="DataParallel, which is not tracked"):
            checkpoints.restore()


def test_pytorchs_distributed_checkpoint_saves_and_resumes_without_a_step(team):
    model, reference = pair(team)
    ours, theirs = ls.AdamW(model.parameters(), 0.01), optim.AdamW(reference.parameters(), 0.01)
    train_both(team, model, reference, [[ours], [theirs]], range(2))
    ours.zero_grad()
    state = get_optimizer_state_dict(model, ours)
    assert {each["step"].item() for each in state["state"].values()} == {2}
    ours = ls.AdamW(model.parameters(), 0.01)
    set_optimizer_state_dict(model, ours, state)
    train_both(team, model, reference, [[ours], [theirs]], range(2, 4))
    with pytest.raises(ls.Error, match="no entries to read or write"):
        ours.state[model.module[0].weight] = {}


def test_an_optimizer_made_before_the_wrapper_steps_on_assigned_gradients(team):
    layer = nn.Linear(1, 1, bias=False).to(team.torch_device, torch.bfloat16)
    optimizer = ls.SGD(layer.parameters(), lr=1, ema=0.5)
    with pytest.raises(ls.Error, match="no DataParallel"):
        optimizer.step()
    model = ls.DataParallel(layer)
    layer.weight.data.fill_(
        256
    )  # bf16 has only even numbers above that, so each step needs a master.
    for gradient in (-0.5, float("nan"), -0.5, -0.5, -0.5):
        layer.weight.grad = torch.full_like(layer.weight, gradient)
        optimizer.step()
    assert model.module.weight.item() == 258
    assert optimizer.state_dict()["state"][0]["ema"].item() == 257.53125
    layer.weight.data.fill_(0)
    with optimizer.averaged():
        assert layer.weight.item() == 258
    assert layer.weight.item() == 0


def test_mistakes_are_refused(team):
    model, _ = pair(team)
    with pytest.raises(ls.Error, match="no maximize"):
        ls.Adam(model.parameters(), maximize=True)
    with pytest.raises(ValueError, match="not in the same DataParallel"):
        ls.Adam([*model.parameters(), nn.Parameter(torch.zeros(7))])
    old, new = ls.SGD(model.parameters(), momentum=0.5), ls.Adam(model.parameters())
    with pytest.raises(ls.Error, match="a newer optimizer"):
        old.step()
    state = new.state_dict()
    state["state"] = {0: {"momentum_buffer": torch.zeros(1)}}
    with pytest.raises(ValueError, match="another kind of optimizer"):
        new.load_state_dict(state)
