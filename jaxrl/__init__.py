"""Reinforcement learning for language models on JAX meshes.

Only the names in `__all__` are public. Importing the package does not import JAX.
"""

from __future__ import annotations

import os
from typing import Any

from jaxrl.agents.episode import Episode, tool_schema
from jaxrl.agents.tool_loop import run_tools
from jaxrl.config.files import default_config, load_config
from jaxrl.config.schema import Config
from jaxrl.errors import InputError, LimitReached
from jaxrl.types import Sample

__all__ = [
    "Config",
    "Episode",
    "InputError",
    "LimitReached",
    "Sample",
    "default_config",
    "load_config",
    "run_tools",
    "tool_schema",
    "train",
]


def train(config: Config | Any, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Train, or resume the run in `workdir`, and return its summary.

    `config` is a `Config`, a `ConfigDict` or a nested dict. Bad settings or input raise
    `InputError`. SIGTERM or SIGINT saves a checkpoint and raises `SystemExit(75)`.
    """
    from jaxrl.config.parse import parse
    from jaxrl.distributed.gpu_memory import raise_gpu_memory_share
    from jaxrl.run import loop

    raise_gpu_memory_share()
    return loop.train(parse(config), workdir)
