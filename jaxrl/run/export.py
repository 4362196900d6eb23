"""Write a run's latest checkpoint as a Hugging Face folder, or as a PEFT adapter."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save

from jaxrl.config.parse import flatten
from jaxrl.config.schema import Config
from jaxrl.errors import InputError
from jaxrl.models import lora as adapter
from jaxrl.models.hf.hub import copy_description
from jaxrl.models.network import Params
from jaxrl.run.setup import TrainedModel
from jaxrl.run.snapshot import Snapshot
from jaxrl.storage.paths import Location, names_in, read_json

SHARD_BYTES = 2 * 2**30
"""Only one file's weights are in memory at a time."""
_CONFIGS = ("config.json", adapter.CONFIG_FILE)

Files = Iterator[tuple[str, bytes]]


def export(
    config: Config, snapshot: Snapshot, output: Location, dtype: str | None, as_adapter: bool
) -> None:
    stored = flatten(snapshot.state.config)
    for name, value in flatten(config).items():
        if value != stored[name] and name != "model.path" and not name.startswith("mesh."):
            raise InputError(f"export reads no setting but model.path, so not {name}; see --help.")
    if as_adapter and not snapshot.state.config.model.lora_rank:
        raise InputError(f"{snapshot.workdir} trained all weights, so it has no adapter.")
    try:
        if output.is_file() or names_in(output):
            raise InputError(f"{output} is not an empty folder; nothing was written.")
        # The run's compute type depends on its machine, so only its config.json knows it.
        dtype = dtype or read_json(snapshot.workdir / "config.json").get("model", {}).get("dtype")
        trained = TrainedModel(config, snapshot)
        files = (_adapter if as_adapter else _model)(trained, dtype or "float32")
        with _whole_or_absent(output) as folder:
            copy_description(trained.setup.folder, folder, but="config.json")
            for name, content in files:
                (folder / name).write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot export to {output}: {error}") from error


@contextlib.contextmanager
def _whole_or_absent(output: Location) -> Iterator[Location]:
    """A folder loads only once it has its config, which comes last."""
    if not isinstance(output, Path):
        yield output
        return
    # Staged inside, as the output may be a link or a mount, which cannot be replaced.
    is_new = not output.exists()
    output.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output) as scratch:
            yield Path(scratch)
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name in _CONFIGS):
                file.rename(output / file.name)
    finally:
        if is_new and not any(output.iterdir()):
            output.rmdir()


def _adapter(trained: TrainedModel, dtype: str) -> Files:
    setup = trained.setup
    assert setup.model.lora is not None
    restored = trained.restore(setup.model.only_trained(setup.abstract_weights))
    weights = {adapter.NAME_PREFIX + name: weight for name, weight in restored.items()}
    yield adapter.WEIGHTS_FILE, _safetensors(weights, dtype)
    yield adapter.CONFIG_FILE, _json(adapter.peft_config(setup.model.lora, setup.config.model.path))


def _model(trained: TrainedModel, dtype: str) -> Files:
    setup, model, width = trained.setup, trained.setup.model, jnp.dtype(dtype).itemsize
    shards: list[list[str]] = []
    room = 0
    for name in model.base:
        if (size := model.count([name]) * width) > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size

    places: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        weights = trained.load({name: setup.abstract_weights[name] for name in names})
        yield file, _safetensors(weights, dtype)
        places |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": model.count(model.base) * width}, "weight_map": places}
    yield "model.safetensors.index.json", _json(index)
    types = dict.fromkeys(("dtype", "torch_dtype"), dtype)  # for transformers 5, and for 4
    yield "config.json", _json(read_json(setup.folder / "config.json") | types)


def _safetensors(weights: Params, dtype: str) -> bytes:
    cast = {name: np.ascontiguousarray(x, jnp.dtype(dtype)) for name, x in weights.items()}
    return save(cast, metadata={"format": "pt"})


def _json(content: Any) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()
