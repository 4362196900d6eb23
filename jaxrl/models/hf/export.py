"""Write a model's parameters as a Hugging Face folder, or as a PEFT adapter."""

from __future__ import annotations

import contextlib
import functools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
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
from jaxrl.models.hf.hub import copy_description
from jaxrl.models.network import Network, Params
from jaxrl.storage.failures import explaining
from jaxrl.storage.paths import Location, is_in_bucket, locate, names_in, read_json

if TYPE_CHECKING:
    from jaxrl.models.model import Model

SHARD_BYTES = 2 * 2**30
"""The size of one file. Only one file's parameters are in a host's memory at a time."""
DTYPES = ("bfloat16", "float16", "float32")
_CONFIG_FILES = ("config.json", lora.CONFIG_FILE)
_SCRATCH_PREFIX = ".export-"

ReadParams = Callable[[Sequence[str]], Params]
"""Gives the parameters of some names, which are all the base's or all the adapter's."""
_Files = Iterator[tuple[str, bytes]]


def export_model(
    model: Model, read: ReadParams, output: Location, *, dtype: str, as_adapter: bool
) -> None:
    """Write the folder whole or not at all. All hosts call this, and the leader writes."""
    if dtype not in DTYPES:
        raise InputError(f"An export's dtype must be {' or '.join(DTYPES)}, not {dtype!r}.")
    if as_adapter and not model.network.lora:
        raise InputError("The model has no adapter to export, as its lora_rank is 0.")

    def on_leader(action: Callable[[], Any]) -> Any:
        return model.hosts.broadcast(_reporting_errors(output)(action))

    with _reporting_errors(output), contextlib.ExitStack() as stack:
        folder = locate(on_leader(lambda: str(stack.enter_context(_staged(output)))))
        on_leader(lambda: copy_description(model.files.folder, folder, but="config.json"))
        make_files = _adapter_files if as_adapter else _model_files
        for name, content in make_files(model, read, dtype):
            on_leader(functools.partial((folder / name).write_bytes, content))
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


def _adapter_files(model: Model, read: ReadParams, dtype: str) -> _Files:
    network = model.network
    assert network.lora is not None
    params = {lora.NAME_PREFIX + name: param for name, param in read(network.adapter).items()}
    yield lora.WEIGHTS_FILE, _safetensors(params, dtype)
    description = lora.peft_config(network.lora, model.settings.path)
    commit = model.files.hub_commit
    if commit and commit.name == model.settings.path:
        description["revision"] = commit.commit  # PEFT loads the base at this revision.
    yield lora.CONFIG_FILE, _json(description)


def _model_files(model: Model, read: ReadParams, dtype: str) -> _Files:
    network = model.network
    number_bytes = jnp.dtype(dtype).itemsize
    shards: list[list[str]] = []
    room = 0
    for name in network.base:
        size = network.count([name]) * number_bytes
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        yield file, _safetensors(merged_params(network, read, names), dtype)
        weight_map |= dict.fromkeys(names, file)
    metadata = {"total_size": network.count(network.base) * number_bytes}
    yield "model.safetensors.index.json", _json({"metadata": metadata, "weight_map": weight_map})
    dtypes = {"dtype": dtype, "torch_dtype": dtype}  # for transformers 5, and for 4
    yield "config.json", _json(read_json(model.files.folder / "config.json") | dtypes)


def _safetensors(params: Params, dtype: str) -> bytes:
    arrays = {
        name: np.ascontiguousarray(_whole(param), jnp.dtype(dtype))
        for name, param in params.items()
    }
    return save(arrays, metadata={"format": "pt"})


def _whole(param: jax.Array) -> Any:
    """The whole parameter on this host, though other hosts may hold parts of it."""
    if param.is_fully_addressable:
        return param
    return multihost_utils.process_allgather(param, tiled=True)


def _json(content: Any) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()
