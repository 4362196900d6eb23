"""What a failure of storage means for a command: wrong input, or a reason to try again."""

import contextlib
import errno
from collections.abc import Iterator

from jaxrl.errors import InputError, RunError

_LASTING = {
    errno.EACCES,
    errno.EEXIST,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.EPERM,
    errno.EROFS,
}
"""The failures that a wrong path or permission gives. Others, such as a full disk, may pass."""


def reason(error: BaseException) -> str:
    """What went wrong, as part of one sentence."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return f"{' '.join(text.split()) or type(error).__name__:.300}".rstrip(".")


def explained(what_failed: str, error: OSError) -> InputError | RunError:
    """The error to report. Launchers give up at an `InputError`, and restart at a `RunError`."""
    kind = InputError if error.errno in _LASTING else RunError
    return kind(f"{what_failed}: {reason(error)}.")


@contextlib.contextmanager
def explaining(what_failed: str) -> Iterator[None]:
    """Raise an `OSError` of the block as `explained` says."""
    try:
        yield
    except OSError as error:
        raise explained(what_failed, error) from error
