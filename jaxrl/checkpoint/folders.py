"""The folders in a workdir's `checkpoints/`. A name that Orbax would not give is left alone."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from etils import epath  # type: ignore[import-untyped]
from orbax.checkpoint.path import deleter

from jaxrl.storage.gcs import translate_errors
from jaxrl.storage.paths import Location, is_in_bucket, names_in, read_or_nothing

_STEP = "0|[1-9][0-9]*"
_UNFINISHED_SUFFIX = ".orbax-checkpoint-tmp"


def checkpoint_folder(workdir: Location, step: int) -> Location:
    return workdir / "checkpoints" / str(step)


def finished_steps(workdir: Location) -> list[int]:
    """The steps whose saves came to their end, oldest first. They may have been damaged since."""
    names = names_in(workdir / "checkpoints")
    steps = sorted(int(name) for name in names if re.fullmatch(_STEP, name))
    return [step for step in steps if _is_finished(checkpoint_folder(workdir, step))]


def unfinished_folders(workdir: Location) -> list[Location]:
    """What is left of saves that were killed, or that failed."""
    root = workdir / "checkpoints"
    suffix = "" if is_in_bucket(workdir) else re.escape(_UNFINISHED_SUFFIX)
    folders = [root / name for name in names_in(root) if re.fullmatch(f"({_STEP}){suffix}", name)]
    if is_in_bucket(workdir):
        return [folder for folder in folders if not (folder.is_file() or _is_finished(folder))]
    return folders


def remove_unfinished(workdir: Location) -> None:
    for folder in unfinished_folders(workdir):
        remove_folder(folder)


def remove_folder(folder: Location) -> None:
    if not isinstance(folder, Path):
        path = epath.Path(str(folder))
        with translate_errors(folder):  # Orbax also knows buckets that have real folders.
            deleter.PathDeleter(path.parent).delete(path)
    elif folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder)


def orbax_metadata(folder: Location) -> dict[str, Any]:
    """Orbax's record of a save. No array depends on it, so a damaged one counts as empty."""
    try:
        content = json.loads(read_or_nothing(folder / "_CHECKPOINT_METADATA"))
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def _is_finished(folder: Location) -> bool:
    """Orbax's last act on a disk is to rename the folder to its step.

    In a bucket it records the time and then writes a mark, so either may be lost.
    """
    if not is_in_bucket(folder):
        return folder.is_dir()
    has_mark = (folder / "commit_success.txt").is_file()
    return has_mark or bool(orbax_metadata(folder).get("commit_timestamp_nsecs"))
