"""Orbax checkpoints of named items. They are written in the background, and whole or absent."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import orbax.checkpoint as ocp

from jaxrl.checkpoint import format_v1
from jaxrl.errors import InputError
from jaxrl.storage.paths import Location, is_in_bucket, names_in

_DAMAGE = "NOT_FOUND|DATA_LOSS|OUT_OF_RANGE|FileNotFoundError|JSONDecodeError|KeyError"


class StoredState(NamedTuple):
    """A checkpoint's number, and its JSON item."""

    step: int
    content: dict[str, Any]


def read_state(workdir: Location, step: int | None = None) -> StoredState | None:
    """The state of the newest finished checkpoint, or of that of `step`, if there is one.

    A run may be writing to the workdir meanwhile.
    """
    try:
        steps = [int(name) for name in names_in(workdir / "checkpoints") if name.isdecimal()]
        wanted = (number for number in sorted(steps, reverse=True) if step in (None, number))
        found = next((number for number in wanted if _is_finished(workdir, number)), None)
    except OSError as error:
        raise InputError(f"Cannot read {workdir}: {error.strerror}.") from error
    if found is None:
        return None
    folder = _folder(workdir, found)
    try:
        content = json.loads((folder / format_v1.STATE_ITEM / "metadata").read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(folder, error) from error
    format_v1.check_version(content, folder)
    return StoredState(step=found, content=content)


def restore_items(
    workdir: Location, step: int, abstract_items: Mapping[str, Any], *, in_part: bool = False
) -> dict[str, Any]:
    """The items asked for, with the types and shardings of their abstract arrays.

    With `in_part`, an item may hold more arrays than are asked for.
    """
    arguments = {
        name: ocp.args.PyTreeRestore(
            tree, ocp.checkpoint_utils.construct_restore_args(tree), partial_restore=in_part
        )
        for name, tree in abstract_items.items()
    }
    folder = _folder(workdir, step)
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
        try:
            restored = reader.restore(str(folder), ocp.args.Composite(**arguments))
        except Exception as error:  # Orbax reports a failed read as a bare Exception
            if not re.search(_DAMAGE, repr(error)):  # a lost host, an outage, a full device
                raise
            raise _damaged(folder, error) from error
    return {name: restored[name] for name in abstract_items}


class CheckpointManager:
    """Writes the checkpoints of one workdir, and deletes all but the newest `keep`."""

    def __init__(self, workdir: Location, keep: int | None) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(str(workdir / "checkpoints"), options=options)

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: Mapping[str, Any], items: Mapping[str, Any]) -> None:
        """Start to save a JSON state and trees of arrays. It returns once they are on the host."""
        arguments = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        arguments[format_v1.STATE_ITEM] = ocp.args.JsonSave(state)
        self._manager.save(step, args=ocp.args.Composite(**arguments), force=True)

    def wait(self) -> None:
        """Wait for the last save, and raise if it failed."""
        self._manager.wait_until_finished()

    def close(self) -> None:
        self._manager.close()


def _folder(workdir: Location, step: int) -> Location:
    return workdir / "checkpoints" / str(step)


def _is_finished(workdir: Location, step: int) -> bool:
    """Orbax's last act is to rename the folder to its step, or in a bucket to write a mark."""
    return not is_in_bucket(workdir) or (_folder(workdir, step) / "commit_success.txt").is_file()


def _damaged(folder: Location, error: Exception) -> InputError:
    return InputError(
        f"Cannot read the checkpoint {folder}: {error!s:.300}\n"
        "If it is damaged, move it away to use the one before it."
    )
