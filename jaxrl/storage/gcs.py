"""gs:// paths: those of `etils.epath`, with the errors that jaxrl promises.

Requests go to the gcsfs file system under epath, which Orbax uses too. epath's own methods would
not do: they read ahead of a range, refuse `**`, take the name to delete for a glob, and switch to
TensorFlow's client, with errors of its own, wherever that is installed.
"""

import contextlib
import errno
import functools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils.epath import backend, gpath  # type: ignore[import-untyped]

from jaxrl.errors import RunError, may_pass

_ERRNO = {404: errno.ENOENT, 412: errno.EEXIST, 416: errno.ERANGE}


@functools.cache
def _file_system() -> Any:
    file_system = backend.fsspec_backend.fs("gs://")
    # gcsfs keeps a folder's listing for ever, which would hide what other hosts write afterwards.
    file_system.dircache.use_listings_cache = False
    file_system.dircache.clear()
    # It also logs a traceback for errors that it raises.
    logging.getLogger("gcsfs").addHandler(logging.NullHandler())
    return file_system


@contextlib.contextmanager
def translate_errors(path: object) -> Iterator[None]:
    """Raise a failure that may pass as a `RunError`, and a lasting one as an `OSError`."""
    try:
        yield
    except Exception as error:  # the clients, their HTTP libraries and credentials share no type
        reason = f"{' '.join(str(error).split()) or type(error).__name__:.300}"
        status = getattr(error, "code", None)
        if isinstance(error, FileNotFoundError):
            status = 404
        elif reason.startswith("Forbidden"):  # gcsfs gives a 403 neither a type nor a code
            status = 403
            reason = f"403 {reason}"
        if isinstance(status, int):
            is_lasting = not may_pass(status)
        else:
            is_lasting = isinstance(error, ValueError) or "DefaultCredentials" in repr(error)
        if not is_lasting:
            raise RunError(f"A request for {path} failed: {reason}") from error
        if status in _ERRNO:
            raise OSError(_ERRNO[status], os.strerror(_ERRNO[status]), str(path)) from error
        number = errno.EACCES if status in (401, 403) else errno.EINVAL
        raise OSError(number, reason, str(path)) from error


class GcsPath(gpath.PosixGPath):
    """A path in a bucket. Only the methods below raise as `translate_errors` says."""

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError), translate_errors(self):
            return _file_system().info(str(self))["type"] == "file"
        return False

    def read_bytes(self) -> bytes:
        with translate_errors(self):
            return _file_system().cat_file(str(self))

    def read_range(self, start: int, stop: int) -> bytes:
        try:
            with translate_errors(self):
                return _file_system().cat_file(str(self), start=start, end=stop)
        except OSError as error:
            if error.errno == errno.ERANGE:  # `start` is past the end
                return b""
            raise

    def download(self, target: Path) -> None:
        with translate_errors(self):
            _file_system().get_file(str(self), str(target))

    def write_bytes(self, data: bytes) -> int:
        """Replace the object, whole or not at all."""
        with translate_errors(self):
            _file_system().pipe_file(str(self), data)
        return len(data)

    def unlink(self, missing_ok: bool = False) -> None:
        ignored = [FileNotFoundError] if missing_ok else []
        with contextlib.suppress(*ignored), translate_errors(self):
            _file_system().rm_file(str(self))

    def move_folder(self, target: "GcsPath") -> None:
        """Copy every object below this path within the service, and only then delete them."""
        prefix = f"{self}/".removeprefix("gs://")
        with translate_errors(self):
            names = [name for name in _file_system().find(str(self)) if name.startswith(prefix)]
            for name in names:
                _file_system().cp_file(name, f"{target}/{name.removeprefix(prefix)}")
            for name in names:
                _file_system().rm_file(name)

    def names(self) -> list[str]:
        """The names directly below this path. A missing bucket is an error; a folder is not."""
        folder = f"{self}/".removeprefix("gs://")
        bucket, _, prefix = folder.partition("/")
        with translate_errors(self):
            listed = _file_system().ls(bucket, prefix=prefix, detail=False)
        return sorted({name.removeprefix(folder) for name in listed if name.startswith(folder)})

    def matches(self) -> list["GcsPath"]:
        """The objects that this path names as a glob, sorted."""
        found: dict[str, Any] = {}
        with translate_errors(self):
            for pattern in _alternatives(str(self)):
                found |= _file_system().glob(pattern, detail=True)
        files = (name for name, entry in found.items() if entry["type"] == "file")
        return [GcsPath(f"gs://{name}") for name in sorted(files) if not name.endswith("/")]


def _alternatives(pattern: str) -> list[str]:
    """The globs that one with `{a,b}` stands for. Google's globs have that, and gcsfs's do not."""
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if braces is None:
        return [pattern]
    before = pattern[: braces.start()]
    after = pattern[braces.end() :]
    return [x for choice in braces[1].split(",") for x in _alternatives(before + choice + after)]
