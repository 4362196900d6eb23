"""Paths on disk and in Google Cloud Storage."""

import json
import os
from pathlib import Path
from typing import Any

from jaxrl.errors import InputError
from jaxrl.storage.bucket import BUCKET_PREFIX, BucketPath

Location = Path | BucketPath
EXAMPLE_PREFIX = "example:"


def locate(path: str | os.PathLike[str]) -> Location:
    """The place that a path names. It may start with `gs://`, `~` or `example:`."""
    path = os.fspath(path)
    return BucketPath.parse(path) if path.startswith(BUCKET_PREFIX) else locate_on_disk(path)


def locate_on_disk(path: str) -> Path:
    if "://" in path:
        raise InputError(f"{path}: paths are local, or gs:// for a workdir, data or a model.")
    if path.startswith(EXAMPLE_PREFIX):
        return Path(__file__).parents[1] / "examples" / path.removeprefix(EXAMPLE_PREFIX)
    return Path(path).expanduser()


def locate_workdir(path: str | os.PathLike[str]) -> Location:
    if os.fspath(path).startswith("gs:/") and not os.fspath(path).startswith(BUCKET_PREFIX):
        raise InputError(f"{path} lacks a slash, which pathlib drops; give gs:// paths as text.")
    place = locate(path)
    return place.absolute() if isinstance(place, Path) else place


def is_in_bucket(path: Location) -> bool:
    return isinstance(path, BucketPath)


def names_in(folder: Location) -> list[str]:
    """Empty for a folder that does not exist."""
    if isinstance(folder, BucketPath):
        return folder.names()
    return sorted(os.listdir(folder)) if folder.is_dir() else []


def read_or_nothing(path: Location) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def read_json(path: Location) -> dict[str, Any]:
    """The object in one of a model's JSON files, or an empty one if there is no such file."""
    try:
        if not path.is_file():
            return {}
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content
