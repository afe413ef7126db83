"""The exceptions."""

import re


class Error(RuntimeError):
    """A failure, with its cause in words."""

    rank: int | None = None
    """The rank that died, is late, aborted or disagrees."""

    kind: str = ""
    """What went wrong, such as "rank_lost", "setting", "startup" or "device"."""


class InvalidArgumentError(Error, ValueError):
    """An argument was refused before anything was written. The communicator still works."""


class MismatchError(Error):
    """Ranks disagree on a call or a setting."""


class RankLostError(Error):
    """A rank that is needed died, left or cannot be reached."""


class RankTimeoutError(Error):
    """A live rank did not arrive in time."""


class AbortedError(Error):
    """A rank aborted the communicator, or was interrupted."""


CLASSES: dict[str, type[Error]] = {
    "InvalidArgument": InvalidArgumentError,
    "Mismatch": MismatchError,
    "RankLost": RankLostError,
    "Timeout": RankTimeoutError,
    "Aborted": AbortedError,
}


def explain(kind: str, message: str, rank: int | None = None) -> Error:
    """The exception for an error of the library, whose `kind` is the name of a Rust variant."""
    error = CLASSES.get(kind, Error)(message)
    error.rank, error.kind = rank, re.sub("(?<=.)(?=[A-Z])", "_", kind).lower()
    return error


def invalid(message: str) -> Error:
    return explain("InvalidArgument", message)
