"""The counterpart of DistributedDataParallel."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import Error, InvalidArgumentError
from ..replica import Grain, Replica
from ..team import team_or_default
from . import _engine
from ._foreign import before_any_step
from ._grain_loop import GrainLoop
from ._module import ModuleTensors, tensor_of
from .process_group import ProcessGroup
from .team import Team

#: DDP's arguments for what needs no flag here.
_NEEDLESS = (
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "static_graph",
)
_LACKING = {"dim", "init_sync", "device_mesh", "mixed_precision", "delay_all_reduce_named_params"}


class DataParallel(nn.Module):
    """Trains a module on a team, from rank 0's values. Making one is collective.

    Without `begin` it behaves as DistributedDataParallel does: `backward` ends with the mean over
    the ranks in `.grad`. With `begin`, a step is any number of weighted grains on each rank.

    `options` are those of `lockstep.Replica`, such as `reproducible` and `compress`. `overlap` is
    off by default for a module with SyncBatchNorm, whose collectives come between the buckets.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: object = None,
        output_device: object = None,
        *,
        process_group: object = None,
        team: Team | None = None,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float | None = None,
        **options: Any,
    ) -> None:
        """Wraps the module, and gives every rank the values of rank 0.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: invalid_argument, mismatch, limit, out_of_memory;
        fails here: invalid_argument, unsupported.
        """
        super().__init__()
        if process_group is not None and not isinstance(process_group, ProcessGroup):
            raise InvalidArgumentError("lockstep: process_group must be a group of Lockstep's")
        for name in options.keys() & _LACKING:
            raise Error(f"lockstep: DataParallel has no {name}", "unsupported")
        found = team_or_default(team if process_group is None else process_group._team)
        if not isinstance(found, Team):
            raise InvalidArgumentError(
                "lockstep: DataParallel needs a team from lockstep.torch.init"
            )
        options = {name: value for name, value in options.items() if name not in _NEEDLESS}
        if bucket_cap_mb is not None:
            options["bucket_bytes"] = int(bucket_cap_mb * 2**20)
        synchronises = any(isinstance(each, nn.SyncBatchNorm) for each in module.modules())
        options.setdefault("overlap", not synchronises)
        if options.get("reproducible"):
            _make_kernels_reproducible(found)

        self.module = module
        self.broadcast_buffers = broadcast_buffers
        self.require_backward_grad_sync = True
        self._buffers_are_due = True
        self._engine: _engine.Engine | None = _engine.Engine(
            ModuleTensors(module, found, **options)
        )

    def _live_engine(self) -> _engine.Engine:
        if self._engine is None or self._engine.is_retired:
            raise Error(
                "lockstep: this DataParallel is a copy, or its module has been wrapped again, so "
                "it cannot train. Wrap its .module in a new one."
            )
        return self._engine

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one that holds a moving average, can still evaluate."""
        return {**self.__dict__, "_engine": None}

    @property
    def replica(self) -> Replica:
        """The library's own view of the module, with each step's results and `check_identical`.

        Local; no wait; fails here: invalid_state.
        """
        return self._live_engine().tensors.replica

    def forward(self, *arguments: Any, **named: Any) -> Any:
        """Calls the module.

        Collective if it broadcasts buffers; waits for the ranks, unless NCCL queues it;
        fails on all: mismatch; fails here: invalid_state.
        """
        self._before_forward()
        return self._after_forward(self.module(*arguments, **named))

    @torch.compiler.disable
    def _before_forward(self) -> None:
        engine = self._engine
        if engine is None or engine.is_retired:
            return
        if engine.gradients.in_grain or engine.gradients.serves_another:
            return
        engine.gradients.before_forward()
        tensors = engine.tensors
        is_due = self.broadcast_buffers and self._buffers_are_due and not engine.uses_grains
        if is_due and tensors.buffers and tensors.replica.team.size > 1:
            with tensors.lent(tensors.buffers):
                tensors.replica.broadcast_buffers()
                tensors.publish(tensors.buffers)

    @torch.compiler.disable
    def _after_forward(self, output: Any) -> Any:
        engine = self._engine
        self._buffers_are_due = torch.is_grad_enabled() and self.require_backward_grad_sync
        if not torch.is_grad_enabled():
            return output
        if engine is None or engine.is_retired:
            if any(parameter.requires_grad for parameter in self.parameters()):
                for tensor in _differentiable(output):
                    tensor.register_hook(lambda _: self._live_engine())
        elif not engine.gradients.in_grain and not engine.gradients.serves_another:
            engine.gradients.passes.expects_pass = self.require_backward_grad_sync
            for tensor in _differentiable(output) if self.require_backward_grad_sync else ():
                tensor.register_hook(engine.gradients.enter_pass)
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The backward passes of forward passes within the block only add to `.grad`.

        Local; no wait; no errors.
        """
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Within a grain, it discards that grain's gradients so far.

        Local; no wait; fails here: invalid_state.
        """
        if self._engine is not None:
            self._engine.gradients.grains.zero(self.parameters())
        super().zero_grad(set_to_none)

    def join(self, *_arguments: object, **_options: object) -> NoReturn:
        """Refuses this method of DDP's. Local; no wait; fails here: unsupported."""
        raise Error("lockstep: there is no join. For uneven inputs, use begin.", "unsupported")

    def register_comm_hook(self, *_arguments: object, **_options: object) -> NoReturn:
        """Refuses this method of DDP's. Local; no wait; fails here: unsupported."""
        raise Error("lockstep: there are no hooks. For fewer bytes, pass compress.", "unsupported")

    def begin(self, grain: Grain | None = None) -> None:
        """Opens a grain, whose loss is a mean over its samples, and seeds PyTorch with its seed.

        Backward passes then wait for no rank, and `.grad` stays None until the step ends.

        Collective only if an optimizer's groups have changed; waits for the ranks in that case;
        fails here: invalid_argument, invalid_state, unsupported.
        """
        engine = self._live_engine()
        team = engine.tensors.replica.team
        engine.begin(grain or Grain(index=team.rank))
        if grain is not None and grain.seed != 0:
            torch.default_generator.manual_seed(grain.seed)
            if team.gpu >= 0:
                torch.cuda.default_generators[team.gpu].manual_seed(grain.seed)

    def backward(self, loss: Tensor) -> None:
        """Runs the grain's final backward pass, so that the reduction can go on beside it.

        Unlike `loss.backward()`, which may be repeated, it lets each gradient leave at once.

        Local; no wait; fails here: invalid_state.
        """
        self._require_grain("backward").run_final_pass(loss)

    def _require_grain(self, call: str) -> GrainLoop:
        grains = self._live_engine().gradients.grains
        if not grains.in_grain:
            raise Error(f"lockstep: {call} came outside a grain. Call begin first.")
        return grains

    def add_loss(self, loss: Tensor) -> None:
        """Records the current grain's loss for `replica.loss()`.

        Local; no wait; fails here: invalid_state.
        """
        self._require_grain("add_loss")
        self._live_engine().tensors.leave()
        tensor_of(self.replica.loss_slot).add_(loss.detach().reshape(()))

    def finish(self) -> None:
        """Call it once a step, even with no grain. Puts the grains' mean in `.grad`.

        Collective; waits for the ranks and the stream; fails on all: not_finite, limit;
        fails here: invalid_state.
        """
        self._live_engine().finish()

    def close(self) -> None:
        """Frees what the library holds for the module, which stays as it is.

        Collective; waits for the ranks; fails on all: mismatch.
        """
        if self._engine is not None:
            self._engine.close()


def _differentiable(output: Any, depth: int = 2) -> Iterator[Tensor]:
    """Looks through containers, and through objects such as distributions as far as `depth`."""
    if isinstance(output, Tensor):
        if output.grad_fn is not None:
            yield output
    elif isinstance(output, (list, tuple, Mapping)):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _differentiable(part, depth)
    elif hasattr(output, "__dataclass_fields__"):
        parts = [getattr(output, name) for name in output.__dataclass_fields__]
        yield from _differentiable(parts, depth)
    elif depth > 0 and not callable(output):
        yield from _differentiable(getattr(output, "__dict__", ()), depth - 1)


def _make_kernels_reproducible(team: Team) -> None:
    """PyTorch's own bits must not depend on the ranks either."""
    if team.device == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # A rank's share of the cores depends on the number of ranks.
    if (
        team.device == "cuda"
        and team.rank == 0
        and not torch.are_deterministic_algorithms_enabled()
    ):
        warnings.warn(
            "lockstep: some of PyTorch's GPU kernels add in no fixed order. For the same bits in "
            "every run, call torch.use_deterministic_algorithms(True).",
            stacklevel=3,
        )


register_optimizer_step_pre_hook(before_any_step)
