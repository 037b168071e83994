"""A team that PyTorch knows of."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from .. import team as core
from ..arrays import Stream, stream_address
from . import process_group


class Team(core.Team):
    """A team whose GPU is PyTorch's current one. Its collectives take the current stream."""

    _distributes = False

    def _start(self, function: Any, *arguments: object) -> None:
        super()._start(function, *arguments)
        self.torch_device = torch.device("cpu") if self.gpu < 0 else torch.device("cuda", self.gpu)
        if self.gpu >= 0:
            torch.cuda.set_device(self.gpu)

    def _stream(self, stream: Stream) -> int:
        if stream is None and self.gpu >= 0:
            stream = torch.cuda.current_stream(self.gpu)
        return stream_address(stream)

    def _end_with_process(self) -> None:
        if self._distributes and dist.is_initialized():
            dist.destroy_process_group()
        super()._end_with_process()


def init(comm: Any = None, **options: Any) -> Team:
    """Makes a `Team` with those options, which binds this rank's GPU.

    It also starts `torch.distributed` on the team, unless that is running. On the CPU, PyTorch gets
    no more threads than this rank has cores.

    Collective; waits for the ranks; fails on all: invalid_argument, device, transport, unsupported;
    fails here: invalid_argument.
    """
    if torch.version.cuda is None and options.get("device", "auto") == "auto":
        options["device"] = "cpu"
    team = Team(comm, **options)
    if team.device == "cpu":
        torch.set_num_threads(min(torch.get_num_threads(), team.threads))
    if not dist.is_initialized():
        process_group.start(team)
        team._distributes = True
    return team
