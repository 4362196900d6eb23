"""Why a checkpoint could not be read or written: damage to its files, or a failure of storage."""

import errno
import os
import re
from pathlib import Path

from jaxrl.checkpoint.folders import checkpoint_folder, finished_steps
from jaxrl.errors import InputError, RunError, SharedInputError, SharedRunError
from jaxrl.storage.failures import explained, explaining, reason
from jaxrl.storage.paths import Location, is_in_bucket, read_range

# TensorStore, which reads and writes the arrays, has only its messages to tell failures apart.
_OS_ERROR = r"os_error_code='(\d+)'"
_DENIED = "(PERMISSION_DENIED|UNAUTHENTICATED):"
_OUTAGE = "(ABORTED|DEADLINE_EXCEEDED|UNAVAILABLE): |RESOURCE_EXHAUSTED: Error |CURL error"
_DAMAGE = "in OCDBT database|(FileNotFound|JSONDecode|Key|UnicodeDecode)Error:"
_DETAILS = r"Error (opening|reading|writing) .*?: | \[\w+(\[\d+\])?=.*| \[source locations=.*"


class DamagedCheckpoint(SharedInputError):
    """A finished checkpoint's files are no longer what was saved."""

    folder = ""
    cause = ""


class WriteFailed(SharedRunError):
    """A checkpoint or a record could not be written."""


def damaged(workdir: Location, step: int, cause: str) -> DamagedCheckpoint:
    folder = checkpoint_folder(workdir, step)
    with explaining(f"Cannot read {workdir}"):
        earlier = [number for number in finished_steps(workdir) if number < step]
    advice = "There is none before it, so only a copy can replace it."
    if earlier:
        before = checkpoint_folder(workdir, earlier[-1])
        advice = f"To use the one before it, move it away, or set model.path={before}"
    error = DamagedCheckpoint(
        f"Cannot read the checkpoint {folder}, which is damaged ({cause}). {advice}"
    )
    error.folder = str(folder)
    error.cause = cause
    return error


def damage_behind(error: Exception, folder: Location) -> str:
    """The damage that made Orbax fail to read a checkpoint. Any other cause is raised.

    Orbax takes a file that it cannot reach for a missing one. So nothing counts as damage unless
    the storage still hands out every file that is there.
    """
    what_failed = f"Cannot read the checkpoint {folder}"
    described = " ".join(f"{type(cause).__name__}: {cause}" for cause in _causes(error))
    refusal = _os_error(error)
    if refusal and refusal.errno != errno.ENOENT:
        raise explained(what_failed, refusal) from error
    if re.search(_DENIED, described):
        raise InputError(f"{what_failed}: {cause_of(error)}.") from error
    if re.search(_OUTAGE, described):
        raise RunError(f"{what_failed}: {cause_of(error)}.") from error
    with explaining(what_failed):
        _touch_all(folder)
    if re.search(_DAMAGE, described):
        return cause_of(error)
    if is_in_bucket(folder):  # The clients' errors share no type.
        raise RunError(f"{what_failed}: {cause_of(error)}.") from error
    raise error  # a lost host, a full device


def cause_of(error: BaseException) -> str:
    """A failure of Orbax in a few words."""
    refusal = _os_error(error)
    if refusal and refusal.errno != errno.ENOENT:
        return reason(refusal)
    first = _causes(error)[-1]
    return reason(Exception(re.sub(_DETAILS, "", str(first)) or type(first).__name__))


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _os_error(error: BaseException) -> OSError | None:
    """What the operating system answered, if the failure began there."""
    for cause in _causes(error):
        if isinstance(cause, OSError) and cause.errno:
            return cause
        if found := re.search(_OS_ERROR, str(cause)):
            return OSError(int(found[1]), os.strerror(int(found[1])))
    return None


def _touch_all(path: Location) -> None:
    """List every folder and read from every file, so that any refusal is raised."""
    if path.is_file():
        read_range(path, 0, 1)
        return
    for name in os.listdir(path) if isinstance(path, Path) else path.names():
        if name:
            _touch_all(path / name)
