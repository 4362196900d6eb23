"""Where a workdir's files live: a file system, or a bucket, which can neither append nor lock."""

import contextlib
import errno
import fcntl
import functools
import os
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from jaxrl.errors import InputError, RunError
from jaxrl.storage.gcs import translate_errors
from jaxrl.storage.paths import BUCKET_PREFIX, Location, read_or_nothing

RENEW_SECONDS = 3.0
"""A lease on a bucket's folder is renewed this often, and expires after four missed renewals."""
_UPLOAD_SECONDS = 30.0
_UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
"""How some mounts of Lustre, NFS and FUSE answer a call that they do not offer."""


def _in_use(path: object) -> InputError:
    return InputError(f"Another run is using the workdir {path}.")


def _flush_to_disk(file: IO[bytes]) -> None:
    file.flush()
    try:
        os.fsync(file)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


class DiskStore:
    """The files of a workdir on a file system."""

    def __init__(self, path: Location, warn: Callable[[str], None]) -> None:
        self._path = Path(path)
        self._warn = warn
        self._lock: IO[str] | None = None
        self._unsynced: set[Path] = set()

    def acquire_lease(self) -> None:
        """Lock the folder. The kernel drops the lock however the process ends."""
        self._path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as unless_held:
            lock = unless_held.enter_context((self._path / ".lock").open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise _in_use(self._path) from error
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                self._warn(
                    f"the file system of {self._path} cannot lock ({error.strerror}), so nothing "
                    "keeps a second run out of this workdir"
                )
            unless_held.pop_all()
        self.close()
        self._lock = lock

    def append(self, name: str, data: bytes) -> None:
        """Add to a file, whole or not at all. The data is safe only after `sync`."""
        path = self._path / name
        if path.parent != self._path:
            path.parent.mkdir(exist_ok=True)
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as file:
                file.write(data)
        except OSError:
            with contextlib.suppress(OSError):  # a resume drops a torn line too
                os.truncate(path, size)
            raise
        self._unsynced.add(path)

    def replace(self, name: str, data: bytes) -> None:
        """Write a file whole or not at all."""
        target = self._path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{target.name}.tmp")
        try:
            with temporary.open("wb") as file:
                file.write(data)
                _flush_to_disk(file)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)

    def sync(self) -> None:
        """Make the appended data safe. If the folder was removed or replaced, lock it anew."""
        if not self._holds_lock():
            self.acquire_lease()
        while self._unsynced:
            path = self._unsynced.pop()
            if path.exists():
                with path.open("ab") as file:
                    _flush_to_disk(file)

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def _holds_lock(self) -> bool:
        if self._lock:
            with contextlib.suppress(FileNotFoundError):
                held = os.fstat(self._lock.fileno())
                return os.path.samestat(held, (self._path / ".lock").stat())
        return False


@functools.cache
def _client() -> Any:
    from google.cloud.storage import Client

    return Client(project=None)


class _Lease:
    """An object in a bucket that holds a random token of the run that may write there.

    It needs writes that succeed only at a given generation (a number that changes with every
    write). epath has none, so this uses Google's own client.
    """

    def __init__(self, workdir: Location) -> None:
        self._workdir = workdir
        self._path = workdir / ".lock"
        self._token = secrets.token_hex().encode()

    def acquire(self) -> None:
        """Take the lease if nobody renews it. No clocks are compared, as hosts' clocks differ."""
        seen = self._generation()
        deadline = time.monotonic() + 4 * RENEW_SECONDS
        while seen and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 3)
            latest = self._generation()
            if latest not in (0, seen):
                raise _in_use(self._workdir)
            seen = latest
        with contextlib.suppress(FileExistsError):  # another run was quicker
            self._write_token(if_generation=seen)
        if not self.is_ours():
            raise _in_use(self._workdir)

    def renew(self) -> bool:
        """Write the token again. False if another run has taken the lease."""
        generation = self._generation()
        if not self.is_ours():
            return False
        self._write_token(if_generation=generation)
        return True

    def is_ours(self) -> bool:
        return read_or_nothing(self._path) == self._token

    def release(self) -> None:
        self._path.unlink()

    def _generation(self) -> int:
        """The object's generation, or 0 if there is no object."""
        with contextlib.suppress(FileNotFoundError), translate_errors(self._path):
            blob = self._blob()
            blob.reload()
            return blob.generation
        return 0

    def _write_token(self, if_generation: int) -> None:
        with translate_errors(self._path):
            self._blob().upload_from_string(self._token, if_generation_match=if_generation)

    def _blob(self) -> Any:
        bucket, _, key = str(self._path).removeprefix(BUCKET_PREFIX).partition("/")
        return _client().bucket(bucket).blob(key)


class BucketStore:
    """The files of a workdir in a bucket.

    Appends gather in memory, and whole files are uploaded in the background or by `sync`. So an
    outage matters only if it lasts until a checkpoint.
    """

    def __init__(self, path: Location) -> None:
        self._path = path
        self._lease = _Lease(path)
        self._appended: dict[str, bytearray] = {}
        """What each file has gained since its last upload."""
        self._before_upload: dict[str, bytes] = {}
        """What a file held before an upload that failed, and may have arrived all the same."""
        self._editing = threading.Lock()
        self._uploading = threading.Lock()
        self._closed = threading.Event()
        self._lost = threading.Event()
        self._threads: list[threading.Thread] = []

    def acquire_lease(self) -> None:
        """Take the lease on the folder, and keep renewing it until `close`."""
        self._lease.acquire()
        self._repeat(self._renew, RENEW_SECONDS)
        self._repeat(self.sync, _UPLOAD_SECONDS)

    def _repeat(self, action: Callable[[], None], seconds: float) -> None:
        def loop() -> None:
            while not self._closed.wait(seconds):
                with contextlib.suppress(OSError, RunError):  # `sync` reports what lasts
                    action()

        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _renew(self) -> None:
        if not self._lease.renew():
            self._lost.set()

    def append(self, name: str, data: bytes) -> None:
        if self._lost.is_set():
            self.sync()  # raises
        with self._editing:
            self._appended.setdefault(name, bytearray()).extend(data)

    def replace(self, name: str, data: bytes) -> None:
        self.sync()
        (self._path / name).write_bytes(data)

    def sync(self) -> None:
        """Upload what was appended, unless another run has taken the lease."""
        with self._uploading:
            if not self._lease.is_ours():
                raise RunError(
                    f"Another run has taken over {self._path} while this one stalled, or the "
                    "folder was removed."
                )
            with self._editing:
                additions = {name: bytes(data) for name, data in self._appended.items()}
            for name, data in additions.items():
                if name not in self._before_upload:
                    self._before_upload[name] = read_or_nothing(self._path / name)
                (self._path / name).write_bytes(self._before_upload[name] + data)
                del self._before_upload[name]
                with self._editing:
                    del self._appended[name][: len(data)]
                    if not self._appended[name]:
                        del self._appended[name]

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()
        if self._threads:
            with contextlib.suppress(OSError, RunError):  # a resume makes these records again
                self.sync()
                self._lease.release()
