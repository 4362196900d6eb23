"""Objects in Google Cloud Storage, with the few operations of a path that jaxrl needs."""

import contextlib
import errno
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrl.errors import InputError, RunError, may_pass

BUCKET_PREFIX = "gs://"
_ERRNO = {404: errno.ENOENT, 412: errno.EEXIST}


@functools.cache
def _client() -> Any:
    from google.cloud.storage import Client

    return Client(project=None)


@dataclass(frozen=True)
class BucketPath:
    """Nothing is cached, and a refusal is an `OSError`. A failure that may pass is a `RunError`."""

    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str) -> "BucketPath":
        bucket, _, key = url.removeprefix(BUCKET_PREFIX).partition("/")
        if not bucket:
            raise InputError(f"{url} names no bucket.")
        return cls(bucket, "/".join(filter(None, key.split("/"))))

    def __str__(self) -> str:
        return f"{BUCKET_PREFIX}{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath.parse(f"{self}/{name}")

    @contextlib.contextmanager
    def _requests(self) -> Iterator[Any]:
        try:
            yield _client().bucket(self.bucket)
        except Exception as error:  # the client, its HTTP library and its credentials share no type
            status = getattr(error, "code", None)
            is_lasting = isinstance(error, ValueError) or "DefaultCredentials" in repr(error)
            if may_pass(status) if isinstance(status, int) else not is_lasting:
                raise RunError(f"A request for {self} failed: {error!s:.300}") from error
            number = _ERRNO.get(status or 0, errno.EIO)
            reason = f"{error!s:.300}" if number == errno.EIO else os.strerror(number)
            raise OSError(number, reason, str(self)) from error

    def generation(self) -> int:
        """A number that changes with every write; 0 if there is no such object."""
        with self._requests() as bucket:
            blob = self.key and bucket.get_blob(self.key)
            return blob.generation if blob else 0

    def is_file(self) -> bool:
        return bool(self.generation())

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        with self._requests() as bucket:
            return bucket.blob(self.key).download_as_bytes(start=start, end=stop and stop - 1)

    def download(self, target: Path) -> None:
        with self._requests() as bucket, target.open("wb") as file:
            bucket.blob(self.key).download_to_file(file)

    def write_bytes(self, data: bytes, if_generation: int | None = None) -> None:
        """Whole or not at all. At another generation than the one given, `FileExistsError`."""
        with self._requests() as bucket:
            bucket.blob(self.key).upload_from_string(data, if_generation_match=if_generation)

    def unlink(self, missing_ok: bool = False) -> None:
        ignored = [FileNotFoundError] if missing_ok else []
        with contextlib.suppress(*ignored), self._requests() as bucket:
            bucket.blob(self.key).delete()

    def names(self) -> list[str]:
        """Of the objects and folders directly below this one."""
        prefix = self.key and f"{self.key}/"
        with self._requests() as bucket:
            listing = bucket.list_blobs(prefix=prefix, delimiter="/")
            keys = [blob.name for blob in listing] + list(listing.prefixes)
        return sorted({key.removeprefix(prefix).rstrip("/") for key in keys} - {""})

    def matches(self) -> list["BucketPath"]:
        """The objects that this path names as a glob, in order."""
        with self._requests() as bucket:
            keys = sorted(blob.name for blob in bucket.list_blobs(match_glob=self.key))
        return [BucketPath(self.bucket, key) for key in keys if not key.endswith("/")]
