"""Turn the entries of `reward.functions` into functions that a reward process can call."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxrl.config.callables import GivenFunction
from jaxrl.config.functions import find_function, function_name, split_style
from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError, suggest
from jaxrl.rewards import adapters
from jaxrl.rewards.built_in import BUILT_IN, READ_ANSWERS, on_whole_turn
from jaxrl.rewards.tasks import Scope, TrainerState
from jaxrl.types import as_reward

Arguments = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class RewardFunction:
    """One entry of `reward.functions`, loaded."""

    spec: str
    style: str
    """How it is called: as "trl" or "verl" would, on a "group", or on a sample if empty."""
    scope: Scope
    call: adapters.Call
    """It takes the submission of one sample, or those of a group. Its result may be awaitable."""
    columns: tuple[str, ...] = ()

    def read(self, result: Any, count: int) -> list[float | str | None]:
        """Each sample's value; or as text, why it has none; or None if the function abstains."""
        if self.scope == "sample":
            return [self._read_value(result)]
        is_list = hasattr(result, "__len__") and not isinstance(result, str | Mapping)
        if not is_list or len(result) != count:
            return [f"{self.spec} returned {result!r:.200}; expected a list of {count}"] * count
        return [self._read_value(value) for value in result]

    def _read_value(self, value: Any) -> float | str | None:
        if self.style == "verl" and isinstance(value, dict):
            value = value.get("score", value)
        if self.style == "trl" and (value is None or value != value):  # To TRL, NaN is None too.
            return None
        number = as_reward(value)
        if math.isfinite(number):
            return number
        if value is None and self.spec in READ_ANSWERS:
            return f"{self.spec} cannot read the row's answer"
        return f"{self.spec} returned {value!r:.200}"


def needs_answers(specs: Sequence[str]) -> bool:
    """Whether a built-in reward among `specs` reads the row's answer."""
    return not READ_ANSWERS.isdisjoint(specs)


def metric_names(specs: Sequence[str]) -> list[str]:
    """Each function's name in the metrics. Those that share one get their positions added."""
    names = [function_name(spec) for spec in specs]
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]


def load_all(
    specs: Sequence[str], config: RewardConfig, state: TrainerState
) -> list[RewardFunction]:
    """The functions of these entries. TRL's functions read the run's progress from `state`."""
    given = config.arguments or {}
    names = metric_names(specs)
    known = {*names, *map(function_name, specs)}
    for name, arguments in given.items():
        if name not in known:
            raise InputError(
                f"reward.arguments: {name} is none of reward.functions ({', '.join(names)})."
                f"{suggest(name, known)}"
            )
        if not isinstance(arguments, dict):
            raise InputError(f"reward.arguments: {name} must be a map of keyword arguments.")
    return [
        _load(spec, given.get(function_name(spec), {}) | given.get(name, {}), config, state)
        for spec, name in zip(specs, names, strict=True)
    ]


def _load(
    spec: str, arguments: Arguments, config: RewardConfig, state: TrainerState
) -> RewardFunction:
    if spec in BUILT_IN:
        if arguments:
            raise InputError(f"reward.arguments: {spec} is built in, and takes no arguments.")
        return RewardFunction(spec=spec, style="", scope="sample", call=on_whole_turn(spec, config))
    if ":" not in spec:
        raise InputError(
            f"reward.functions: {spec!r} is not built in ({', '.join(BUILT_IN)}), "
            f"nor file.py:function or module:function.{suggest(spec, BUILT_IN)}"
        )
    style, location = split_style(spec)
    function = find_function("reward.functions", location)
    if _is_factory(function, style, arguments):
        function = _make(spec, function, arguments)
        arguments = {}
    if isinstance(spec, GivenFunction):
        style = _style_of(function)
    try:
        return _adapt(spec, style, function, arguments, state)
    except (TypeError, ValueError) as error:
        problems = {
            "": f"{spec} must take one sample",
            "group": f"{spec} must take a list of samples",
        }
        problem = problems.get(style, f"{style} could not call {spec}")
        with_arguments = f" with reward.arguments {sorted(arguments)}" if arguments else ""
        raise InputError(f"reward.functions: {problem}{with_arguments}: {error}.") from error


def _adapt(
    spec: str, style: str, function: Callable[..., Any], arguments: Arguments, state: TrainerState
) -> RewardFunction:
    """TypeError if the function cannot be called in this style."""
    if style == "trl":
        call = adapters.from_trl(function, arguments, state)
        columns = adapters.trl_columns(function, arguments)
        return RewardFunction(spec=spec, style=style, scope="group", call=call, columns=columns)
    if style == "verl":
        scope: Scope = "group" if adapters.takes_verl_batches(function) else "sample"
        call = adapters.from_verl(function, arguments)
        return RewardFunction(spec=spec, style=style, scope=scope, call=call)
    trainer = adapters.trainer_of(function)
    if trainer:
        _, location = split_style(spec)
        raise TypeError(f"name a function written for {trainer} as {trainer}:{location}")
    inspect.signature(function).bind("sample", **arguments)
    if style == "group":
        return RewardFunction(
            spec=spec,
            style=style,
            scope="group",
            call=lambda group: function([member.sample for member in group], **arguments),
        )
    return RewardFunction(
        spec=spec,
        style=style,
        scope="sample",
        call=lambda submissions: function(submissions[0].sample, **arguments),
    )


def _style_of(function: Callable[..., Any]) -> str:
    """The style of a function that was given as a value, which its parameters' names tell."""
    takes_samples = list(adapters.parameters_of(function))[:1] == ["samples"]
    return adapters.trainer_of(function) or ("group" if takes_samples else "")


def _is_factory(function: Callable[..., Any], style: str, arguments: Arguments) -> bool:
    """Whether `function` takes no samples, and so must be one that makes the reward function."""
    if adapters.trainer_of(function):
        return False
    if inspect.isclass(function):
        return True
    parameters = list(adapters.parameters_of(function).values())
    can_be_made = _takes(function, **arguments)
    # A first parameter that has a value of its own is a setting, and not the place of a sample.
    starts_with_setting = any(
        first.name in arguments or not (first.default is None or first.default is first.empty)
        for first in parameters[:1]
    )
    if style in ("trl", "verl"):
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return can_be_made and starts_with_setting and bool(arguments)
        return style == "trl" or can_be_made
    return can_be_made and (starts_with_setting or not _takes(function, "sample", **arguments))


def _make(spec: str, factory: Callable[..., Any], arguments: Arguments) -> Callable[..., Any]:
    problem = (
        f"reward.functions: {spec} takes no sample, `completions` or `solution_str`, so it was "
        f"called with reward.arguments {dict(arguments)} to make the reward function"
    )
    try:
        function = factory(**arguments)
    except (Exception, SystemExit) as error:  # the user's own code, which may raise anything
        raise InputError(f"{problem}. It raised {type(error).__name__}: {error}") from error
    if not callable(function):
        raise InputError(f"{problem}. It returned {function!r:.100}.")
    return function


def _takes(function: Callable[..., Any], /, *positional: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*positional, **keywords)
    except (TypeError, ValueError):
        return False
    return True
