"""Write a model's parameters as a Hugging Face folder, or as a PEFT adapter."""

from __future__ import annotations

import contextlib
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from safetensors.numpy import save

from jaxrl.checkpoint.folders import remove_folder
from jaxrl.errors import InputError, RunError
from jaxrl.models import lora
from jaxrl.models.hf.hub import PROCESSOR_FILES, copy_description
from jaxrl.models.hf.layout import Layout, find_layout
from jaxrl.models.hf.safetensors_file import INDEX_FILE
from jaxrl.models.hf.wrappers import as_text_config
from jaxrl.models.network import Network, Params
from jaxrl.models.rope import LONG_YARN
from jaxrl.storage.failures import explaining
from jaxrl.storage.paths import Location, is_in_bucket, locate, names_in, read_json
from jaxrl.tokenization.exporting import changed_files

if TYPE_CHECKING:
    from jaxrl.models.model import Model

SHARD_BYTES = 2 * 2**30
"""The size of one file. Only one file's parameters are in a host's memory at a time."""
DTYPES = ("bfloat16", "float16", "float32")
_CONFIG_FILES = ("config.json", lora.CONFIG_FILE)
_SCRATCH_PREFIX = ".export-"

ReadParams = Callable[[Sequence[str]], Params]
"""Gives the parameters of some names, which are all the base's or all the adapter's."""
_Write = Callable[[str, Callable[[], bytes]], None]
"""Writes a file of some name. Only the leader calls the function that makes its content."""


def export_model(
    model: Model,
    read: ReadParams,
    output: Location,
    *,
    dtype: str,
    as_adapter: bool,
    warn: Callable[[str], None] = warnings.warn,
) -> None:
    """Write the folder whole or not at all. All hosts call this, and the leader writes."""
    if dtype not in DTYPES:
        raise InputError(f"An export's dtype must be {' or '.join(DTYPES)}, not {dtype!r}.")
    if model.network.value_head:
        raise InputError("A model with a value head cannot be exported; use Trainer.save.")
    if as_adapter and not model.network.lora:
        raise InputError("The model has no adapter to export, as its lora_rank is 0.")

    def on_leader(action: Callable[[], Any]) -> Any:
        return model.hosts.broadcast(_reporting_errors(output)(action))

    with _reporting_errors(output), contextlib.ExitStack() as stack:
        folder = locate(on_leader(lambda: str(stack.enter_context(_staged(output)))))

        def write(name: str, make_content: Callable[[], bytes]) -> None:
            on_leader(lambda: (folder / name).write_bytes(make_content()))

        if as_adapter:
            on_leader(lambda: _copy_description(model, folder, as_text_model=False))
            _write_adapter(model, read, dtype, write)
        else:
            layout = on_leader(lambda: find_layout(model))
            is_unwrapped = bool(model.spec.wrapper_type) and not layout.is_wrapped
            if is_unwrapped and model.hosts.is_leader:
                warn(
                    f"the export is a {model.spec.model_type} model, for text alone: there are no "
                    f"starting weights in use from {model.files.folder} to give it the rest"
                )
            on_leader(lambda: _copy_description(model, folder, as_text_model=is_unwrapped))
            _write_model(model, read, dtype, layout, write)
        on_leader(stack.close)


def merged_params(network: Network, read: ReadParams, names: Sequence[str]) -> Params:
    """Some of the base's parameters, with any adapter added to them in float32."""
    params = read(names)
    if not network.lora:
        return params
    adapter = read(network.adapter)
    scale = network.lora.alpha / network.lora.rank
    for name in names:
        stem = name.removesuffix(".weight")
        if f"{stem}.lora_A.weight" in adapter:
            down = adapter[f"{stem}.lora_A.weight"]
            up = adapter[f"{stem}.lora_B.weight"]
            params[name] += scale * jnp.matmul(up, down, precision="highest")
    return params


@contextlib.contextmanager
def _reporting_errors(output: Location) -> Iterator[None]:
    with explaining(f"Cannot export to {output}"):
        yield


@contextlib.contextmanager
def _staged(output: Location) -> Iterator[Location]:
    """The folder to write to. A model loads only once it has its config, which comes last."""
    if output.is_file() or _foreign_names(output):
        raise InputError(f"{output} is not an empty folder; nothing was written.")
    if is_in_bucket(output):
        try:
            yield output
        except BaseException:  # What is left would make the next try refuse the folder.
            with contextlib.suppress(OSError, RunError):
                for name in _foreign_names(output):
                    if (output / name).is_file():
                        (output / name).unlink()
                    else:
                        remove_folder(output / name)
            raise
        return
    # The files are staged inside the output, which may be a link or a mount and so must stay.
    target = Path(str(output))
    is_new = not target.exists()
    target.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=target) as scratch:
            yield locate(scratch)
            files = sorted(Path(scratch).iterdir(), key=lambda file: file.name in _CONFIG_FILES)
            for file in files:
                file.rename(target / file.name)
    finally:
        if is_new and not any(target.iterdir()):
            target.rmdir()


def _foreign_names(output: Location) -> list[str]:
    """What the folder holds, but for the saves of `Trainer.save` and a killed export's scratch."""
    names = (name for name in names_in(output) if name not in ("", "checkpoints"))
    return [name for name in names if not name.startswith(_SCRATCH_PREFIX)]


def _write_adapter(model: Model, read: ReadParams, dtype: str, write: _Write) -> None:
    network = model.network
    arrays = {
        lora.peft_name(name, model.spec): _on_host(param, dtype)
        for name, param in read(network.adapter).items()
    }
    write(lora.WEIGHTS_FILE, lambda: _safetensors(arrays))
    description = lora.peft_config(network, model.settings.path)
    commit = model.files.hub_commit
    if commit and commit.name == model.settings.path:
        description["revision"] = commit.commit  # PEFT loads the base at this revision.
    write(lora.CONFIG_FILE, lambda: _json(description))


def _write_model(model: Model, read: ReadParams, dtype: str, layout: Layout, write: _Write) -> None:
    network = model.network
    dtypes = {name: network.param_specs[name].dtype(dtype) for name in network.base}
    sizes = {name: network.count([name]) * jnp.dtype(dtypes[name]).itemsize for name in dtypes}
    untouched_sizes = {name: tensor.byte_count for name, tensor in layout.untouched.items()}

    def write_params(file: str, names: list[str]) -> list[str]:
        params = merged_params(network, read, names)
        arrays: dict[str, np.ndarray] = {}
        for name in names:
            arrays |= layout.tensors(name, _on_host(params.pop(name), dtypes[name]))
        write(file, lambda: _safetensors(arrays))
        return list(arrays)

    def write_untouched(file: str, names: list[str]) -> list[str]:
        write(file, lambda: _safetensors({name: layout.untouched[name].whole() for name in names}))
        return names

    shards = [(write_params, names) for names in _shards(sizes)]
    shards += [(write_untouched, names) for names in _shards(untouched_sizes)]
    weight_map: dict[str, str] = {}
    for number, (write_shard, names) in enumerate(shards, start=1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        weight_map |= dict.fromkeys(write_shard(file, names), file)
    metadata = {"total_size": sum(sizes.values()) + sum(untouched_sizes.values())}
    write(INDEX_FILE, lambda: _json({"metadata": metadata, "weight_map": weight_map}))
    write("config.json", lambda: _json(_config(model, dtype, layout)))


def _shards(sizes: Mapping[str, int]) -> list[list[str]]:
    """The names for each file. A tensor that is larger than a file gets one to itself."""
    shards: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards


def _copy_description(model: Model, folder: Location, *, as_text_model: bool) -> None:
    source = model.files.folder
    skipped = ["config.json", *(PROCESSOR_FILES if as_text_model else ())]
    changed = changed_files(model.tokenizer, source)
    copy_description(source, folder, but=[*skipped, *changed])
    for name, content in changed.items():
        if content is not None and name not in skipped:
            (folder / name).write_bytes(content)
    if as_text_model and not (folder / "chat_template.jinja").is_file():
        # Mistral Small 3.1 has its template only among the processor's files.
        template = read_json(source / "chat_template.json").get("chat_template")
        if template:
            (folder / "chat_template.jinja").write_bytes(template.encode())


def _config(model: Model, dtype: str, layout: Layout) -> dict[str, Any]:
    """The source's config, changed only where it would not describe the exported model."""
    spec = model.spec
    config = read_json(model.files.folder / "config.json")
    config.pop("auto_map", None)  # The code that it names is not exported.
    if spec.wrapper_type and not layout.is_wrapped:
        config = as_text_config(config, spec)
    text = config["text_config"] if layout.is_wrapped else config
    for level in (config, text):
        level |= {"dtype": dtype, "torch_dtype": dtype}  # for transformers 5, and for 4
        if spec.wrapper_type:
            level["tie_word_embeddings"] = spec.tie_word_embeddings
    if spec.rope_scaling.is_long and spec.rope_scaling.rope_type == "yarn":
        key = "rope_parameters" if text.get("rope_parameters") else "rope_scaling"
        text[key] = (text.get(key) or {}) | LONG_YARN
        text["max_position_embeddings"] = spec.max_position_embeddings
    elif spec.rope_scaling.is_long:  # Otherwise transformers would run short sequences differently.
        for rope in filter(None, map(text.get, ("rope_scaling", "rope_parameters"))):
            rope["short_factor"] = list(spec.rope_scaling.long_factor)
    return config


def _safetensors(arrays: dict[str, np.ndarray]) -> bytes:
    return save(arrays, metadata={"format": "pt"})


def _on_host(param: jax.Array, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(_whole(param), jnp.dtype(dtype))


def _whole(param: jax.Array) -> Any:
    """The whole parameter on this host, though other hosts may hold parts of it."""
    if param.is_fully_addressable:
        # An array keeps its value once the host has fetched it, so a short-lived copy is fetched.
        return jax.device_put(param, may_alias=False)
    return multihost_utils.process_allgather(param, tiled=True)


def _json(content: Any) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()
