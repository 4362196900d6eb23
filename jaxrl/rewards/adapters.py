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
    """Raises TypeError if TRL could not call the function."""
    accepted = _accepted_by(function)
    if not accepted({"completions": None, "completion_ids": None}):
        raise TypeError("it takes no `completions`")

    def reward(sample: Sample) -> Any:
        completion: Any = sample.completion
        if not isinstance(sample.prompt, str):
            completion = [{"role": "assistant", "content": completion}]
        columns = {k: [v] for k, v in sample.row.items() if k not in _TRL_OWN_COLUMNS}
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
    """Raises TypeError if verl could not call the function."""
    accepted, signature = _accepted_by(function), inspect.signature(function)
    batched = "solution_strs" in signature.parameters
    names = [f"{name}s" if batched else name for name in _VERL_ARGUMENTS]
    signature.bind(**accepted(dict.fromkeys(names)))

    def reward(sample: Sample) -> Any:
        row, truth = sample.row, sample.answer
        if isinstance(row.get("reward_model"), dict):
            truth = row["reward_model"].get("ground_truth", truth)
        extra = row.get("extra_info") or {}
        if isinstance(extra, dict):
            extra = {"num_turns": None, "rollout_reward_scores": {}} | extra
        values: list[Any] = [row.get("data_source"), sample.completion, truth, extra]
        arguments = {n: [v] if batched else v for n, v in zip(names, values, strict=True)}
        result = function(**accepted(arguments))
        return _then(_then(result, _only_item) if batched else result, _verl_score)

    return reward


def trainer_of(function: Callable[..., Any]) -> str | None:
    """The trainer that a function was evidently written for."""
    names = inspect.signature(function).parameters.keys()
    if names & {"completions", "completion_ids"}:
        return "trl"
    return "verl" if names & {"solution_str", "solution_strs"} else None


def _accepted_by(function: Callable[..., Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A filter for keyword arguments, as older functions know fewer of them."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict
    return lambda arguments: {k: v for k, v in arguments.items() if k in parameters}


def _then(result: Any, convert: Callable[[Any], Any]) -> Any:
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
