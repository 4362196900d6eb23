"""Import a user's function that a setting names."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from jaxrl.errors import InputError, suggest
from jaxrl.storage.paths import locate_on_disk


def find_function(setting: str, spec: str, *parameters: str) -> Callable[..., Any]:
    """`spec` is `file.py:function` or `module:function`. It must take `parameters`, if given."""
    source, _, name = spec.rpartition(":")
    try:
        module = _import_file(source) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # the user's own code, which may raise anything
        raise InputError(
            f"{setting}: cannot import {source}: {type(error).__name__}: {error}"
        ) from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{setting}: {source} has no function {name}.{suggest(name, dir(module))}")
    if parameters:
        try:
            inspect.signature(function).bind(*parameters)
        except (TypeError, ValueError) as error:
            wanted = ", ".join(parameters)
            raise InputError(f"{setting}: {spec} must take ({wanted}): {error}.") from error
    return function


def without_folder(spec: str) -> str:
    """What stays of a function's name when its file is moved."""
    return spec.rpartition("/")[2]


def digest_files(specs: Iterable[str | None]) -> str:
    """Of the files that these functions are in. A module is known by its name alone."""
    digest = hashlib.sha256()
    for spec in specs:
        if file := re.fullmatch(r"(?:trl:|verl:)?(.+\.py):\w+", spec or ""):
            digest.update(locate_on_disk(file[1]).read_bytes())
    return digest.hexdigest()


@functools.cache
def _import_file(file: str) -> ModuleType:
    """Its neighbours can be imported, but hide no package: verl has a `math_verify.py`."""
    path = locate_on_disk(file).resolve(strict=True)
    spec = importlib.util.spec_from_file_location(f"jaxrl_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
