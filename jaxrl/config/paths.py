"""Make the paths in a config absolute."""

import glob
import os
from typing import Any

from jaxrl.config.functions import split_style
from jaxrl.config.parse import flatten, updated
from jaxrl.config.rows import is_placeholder
from jaxrl.config.schema import FUNCTION_SETTINGS, PATH_SETTINGS, Config
from jaxrl.storage.paths import BUCKET_PREFIX, EXAMPLE_PREFIX, locate_on_disk


def absolutize_paths(config: Config) -> Config:
    """Make relative paths absolute, so that a stored config works from any directory."""
    values = flatten(config)
    names = PATH_SETTINGS + FUNCTION_SETTINGS
    return updated(config, {name: _absolute_value(name, values[name]) for name in names})


def _absolute_value(setting: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _absolute_value(setting, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_absolute_value(setting, item) for item in value)
    if not (value and isinstance(value, str)) or is_placeholder(value):
        return value
    return _absolute_function(value) if setting in FUNCTION_SETTINGS else _absolute_path(value)


def _absolute_function(spec: str) -> str:
    style, location = split_style(spec)
    source, _, name = location.rpartition(":")
    if not source.endswith(".py"):
        return spec
    return ":".join(filter(None, [style, _absolute_path(source), name]))


def _absolute_path(path: str) -> str:
    """The absolute form of a path or glob. What matches no file stays: it may be a hub name."""
    if path.startswith((EXAMPLE_PREFIX, BUCKET_PREFIX)) or locate_on_disk(path).is_absolute():
        return path
    if os.path.exists(path):
        return os.path.abspath(path)
    if glob.glob(path, recursive=True):
        return os.path.join(glob.escape(os.getcwd()), path)
    return path
