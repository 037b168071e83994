"""DataParallel in both of its loops, against one process of plain PyTorch."""

import copy
import random
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import lockstep.torch as ls
from python.on_ranks import batch_norm_kernels
from python.on_ranks.models import (
    MODELS,
    Bags,
    Experts,
    assert_alike,
    batch,
    loss_of,
    mine,
    pair,
    train_both,
)

KINDS = {"torch": torch.optim.AdamW, "fused": ls.AdamW}
both_kinds = pytest.mark.parametrize("kind", KINDS)


def adamws(kind, model, reference):
    return KINDS[kind](model.parameters(), lr=0.01), torch.optim.AdamW(reference.parameters(), 0.01)


def assert_same_gradients(model, reference):
    gradients = [{n: p.grad for n, p in m.named_parameters()} for m in (model.module, reference)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-12)


@both_kinds
@pytest.mark.parametrize("name", MODELS)
def test_ddps_loop(team, name, kind):
    model, reference = pair(team, MODELS[name], bucket_cap_mb=0.01, find_unused_parameters=True)
    train_both(
        team, model, reference, [[each] for each in adamws(kind, model, reference)], range(3)
    )
    assert_same_gradients(model, reference)


@both_kinds
@pytest.mark.parametrize("name", ["mlp", "untidy", "reentrant", "channels-last"])
def test_uneven_grains_and_ranks_with_none(team, name, kind):
    model, reference = pair(team, MODELS[name])
    ours, theirs = adamws(kind, model, reference)
    sampler, x = ls.Sampler(samples=13, batch=11, grain=3, shuffle=False), batch(team, 0, rows=13)
    for rows in [x[:11], x[11:]] * 2:
        for grain in sampler.next():
            model.begin(grain)
            loss = loss_of(model, x[grain.samples])
            model.add_loss(loss)
            (loss / 4).backward()
            (loss_of(model, x[grain.samples]) * 0.75).backward()
        assert kind == "torch" or all(parameter.grad is None for parameter in model.parameters())
        if kind == "torch":
            model.finish()
            model.finish()
        ours.step()
        expected = loss_of(reference, rows)
        assert model.replica.loss() == pytest.approx(expected.item())
        expected.backward()
        theirs.step()
        theirs.zero_grad()
    assert_alike(model, reference)


@pytest.fixture(scope="module")
def remote(team):
    """A team that reduces during the backward pass, which CPU ranks in shared memory do not."""
    if team.device == "cuda":
        yield team
    else:
        with ls.Team(device="cpu", transport="mpi") as over_mpi:
            yield over_mpi


@both_kinds
@pytest.mark.parametrize("name", ["mlp", "untidy", "checkpointed", "channels-last"])
def test_a_final_pass_overlaps_the_reduction(remote, name, kind):
    model, reference = pair(remote, MODELS[name], bucket_cap_mb=0.01)
    ours, theirs = adamws(kind, model, reference)
    sampler = ls.Sampler(samples=13, batch=11, grain=3, shuffle=False, team=remote)
    x, before = batch(remote, 0, rows=13), remote.counters()["early_buckets"]
    for rows in [x[:11], x[11:]] * 2:
        for grain in sampler.next():
            model.begin(grain)
            (loss_of(model, x[grain.samples]) / 4).backward()
            loss = loss_of(model, x[grain.samples])
            model.backward(loss * 0.75)
            model.add_loss(loss)
        if kind == "torch":
            model.finish()
        ours.step()
        ours.zero_grad()
        expected = loss_of(reference, rows)
        assert model.replica.loss() == pytest.approx(expected.item())
        expected.backward()
        theirs.step()
        theirs.zero_grad()
    assert_alike(model, reference)
    if name == "mlp" and remote.size > 1:
        assert remote.counters()["early_buckets"] > before
    model.close()


def test_a_final_pass_hands_over_a_tables_rows(remote):
    model, reference = pair(remote, Bags)
    ours, x = ls.SGD(model.parameters(), lr=0.1), batch(remote, 0)
    model.begin()
    model.backward(loss_of(model, mine(remote, x)))
    ours.step()
    loss_of(reference, x).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    assert_alike(model, reference)
    model.close()


def test_half_of_a_final_pass_is_never_applied(team):
    with team.subteam([team.rank]) as alone:
        model, _ = pair(alone)
        optimizer = ls.SGD(model.parameters())
        model.module[0].weight.register_hook(lambda _: 1 / 0)
        model.begin()
        with pytest.raises(ZeroDivisionError):
            model.backward(loss_of(model, batch(alone, 0)))
        with pytest.raises(ls.Error, match="failed after some of its gradients had left"):
            optimizer.step()


@pytest.mark.parametrize("call", ["finish", "begin"])
def test_half_of_a_pass_in_ddps_loop_is_never_reduced(team, call):
    with team.subteam([team.rank]) as alone:
        model, _ = pair(alone)
        optimizer = ls.SGD(model.parameters())
        loss_of(model, batch(alone, 0)).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.module[0].weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss_of(model, batch(alone, 1)).backward()
        with pytest.raises(ls.Error, match="failed after some of its gradients had left"):
            getattr(model, call)()


def test_nothing_can_follow_a_final_pass(team):
    model, _ = pair(team)
    x = batch(team, 0)
    with pytest.raises(ls.Error, match="backward came outside a grain"):
        model.backward(loss_of(model.module, x))
    model.begin()
    model.backward(loss_of(model, x))
    with pytest.raises(ls.Error, match="got another gradient after model.backward"):
        loss_of(model, x).backward()
    with pytest.raises(ls.Error, match="zero_grad came after model.backward"):
        model.zero_grad()
    model.finish()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_add_up_over_passes_with_and_without_no_sync(team, set_to_none):
    model, reference = pair(team, MODELS["untidy"])
    for _ in range(2):
        first, second, third = (batch(team, step) for step in range(3))
        with model.no_sync():
            loss_of(model, mine(team, first)).backward()
        loss = loss_of(model, mine(team, second)) + loss_of(model, mine(team, third))
        loss.backward(retain_graph=True)
        loss.backward()
        for x in (first, second, third, second, third):
            loss_of(reference, x).backward()
        assert_same_gradients(model, reference)
        model.zero_grad(set_to_none)
        reference.zero_grad(set_to_none)


@pytest.mark.parametrize("options", [{}, {"reproducible": True}], ids=["plain", "reproducible"])
def test_no_gradient_of_an_earlier_step_is_left_in_a_later_one(team, remote, options):
    """Each step, every rank uses some of the experts, in either loop. Some steps freeze one."""
    for ranks in dict.fromkeys([team, remote]):
        model, reference = pair(ranks, Experts, bucket_cap_mb=0.001, **options)
        dice = random.Random(7)
        for step in range(24):
            if dice.random() < 0.2:
                place = dice.randrange(4)
                for module in (model.module, reference):
                    expert = module.experts[place]
                    expert.requires_grad_(not expert.bias.requires_grad)
            routes = [dice.sample(range(4), dice.randrange(3)) for _ in range(ranks.size)]
            parts = batch(ranks, step).chunk(ranks.size)
            model.zero_grad()
            if begins := dice.random() < 0.2:
                model.begin()
            model(parts[ranks.rank], routes[ranks.rank]).backward()
            if begins:
                model.finish()
            reference.zero_grad()
            (sum(map(reference, parts, routes)) / ranks.size).backward()
            assert_same_gradients(model, reference)


@both_kinds
def test_parameters_are_frozen_and_thawed(team, kind):
    def make():
        module = MODELS["mlp"]()
        module[0].requires_grad_(False)
        return module

    model, reference = pair(team, make)
    optimizers = [[each] for each in adamws(kind, model, reference)]
    for step, frozen in enumerate([0, 2, None, 0]):
        for module in (model.module, reference):
            for place in (0, 2):
                module[place].requires_grad_(place != frozen)
        train_both(team, model, reference, optimizers, [step])


@both_kinds
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_parameter_that_is_frozen_with_a_gradient_is_still_updated(team, kind, set_to_none):
    model, reference = pair(team)
    for each, optimizer in zip((model, reference), adamws(kind, model, reference)):
        layer = getattr(each, "module", each)[0]
        for step, trains in enumerate([True, False, True, False]):
            x = mine(team, batch(team, step)) if each is model else batch(team, step)
            optimizer.zero_grad(set_to_none)
            for trains_now in (trains, False):
                layer.requires_grad_(trains_now)
                loss_of(each, x).backward()
            optimizer.step()
    assert_alike(model, reference)


def test_a_gradient_that_is_frozen_before_its_reduction_is_reported(team):
    if team.size == 1:
        pytest.skip("needs several ranks")
    model, _ = pair(team)
    optimizer = ls.SGD(model.parameters())
    with model.no_sync():
        loss_of(model, batch(team, 0)).backward()
    model.module[0].requires_grad_(False)
    loss_of(model, batch(team, 1)).backward()
    with pytest.raises(ls.Error, match=r"'0\.\w+' was this rank's own"):
        optimizer.step()


@both_kinds
def test_two_halves_are_frozen_in_turn_while_their_gradients_add_up(team, kind):
    model, reference = pair(team)
    for each, make in ((model, KINDS[kind]), (reference, torch.optim.AdamW)):
        module = getattr(each, "module", each)
        optimizers = {half: make(module[half].parameters(), lr=0.01) for half in (0, 2)}
        for step in range(4):
            x = mine(team, batch(team, step)) if each is model else batch(team, step)
            for half, optimizer in optimizers.items():
                module.requires_grad_(False)[half].requires_grad_(True)
                updates = step % 2 == 1 or half == 2
                with model.no_sync() if each is model and not updates else nullcontext():
                    loss_of(each, x).backward()
                if updates:
                    optimizer.step()
                    optimizer.zero_grad()
    assert_alike(model, reference)


def test_a_scaler_in_locksteps_loop(team):
    model, reference = pair(team)
    for each, optimizer in zip((model, reference), adamws("fused", model, reference)):
        scaler = torch.amp.GradScaler(team.device, init_scale=4)
        for step in range(3):
            x = batch(team, step)
            x[0, 1] = float("nan") if step == 1 else 0
            optimizer.zero_grad()
            if each is model:
                model.begin()
                model.backward(scaler.scale(loss_of(model, mine(team, x))))
                model.finish()
            else:
                scaler.scale(loss_of(reference, x)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2
    assert_alike(model, reference, atol=1e-7)


@both_kinds
def test_a_gradient_penalty_clipping_and_a_scaler(team, kind):
    model, reference = pair(team)
    for each, optimizer in zip((model, reference), adamws(kind, model, reference)):
        scaler = torch.amp.GradScaler(team.device, init_scale=4)
        for step in range(4):
            x = batch(team, step)
            x[0, 1] = float("nan") if step == 1 else 0  # Only rank 0 has that row.
            x = (mine(team, x) if each is model else x).requires_grad_()
            (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
            optimizer.zero_grad()
            scaler.scale(slope.square().mean() + loss_of(each, x)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2
    assert_alike(model, reference, atol=1e-7)


def test_a_sparse_embedding_is_a_table_that_grows(team):
    for kind in (torch.optim.SGD, ls.SGD):
        model, reference = pair(team, Bags)
        optimizers = [
            [kind(model.parameters(), 0.1)],
            [torch.optim.SGD(reference.parameters(), 0.1)],
        ]
        train_both(team, model, reference, optimizers, range(2))
        assert model.module.items.weight.grad.is_sparse
        assert model.replica.tensors[0].kind == "table"

    model, reference = pair(team, Bags)
    optimizer = ls.Adam(model.parameters(), lr=0.1)
    theirs = [torch.optim.SparseAdam(reference.items.parameters(), 0.1)]
    theirs.append(torch.optim.Adam(reference.head.parameters(), 0.1))
    for rows in (2, 40):
        model.begin()
        for each in (model, reference):
            loss_of(each, batch(team, rows, rows)).backward()
        for each in (optimizer, *theirs):
            each.step()
            each.zero_grad()
    assert_alike(model, reference)


def test_buffers_follow_stock_ddp_on_the_teams_process_group(team):
    model, reference = pair(team, lambda: nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)))
    stock = nn.parallel.DistributedDataParallel(reference)
    for each in (model, stock):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for step in range(3):
            loss_of(each, mine(team, batch(team, step))).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=1e-12)


def test_autocast_and_compile(team):
    model, reference = pair(team, lambda: nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 2)))
    optimizers = [[each] for each in adamws("fused", model, reference)]
    train_both(team, torch.compile(model, backend="aot_eager"), reference, optimizers, range(2))

    model = ls.DataParallel(nn.Linear(6, 1, bias=False).to(team.torch_device))
    with torch.autocast(team.device, torch.bfloat16):
        model(torch.full((1, 6), team.rank + 1.0, device=team.torch_device)).sum().backward()
    assert model.module.weight.grad.tolist() == [[(team.size + 1) / 2] * 6]


def test_sync_batch_norm_trains_as_batch_norm_does_on_the_whole_batch(team, monkeypatch):
    def make(norm):
        return nn.Sequential(nn.Linear(6, 5, bias=False), norm(5), nn.Tanh(), nn.Linear(5, 2))

    model, _ = pair(team, lambda: make(nn.SyncBatchNorm))
    if team.device == "cpu":
        batch_norm_kernels.install(monkeypatch)
    reference = make(nn.BatchNorm1d).to(team.torch_device, torch.float64)
    reference.load_state_dict(model.module.state_dict())
    optimizers = [[torch.optim.SGD(each.parameters(), 0.1)] for each in (model, reference)]
    train_both(team, model, reference, optimizers, range(3))


def test_sync_batch_norm_turns_overlap_off(team, monkeypatch):
    seen = []
    make = ls._module.Replica
    monkeypatch.setattr(
        ls._module, "Replica", lambda *a, **k: seen.append(k["overlap"]) or make(*a, **k)
    )
    for layer, options in [
        (nn.BatchNorm1d, {}),
        (nn.SyncBatchNorm, {}),
        (nn.SyncBatchNorm, {"overlap": True}),
    ]:
        ls.DataParallel(layer(2).to(team.torch_device), **options)
    assert seen == [True, False, True]


def test_what_cannot_work_is_a_clear_error(team):
    with pytest.raises(ValueError, match="'weight' has no shape yet"):
        ls.DataParallel(nn.LazyLinear(2))
    with pytest.raises(ValueError, match="is on meta"):
        ls.DataParallel(nn.Linear(2, 2, device="meta"))

    model, _ = pair(team)
    x = batch(team, 0)
    with pytest.raises(ls.Error, match="is a copy"):
        loss_of(copy.deepcopy(model), x).backward()
    model.begin()
    with pytest.raises(ls.Error, match=r"SGD.step came after begin.* model.finish\(\)"):
        torch.optim.SGD(model.parameters()).step()
    model.finish()

    optimizer = ls.SGD(model.parameters())
    if team.size > 1:
        loss_of(model.module, x).backward()
        with pytest.raises(ls.Error, match="this rank's own"):
            optimizer.step()
        with pytest.warns(UserWarning, match="this rank's own"):
            torch.optim.SGD(model.parameters(), 0).step()
        model.zero_grad(set_to_none=False)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            torch.optim.SGD(model.parameters(), 0).step()
    model.float()
    with pytest.raises(ls.Error, match="'0.weight' has become torch.float32"):
        optimizer.step()


def test_a_shared_buffer_that_comes_apart_is_reported(team):
    def make():
        module = MODELS["mlp"]()
        level = torch.zeros(3, dtype=torch.float64, device=team.torch_device)
        for layer in (module[0], module[2]):
            layer.register_buffer("level", level)
        return module

    model, reference = pair(team, make)
    optimizers = [[each] for each in adamws("fused", model, reference)]
    train_both(team, model, reference, optimizers, range(2))
    model.module[2].level = model.module[2].level + 1
    with pytest.raises(ls.Error, match=r"'0.level' and '2.level' were one tensor"):
        train_both(team, model, reference, optimizers, [2])


def test_a_layer_that_is_added_after_wrapping_is_reported(team):
    net = nn.Sequential(nn.Linear(2, 2)).to(team.torch_device)
    model = ls.DataParallel(net)
    grown, refilled = torch.optim.SGD(net.parameters()), torch.optim.SGD(net.parameters())
    grown.step()
    refilled.step()
    net.append(nn.Linear(2, 2, device=team.torch_device))
    grown.add_param_group({"params": net[1].parameters()})
    refilled.param_groups[0]["params"] = list(net[1].parameters())
    for optimizer in (grown, refilled, torch.optim.SGD(net[1].parameters())):
        with pytest.warns(UserWarning, match="'1.weight' was added after DataParallel") as said:
            optimizer.step()
        assert said[0].filename == __file__
    with pytest.raises(ls.Error, match="not in the same DataParallel"):
        ls.SGD(model.parameters())

    model = ls.DataParallel(net)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))]).step()
