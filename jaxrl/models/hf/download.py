"""Download one commit of a model from the Hugging Face Hub, through faults that may pass.

Files are asked for one by one. The client's `snapshot_download` waits for a silent hub for ever,
and before version 2 takes half a download for the whole when the hub fails.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors, utils

from jaxrl.errors import InputError, RunError, may_pass
from jaxrl.storage.paths import read_json

RETRY_SECONDS = 20.0
"""No new attempt starts once the hub has been failing for this long."""

_CONFIG = "config.json"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model")
_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
_THREADS = 8

Wanted = Callable[[str], bool]
"""Says from a tensor's name whether it is needed."""


def download(
    name: str, revision: str, description: Sequence[str], *, tensors: Wanted | None, retries: bool
) -> Path:
    """The cache's folder with those of the `description` files that the model has.

    It also has the files that hold the wanted `tensors`. The folder's name is the commit. If the
    hub fails, a whole copy in the cache is used.
    """
    pauses = _pauses() if retries else iter(())
    is_first_attempt = True
    while True:
        try:
            with _without_progress_bars():
                return _attempt(name, revision, description, tensors)
        except errors.HFValidationError as error:
            raise InputError(f"model.path: {name} is not a folder or a hub name.") from error
        except Exception as error:  # the type depends on the client's HTTP library
            status = _http_status(error)
            is_passing = may_pass(status) if status else not constants.HF_HUB_OFFLINE
            pause = next(pauses, None) if is_passing else None
            # The cache may be behind a branch, so one dropped connection is no reason to use it.
            if pause is None or not is_first_attempt:
                folder = _cached_folder(name, revision)
                if folder and _is_whole(folder, tensors):
                    return folder
            if pause is None:
                raise _failure(name, revision, error, is_passing) from error
            time.sleep(pause)
            is_first_attempt = False


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    were_disabled = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    finally:
        if not were_disabled:
            utils.enable_progress_bars()


def _pauses() -> Iterator[float]:
    """The seconds to wait before each new attempt. They count from the first failure."""
    deadline = time.monotonic() + RETRY_SECONDS
    pause = RETRY_SECONDS / 80
    while time.monotonic() + pause < deadline:
        yield pause
        pause *= 2


def _attempt(name: str, revision: str, description: Sequence[str], tensors: Wanted | None) -> Path:
    # Unlike a download, this fails at once if the hub is down, and never answers from the cache.
    url = huggingface_hub.hf_hub_url(name, _CONFIG, revision=revision)
    huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    folder = Path(huggingface_hub.hf_hub_download(name, _CONFIG, revision=revision)).parent
    fetch = functools.partial(_fetch_if_present, name, folder.name)
    # The tokenizer comes last, so that a folder that has it has its chat template too.
    for file in sorted(description, key=lambda file: file in _TOKENIZERS):
        fetch(file)
    if tensors:
        fetch(_WEIGHT_INDEX)
        fetch(_WEIGHTS)
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(fetch, _weight_files(folder, tensors)))
    return folder


def _fetch_if_present(name: str, commit: str, file: str) -> None:
    """Download a file, unless the cache has it or knows that the commit has no such file."""
    if huggingface_hub.try_to_load_from_cache(name, file, revision=commit) is not None:
        return
    try:
        huggingface_hub.hf_hub_download(name, file, revision=commit)
    except errors.EntryNotFoundError as error:  # also raised if the hub did not answer
        if _http_status(error) != 404:
            raise


def _weight_files(folder: Path, is_wanted: Wanted) -> list[str]:
    weight_map = read_json(folder / _WEIGHT_INDEX).get("weight_map")
    if (folder / _WEIGHTS).is_file() or not weight_map:
        return [_WEIGHTS]
    return sorted({file for tensor, file in weight_map.items() if is_wanted(tensor)})


def _cached_folder(name: str, revision: str) -> Path | None:
    config = huggingface_hub.try_to_load_from_cache(name, _CONFIG, revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _is_whole(folder: Path, tensors: Wanted | None) -> bool:
    has_tokenizer = any((folder / file).is_file() for file in _TOKENIZERS)
    weights = _weight_files(folder, tensors) if tensors else []
    return has_tokenizer and all((folder / file).is_file() for file in weights)


def _http_status(error: Exception) -> int | None:
    """The status with which the hub refused a request, or None if no refusal came."""
    for cause in (error, error.__cause__):
        response = getattr(cause, "response", None)
        if response is not None and response.status_code >= 400:
            return response.status_code
    return None


def _failure(name: str, revision: str, error: Exception, is_passing: bool) -> Exception:
    reason = " ".join(str(error.__cause__ or error).split()) or repr(error)
    if is_passing:
        return RunError(
            f"{name} is not a folder, and its download from the hub failed; try again. {reason}"
        )
    return InputError(
        f"model.path: {name} is not a folder, and the hub did not supply it at the revision "
        f"{revision}: {reason}"
    )
