"""Config files. Python files are read here, and gin files in `gin_files`."""

import dataclasses
import os
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl.config.parse import flatten, parse
from jaxrl.config.schema import Config
from jaxrl.errors import InputError


def default_config() -> Any:
    """A `ConfigDict` of every setting. Those that the algorithm's preset controls are None."""
    from ml_collections import ConfigDict

    # The schema checks types later; a default's own type must not restrict the value.
    return ConfigDict(dataclasses.asdict(Config()), type_safe=False)


def load_config(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """Load a `.py` or `.gin` file, with overrides such as `{"run.max_steps": 10}` on top."""
    return parse({}, {**read_file(os.fspath(path)), **(overrides or {})})


def read_file(path: str) -> dict[str, Any]:
    """The values that a config file sets, by dotted name.

    `file.py:text` passes `text` to the file's `get_config`.
    """
    if path.endswith(".gin"):
        from jaxrl.config.gin_files import read_gin

        return read_gin([path], [])
    file, has_argument, argument = path.partition(".py:")
    return _read_python(f"{file}.py", argument) if has_argument else _read_python(path)


def _read_python(path: str, *arguments: str) -> dict[str, Any]:
    if not Path(path).is_file():
        raise InputError(f"The config file {path} does not exist.")
    if not path.endswith(".py"):
        raise InputError(f"The config file {path} must end in .py or .gin.")
    try:
        get_config = runpy.run_path(path).get("get_config")
        config = get_config(*arguments) if get_config else None
    except Exception as error:  # the user's own code, which may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == path]
        where = f"{path}:{lines[-1]}" if lines else path
        raise InputError(f"{where}: {type(error).__name__}: {error}") from error
    if config is None:
        raise InputError(f"{path} must define get_config(), which returns a ConfigDict.")
    return flatten(config)
