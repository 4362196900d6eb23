"""Turn untyped values into a checked `Config`. Every way of giving settings ends here."""

import ast
import contextlib
import dataclasses
import json
import operator
import re
import types
from collections.abc import Mapping
from typing import Any, Literal, Union, get_args, get_origin

from jaxrl.config.callables import wrap_functions
from jaxrl.config.mappings import as_mapping
from jaxrl.config.rows import wrap_rows
from jaxrl.config.schema import FUNCTION_SETTINGS, PROMPT_FIELD, Config, Function, Paths
from jaxrl.errors import InputError, suggest

SECTIONS: dict[str, Any] = {section.name: section.type for section in dataclasses.fields(Config)}
"""Each section's dataclass, by name."""
SETTINGS = {
    f"{section}.{field.name}": field
    for section, section_type in SECTIONS.items()
    for field in dataclasses.fields(section_type)
}
"""Each setting's dataclass field, by dotted name."""

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "text",
    Function: "'file.py:function'",
    types.NoneType: "None",
}


def parse(source: Any, overrides: Mapping[str, Any] | None = None) -> Config:
    """Check a `Config`, `ConfigDict` or nested dict, with overrides by dotted name on top."""
    sections: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for name, value in {**flatten(source), **(overrides or {})}.items():
        section, _, key = name.partition(".")
        checked = _check(name, value)
        sections[section][key] = checked
    config = Config(**{name: SECTIONS[name](**values) for name, values in sections.items()})
    _check_together(config)
    return config


def flatten(source: Any) -> dict[str, Any]:
    """The values of a `Config`, `ConfigDict` or nested dict by dotted name, unchecked."""
    sections = as_mapping(source)
    if sections is None:
        raise InputError(f"A config is a ConfigDict or a jaxrl.Config, not {source!r}.")
    flat = {}
    for section, content in sections.items():
        values = None if callable(content) else as_mapping(content)
        if values is None:
            flat[str(section)] = content
        else:
            flat |= {f"{section}.{key}": value for key, value in values.items()}
    return flat


def updated(config: Config, values: Mapping[str, Any]) -> Config:
    """A copy of `config` with these values, given by dotted name. They are not checked."""
    for name, value in values.items():
        section, _, key = name.partition(".")
        changed = dataclasses.replace(getattr(config, section), **{key: value})
        config = dataclasses.replace(config, **{section: changed})
    return config


def from_text(name: str, text: str) -> Any:
    """Read a command-line value as the type that the schema gives `name`."""
    schema_type = _field(name).type
    candidates: list[Any] = [text]  # the ways to read it, of which the first that fits wins
    if text.lower() in ("none", "null"):
        candidates.insert(0, None)
    elif text.lower() in ("true", "false"):
        candidates.append(text.lower() == "true")
    else:
        is_free_text = name == "rollout.stop_strings"
        if text.startswith("[") and text.endswith("]") and not is_free_text:
            # In case the shell ate the quotes.
            candidates.insert(0, [item.strip() for item in text[1:-1].split(",")])
        for read in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                candidates.insert(0, read(text))
    return next((value for value in candidates if _fits(schema_type, value)), text)


def describe(schema_type: Any) -> str:
    """A type of the schema in words."""
    origin = get_origin(schema_type)
    arguments = get_args(schema_type)
    if origin in (Union, types.UnionType):
        return " or ".join(map(describe, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        lists = {float: "a list of numbers", int: "a list of whole numbers"}
        return lists.get(arguments[0], "text or a list of texts")
    if origin is dict:
        maps = {Any: "a map of plain values", float: "a map of numbers"}
        return maps.get(arguments[1], "a map from names to texts or lists of texts")
    return _TYPE_NAMES[schema_type]


def _field(name: str) -> dataclasses.Field[Any]:
    """The field of a setting. An unknown name is an error that suggests the nearest one."""
    if name in SETTINGS:
        return SETTINGS[name]
    if name in SECTIONS:
        raise InputError(f"{name} is a section; it holds settings and takes no value itself.")
    outer = ".".join(name.split(".")[:2])
    if outer in SETTINGS:
        raise InputError(f"Unknown setting {name}. Give {outer} whole, as in {outer}='{{...}}'.")
    section, _, key = name.rpartition(".")
    # The critic's settings are named like the policy's, which are far more often meant.
    means_critic = "critic" in name or suggest(section, ["critic"])
    names = [known for known in SETTINGS if means_critic or not known.startswith("critic.")]
    same_key = [known for known in names if known.endswith(f".{key}")]
    hint = suggest(name, same_key) or suggest(name, names)
    raise InputError(f"Unknown setting {name}.{hint}")


def _check(name: str, value: Any) -> Any:
    """`value` as a `Config` holds it, if it has the setting's type and is within its bounds."""
    from jaxrl.config.validation import convert

    field = _field(name)
    if name == "data.train" and hasattr(value, "keys") and hasattr(value, "num_rows"):
        raise InputError("data.train is a DatasetDict; give one split, such as dataset['train'].")
    if name in ("data.train", "data.eval"):
        value = wrap_rows(value)
    if name in FUNCTION_SETTINGS:
        value = wrap_functions(value)
    try:
        converted = convert(field.type, value)
    except ValueError:
        raise InputError(f"{name} must be {describe(field.type)}, not {value!r:.200}.") from None
    if name == "eval.by_set" and converted:
        return {set_name: _check_set(set_name, own) for set_name, own in converted.items()}
    for bound, limit in field.metadata["bounds"].items():
        items = converted if isinstance(converted, tuple) else [converted]
        if not all(item is None or _BOUNDS[bound](item, limit) for item in items):
            raise InputError(f"{name} must be {bound.replace('_', ' ')} {limit}, not {value!r}.")
    return converted


def _check_set(set_name: str, values: Any) -> dict[str, Any]:
    """An entry of `eval.by_set`, checked as the `eval` section is."""
    if not isinstance(values, dict) or "by_set" in values:
        raise InputError(f"eval.by_set: {set_name} must be a map of the other eval settings.")
    try:
        return {key: _check(f"eval.{key}", value) for key, value in values.items()}
    except InputError as error:
        raise InputError(f"eval.by_set: {set_name}: {error}") from None


def _fits(schema_type: Any, value: Any) -> bool:
    from jaxrl.config.validation import convert

    try:
        convert(schema_type, value)
    except ValueError:
        return False
    return True


def _check_together(config: Config) -> None:
    """Check the rules that a setting's type and bounds cannot express."""
    reward = config.reward
    mesh = config.mesh
    if not reward.functions:
        raise InputError("reward.functions is empty; name at least one reward.")
    for name, specs in (reward.by_source or {}).items():
        if not specs or len(set(specs)) < len(specs):
            raise InputError(f"reward.by_source: {name} must name one or more different rewards.")
    if isinstance(reward.weights, tuple) and len(reward.weights) != len(reward.functions):
        raise InputError(
            f"reward.weights has {len(reward.weights)} entries "
            f"and reward.functions has {len(reward.functions)}."
        )
    axes = [mesh.data, mesh.fsdp, mesh.tensor]
    if 0 in axes or axes.count(-1) > 1:
        raise InputError(
            f"mesh.data, mesh.fsdp and mesh.tensor are {axes}; "
            "each must be positive, except that one may be -1."
        )
    template = config.data.prompt_template
    if template is not None and PROMPT_FIELD not in template:
        raise InputError(
            f"data.prompt_template must hold {PROMPT_FIELD}, which stands for the row's prompt."
        )
    _check_names("data.train", config.data.train)
    _check_names("data.eval", config.data.eval)


def _check_names(setting: str, sets: Paths | dict[str, Paths]) -> None:
    """The names of sources and evaluation sets become parts of metrics' names."""
    for name, paths in sets.items() if isinstance(sets, dict) else ():
        if not re.fullmatch(r"[\w.@-]+", name):
            raise InputError(
                f"{setting}: the name {name!r} may hold only letters, digits, and . _ - @."
            )
        if not paths:
            raise InputError(f"{setting}: {name} names no file.")
