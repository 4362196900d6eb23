"""What the paths in a config point to."""

import glob
import os
from typing import Any

from jaxrl.config.parse import flatten, updated
from jaxrl.config.rows import is_placeholder
from jaxrl.config.schema import FUNCTION_SETTINGS, PATH_SETTINGS, Config, Paths
from jaxrl.storage.bucket import BUCKET_PREFIX
from jaxrl.storage.paths import EXAMPLE_PREFIX, locate_on_disk


def absolutize_paths(config: Config) -> Config:
    """Make relative paths absolute, so that a stored config works from any directory."""

    def absolute(path: str) -> str:
        if path.startswith((EXAMPLE_PREFIX, BUCKET_PREFIX)) or locate_on_disk(path).is_absolute():
            return path
        if os.path.exists(path):
            return os.path.abspath(path)
        return (
            os.path.join(glob.escape(os.getcwd()), path)
            if glob.glob(path, recursive=True)
            else path
        )

    def each(paths: Paths) -> Paths:
        return tuple(path if is_placeholder(path) else absolute(path) for path in paths)

    def function(spec: str) -> str:
        file, _, name = spec.rpartition(":")
        prefix = next((p for p in ("trl:", "verl:") if file.startswith(p)), "")
        file = file.removeprefix(prefix)
        return f"{prefix}{absolute(file)}:{name}" if file.endswith(".py") else spec

    def anchored(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: each(paths) for key, paths in value.items()}
        one = function if name in FUNCTION_SETTINGS else absolute
        if isinstance(value, tuple):
            return each(value) if name.startswith("data.") else tuple(map(one, value))
        return value and one(value)

    values = flatten(config)
    return updated(config, {n: anchored(n, values[n]) for n in PATH_SETTINGS + FUNCTION_SETTINGS})
