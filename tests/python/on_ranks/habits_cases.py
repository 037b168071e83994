"""What scripts do to a module, its gradients and its optimizer, beyond the plain loop."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lockstep.torch as ls
from python.on_ranks.models import Checkpointed, assert_alike, batch, loss_of, mine, pair

KINDS = {"torch": torch.optim.SGD, "fused": ls.SGD}
both_kinds = pytest.mark.parametrize("kind", KINDS)


def small():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


def sgds(kind, model, reference):
    makers = [(KINDS[kind], model), (torch.optim.SGD, reference)]
    return [make(each.parameters(), lr=0.1, momentum=0.5) for make, each in makers]


def rebind_data(model, optimizer):
    for parameter in model.parameters():
        parameter.grad.data = parameter.grad.data.clamp(-0.1, 0.1)


def write_in_place(model, optimizer):
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    for parameter in model.parameters():
        parameter.grad.add_(parameter.detach())


HABITS = {
    "rebind data": rebind_data,
    "write in place": write_in_place,
    "step twice": lambda _, optimizer: optimizer.step(),
    "clear state": lambda _, optimizer: optimizer.state.clear(),
}


@both_kinds
@pytest.mark.parametrize("habit", HABITS)
def test_habits_between_backward_and_step(team, kind, habit):
    model, reference = pair(team, small)
    for each, optimizer in zip((model, reference), sgds(kind, model, reference)):
        for step in range(3):
            x = batch(team, step)
            optimizer.zero_grad()
            loss_of(each, mine(team, x) if each is model else x).backward()
            HABITS[habit](each, optimizer)
            optimizer.step()
    assert_alike(model, reference)


def test_a_step_before_any_backward_leaves_the_broadcast_of_buffers_on(team):
    model, _ = pair(team, lambda: nn.BatchNorm1d(6))
    ls.SGD(model.parameters()).step()
    model.module.running_mean.fill_(team.rank)
    model.eval()(batch(team, 0))
    assert not model.module.running_mean.any()


@both_kinds
def test_a_rank_with_no_grain_follows_a_step_that_was_left_out(team, kind):
    model, reference = pair(team, small)
    ours, theirs = sgds(kind, model, reference)
    x = batch(team, 0, rows=4)
    sampler = ls.Sampler(samples=4, batch=3, grain=1, shuffle=False)
    for rows, steps in [(x[:3], False), (x[3:], True)] * 2:
        for grain in sampler.next():
            model.begin(grain)
            loss_of(model, x[grain.samples]).backward()
        model.finish()
        if steps:
            theirs.zero_grad()
            loss_of(reference, rows).backward()
            ours.step(), theirs.step()
    assert_alike(model, reference)


def test_without_a_sampler_a_second_finish_is_refused(team):
    model, _ = pair(team, small)
    model.begin()
    loss_of(model, batch(team, 0)).backward()
    model.finish()
    with pytest.raises(ls.Error, match="came twice"):
        model.finish()


def test_a_gan_trains_on_uneven_grains(team):
    (maker, plain_maker), (critic, plain_critic) = pair(team, small), pair(team, small)
    makers, critics = sgds("fused", maker, plain_maker), sgds("fused", critic, plain_critic)
    x = batch(team, 0, rows=5)
    sampler = ls.Sampler(samples=5, batch=4, grain=1, shuffle=False)
    for rows in [x[:4], x[4:]] * 2:
        grains = sampler.next()
        for model, (ours, theirs), sign in [(critic, critics, 1), (maker, makers, -1)]:
            for grain in grains:
                model.begin(grain)
                (sign * loss_of(critic, maker(x[grain.samples]))).backward()
            theirs.zero_grad()
            (sign * loss_of(plain_critic, plain_maker(rows))).backward()
            ours.step(), theirs.step()
    assert_alike(maker, plain_maker)
    assert_alike(critic, plain_critic)

    maker.begin()
    loss_of(critic, maker(x)).backward()
    makers[0].step()
    with pytest.raises(ls.Error, match="Call begin on each"):
        critics[0].step()


def test_zero_grad_within_a_grain_discards_a_probe(team):
    model, reference = pair(team, small)
    x = batch(team, 0)
    optimizers = sgds("fused", model, reference)
    model.begin()
    for each, optimizer in zip((model, reference), optimizers):
        for clear in (optimizer.zero_grad, each.zero_grad, optimizer.step):
            loss_of(each, x).backward()
            clear()
    assert_alike(model, reference)


def test_parameters_are_appended_to_a_group(team):
    model, reference = pair(team, small)
    for make, each, net in [(ls.SGD, model, model.module), (torch.optim.SGD, reference, reference)]:
        optimizer = make(net[0].parameters(), lr=0.1)
        optimizer.param_groups[0]["params"].extend(net[2].parameters())
        loss_of(each, batch(team, 0)).backward()
        optimizer.step()
    assert_alike(model, reference)


def test_a_weight_may_be_mapped_from_a_file_at_an_odd_address(team):
    def make():
        net = small().double()
        net[0].bias.data = torch.frombuffer(bytearray(49), dtype=torch.float64, offset=1)
        return net

    model, reference = pair(team, make)
    for each, optimizer in zip((model, reference), sgds("fused", model, reference)):
        loss_of(each, batch(team, 0)).backward()
        optimizer.step()
    assert_alike(model, reference)


def test_a_hook_of_the_callers_sees_the_gradient(team):
    model, _ = pair(team, small)
    seen = []
    model.module[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.shape))
    loss_of(model, batch(team, 0)).backward()
    assert seen == [(6,)]


def test_an_output_may_be_any_object(team):
    class Policy(Checkpointed):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1)

    model, reference = pair(team, lambda: Policy(reentrant=True))
    x = batch(team, 0)
    for each, optimizer in zip((model, reference), sgds("fused", model, reference)):
        each(mine(team, x) if each is model else x).log_prob(x[0]).mean().backward()
        optimizer.step()
    assert_alike(model, reference)


def test_weights_that_are_swapped_out_for_a_save_survive_it(team, folder):
    model, reference = pair(team, small)
    weight = model.module[0].weight
    kept, weight.data = weight.data, torch.zeros_like(weight)
    with ls.Checkpoints(folder) as checkpoints:
        checkpoints.track(model=model)
        checkpoints.save(1)
        ls.export_parameters(model, folder / "average.safetensors")
        weight.data = kept
        assert_alike(model, reference)
        checkpoints.restore()
    assert not weight.any()


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.calls = 0
        self.register_buffer("late", None)

    def forward(self, x):
        self.calls += 1
        self.late = x[0].clone()
        return super().forward(x)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_a_checkpoint_has_extra_state_late_buffers_and_what_was_just_thawed(team, folder):
    x = batch(team, 0)
    for resumes in (False, True):
        model, _ = pair(team, Counting)
        model.module.bias.requires_grad_(False)
        with ls.Checkpoints(folder) as checkpoints:
            checkpoints.track(model=model)
            if not checkpoints.restore():
                loss_of(model, x).backward()
                gradient = model.module.weight.grad.clone()
                model.module.bias.requires_grad_()
                checkpoints.save(1)
                assert model.module.weight.grad.equal(gradient)
        assert (model.module.calls, model.module.bias.requires_grad) == (1, True), resumes
        assert model.module.late.equal(x[0])


def test_a_state_that_has_grown_falls_back_past_a_damaged_checkpoint(team, folder):
    state = {}
    with ls.Checkpoints(folder) as checkpoints:
        checkpoints.track(state=state)
        for step in (1, 200):
            state["history"] = torch.full([step], 1.5)
            checkpoints.save(step)
        checkpoints.wait()
        if team.rank == 0:
            newest, values = folder / "step-000000200.h5", state["history"].numpy().tobytes()
            newest.write_bytes(newest.read_bytes().replace(values, bytes(len(values))))
        team.barrier()
        assert checkpoints.restore()
    assert state["history"].tolist() == [1.5]


def test_an_exception_leaves_the_trained_weights_in_the_module(team):
    model, _ = pair(team, small)
    optimizer = ls.SGD(model.parameters(), lr=0.1, ema=0.5)
    loss_of(model, batch(team, 0)).backward()
    optimizer.step()
    trained = copy.deepcopy(model.module)
    with pytest.raises(KeyError), optimizer.averaged():
        raise KeyError
    assert_alike(model, trained, atol=0)


def test_ddps_own_arguments_work_or_are_refused_by_name(team):
    net = small().double().to(team.torch_device)
    with pytest.raises(ls.Error, match="has no init_sync"):
        ls.DataParallel(net, init_sync=False)
    model = ls.DataParallel(net, [team.gpu], process_group=dist.group.WORLD)
    with pytest.raises(ls.Error, match="use begin"):
        model.join()

    optimizer = ls.SGD(model.parameters(), lr=0.1)
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(optimizer)
    loss = loss_of(model, batch(team, 0))
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    net[2].weight = nn.Parameter(net[0].weight.t())
    with pytest.raises(ValueError, match="two Parameters in one memory"):
        ls.DataParallel(net)


def test_a_group_of_another_backend_is_refused_at_once(team, monkeypatch):
    if team.size == 1:
        pytest.skip("one rank needs no store")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with pytest.raises(ls.Error, match="new_group with no backend"):
        dist.new_group(backend="gloo")


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs PyTorch 2.6")
def test_clipping_within_a_grain_is_refused(team):
    model, reference = pair(team, small)
    model.begin()
    loss_of(model, batch(team, 0)).backward()
    nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    with pytest.raises(ls.Error, match="came after begin"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    model.finish()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 0
