"""Find the user's function that a setting names or holds."""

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

from jaxrl.config.callables import GivenFunction, was_given
from jaxrl.config.code_digest import digest_code
from jaxrl.errors import InputError, suggest
from jaxrl.storage.paths import locate_on_disk


def find_function(setting: str, spec: str, *parameters: str) -> Callable[..., Any]:
    """The function that `spec` stands for: `file.py:name`, `module:name` or a `GivenFunction`.

    With `parameters`, it is an error if the function cannot take those arguments by position.
    """
    function = spec.function if isinstance(spec, GivenFunction) else _import_function(setting, spec)
    if parameters:
        try:
            inspect.signature(function).bind(*parameters)
        except (TypeError, ValueError) as error:
            wanted = ", ".join(parameters)
            raise InputError(f"{setting}: {spec} must take ({wanted}): {error}.") from error
    return function


def without_folder(spec: str) -> str:
    """The part of `spec` that stays the same when the function's file is moved."""
    return str(spec).rpartition("/")[2]


def digest_files(specs: Iterable[str | None]) -> str:
    """A digest that changes when one of these functions is edited.

    It covers the file of a `file.py:name` and the code of a function given from Python. A
    `module:name` is known by its name alone, and adds nothing.
    """
    digest = hashlib.sha256()
    for spec in specs:
        in_file = re.fullmatch(r"(?:trl:|verl:)?(.+\.py):\w+", spec or "")
        if in_file:
            digest.update(locate_on_disk(in_file[1]).read_bytes())
        elif isinstance(spec, GivenFunction):
            digest.update(digest_code(spec.function))
    return digest.hexdigest()


def _import_function(setting: str, spec: str) -> Callable[..., Any]:
    source, _, name = spec.rpartition(":")
    if was_given(spec):
        raise InputError(
            f"{setting}: the run was given the function {name} from Python, and does not store "
            "it. Pass it to jaxrl.train again, or put it in a file and name that: "
            f"--config.{setting}=FILE.py:NAME."
        )
    try:
        module = _import_file(source) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # the user's own code, which may raise anything
        raise InputError(
            f"{setting}: cannot import {source}: {type(error).__name__}: {error}"
        ) from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{setting}: {source} has no function {name}.{suggest(name, dir(module))}")
    return function


@functools.cache
def _import_file(file: str) -> ModuleType:
    """Import a file as a module, once.

    Its folder goes last on `sys.path`, so that the file can import its neighbours but they hide
    no package: verl has a `math_verify.py`.
    """
    path = locate_on_disk(file).resolve(strict=True)
    spec = importlib.util.spec_from_file_location(f"jaxrl_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
