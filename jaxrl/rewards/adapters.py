"""Call reward functions that were written for TRL or verl as those trainers do."""

import asyncio
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl.rewards.tasks import TrainerState
from jaxrl.types import Submission

Call = Callable[[list[Submission]], Any]
LogMetric = Callable[[str, float], None]

_TRL_OWN_COLUMNS = ("prompt", "completion", "completion_ids")
_TRL_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_metric",
    "log_extra",
)
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def from_trl(
    function: Callable[..., Any], own_arguments: Mapping[str, Any], state: TrainerState
) -> Callable[[list[Submission], LogMetric], Any]:
    """The call of a TRL function on a group. TypeError if TRL could not make it."""
    accepted = _accepted_by(function)
    if not accepted({"completions": None, "completion_ids": None}):
        raise TypeError("it takes no `completions`")
    inspect.signature(function).bind_partial(**own_arguments)
    for name in set(trl_columns(function, own_arguments)).intersection(_TRL_OWN_COLUMNS):
        raise TypeError(f"it takes `{name}`, and TRL gives `{name}s`")

    def call(log_metric: LogMetric, group: list[Submission]) -> Any:
        # TRL's data set is a table: a row has None in a column that only other rows fill.
        names = dict.fromkeys([*group[0].sample.row, *group[0].columns])
        columns = {
            name: [submission.sample.row.get(name) for submission in group]
            for name in names
            if name not in _TRL_OWN_COLUMNS
        }
        arguments = columns | {
            "prompts": [submission.prompt for submission in group],
            "completions": [_trl_completion(submission) for submission in group],
            "completion_ids": [submission.sample.tokens for submission in group],
            "trainer_state": state,
            "log_metric": log_metric,
            "log_extra": _discard,
        }
        return function(**accepted(arguments) | dict(own_arguments))

    return lambda group, log: _allowing_one_at_a_time(functools.partial(call, log))(group)


def trl_columns(function: Callable[..., Any], own_arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """The columns that a TRL function cannot be called without."""
    return tuple(
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and name not in (*_TRL_ARGUMENTS, *own_arguments)
    )


def from_verl(function: Callable[..., Any], own_arguments: Mapping[str, Any]) -> Call:
    """The call of a verl function: on a group if it takes batches, and else on one sample.

    TypeError if verl could not make it.
    """
    accepted = _accepted_by(function)
    is_batched = takes_verl_batches(function)
    names = [f"{name}s" if is_batched else name for name in _VERL_ARGUMENTS]
    inspect.signature(function).bind(**accepted(dict.fromkeys(names)) | dict(own_arguments))

    def call(submissions: list[Submission]) -> Any:
        by_sample = [_verl_values(submission) for submission in submissions]
        values = map(list, zip(*by_sample, strict=True)) if is_batched else by_sample[0]
        arguments = dict(zip(names, values, strict=True))
        return function(**accepted(arguments) | dict(own_arguments))

    return _allowing_one_at_a_time(call) if is_batched else call


def takes_verl_batches(function: Callable[..., Any]) -> bool:
    return "solution_strs" in inspect.signature(function).parameters


def trainer_of(function: Callable[..., Any]) -> str | None:
    """The trainer, "trl" or "verl", whose arguments a function names; None if neither's."""
    names = parameters_of(function).keys()
    if names & {"completions", "completion_ids"}:
        return "trl"
    return "verl" if names & {"solution_str", "solution_strs"} else None


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-in functions have no signature
        return {}


def _allowing_one_at_a_time(call: Call) -> Call:
    """A function that gives a group just one reward has read only its first sample.

    Its own trainer would refuse it, but it is right for lists of one, and so is called with those.
    """

    def rest_of(group: list[Submission], result: Any) -> list[Submission]:
        is_one = hasattr(result, "__len__") and not isinstance(result, str | Mapping)
        return group[1:] if is_one and len(result) == 1 else []

    async def finish(group: list[Submission], awaitable: Any) -> Any:
        result = await awaitable
        others = await asyncio.gather(*(call([member]) for member in rest_of(group, result)))
        return [*result, *itertools.chain(*others)] if others else result

    def on_group(group: list[Submission]) -> Any:
        result = call(group)
        if inspect.isawaitable(result):
            return finish(group, result)
        others = [call([member]) for member in rest_of(group, result)]
        return [*result, *itertools.chain(*others)] if others else result

    return on_group


def _trl_completion(submission: Submission) -> Any:
    if isinstance(submission.prompt, str):
        return submission.text
    return [{"role": "assistant", "content": submission.text}]


def _verl_values(submission: Submission) -> list[Any]:
    """A sample's values, in the order of `_VERL_ARGUMENTS`."""
    row = submission.sample.row
    truth = submission.sample.answer
    if isinstance(row.get("reward_model"), dict):
        truth = row["reward_model"].get("ground_truth", truth)
    extra = row.get("extra_info") or {}
    if isinstance(extra, dict):
        extra = {"num_turns": None, "rollout_reward_scores": {}} | extra
    source = row.get("data_source")
    return [submission.sample.source if source is None else source, submission.text, truth, extra]


def _accepted_by(function: Callable[..., Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A filter that keeps the keyword arguments that `function` takes. Older ones take fewer."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict
    return lambda arguments: {name: arguments[name] for name in arguments if name in parameters}


def _discard(*_: Any, **__: Any) -> None:
    pass
