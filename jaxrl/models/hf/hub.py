"""Find a model's files: on disk, in a bucket or on the Hugging Face Hub."""

import re
import tempfile
from datetime import date
from pathlib import Path

from jaxrl.errors import InputError
from jaxrl.models.hf.config import read_spec
from jaxrl.models.spec import ModelSpec
from jaxrl.storage.paths import Location, is_in_bucket, locate, read_json
from jaxrl.tokenization.tokenizer import TOOL_TEMPLATE, Tokenizer

DEFAULT_REVISION = "main"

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


def find_folder(
    path: str | None, *, with_weights: bool, revision: str | None = None, retries: bool = True
) -> Location:
    """The folder of a model's files.

    For a hub name they are downloaded first, and the folder's name is the commit of `revision`.
    """
    if not path:
        raise InputError("model.path is not set; give a Hugging Face folder or hub name.")
    folder = locate(path)
    if is_on_hub(path):
        from jaxrl.models.hf.download import download

        revision = revision or DEFAULT_REVISION
        folder = download(
            path, revision, _DESCRIPTION_FILES, with_weights=with_weights, retries=retries
        )
    if isinstance(folder, Path) and not folder.is_dir():
        raise InputError(f"model.path: {path} is not a folder.")
    if not read_json(folder / "config.json"):
        raise InputError(f"model.path: {path} has no config.json.")
    return folder


def is_on_hub(path: str | None) -> bool:
    """Whether a path has the form of a hub name, and names nothing on this machine."""
    return bool(path and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path) and not Path(path).exists())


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
