"""PyTorch on the work of each suite of `lockstep bench`, at the best of the settings tried."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from peer import Peer, Shape, Work, bytes_of, check, gpt2_shapes, resnet50_shapes
from peer_checkpoint import checkpoint
from torch import nn

MIB = 2**20


def gathered(peer: Peer, tensor: torch.Tensor) -> torch.Tensor:
    """Every rank's tensor, stacked on the host."""
    mine = tensor.detach().cpu().contiguous()
    parts = [torch.empty_like(mine) for _ in range(peer.ranks)]
    dist.all_gather(parts, mine)
    return torch.stack(parts)


def allreduce(peer: Peer) -> None:
    source = torch.cat([tensor.flatten() for tensor in peer.noise(resnet50_shapes())])
    data = source.clone()
    expected = gathered(peer, source[::1009]).sum(0)

    def in_pieces(piece_bytes: int) -> None:
        for work in [dist.all_reduce(p, async_op=True) for p in data.split(piece_bytes // 4)]:
            work.wait()

    times = []
    for piece_bytes in (4 * MIB, 25 * MIB, bytes_of([data])):
        times.append(peer.median(partial(in_pieces, piece_bytes), lambda: data.copy_(source)))
        check(torch.allclose(data[::1009], expected, atol=1e-4), "sum")
    peer.report("gradients", bytes_of([data]), "torch_gloo", min(times))


def update_of(peer: Peer, case: str, shapes: list[Shape]) -> None:
    parameters, sources = peer.noise(shapes), peer.noise(shapes)
    for parameter, source in zip(parameters, sources):
        parameter.grad = source.clone()
    gradients = [parameter.grad for parameter in parameters]
    optimizer = peer.adamw(parameters, captured=True)
    backlog = torch.empty(2, bytes_of(parameters), device=peer.device)

    def prepare() -> None:
        torch._foreach_add_(gradients, sources)
        backlog[0].copy_(backlog[1])

    def work() -> None:
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    peer.report(case, bytes_of(parameters), "torch_fused", peer.median(work, prepare))
    launch = peer.capture(work)
    before = parameters[0].clone()
    ms = peer.median(launch, prepare)
    descended = ((parameters[0] - before) * sources[0]).sum() < 0
    check(descended and not gradients[0].any(), "update")
    peer.report(case, bytes_of(parameters), "torch_graph", ms)


def update(peer: Peer) -> None:
    update_of(peer, "gpt2", gpt2_shapes())
    update_of(peer, "resnet50", resnet50_shapes())


def flat_update(
    values: torch.Tensor,
    masters: torch.Tensor | None,
    gradient: torch.Tensor,
    moments: tuple[torch.Tensor, torch.Tensor],
    corrections: torch.Tensor,
    clears: bool,
) -> None:
    """Clips, and applies AdamW, to a model that is one flat buffer."""
    wide = gradient.float()
    wide = wide * (1 / (torch.linalg.vector_norm(wide) + 1e-6)).clamp(max=1)
    mean = moments[0].lerp_(wide, 0.1)
    square = moments[1].mul_(0.999).addcmul_(wide, wide, value=0.001)
    target = values if masters is None else masters
    target.mul_(1 - 1e-5).sub_(corrections[0] * mean / (square.sqrt() * corrections[1] + 1e-8))
    if masters is not None:
        values.copy_(masters)
    if clears:
        gradient.zero_()


def compiled_update_ms(peer: Peer, source: torch.Tensor, clears: bool) -> float:
    gradient, values = source.clone(), torch.zeros_like(source)
    wide = partial(torch.zeros_like, source, dtype=torch.float32)
    masters = None if source.dtype == torch.float32 else wide()
    corrections = torch.tensor([1e-3, 1.0], device=peer.device)
    backlog = torch.empty(2, 4 * len(source), device=peer.device)
    compiled = torch.compile(flat_update, fullgraph=True, dynamic=False)
    work = partial(compiled, values, masters, gradient, (wide(), wide()), corrections, clears)

    def prepare() -> None:
        gradient.copy_(source)
        backlog[0].copy_(backlog[1])

    ms = min(peer.median(work, prepare), peer.median(peer.capture(work), prepare))
    check((values.float() * source).sum() < 0 and bool(gradient.any()) != clears, "update")
    return ms


def gradients(peer: Peer) -> None:
    """A gradient that is handed over is not cleared, so there PyTorch does not clear it either."""
    flat = torch.cat([tensor.flatten() for tensor in peer.noise(gpt2_shapes())])
    for name, source in (("bf16", flat.bfloat16()), ("f32", flat)):
        for clears, forms in ((True, ("sums", "means")), (False, ("handed_over",))):
            ms = compiled_update_ms(peer, source, clears)
            for form in forms:
                peer.report(f"{name}_{form}", bytes_of([source]), "torch_compile", ms)


def step(peer: Peer) -> None:
    """One batch, already in place, serves every step, which favours PyTorch."""
    torch.set_flush_denormal(True)
    inputs = torch.rand(256 // peer.ranks, 784, device=peer.device)
    labels = torch.randint(10, (len(inputs),), device=peer.device)

    def network() -> nn.Module:
        layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
        return nn.Sequential(*layers).to(peer.device)

    def ms_a_step(model: nn.Module, captured: bool = False, steps: int = 50) -> float:
        optimizer = peer.adamw(model.parameters(), captured)

        def loss() -> torch.Tensor:
            # Past DDP, which takes its first forward pass for the static graph.
            with torch.no_grad():
                return nn.functional.cross_entropy(getattr(model, "module", model)(inputs), labels)

        def train() -> None:
            optimizer.zero_grad(set_to_none=True)
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

        first_loss = loss().item()
        one: Work = peer.capture(train) if captured else train
        steps = max(peer.shrunk(steps), 10)
        ms = peer.median(lambda: [one() for _ in range(steps)]) / steps
        check(loss() < first_loss, "loss")
        return ms

    size = bytes_of(network().parameters())
    if peer.on_gpu and peer.ranks == 1:
        peer.report("network", size, "torch_graph", ms_a_step(network(), captured=True))
    group = peer.group()

    def ddp_ms(threads: int, static_graph: bool = False, steps: int = 50) -> float:
        torch.set_num_threads(threads)
        model = nn.parallel.DistributedDataParallel(
            network(),
            process_group=group,
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
            static_graph=static_graph,
        )
        return ms_a_step(model, steps=steps)

    thread_counts = {1} if peer.on_gpu else {1, peer.cores}
    ms, best_threads = min((ddp_ms(threads), threads) for threads in thread_counts)
    # Shorter runs, on the better number of threads alone, keep this trial to about a second.
    static_ms = ddp_ms(best_threads, static_graph=True, steps=25)
    peer.report("network", size, "torch_ddp", min(ms, static_ms))


def replicate(peer: Peer) -> None:
    tensors, group = peer.noise(gpt2_shapes()), peer.group()
    figures = {}
    if peer.on_gpu:
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    # The call, and the buffer size, with which DistributedDataParallel starts.
    ms = peer.median(lambda: dist._broadcast_coalesced(group, tensors, 250 * MIB, 0))
    if peer.on_gpu:
        figures["torch_extra_mib"] = peer.largest(torch.cuda.max_memory_allocated() - held) / MIB
    copies = gathered(peer, torch.stack([tensor.flatten()[-1] for tensor in tensors]))
    check((copies == copies[0]).all(), "broadcast")
    peer.report("gpt2", bytes_of(tensors), "torch_coalesced", ms, **figures)


def sparse_of(peer: Peer, case: str, table_rows: int) -> None:
    (values,) = peer.noise([(100_000, 64)])
    indices = torch.randint(table_rows, (1, len(values)), device=peer.device)
    sums: list[torch.Tensor] = []

    def work() -> None:
        # Gloo, for GPUs too: PyTorch's builds of NCCL have no sparse allreduce.
        sums[:] = [torch.sparse_coo_tensor(indices, values, (table_rows, 64))]
        dist.all_reduce(sums[0])

    ms = peer.median(work)
    total = sums[0].coalesce().values().double().sum(0).cpu()
    check(torch.allclose(total, gathered(peer, values.double().sum(0)).sum(0), atol=1e-2), "sum")
    peer.report(case, bytes_of([values]), "torch_sparse", ms)


def sparse(peer: Peer) -> None:
    sparse_of(peer, "reduce_1M", peer.shrunk(1_000_000))
    sparse_of(peer, "reduce_10M", peer.shrunk(10_000_000))


SUITES: dict[str, Callable[[Peer], None]] = {
    suite.__name__: suite
    for suite in (allreduce, update, gradients, step, replicate, sparse, checkpoint)
}


def run(suite: str, peer: Peer) -> None:
    peer.join()
    SUITES[suite](peer)
    dist.barrier()
