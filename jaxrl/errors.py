"""The ways a command or an episode ends early."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, a file or a workdir is wrong. The message names the cause."""


class SharedInputError(InputError):
    """An input error that every process raises at the same point, so they can end together."""


class RunError(RuntimeError):
    """The run cannot go on, for a reason that the message explains."""


class SharedRunError(RunError):
    """A run error that every process raises at the same point, so the run can save first."""


class LimitReached(Exception):
    """An episode has no turn left, or its messages leave no room for a reply."""

    def __init__(self, message: str, code: str = "context_length_exceeded") -> None:
        super().__init__(message)
        self.code = code


class Interrupted(SystemExit):
    """A signal asked the run to stop. The same command resumes it."""

    def __init__(self) -> None:
        super().__init__(75)


def may_pass(http_status: int) -> bool:
    """Whether trying again may help. That is no `InputError`, at which launchers give up."""
    return http_status in (408, 429) or http_status >= 500


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
