"""Reinforcement learning for language models on JAX meshes.

`train` runs the built-in loop. `load_model`, `Sampler`, `Trainer` and `TrainSequence` are the
engine that it is written on. Only the names in `__all__` are public. Importing the package does not
import JAX: the first use of one of the engine's names does.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from jaxrl.agents.episode import Episode, tool_schema
from jaxrl.agents.tool_loop import run_tools
from jaxrl.config.files import default_config, load_config
from jaxrl.config.schema import Config
from jaxrl.errors import InputError, LimitReached
from jaxrl.types import Sample

if TYPE_CHECKING:
    from jaxrl.models.loading import load_model
    from jaxrl.sampler.sampler import Sampler
    from jaxrl.trainer.sequence import TrainSequence
    from jaxrl.trainer.trainer import Trainer

__all__ = [
    "Config",
    "Episode",
    "InputError",
    "LimitReached",
    "Sample",
    "Sampler",
    "TrainSequence",
    "Trainer",
    "default_config",
    "load_config",
    "load_model",
    "run_tools",
    "tool_schema",
    "train",
]

_ENGINE_MODULES = {
    "load_model": "jaxrl.models.loading",
    "Sampler": "jaxrl.sampler.sampler",
    "Trainer": "jaxrl.trainer.trainer",
    "TrainSequence": "jaxrl.trainer.sequence",
}


def train(config: Config | Any, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Train, or resume the run in `workdir`, and return its summary.

    `config` is a `Config`, a `ConfigDict` or a nested dict. A setting that names a function also
    takes the function itself. Bad settings or input raise `InputError`. SIGTERM or SIGINT saves a
    checkpoint and raises `SystemExit(75)`.
    """
    from jaxrl.config.parse import parse
    from jaxrl.distributed.gpu_memory import raise_gpu_memory_share
    from jaxrl.distributed.hosts import HostGroup
    from jaxrl.run import lifecycle

    raise_gpu_memory_share()
    return lifecycle.train(parse(config), workdir, HostGroup())


def __getattr__(name: str) -> Any:
    if name not in _ENGINE_MODULES:
        raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
    return getattr(importlib.import_module(_ENGINE_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
