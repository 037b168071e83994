"""Stands in for the GPU kernels of SyncBatchNorm, for inputs of two axes, so that its own code and
collectives can run on the CPU."""

import torch


def batch_norm_stats(x, eps):
    return x.mean(0), (x.var(0, correction=0) + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    _x, means, scales, run_mean, run_var, momentum, eps, counts
):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (scales**-2 - eps + (means - mean) ** 2) / total
    run_mean.lerp_(mean, momentum)
    run_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, scale, _eps):
    return (x - mean) * scale * weight + bias


def batch_norm_backward_reduce(dy, x, mean, scale, *_):
    moment = (dy * (x - mean)).sum(0)
    return dy.sum(0), moment, moment * scale, dy.sum(0)


def batch_norm_backward_elemt(dy, x, mean, scale, weight, dy_sum, moment, counts):
    return (dy - (dy_sum + (x - mean) * scale**2 * moment) / counts.sum()) * scale * weight


def install(monkeypatch):
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            monkeypatch.setattr(torch, name, kernel)
    # SyncBatchNorm takes GPUs, and whatever device has this name.
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "cpu")
