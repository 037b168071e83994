"""PyTorch saves GPT-2 and its AdamW state from the loop that `lockstep bench checkpoint` runs."""

from __future__ import annotations

import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch
from peer import Peer, Work, bytes_of, check, gpt2_shapes, nothing

#: Starts a save. Returns what to call before the state changes, and the end of the write.
Saver = Callable[[Path], "tuple[Work, Future[object]]"]


class Loop:
    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        parameters, sources = peer.noise(gpt2_shapes()), peer.noise(gpt2_shapes())
        gradients = [torch.zeros_like(source) for source in sources]
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
        optimizer = peer.adamw(parameters, captured=True)
        activations = torch.empty(2, bytes_of(parameters) // 4, device=peer.device)

        def passes() -> None:
            for _ in range(24 if peer.on_gpu else 0):
                activations[1].copy_(activations[0])
            torch._foreach_add_(gradients, sources)

        def update() -> None:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

        # As graphs, the steps need little of the interpreter lock, which the writer competes for.
        self.passes, self.update = peer.capture(passes), peer.capture(update)
        self.step()
        self.state = {}
        for index, parameter in enumerate(parameters):
            self.state[f"{index}.value"] = parameter
            for slot in ("exp_avg", "exp_avg_sq"):
                self.state[f"{index}.{slot}"] = optimizer.state[parameter][slot]
        self.folder = peer.folder / "saved"
        #: The state as it was at the last save.
        self.saved: dict[str, torch.Tensor] = {}

    def step(self, before_update: Work = nothing) -> None:
        self.passes()
        before_update()
        self.update()

    def save(self, saver: Saver) -> dict[str, float]:
        if self.peer.rank == 0 and self.folder.exists():
            shutil.rmtree(self.folder)
        quiet = statistics.median(self.peer.time(self.step) for _ in range(15))
        self.saved = {name: tensor.clone() for name, tensor in self.state.items()}
        self.peer.time(nothing)  # Waits for the copies.
        writes = []

        def first_step() -> None:
            staged, written = saver(self.folder)
            writes.append(written)
            self.step(staged)

        start = time.perf_counter()
        stall = lost = self.peer.time(first_step) - quiet
        while self.peer.largest(not writes[0].done()):
            lost += self.peer.time(self.step) - quiet
        on_disk = 1e3 * (time.perf_counter() - start)
        writes[0].result()
        return {"save_stall": stall, "save_lost": lost, "save_on_disk": on_disk}

    def check_last_save(self) -> None:
        import torch.distributed.checkpoint as dcp

        loaded = {name: torch.zeros_like(tensor) for name, tensor in self.saved.items()}
        dcp.load(loaded, checkpoint_id=self.folder)
        # The ranks' states differ, and the checkpoint takes each tensor from just one of them.
        same = [torch.equal(loaded[name], tensor) for name, tensor in self.saved.items()]
        check(all(self.peer.largest(float(mine)) for mine in same), "checkpoint")


def savers(peer: Peer, state: dict[str, torch.Tensor]) -> dict[str, Saver]:
    """Both keep their pinned copy between saves. The second also overlaps it with the passes."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import staging

    writer = dcp.FileSystemWriter(peer.folder, cache_staged_state_dict=peer.on_gpu)
    options = staging.StagingOptions(
        use_pinned_memory=peer.on_gpu, use_shared_memory=True, use_non_blocking_copy=peer.on_gpu
    )
    stager = staging.DefaultStager(options)
    # PyTorch 2.11 closes this after each save, which drops the pinned copy and breaks the next.
    stager._state_dict_stager.close = nothing

    def blocking(folder: Path) -> tuple[Work, Future[object]]:
        return nothing, dcp.async_save(state, checkpoint_id=folder, storage_writer=writer)

    def overlapped(folder: Path) -> tuple[Work, Future[object]]:
        response = dcp.async_save(state, checkpoint_id=folder, async_stager=stager)
        return response.staging_completion.result, response.upload_completion

    return {"torch_async_save": blocking, "torch_async_save_overlapped": overlapped}


def time_load(peer: Peer, state: dict[str, torch.Tensor]) -> float:
    """It neither verifies nor copies into the model, which favours PyTorch."""
    path = peer.folder / f"state-{peer.rank}.pt"
    torch.save(state, path)
    load = partial(torch.load, path, map_location=peer.device)
    check(torch.equal(load()["0.value"], state["0.value"]), "load")
    # On the CPU a mapped file is not read at all.
    return min(peer.median(partial(load, mmap=mmap)) for mmap in {False, peer.on_gpu})


def checkpoint(peer: Peer) -> None:
    loop = Loop(peer)
    size = bytes_of(loop.state.values())
    peer.report("restore", size, "torch_load", time_load(peer, loop.state))
    for name, saver in savers(peer, loop.state).items():
        _, *saves = [loop.save(saver) for _ in range(4)]
        for case in saves[0]:
            ms = statistics.median(save[case] for save in saves)
            peer.report(case, size, name, ms)
            # This loop's steps are graphs already, so the same saves serve both pairs of cases.
            if peer.on_gpu and case != "save_on_disk":
                peer.report(case.replace("save_", "captured_"), size, name, ms)
        loop.check_last_save()
