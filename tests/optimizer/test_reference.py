"""The fp64 reference that judges the library is itself judged by PyTorch's optimizers."""

import json
import math

import pytest

torch = pytest.importorskip("torch")


def tensor_of(numbers, shape):
    numbers = [math.nan if number is None else number for number in numbers]
    return torch.tensor(numbers, dtype=torch.float64).reshape(shape)


def optimizer_for(parameter, spec):
    name, options = spec["rule"]
    if spec["table"] and name.startswith("Adam"):
        return torch.optim.SparseAdam([parameter], betas=options["betas"], eps=options["eps"])
    return getattr(torch.optim, name)([parameter], lr=1, **options)


def accumulate(scenario, grains, parameters):
    """Sets dense gradients, and returns the rows of each tensor that have one."""
    total = sum(grain["weight"] for grain in grains)
    touched = [set() for _ in parameters]
    for grain in grains:
        factor = grain["weight"] if scenario["grain_is_mean"] else 1
        factor /= total if scenario["result_is_mean"] else 1
        for part in grain["parts"]:
            rows = [int(row) for row in part["rows"]]
            touched[part["tensor"]].update(rows)
            used = parameters[part["tensor"]]
            used = used[rows] if rows else used
            (factor * used * tensor_of(part["values"], used.shape)).sum().backward()
    return touched


def train(scenario):
    specs = scenario["tensors"]
    parameters = [tensor_of(spec["values"], spec["shape"]).requires_grad_() for spec in specs]
    optimizers = [optimizer_for(*pair) for pair in zip(parameters, specs, strict=True)]
    for step in scenario["steps"]:
        touched = accumulate(scenario, step["grains"], parameters)
        norm = float(torch.nn.utils.clip_grad_norm_(parameters, scenario["clip"] or math.inf))
        assert math.isfinite(norm) == (step["norm"] is not None)
        if math.isfinite(norm):
            assert norm == pytest.approx(step["norm"], rel=1e-12)
            for i, parameter in enumerate(parameters):
                if rows := sorted(touched[i]):
                    values = parameter.grad[rows]
                    parameter.grad = torch.sparse_coo_tensor([rows], values, parameter.shape)
                optimizers[i].param_groups[0]["lr"] = step["rates"][i]
                optimizers[i].step()
        for parameter in parameters:
            parameter.grad = None
    return parameters, optimizers


def test_the_reference_agrees_with_pytorch(run):
    torch.set_num_threads(1)
    seen = set()
    for line in run("print_reference").stdout.splitlines():
        scenario = json.loads(line)
        parameters, optimizers = train(scenario)
        for parameter, expected in zip(parameters, scenario["expected"], strict=True):
            actual = parameter.flatten().tolist()
            assert actual == pytest.approx(expected, abs=1e-11), scenario["text"]
        for optimizer, spec in zip(optimizers, scenario["tensors"], strict=True):
            seen.add((type(optimizer).__name__, spec["table"]))
    dense = {(name, False) for name in ("SGD", "Adam", "AdamW", "Adagrad")}
    assert seen == dense | {(name, True) for name in ("SGD", "SparseAdam", "Adagrad")}
