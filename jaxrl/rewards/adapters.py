"""Call reward functions that were written for TRL or verl as those trainers do."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxrl.rewards.built_in import Reward
from jaxrl.types import Sample

_TRL_OWN_COLUMNS = ("prompt", "completion", "completion_ids")
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass
class TrainerState:
    """The part of transformers' `TrainerState` that TRL's functions are given."""

    global_step: int = 0
    max_steps: int = 1


def from_trl(function: Callable[..., Any], state: TrainerState) -> Reward:
    """A TRL reward function as one that takes a sample. TypeError if TRL could not call it."""
    accepted = _accepted_by(function)
    if not accepted({"completions": None, "completion_ids": None}):
        raise TypeError("it takes no `completions`")

    def reward(sample: Sample) -> Any:
        completion: Any = sample.completion
        if not isinstance(sample.prompt, str):
            completion = [{"role": "assistant", "content": completion}]
        columns = {
            name: [value] for name, value in sample.row.items() if name not in _TRL_OWN_COLUMNS
        }
        arguments = columns | {
            "prompts": [sample.prompt],
            "completions": [completion],
            "completion_ids": [sample.tokens],
            "trainer_state": state,
            "log_metric": _discard,
            "log_extra": _discard,
        }
        return _then(function(**accepted(arguments)), _only_item)

    return reward


def from_verl(function: Callable[..., Any]) -> Reward:
    """A verl reward function as one that takes a sample. TypeError if verl could not call it."""
    accepted = _accepted_by(function)
    signature = inspect.signature(function)
    batched = "solution_strs" in signature.parameters
    names = [f"{name}s" if batched else name for name in _VERL_ARGUMENTS]
    signature.bind(**accepted(dict.fromkeys(names)))

    def reward(sample: Sample) -> Any:
        row = sample.row
        truth = sample.answer
        if isinstance(row.get("reward_model"), dict):
            truth = row["reward_model"].get("ground_truth", truth)
        extra = row.get("extra_info") or {}
        if isinstance(extra, dict):
            extra = {"num_turns": None, "rollout_reward_scores": {}} | extra
        values: list[Any] = [row.get("data_source"), sample.completion, truth, extra]
        if batched:
            values = [[value] for value in values]
        result = function(**accepted(dict(zip(names, values, strict=True))))
        if batched:
            result = _then(result, _only_item)
        return _then(result, _verl_score)

    return reward


def trainer_of(function: Callable[..., Any]) -> str | None:
    """The trainer, "trl" or "verl", whose arguments a function names; None if neither's."""
    try:
        names = inspect.signature(function).parameters.keys()
    except (TypeError, ValueError):  # some built-in functions have no signature
        return None
    if names & {"completions", "completion_ids"}:
        return "trl"
    return "verl" if names & {"solution_str", "solution_strs"} else None


def _accepted_by(function: Callable[..., Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A filter that keeps the keyword arguments that `function` takes. Older ones take fewer."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict
    return lambda arguments: {name: arguments[name] for name in arguments if name in parameters}


def _then(result: Any, convert: Callable[[Any], Any]) -> Any:
    """`convert(result)`, or an awaitable of that if the result must be awaited first."""

    async def later() -> Any:
        return convert(await result)

    return later() if inspect.isawaitable(result) else convert(result)


def _only_item(rewards: Any) -> Any:
    if isinstance(rewards, str | dict) or not hasattr(rewards, "__len__") or len(rewards) != 1:
        raise TypeError(f"expected a list with one reward for one completion, got {rewards!r:.200}")
    return rewards[0]


def _verl_score(result: Any) -> Any:
    return result["score"] if isinstance(result, dict) else result


def _discard(*_: Any, **__: Any) -> None:
    pass
