"""The library's optimizers in f64, against PyTorch's and SciPy's."""

import numpy as np
import pytest

import lockstep as ls

torch = pytest.importorskip("torch")
optimize = pytest.importorskip("scipy.optimize")
schedulers = torch.optim.lr_scheduler

SHAPES = {"wide": (40_000,), "matrix": (30, 7)}
both_shardings = pytest.mark.parametrize("shard", [False, True])


def gradient_of(step, name):
    spike = 1e3 if step in (2, 7) else 1
    return spike * np.random.default_rng(step).normal(size=SHAPES[name])


class Run:
    def __init__(self, team, rule, **options):
        self.values = {name: np.ones(shape) for name, shape in SHAPES.items()}
        self.model = ls.Replica([ls.parameter(*each) for each in self.values.items()], team=team)
        self.optimizer = ls.Optimizer(self.model, rule, **options)

    def backward(self):
        self.model.begin()
        for name in SHAPES:
            self.model.hand_over(name, gradient_of(self.optimizer.steps, name))

    def assert_follows(self, reference):
        for name, parameter in reference.named_parameters():
            np.testing.assert_allclose(self.values[name], parameter.detach(), rtol=0, atol=1e-12)


def torch_model():
    ones = {name: torch.ones(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
    return torch.nn.ParameterDict({name: torch.nn.Parameter(each) for name, each in ones.items()})


def torch_backward(model, step):
    for name, parameter in model.named_parameters():
        parameter.grad = torch.tensor(gradient_of(step, name))


def in_legs(team, alone, folder, make, step, ends=(3, 6, 11)):
    """Trains on all ranks, then on one, then on all, and returns the last run."""
    for leg, end in zip((team, alone, team), ends):
        if leg is team or team.rank == 0:
            run = make(leg)
            with ls.Checkpoints(folder, team=leg) as checkpoints:
                checkpoints.track(model=run.model, optimizer=run.optimizer)
                checkpoints.restore()
                while run.optimizer.steps < end:
                    step(run)
                checkpoints.save(end)
        team.barrier()
    return run


SCHEDULES = {
    "cosine": (ls.Cosine(3, 9, end=0.1), lambda o: schedulers.CosineAnnealingLR(o, 6, 0.01)),
    "linear": (ls.Linear(3, 7, end=0.2), lambda o: schedulers.LinearLR(o, 1, 0.2, 4)),
    "steps": (ls.StepDecay(3, 2, 0.5), lambda o: schedulers.StepLR(o, 2, 0.5)),
}


@both_shardings
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_an_average_vetoes_and_new_settings(team, alone, folder, name, shard):
    schedule, torch_schedule = SCHEDULES[name]

    def make(leg):
        run = Run(leg, ls.AdamW(0.1), shard=shard, ema=0.7, skip_above=1e4 * (name == "steps"))
        run.optimizer.set_schedule(schedule)
        return run

    def step(run):
        if run.optimizer.steps == 4:
            run.optimizer.set_weight_decay(0.3)
            run.optimizer.set_betas(0.5, 0.6)
            run.optimizer.set_clip(20)
        run.backward()
        run.model.assess()
        vetoes = name != "steps" and run.model.gradient_norm() > 1e4
        run.optimizer.skip() if vetoes else run.optimizer.step()

    run = in_legs(team, alone, folder, make, step)

    model = torch_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    stages = [schedulers.LinearLR(optimizer, 1 / 3, 1, 2), torch_schedule(optimizer)]
    scheduler = schedulers.SequentialLR(optimizer, stages, [3])
    average = torch.optim.swa_utils.AveragedModel(model, avg_fn=lambda a, x, _: 0.7 * a + 0.3 * x)
    average.update_parameters(model)
    for number in (n for n in range(11) if n not in (2, 7)):
        torch_backward(model, number)
        if number >= 4:
            optimizer.param_groups[0].update(weight_decay=0.3, betas=(0.5, 0.6))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 20)
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
    run.assert_follows(model)
    with run.optimizer.averaged():
        run.assert_follows(average.module)


def test_plateaus_lower_the_rate_when_pytorch_does(team):
    options = {"factor": 0.7, "patience": 2, "threshold": 0.05, "cooldown": 1, "min_lr": 0.01}
    run = Run(team, ls.SGD(1))
    optimizer = torch.optim.SGD(torch_model().parameters(), lr=1)
    scheduler = schedulers.ReduceLROnPlateau(optimizer, **options)
    for score in np.exp(np.random.default_rng(0).normal(-0.03, 0.1, 100).cumsum()):
        run.optimizer.reduce_on_plateau(score, **options)
        scheduler.step(score)
        assert run.optimizer.lr() == optimizer.param_groups[0]["lr"]
    assert run.optimizer.lr() < 0.1


@both_shardings
def test_a_run_comes_from_pytorch_with_its_moments_and_goes_back(team, shard):
    models = [torch_model(), torch_model()]
    unbroken, other = (torch.optim.Adam(m.parameters(), lr=0.1, amsgrad=True) for m in models)
    for number in range(7):
        torch_backward(models[0], number)
        unbroken.step()
    for number in range(3):
        torch_backward(models[1], number)
        other.step()

    run = Run(team, ls.Adam(0.1, amsgrad=True), shard=shard)
    run.optimizer.set_steps(3)
    for name, parameter in models[1].named_parameters():
        run.values[name][...] = parameter.detach()
        for slot, state in other.state[parameter].items():
            run.optimizer.write_slot(name, slot, int(state) if slot == "step" else state)
    for _ in range(2):
        run.backward()
        run.optimizer.step()
    for name, parameter in models[1].named_parameters():
        parameter.data = torch.tensor(run.values[name])
        for slot, state in other.state[parameter].items():
            state.copy_(torch.tensor(np.asarray(run.optimizer.read_slot(name, slot))))

    for number in (5, 6):
        torch_backward(models[1], number)
        other.step()
    torch.testing.assert_close(*(m.state_dict() for m in models), rtol=0, atol=1e-12)


@both_shardings
def test_a_custom_rule_is_rmsprop(team, alone, folder, shard):
    def rmsprop(tensors):
        for tensor in tensors:
            values, gradient = np.asarray(tensor.values), np.asarray(tensor.gradient)
            square = np.asarray(tensor.slots["square_avg"])
            square[...] = 0.99 * square + 0.01 * gradient**2
            values -= tensor.lr * gradient / (np.sqrt(square) + 1e-8)

    def step(run):
        run.backward()
        run.optimizer.step()

    rule = ls.CustomRule(rmsprop, ["square_avg"], lr=0.01, cost=lambda id: 1 + id)
    run = in_legs(team, alone, folder, lambda leg: Run(leg, rule, shard=shard), step)
    model = torch_model()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
    for number in range(11):
        torch_backward(model, number)
        optimizer.step()
    run.assert_follows(model)


def test_a_custom_rules_exception_is_the_one_that_is_raised(alone):
    run = Run(alone, ls.CustomRule(lambda _: 1 / 0))
    run.backward()
    with pytest.raises(ZeroDivisionError):
        run.optimizer.step()


def powell(x):
    a, b, c, d = x.reshape(-1, 4).T
    return ((a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4).sum()


def wood(x):
    valleys = 100 * (x[1] - x[0] ** 2) ** 2 + 90 * (x[3] - x[2] ** 2) ** 2
    coupling = 10 * (x[1] + x[3] - 2) ** 2 + 0.1 * (x[1] - x[3]) ** 2
    return valleys + coupling + (1 - x[0]) ** 2 + (1 - x[2]) ** 2


def trigonometric(x):
    order = torch.arange(1, len(x) + 1)
    return ((len(x) - x.cos().sum() + order * (1 - x.cos()) - x.sin()) ** 2).sum()


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def beale(x):
    return ((torch.tensor([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** torch.arange(1, 4))) ** 2).sum()


#: Most are from Moré, Garbow and Hillstrom (ACM TOMS 7, 1981), with their starts.
PROBLEMS = {
    "rosenbrock": (rosenbrock, [-1.2, 1]),
    "chained rosenbrock": (rosenbrock, [-1.2, 1] * 10),
    "beale": (beale, [1, 1]),
    "wood": (wood, [-3, -1, -3, -1]),
    "powell": (powell, [3, -1, 0, 1] * 25),
    "trigonometric": (trigonometric, [0.02] * 50),
    "penalty": (lambda x: 1e-5 * ((x - 1) ** 2).sum() + (x @ x - 0.25) ** 2, range(1, 11)),
    "badly scaled": (lambda x: (torch.logspace(0, 3, 30).double() * x * x).sum(), [1] * 30),
}


def with_gradient(function):
    def evaluate(point):
        x = torch.tensor(point, requires_grad=True)
        loss = function(x)
        return loss.item(), torch.autograd.grad(loss, x)[0].numpy()

    return evaluate


def minimise(evaluate, start, team, bounds=()):
    x = np.array(start, float)
    with ls.Replica([ls.parameter("x", x)], team=team) as model, ls.Lbfgs(model) as lbfgs:
        if bounds:
            lbfgs.set_bounds("x", *bounds)
        while lbfgs.next():
            loss, gradient = evaluate(x)
            model.begin()
            model.add_loss(loss)
            model.hand_over("x", gradient)
            lbfgs.step()
        print("evaluations:", lbfgs.evaluations, lbfgs.status)
        return lbfgs.loss, lbfgs.evaluations


@pytest.mark.parametrize("name", PROBLEMS)
def test_lbfgs_needs_about_the_evaluations_that_scipy_does(alone, name):
    function, start = PROBLEMS[name]
    theirs = optimize.minimize(with_gradient(function), list(start), jac=True, method="L-BFGS-B")
    loss, evaluations = minimise(with_gradient(function), start, alone)
    print("scipy:", theirs.nfev)
    assert loss <= theirs.fun + 1e-7
    assert evaluations <= 1.2 * theirs.nfev


@pytest.mark.parametrize(
    ("name", "bounds"), [("chained rosenbrock", (-1.0, 0.8)), ("powell", (0.1, 2.0))]
)
def test_lbfgs_finds_scipys_minimum_within_bounds(team, name, bounds):
    function, start = PROBLEMS[name]
    evaluate = with_gradient(function)
    theirs = optimize.minimize(evaluate, start, jac=True, bounds=[bounds] * len(start))
    assert minimise(evaluate, start, team, bounds)[0] == pytest.approx(theirs.fun, rel=1e-6)
