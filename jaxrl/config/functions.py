"""Find the user's function that a setting names or holds."""

import ast
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.config.callables import GivenFunction, was_given
from jaxrl.config.code_digest import digest_code
from jaxrl.errors import InputError, suggest
from jaxrl.storage.paths import locate_on_disk

_STYLED = re.compile(r"(trl|verl|group):(.+:.+)")
_PACKAGE = Path(__file__).parents[1]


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


def split_style(spec: str) -> tuple[str, str]:
    """A reward's prefix, `trl`, `verl` or `group`, and the rest. Most have the empty prefix."""
    styled = _STYLED.fullmatch(spec)
    return (styled[1], styled[2]) if styled else ("", spec)


def function_name(spec: str) -> str:
    """The name by which metrics and `reward.arguments` know a function."""
    return spec.rpartition(":")[2]


def without_folder(spec: str) -> str:
    """The part of `spec` that stays the same when the function's file is moved."""
    style, location = split_style(spec)
    file_and_name = location.rpartition("/")[2]
    return f"{style}:{file_and_name}" if style else file_and_name


def users_traceback(error: BaseException) -> str:
    """The traceback of an error in a user's function, without the frames of jaxrl's own."""
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if _is_users(Path(frame.filename))]
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    return "".join(report.format()).rstrip()


def _is_users(file: Path) -> bool:
    is_own = file.is_relative_to(_PACKAGE) and not file.is_relative_to(_PACKAGE / "examples")
    return not is_own and file.name != "contextlib.py" and file.parent.name != "asyncio"


def digest_files(specs: Iterable[str | None]) -> str:
    """A digest that changes when one of these functions is edited.

    It covers the file of a `file.py:name` and the code of a function given from Python. A
    `module:name` is known by its name alone, and adds nothing.
    """
    digest = hashlib.sha256()
    for spec in specs:
        in_file = re.fullmatch(r"(.+\.py):\w+", split_style(spec or "")[1])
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
    sys.path.append(str(path.parent))
    package = _top_package(path)
    if package is None:
        return _import_alone(path)
    try:
        return _import_within(package, path)
    except ImportError as error:
        try:  # The file may do without its relative imports.
            return _import_alone(path)
        except ImportError:
            raise error from None


def _import_alone(file: Path) -> ModuleType:
    return _execute(importlib.util.spec_from_file_location(f"jaxrl_user_{file.stem}", file))


def _import_within(package: Path, file: Path) -> ModuleType:
    sys.path.append(str(package.parent))
    inner_names = list(file.relative_to(package).with_suffix("").parts)
    if file.stem == "__init__":
        inner_names.pop()
    return importlib.import_module(".".join([_import_package(package).__name__, *inner_names]))


def _top_package(file: Path) -> Path | None:
    """The folder of the package that a file's relative imports need; None if it has none."""
    nodes = ast.walk(ast.parse(file.read_bytes(), file.name))
    level = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    if not level:
        return None
    package = file.parents[level - 1]
    while (package.parent / "__init__.py").is_file():
        package = package.parent
    return package


@functools.cache
def _import_package(folder: Path) -> ModuleType:
    """Import a folder as a package, under a name that no installed one has."""
    name = f"jaxrl_user_{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"
    if (folder / "__init__.py").is_file():
        return _execute(importlib.util.spec_from_file_location(name, folder / "__init__.py"))
    spec = importlib.machinery.ModuleSpec(name, loader=None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    return _execute(spec)


def _execute(spec: importlib.machinery.ModuleSpec | None) -> ModuleType:
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    assert spec.loader is not None
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module
