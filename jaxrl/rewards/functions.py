"""Turn the entries of `reward.functions` into functions that a reward process can call."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxrl.config.callables import GivenFunction
from jaxrl.config.functions import find_function, function_name, split_style
from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError, suggest
from jaxrl.rewards import adapters
from jaxrl.rewards.built_in import BUILT_IN, READ_ANSWERS, on_whole_turn
from jaxrl.rewards.table import check_name, metric_names, setting_of
from jaxrl.rewards.tasks import Scope, TrainerState
from jaxrl.types import Submission, as_metrics, as_reward

Arguments = Mapping[str, Any]


class Reading(NamedTuple):
    """What a function has returned for one sample."""

    value: float | str | None
    """The reward; or as text, why there is none; or None if the function abstains."""
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class RewardFunction:
    """One entry of `reward.functions`, loaded."""

    spec: str
    name: str = ""
    """What the metrics call it."""
    style: str
    """How it is called: as "trl" or "verl" would, on a "group", or on a sample if empty."""
    scope: Scope
    call: Callable[..., Any]
    columns: tuple[str, ...] = ()

    def run(self, submissions: list[Submission], log_metric: adapters.LogMetric) -> Any:
        """Call it on one sample's submission, or on a group's. The result may be awaitable."""
        return self.call(submissions, log_metric) if self.style == "trl" else self.call(submissions)

    def read(self, result: Any, count: int) -> list[Reading]:
        if self.scope == "sample":
            return [self._read_one(result)]
        is_list = hasattr(result, "__len__") and not isinstance(result, str | Mapping)
        if not is_list or len(result) != count:
            problem = f"{self.spec} returned {result!r:.200}; expected a list of {count}"
            return [Reading(value=problem, metrics={})] * count
        return [self._read_one(returned) for returned in result]

    def _read_one(self, returned: Any) -> Reading:
        if not isinstance(returned, Mapping):
            return Reading(value=self._read_value(returned), metrics={})
        key = "score" if self.style == "verl" else "reward"
        others = {name: value for name, value in returned.items() if name != key}
        value: float | str | None
        if key in returned:
            value = self._read_value(returned[key])
        else:
            value = f"{self.spec} returned {returned!r:.200}, which lacks the key {key!r}"
        return Reading(value=value, metrics=as_metrics(self.name, others))

    def _read_value(self, value: Any) -> float | str | None:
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


def load_all(
    specs: Sequence[str], config: RewardConfig, state: TrainerState
) -> list[RewardFunction]:
    """The functions of these entries. TRL's functions read the run's progress from `state`."""
    given = config.arguments or {}
    names = metric_names(specs)
    for name, arguments in given.items():
        check_name("reward.arguments", name, specs)
        if not isinstance(arguments, dict):
            raise InputError(f"reward.arguments: {name} must be a map of keyword arguments.")
    functions = []
    for spec, name in zip(specs, names, strict=True):
        arguments = given.get(function_name(spec), {}) | given.get(name, {})
        functions.append(replace(_load(spec, arguments, config, state), name=name))
    return functions


def _load(
    spec: str, arguments: Arguments, config: RewardConfig, state: TrainerState
) -> RewardFunction:
    if spec in BUILT_IN:
        if arguments:
            raise InputError(f"reward.arguments: {spec} is built in, and takes no arguments.")
        return RewardFunction(spec=spec, style="", scope="sample", call=on_whole_turn(spec, config))
    setting = setting_of(spec, config.by_source)
    if ":" not in spec:
        raise InputError(
            f"{setting}: {spec!r} is not built in ({', '.join(BUILT_IN)}), "
            f"nor file.py:function or module:function.{suggest(spec, BUILT_IN)}"
        )
    style, location = split_style(spec)
    function = find_function(setting, location)
    if _is_factory(function, style, arguments):
        function = _make(f"{setting}: {spec}", function, arguments)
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
        raise InputError(f"{setting}: {problem}{with_arguments}: {error}.") from error


def _adapt(
    spec: str, style: str, function: Callable[..., Any], arguments: Arguments, state: TrainerState
) -> RewardFunction:
    """TypeError if the function cannot be called in this style."""
    if style == "trl":
        return RewardFunction(
            spec=spec,
            style=style,
            scope="group",
            call=adapters.from_trl(function, arguments, state),
            columns=adapters.trl_columns(function, arguments),
        )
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


def _make(entry: str, factory: Callable[..., Any], arguments: Arguments) -> Callable[..., Any]:
    problem = (
        f"{entry} takes no sample, `completions` or `solution_str`, so it was "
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
