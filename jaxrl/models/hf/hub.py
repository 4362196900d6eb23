"""Find a model's files: on disk, in a bucket or on the Hugging Face Hub."""

import re
import tempfile
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import date
from pathlib import Path

from jaxrl.checkpoint.state import HubCommit
from jaxrl.errors import InputError
from jaxrl.models.hf.config import read_spec
from jaxrl.models.hf.names import HEAD, own_name
from jaxrl.models.hf.safetensors_file import tensor_files
from jaxrl.models.hf.settings import quantised_error
from jaxrl.models.hf.wrappers import is_tying_unclear
from jaxrl.models.spec import ModelSpec
from jaxrl.storage.paths import Location, is_in_bucket, locate, matching_files, read_json
from jaxrl.tokenization.template_file import read_template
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
    "tekken.json",
    "vocab.json",
]
PROCESSOR_FILES = [
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
]
"""What a multimodal model has besides, to prepare images and sound."""
_MODELOPT_FILE = "hf_quant_config.json"


def find_folder(
    path: str | None,
    *,
    with_weights: bool,
    revision: str | None = None,
    retries: bool = True,
    is_wanted: Callable[[str], bool] = lambda _: True,
) -> Location:
    """The folder of a model's files.

    For a hub name they are downloaded first, and the folder's name is the commit of `revision`.
    Of the weights' files, only those are downloaded that hold a tensor whose name `is_wanted`.
    """
    if not path:
        raise InputError("model.path is not set; give a Hugging Face folder or hub name.")
    folder = locate(path)
    if path.lower().endswith(".gguf") or (is_on_hub(path) and path.lower().endswith("-gguf")):
        raise quantised_error(path, "GGUF")
    if is_on_hub(path):
        from jaxrl.models.hf.download import download

        revision = revision or DEFAULT_REVISION
        files = [*_DESCRIPTION_FILES, *PROCESSOR_FILES, _MODELOPT_FILE]
        tensors = is_wanted if with_weights else None
        folder = download(path, revision, files, tensors=tensors, retries=retries)
    if isinstance(folder, Path) and not folder.is_dir():
        raise InputError(f"model.path: {path} is not a folder.")
    if not read_json(folder / "config.json"):
        refuse_gguf(folder)
        raise InputError(f"model.path: {path} has no config.json.")
    return folder


def is_on_hub(path: str | None) -> bool:
    """Whether a path has the form of a hub name, and names nothing on this machine."""
    return bool(path and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path) and not Path(path).exists())


def refuse_gguf(folder: Location) -> None:
    """Name the cause, if a folder lacks a file because it holds a model for llama.cpp."""
    if matching_files(folder / "*.gguf"):
        raise quantised_error(folder, "GGUF")


def read_config(
    folder: Location, *, long_rope: bool = False, commit: HubCommit | None = None
) -> ModelSpec:
    """A model's spec. `commit` is where to get its tensors' names, if the config is not enough."""
    if (folder / _MODELOPT_FILE).is_file():
        raise quantised_error(folder, _MODELOPT_FILE)
    config = read_json(folder / "config.json")
    spec = read_spec(config, str(folder / "config.json"), long_rope=long_rope)
    if not (spec.wrapper_type and is_tying_unclear(config, spec)):
        return spec
    if commit:
        # The index is enough, but a model in one file has none.
        find_folder(
            commit.name, with_weights=True, revision=commit.commit, is_wanted=lambda _: False
        )
    names = tensor_files(folder)
    return replace(spec, tie_word_embeddings=HEAD not in map(own_name, names)) if names else spec


def read_tokenizer(
    folder: Location, today: date, spec: ModelSpec, template_path: str | None = None
) -> Tokenizer:
    """`template_path` names a file that replaces the folder's chat template."""
    tokenizer = _tokenizer(folder, today, read_template(template_path) if template_path else None)
    tokenizer.limit(spec.vocab_size)
    return tokenizer


def copy_description(source: Location, target: Location, but: Collection[str] = ()) -> None:
    """Copy the config and the files of the tokenizer and the processor, except those in `but`."""
    for name in [*_DESCRIPTION_FILES, *PROCESSOR_FILES]:
        if name not in but and (source / name).is_file():
            file = target / name
            if not is_in_bucket(file):
                file.parent.mkdir(exist_ok=True)
            file.write_bytes((source / name).read_bytes())


def _tokenizer(folder: Location, today: date, template: str | None) -> Tokenizer:
    if isinstance(folder, Path):
        return Tokenizer(folder, today, template)
    with tempfile.TemporaryDirectory(prefix="jaxrl-") as scratch:
        try:
            copy_description(folder, Path(scratch))
            return Tokenizer(Path(scratch), today, template)
        except (InputError, OSError) as error:
            raise InputError(str(error).replace(scratch, str(folder))) from error
