"""What the library raises."""

from __future__ import annotations


class Error(RuntimeError):
    """A failure of the library's. `code` names its kind, such as "mismatch" or "io"."""

    def __init__(self, message: str, code: str = "invalid_state") -> None:
        super().__init__(message)
        self.code = code


class InvalidArgumentError(Error, ValueError):
    """A bad argument, option or LOCKSTEP_* variable."""

    def __init__(self, message: str, code: str = "invalid_argument") -> None:
        super().__init__(message, code)


class MismatchError(Error):
    """Ranks disagree, or a checkpoint does not fit what is tracked."""


class DeadlineError(Error):
    """A wait for other ranks has lasted longer than the team's timeout."""


class PeerFailedError(Error):
    """Another rank has given up or left. Its own message says why."""


_CLASSES: dict[str, type[Error]] = {
    "invalid_argument": InvalidArgumentError,
    "mismatch": MismatchError,
    "timeout": DeadlineError,
    "peer_failed": PeerFailedError,
}


def error_of(code: str, message: str) -> Error:
    return _CLASSES.get(code, Error)(message, code)
