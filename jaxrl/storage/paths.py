"""Paths on disk and in Google Cloud Storage, and the operations in which the two differ."""

import contextlib
import glob
import itertools
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxrl.errors import InputError
from jaxrl.storage.failures import explaining
from jaxrl.storage.gcs import GcsPath

Location = Path | GcsPath
BUCKET_PREFIX = "gs://"
EXAMPLE_PREFIX = "example:"


def locate(path: str | os.PathLike[str]) -> Location:
    """The place that a path names. It may start with `gs://`, `~` or `example:`."""
    path = os.fspath(path)
    if not path.startswith(BUCKET_PREFIX):
        return locate_on_disk(path)
    if not path.removeprefix(BUCKET_PREFIX).partition("/")[0]:
        raise InputError(f"{path} names no bucket.")
    return GcsPath(path)


def locate_on_disk(path: str) -> Path:
    """Like `locate`, for what cannot be in a bucket."""
    if "://" in path:
        raise InputError(f"{path}: paths are local, or gs:// for a workdir, data or a model.")
    if path.startswith(EXAMPLE_PREFIX):
        return Path(__file__).parents[1] / "examples" / path.removeprefix(EXAMPLE_PREFIX)
    return Path(path).expanduser()


def locate_workdir(path: str | os.PathLike[str]) -> Location:
    """Like `locate`, and absolute, so that a change of directory does not move it."""
    if os.fspath(path).startswith("gs:/") and not os.fspath(path).startswith(BUCKET_PREFIX):
        raise InputError(f"{path} lacks a slash, which pathlib drops; give gs:// paths as text.")
    location = locate(path)
    if isinstance(location, GcsPath):
        return location
    # TensorStore, which reads and writes the checkpoints, refuses a path with "..".
    return location.resolve() if ".." in location.parts else location.absolute()


def is_in_bucket(path: Location) -> bool:
    return isinstance(path, GcsPath)


def is_same_place(first: Location, second: Location) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.resolve() == second.resolve()
    return str(first) == str(second)


def names_in(folder: Location) -> list[str]:
    """The sorted names of a folder's files and folders; none if it does not exist."""
    if isinstance(folder, GcsPath):
        return folder.names()
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def unused_path(folder: Location, name: str) -> Location:
    """A path in the folder with this name, and a number after it if the name is taken."""
    taken = set(names_in(folder))
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return folder / next(candidate for candidate in names if candidate not in taken)


def move_folder(folder: Location, target: Location) -> None:
    if isinstance(folder, GcsPath):
        folder.move_folder(GcsPath(target))
    else:
        target.parent.mkdir(exist_ok=True)
        shutil.move(folder, target)


def matching_files(pattern: Location) -> Sequence[Location]:
    """The file of exactly this name, or else the sorted files that it matches as a glob."""
    if isinstance(pattern, GcsPath):
        return [pattern] if pattern.is_file() else pattern.matches()
    names = [str(pattern)] if pattern.exists() else glob.glob(str(pattern), recursive=True)
    return [Path(name) for name in sorted(names) if not os.path.isdir(name)]


@contextlib.contextmanager
def on_disk(path: Location) -> Iterator[Path]:
    """The file itself, or a temporary copy if it is in a bucket."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="jaxrl-") as folder:
        copy = Path(folder) / "copy"
        path.download(copy)
        yield copy


def read_range(path: Location, start: int, stop: int) -> bytes:
    """The bytes from `start` up to `stop` or the end of the file. No others are fetched."""
    if isinstance(path, GcsPath):
        return path.read_range(start, stop)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def read_or_nothing(path: Location) -> bytes:
    """The file's content, which is empty if there is no such file."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def read_json(path: Location) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    with explaining(f"Cannot read {path}"):
        if not path.is_file():
            return {}
        text = path.read_bytes()
    try:
        content = json.loads(text)
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


def write_atomically(path: Location, content: bytes) -> None:
    """Replace a file whole or not at all, also when two processes do so at once."""
    if isinstance(path, GcsPath):
        path.write_bytes(content)
        return
    temporary = path.with_name(f".jaxrl-{secrets.token_hex(8)}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
