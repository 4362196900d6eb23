"""Limits on tokens that follow from the settings and the model's context."""

from dataclasses import dataclass

from jaxrl.config.parse import updated
from jaxrl.config.schema import Config
from jaxrl.errors import InputError
from jaxrl.models.spec import ModelSpec

_USUAL_CONTEXT_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class TokenLimits:
    """The most tokens that a run's rows and samples may have."""

    row_tokens: int
    """For a row of the data. This is the resolved `data.max_prompt_tokens`."""
    response_tokens: int
    """For what a training sequence has beyond its row's tokens."""
    sampled_tokens: int
    """For what is sampled for one sample, over all its turns."""
    episode_tokens: int | None = None
    """For a turn of an agent, with all that it reads. An agent's rows have no tokens."""


def with_eval_limit(config: Config, name: str) -> Config:
    """The config with an evaluation set's limit on responses in the place of the rollout's."""
    limit = config.eval.of_set(name).max_new_tokens or config.rollout.max_new_tokens
    return updated(config, {"rollout.max_new_tokens": limit})


def turn_limit(config: Config, spec: ModelSpec) -> int:
    """The most tokens that one turn of an episode, or one served request, reads and writes."""
    context = spec.max_position_embeddings
    limit = config.rollout.max_context_tokens
    if limit and limit > context:
        raise InputError(
            f"rollout.max_context_tokens={limit} exceeds the model's context of {context} tokens."
            f"{spec.context_advice}"
        )
    return limit or min(context, max(_USUAL_CONTEXT_TOKENS, 2 * config.rollout.max_new_tokens))


def prompt_limit(config: Config, spec: ModelSpec, setting: str = "rollout.max_new_tokens") -> int:
    """The most tokens of a prompt, which must leave room for the longest response.

    `setting` is the one from which the config's limit on responses came.
    """
    context = spec.max_position_embeddings
    response = config.rollout.max_new_tokens
    limit = config.data.max_prompt_tokens or max(1, context - response)
    if limit + response > context:
        raise InputError(
            f"{setting}={response} and a prompt of {limit} "
            f"(data.max_prompt_tokens) exceed the model's context of {context} tokens."
            f"{spec.context_advice}"
        )
    return limit


def conversation_limit(config: Config, spec: ModelSpec) -> int:
    """The most tokens of a row that holds its own responses."""
    context = spec.max_position_embeddings
    limit = config.data.max_prompt_tokens
    if limit and limit > context:
        raise InputError(
            f"data.max_prompt_tokens={limit} exceeds the model's context of {context} tokens."
            f"{spec.context_advice}"
        )
    return limit or context
