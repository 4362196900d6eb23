"""Find a model's files: on disk, in a bucket or on the Hugging Face Hub."""

import re
import tempfile
from datetime import date
from pathlib import Path

from jaxrl.errors import InputError, RunError, may_pass
from jaxrl.models.spec import ModelSpec, read_spec
from jaxrl.storage.paths import Location, is_in_bucket, locate, read_json
from jaxrl.tokenization.tokenizer import TOOL_TEMPLATE, Tokenizer

_DESCRIPTION_FILES = [
    TOOL_TEMPLATE,
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def find_folder(path: str | None, *, with_weights: bool) -> Location:
    """The folder of a model's files. For a hub name they are downloaded first."""
    if not path:
        raise InputError("model.path is not set; give a Hugging Face folder or hub name.")
    folder = locate(path)
    if isinstance(folder, Path):
        if not folder.exists() and is_hub_name(path):
            folder = _download(path, with_weights)
        if not folder.is_dir():
            raise InputError(f"model.path: {path} is not a folder.")
    if not read_json(folder / "config.json"):
        raise InputError(f"model.path: {path} has no config.json.")
    return folder


def is_hub_name(path: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path))


def read_config(folder: Location) -> ModelSpec:
    return read_spec(read_json(folder / "config.json"), str(folder / "config.json"))


def read_tokenizer(folder: Location, today: date, spec: ModelSpec) -> Tokenizer:
    tokenizer = _tokenizer(folder, today)
    tokenizer.limit(spec.vocab_size)
    return tokenizer


def copy_description(source: Location, target: Location, but: str = "") -> None:
    """Copy the config, the tokenizer and the chat templates, except the file named `but`."""
    for name in _DESCRIPTION_FILES:
        if name != but and (source / name).is_file():
            file = target / name
            if not is_in_bucket(file):
                file.parent.mkdir(exist_ok=True)
            file.write_bytes((source / name).read_bytes())


def _tokenizer(folder: Location, today: date) -> Tokenizer:
    if isinstance(folder, Path):
        return Tokenizer(folder, today)
    with tempfile.TemporaryDirectory(prefix="jaxrl-") as scratch:
        try:
            copy_description(folder, Path(scratch))
            return Tokenizer(Path(scratch), today)
        except (InputError, OSError) as error:
            raise InputError(str(error).replace(scratch, str(folder))) from error


def _download(name: str, with_weights: bool) -> Path:
    import huggingface_hub
    from huggingface_hub.utils import disable_progress_bars

    patterns = _DESCRIPTION_FILES + _WEIGHT_FILES if with_weights else _DESCRIPTION_FILES
    try:
        with disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the type depends on the client's HTTP library
        reason = " ".join(str(error).split())
        replies = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        status = next((reply.status_code for reply in replies if reply is not None), None)
        # No reply may be a mistyped folder on a machine that is offline; not so for the weights,
        # which are asked for once the hub has supplied the config.
        is_transient = may_pass(status) if status else with_weights
        if is_transient:
            raise RunError(f"The download of {name} failed; try again. {reason}") from error
        raise InputError(
            f"model.path: {name} is not a folder, and the hub did not supply it: {reason}"
        ) from error
