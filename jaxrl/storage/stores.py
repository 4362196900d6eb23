"""Where a workdir's files live: a file system, or a bucket, which can neither append nor lock."""

import contextlib
import fcntl
import os
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from jaxrl.errors import InputError, RunError
from jaxrl.storage.bucket import BucketPath
from jaxrl.storage.paths import read_or_nothing

RENEW_SECONDS = 3.0
"""A claim on a bucket's folder is rewritten this often, and is dead after four missed turns."""
_UPLOAD_SECONDS = 30.0


def _in_use(path: object) -> InputError:
    return InputError(f"Another run is using the workdir {path}.")


class DiskStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock: IO[str] | None = None
        self._unsynced: set[Path] = set()

    def claim(self) -> None:
        """The kernel holds the lock, and drops it however the process ends."""
        self._path.mkdir(parents=True, exist_ok=True)
        self._lock = (self._path / ".lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise _in_use(self._path) from error

    def append(self, name: str, data: bytes) -> None:
        path = self._path / name
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(data)
        self._unsynced.add(path)

    def replace(self, name: str, data: bytes) -> None:
        target = self._path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{target.name}.tmp")
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file)
        temporary.replace(target)

    def sync(self) -> None:
        while self._unsynced:
            if (path := self._unsynced.pop()).exists():
                with path.open("ab") as file:
                    os.fsync(file)

    def close(self) -> None:
        if self._lock:
            self._lock.close()


class BucketStore:
    """Appends gather in memory, and whole files are uploaded in the background or by `sync`."""

    def __init__(self, path: BucketPath) -> None:
        self._path, self._claim = path, path / ".lock"
        self._token = secrets.token_hex().encode()
        self._files: dict[str, bytearray] = {}
        """Those that have grown since their last upload, whole."""
        self._editing, self._uploading = threading.Lock(), threading.Lock()
        self._closed, self._lost = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    def claim(self) -> None:
        """Take a claim that nobody renews. No clocks are compared, as those of hosts may differ."""
        seen, deadline = self._claim.generation(), time.monotonic() + 4 * RENEW_SECONDS
        while seen and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 3)
            if (now := self._claim.generation()) not in (0, seen):
                raise _in_use(self._path)
            seen = now
        with contextlib.suppress(FileExistsError):
            self._claim.write_bytes(self._token, if_generation=seen)
        if not self._is_ours():
            raise _in_use(self._path)

        def repeat(action: Callable[[], None], seconds: float) -> None:
            while not self._closed.wait(seconds):
                with contextlib.suppress(OSError, RunError):  # `sync` reports what lasts
                    action()

        for job in ((self._renew, RENEW_SECONDS), (self.sync, _UPLOAD_SECONDS)):
            self._threads.append(threading.Thread(target=repeat, args=job, daemon=True))
            self._threads[-1].start()

    def _is_ours(self) -> bool:
        try:
            return self._claim.read_bytes() == self._token
        except FileNotFoundError:
            return False

    def _renew(self) -> None:
        generation = self._claim.generation()
        if self._is_ours():
            self._claim.write_bytes(self._token, if_generation=generation)
        else:
            self._lost.set()

    def append(self, name: str, data: bytes) -> None:
        if self._lost.is_set():
            self.sync()
        with self._editing:
            if name not in self._files:
                self._files[name] = bytearray(read_or_nothing(self._path / name))
            self._files[name] += data

    def replace(self, name: str, data: bytes) -> None:
        self.sync()
        (self._path / name).write_bytes(data)

    def sync(self) -> None:
        with self._uploading:
            if not self._is_ours():
                raise RunError(f"Another run has taken over {self._path} while this one stalled.")
            with self._editing:
                contents = {name: bytes(content) for name, content in self._files.items()}
            for name, content in contents.items():
                (self._path / name).write_bytes(content)
                with self._editing:
                    if len(self._files[name]) == len(content):
                        del self._files[name]

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()
        if self._threads:
            with contextlib.suppress(OSError, RunError):  # a resume makes these records again
                self.sync()
                self._claim.unlink()
