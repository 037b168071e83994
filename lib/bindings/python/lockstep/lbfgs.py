"""L-BFGS by reverse communication."""

from __future__ import annotations

import ctypes
import math
import numbers
from typing import Any

from ._library import Choices, c, result, struct
from ._lifetime import Member
from .arrays import DTYPE, borrow
from .errors import InvalidArgumentError
from .replica import Replica, TensorKey

_STATUS = Choices("status", "lbfgs_running", "lbfgs_")


class Lbfgs(Member):
    """Minimises a replica's loss, in the place of an `Optimizer`. Making one is collective.

    The caller keeps the loop::

        while lbfgs.next():
            evaluate()  # this rank's grains: begin, add_loss, ready
            if lbfgs.step():
                checkpoints.save(lbfgs.iterations)

    The tolerances are those of SciPy's L-BFGS-B. `first_move` is the length of the first trial.
    """

    _kind = "lbfgs"

    def __init__(
        self,
        model: Replica,
        *,
        history: int = 10,
        gradient_tolerance: float = 1e-5,
        loss_tolerance: float = 2.220446049250313e-9,
        first_move: float = 1,
        max_trials: int = 20,
    ) -> None:
        """Attaches to a replica of f32 or f64 parameters.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: invalid_argument, invalid_state, mismatch, unsupported, out_of_memory.
        """
        self.model = model
        options = struct(
            "lbfgs_options",
            history=history,
            gradient_tolerance=gradient_tolerance,
            loss_tolerance=loss_tolerance,
            first_move=first_move,
            max_trials=max_trials,
        )
        model._members.make_room_for(self._kind, "optimizer")
        self._join(model._members, c.lbfgs_create, model._handle, ctypes.byref(options))
        self._resource.needs.append(model._resource)

    def set_bounds(self, key: TensorKey, lower: Any = -math.inf, upper: Any = math.inf) -> None:
        """Keeps a parameter between two numbers, or two arrays of its type and size.

        Collective, between steps; waits for the ranks and the stream;
        fails on all: invalid_argument, invalid_state, mismatch; fails here: invalid_argument.
        """
        place = self.model.find(key)
        if isinstance(lower, numbers.Real) and isinstance(upper, numbers.Real):
            c.lbfgs_set_bounds(self._handle, place, float(lower), float(upper))
            return
        least = borrow(lower, "the lower bound", writes=False, stream=self.model.stream)
        most = borrow(upper, "the upper bound", writes=False, stream=self.model.stream)
        if (least.dtype, least.shape) != (most.dtype, most.shape):
            raise InvalidArgumentError("lockstep: the two bounds must have one type and shape")
        arguments = (least.address, most.address, least.size, DTYPE(least.dtype))
        c.lbfgs_set_element_bounds(self._handle, place, *arguments)

    def next(self) -> bool:
        """Puts the next point into the parameters; or the best, and returns False.

        Collective, between steps; waits for the ranks and the stream; fails on all: invalid_state.
        """
        return bool(result(ctypes.c_bool, c.lbfgs_next, self._handle))

    def step(self) -> bool:
        """Takes that point's loss and gradient, and returns whether it is accepted.

        Collective; waits for the ranks and the stream; fails on all: invalid_state, not_finite;
        fails here: unsupported.
        """
        accepted = bool(result(ctypes.c_bool, c.lbfgs_step, self._handle))
        self.model._lent.clear()
        return accepted

    def restart(self) -> None:
        """Forgets the history. Call it on every rank when the loss becomes another function.

        Local; no wait; no errors.
        """
        c.lbfgs_restart(self._handle)

    @property
    def status(self) -> str:
        """Why `next` returned False: "small_gradient", "small_decrease" or "stalled".

        Local; no wait; no errors.
        """
        return _STATUS[c.lbfgs_status(self._handle)]

    @property
    def loss(self) -> float:
        """The loss at the last accepted point. Local; no wait; no errors."""
        return float(c.lbfgs_loss(self._handle))

    @property
    def iterations(self) -> int:
        """The points that have been accepted, after the first. Local; no wait; no errors."""
        return int(c.lbfgs_iterations(self._handle))

    @property
    def evaluations(self) -> int:
        """The points that have been evaluated. Local; no wait; no errors."""
        return int(c.lbfgs_evaluations(self._handle))
