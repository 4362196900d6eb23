"""Orbax checkpoints: written in the background, and whole or absent."""

import json
import re
from typing import Any

import orbax.checkpoint as ocp

from jaxrl.errors import InputError
from jaxrl.models.network import Params
from jaxrl.run.state import RunState, check_format
from jaxrl.storage.bucket import BucketPath
from jaxrl.storage.paths import Location, names_in

_DAMAGE = "NOT_FOUND|DATA_LOSS|OUT_OF_RANGE|FileNotFoundError|JSONDecodeError|KeyError"


def latest_state(workdir: Location, step: int | None = None) -> RunState | None:
    """Of the newest finished checkpoint, or that of `step`. A run may be going on meanwhile."""
    try:
        steps = [int(name) for name in names_in(workdir / "checkpoints") if name.isdecimal()]
        folders = (_folder(workdir, n) for n in sorted(steps, reverse=True) if step in (None, n))
        folder = next(filter(_is_finished, folders), None)
    except OSError as error:
        raise InputError(f"Cannot read {workdir}: {error.strerror}.") from error
    if folder is None:
        return None
    try:
        stored = json.loads((folder / "state" / "metadata").read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(folder, error) from error
    check_format(stored, folder)
    return RunState.from_json(stored)


def _is_finished(folder: Location) -> bool:
    """Orbax's last act is a rename to the bare step number, or in a bucket this mark."""
    return not isinstance(folder, BucketPath) or (folder / "commit_success.txt").is_file()


def restore(workdir: Location, step: int, *, in_part: bool = False, **abstract: Any) -> Any:
    """The items asked for (`weights`, `optimizer`), sharded as their abstract values are."""
    items = {
        name: ocp.args.PyTreeRestore(
            tree, ocp.checkpoint_utils.construct_restore_args(tree), partial_restore=in_part
        )
        for name, tree in abstract.items()
    }
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
        try:
            return reader.restore(str(_folder(workdir, step)), ocp.args.Composite(**items))
        except Exception as error:  # Orbax reports a failed read as a bare Exception
            if not re.search(_DAMAGE, repr(error)):  # a lost host, an outage, a full device
                raise
            raise _damaged(_folder(workdir, step), error) from error


def _folder(workdir: Location, step: int) -> Location:
    return workdir / "checkpoints" / str(step)


def _damaged(folder: Location, error: Exception) -> InputError:
    return InputError(
        f"Cannot read the checkpoint {folder}: {error!s:.300}\n"
        "If it is damaged, move it away to use the one before it."
    )


class CheckpointWriter:
    def __init__(self, workdir: Location, keep: int | None) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(str(workdir / "checkpoints"), options=options)

    def has(self, step: int) -> bool:
        return self._manager.latest_step() == step

    def save(self, state: RunState, weights: Params, optimizer_state: Any) -> None:
        """Returns once the arrays are copied off the devices."""
        items = ocp.args.Composite(
            weights=ocp.args.StandardSave(weights),
            state=ocp.args.JsonSave(state.to_json()),
            **({"optimizer": ocp.args.StandardSave(optimizer_state)} if optimizer_state else {}),
        )
        self._manager.save(state.step, args=items, force=True)

    def wait(self) -> None:
        """Wait for the last save, and raise if it failed."""
        self._manager.wait_until_finished()

    def close(self) -> None:
        self._manager.close()
