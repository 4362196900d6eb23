"""Orbax checkpoints of named items. They are written in the background, and whole or absent."""

import concurrent.futures
import contextlib
import gc
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orbax.checkpoint as ocp
from etils import epath  # type: ignore[import-untyped]

from jaxrl.checkpoint import format_v1
from jaxrl.checkpoint.checksums import checksums, first_altered
from jaxrl.checkpoint.faults import (
    WriteFailed,
    cause_of,
    damage_behind,
    damaged,
)
from jaxrl.checkpoint.folders import (
    checkpoint_folder,
    finished_steps,
    orbax_metadata,
    remove_folder,
    remove_unfinished,
)
from jaxrl.checkpoint.orbax_patches import patch_orbax, watch_writes
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import RunError
from jaxrl.storage.failures import explaining
from jaxrl.storage.paths import Location, read_or_nothing

_POLL_SECONDS = 0.1
_OTHER_WRITES_SECONDS = 2


class StoredState(NamedTuple):
    """A checkpoint's number, and its JSON item."""

    step: int
    content: dict[str, Any]


def read_state(workdir: Location, step: int | None = None) -> StoredState | None:
    """The state of the newest finished checkpoint, or of that of `step`, if there is one.

    A run may be writing to the workdir meanwhile.
    """
    with explaining(f"Cannot read {workdir}"):
        steps = [number for number in finished_steps(workdir) if step in (None, number)]
    if not steps:
        return None
    found = steps[-1]
    folder = checkpoint_folder(workdir, found)
    with explaining(f"Cannot read the checkpoint {folder}"):
        text = read_or_nothing(folder / format_v1.STATE_ITEM / "metadata")
    try:
        content = json.loads(text)
    except ValueError:
        content = None
    if not (isinstance(content, dict) and "format_version" in content):
        raise damaged(workdir, found, "its state is missing or is no whole JSON object")
    format_v1.check_version(content, folder)
    if content.get("step", found) != found:
        raise damaged(workdir, found, f"it holds the state of step {content['step']}")
    if read_notes(workdir, found).get("state_digest") not in (None, format_v1.digest(content)):
        raise damaged(workdir, found, "its state has other values than were saved")
    return StoredState(step=found, content=content)


def read_notes(workdir: Location, step: int) -> dict[str, Any]:
    """The notes that were saved with a checkpoint. It is complete without them."""
    folder = checkpoint_folder(workdir, step)
    with explaining(f"Cannot read the checkpoint {folder}"):
        return orbax_metadata(folder).get("custom_metadata") or {}


def restore_items(
    workdir: Location, step: int, abstract_items: Mapping[str, Any], *, in_part: bool = False
) -> dict[str, Any]:
    """The items asked for, with the types and shardings of their abstract arrays.

    With `in_part`, an item may hold more arrays than are asked for. All hosts call this, and if
    one fails, all do.
    """
    patch_orbax()
    hosts = HostGroup()
    folder = checkpoint_folder(workdir, step)
    with hosts.sync_errors():
        items, own_damage = _read_items(folder, abstract_items, in_part)
        if own_damage:  # An outage that has just ended may have looked like a missing file.
            gc.collect()  # The failure's traceback holds the arrays that were read.
            items, own_damage = _read_items(folder, abstract_items, in_part)
        damage = next(filter(None, hosts.all_gather(own_damage)), None)
    saved = hosts.broadcast(lambda: read_notes(workdir, step).get("checksums"))
    if saved and not damage and (altered := first_altered(items, saved)):
        damage = f"{altered} has other values than were saved"
    if damage:
        raise damaged(workdir, step, damage)
    return items


def _read_items(
    folder: Location, abstract_items: Mapping[str, Any], in_part: bool
) -> tuple[dict[str, Any], str | None]:
    """This host's part of the items, or else the damage that it has met."""
    try:
        trees = abstract_items.items()
        return {name: _read_item(folder / name, tree, in_part) for name, tree in trees}, None
    except Exception as error:  # Orbax reports a failed read as a bare Exception
        return {}, damage_behind(error, folder)


def _read_item(folder: Location, abstract: Any, in_part: bool) -> Any:
    """Orbax's `Checkpointer` would end in a barrier, which a host that fails never reaches."""
    how = ocp.checkpoint_utils.construct_restore_args(abstract)
    arguments = ocp.args.PyTreeRestore(abstract, how, partial_restore=in_part)
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        return handler.restore(epath.Path(str(folder)), args=arguments)


class CheckpointManager:
    """Writes the checkpoints of one workdir, and deletes all but the newest `keep`.

    All hosts make the same calls, and a save that fails on one raises `WriteFailed` on all. With
    Orbax's own manager they would wait for each other until its barriers time out. In a bucket it
    also deletes any folder that it does not know.
    """

    def __init__(
        self,
        workdir: Location,
        keep: int | None,
        hosts: HostGroup,
        on_saved: Callable[[int], None] = lambda step: None,
    ) -> None:
        """The leader calls `on_saved` from another thread, with each step that is saved whole."""
        patch_orbax()
        self._workdir = workdir
        self._keep = keep
        self._hosts = hosts
        self._on_saved = on_saved
        self._saving: concurrent.futures.Future[None] | None = None
        self.latest_step = hosts.broadcast(self._open)
        """The step of the newest checkpoint, or of the last save that was begun."""

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        items: Mapping[str, Any],
        notes: Mapping[str, Any] | None = None,
        best_steps: Sequence[int] = (),
    ) -> None:
        """Start to save a JSON state and trees of arrays. It returns once they are on the host.

        The first of `best_steps` that has a checkpoint is kept, however old it is.
        """
        self.wait()
        self.latest_step = step
        arguments = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        arguments[format_v1.STATE_ITEM] = ocp.args.JsonSave(state)
        # With this option storage is touched only in the background, where `check` sees a failure.
        in_background = ocp.options.FileOptions(skip_sync_file_validations=True)
        handler = ocp.CompositeCheckpointHandler()
        writes = watch_writes(handler)
        writer = ocp.AsyncCheckpointer(handler, file_options=in_background)
        proofs = {"checksums": checksums(items), "state_digest": format_v1.digest(state)}
        writer.save(
            str(checkpoint_folder(self._workdir, step)),
            args=ocp.args.Composite(**arguments),
            custom_metadata={**(notes or {}), **proofs},
        )
        thread = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="save")
        self._saving = thread.submit(self._finish, writer, writes, step, best_steps)
        thread.shutdown(wait=False)

    def check(self) -> None:
        """Raise if the last save has failed by now on any host."""
        if self._saving is None:
            return
        is_done = self._saving.done()
        error = self._saving.exception() if is_done else None
        outcomes = self._hosts.all_gather((is_done, error and cause_of(error)))
        causes = [cause for _, cause in outcomes if cause]
        if causes or all(is_done for is_done, _ in outcomes):
            self._saving = None
        if causes:
            if self._hosts.is_leader:
                with contextlib.suppress(OSError, RunError):  # the next start tries again
                    remove_unfinished(self._workdir)
            raise WriteFailed(
                f"Cannot save step {self.latest_step} in {self._workdir}: {causes[0]}."
            )

    def wait(self) -> None:
        """Wait for the last save, and raise if it failed."""
        while self._saving:
            concurrent.futures.wait([self._saving], timeout=_POLL_SECONDS)
            self.check()

    def _open(self) -> int | None:
        with explaining(f"Cannot save to {self._workdir}"):
            if isinstance(self._workdir, Path):
                (self._workdir / "checkpoints").mkdir(parents=True, exist_ok=True)
            remove_unfinished(self._workdir)
            return max(finished_steps(self._workdir), default=None)

    def _finish(
        self,
        writer: ocp.AsyncCheckpointer,
        writes: Sequence[Any],
        step: int,
        best_steps: Sequence[int],
    ) -> None:
        try:
            writer.close()  # It waits, and raises at the first write that fails.
        except Exception:
            for write in writes:  # The others would fill the folder again after its removal.
                with contextlib.suppress(Exception):
                    write.result(timeout=_OTHER_WRITES_SECONDS)
            raise
        if not self._hosts.is_leader:
            return
        if self._keep:
            steps = finished_steps(self._workdir)
            best = next((candidate for candidate in best_steps if candidate in steps), None)
            for older in steps[: -self._keep]:
                if older != best:
                    remove_folder(checkpoint_folder(self._workdir, older))
        self._on_saved(step)
