"""What jaxrl changes in Orbax, which has no setting for it."""

import asyncio
import functools
import logging
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from orbax.checkpoint._src import asyncio_utils
from orbax.checkpoint._src.serialization import tensorstore_utils

_CALLBACK_SECONDS = 0.1
"""The time for TensorStore's threads to deliver the results that were already on their way."""


@functools.cache
def patch_orbax() -> None:
    """Let it save where files cannot be locked, and raise a failure without also printing it."""
    # By default TensorStore asks the kernel for a lock, which some mounts of Lustre and NFS refuse.
    tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT["file_io_locking"] = {"mode": "lockfile"}
    logging.getLogger("absl").addFilter(_is_no_orbax_traceback)
    run_sync = asyncio_utils.run_sync
    asyncio_utils.run_sync = lambda coroutine: run_sync(_leaving_no_tasks(coroutine))


def _is_no_orbax_traceback(record: logging.LogRecord) -> bool:
    """Each thread that a failure passes through logs it, and then hands it on."""
    caught = record.exc_info and record.exc_info[2]
    return not (caught and "orbax" in Path(caught.tb_frame.f_code.co_filename).parts)


async def _leaving_no_tasks(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Orbax closes its event loop at the first failure, and every other task prints a traceback."""
    try:
        return await coroutine
    except BaseException:
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await asyncio.sleep(_CALLBACK_SECONDS)
        raise


def watch_writes(handler: Any) -> list[Any]:
    """A list that gains the future of each write that this handler starts."""
    writes: list[Any] = []
    start = handler.async_save

    async def start_and_note(*arguments: Any, **options: Any) -> Any:
        started = await start(*arguments, **options)
        writes.extend(started or ())
        return started

    handler.async_save = start_and_note
    return writes
