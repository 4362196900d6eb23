"""A run's rows: their limits, their sets, and the order in which they are drawn."""

from jaxrl.agents.chat_format import require_template
from jaxrl.config.schema import Config
from jaxrl.data.conversations import ConversationSet
from jaxrl.data.mixing import load_schedule
from jaxrl.data.named_sets import NamedSets
from jaxrl.data.preferences import PreferenceSet
from jaxrl.data.prompt_source import PromptSource
from jaxrl.data.prompts import PromptSet
from jaxrl.data.tasks import TaskSet
from jaxrl.distributed.hosts import HostGroup
from jaxrl.models.model import Model
from jaxrl.models.spec import ModelSpec
from jaxrl.rewards.functions import needs_answers
from jaxrl.run.limits import (
    TokenLimits,
    conversation_limit,
    prompt_limit,
    turn_limit,
    with_eval_limit,
)
from jaxrl.tokenization.tokenizer import Tokenizer


def token_limits(config: Config, spec: ModelSpec) -> TokenLimits:
    new_tokens = config.rollout.max_new_tokens
    if config.algorithm.supervised:
        row_tokens = conversation_limit(config, spec)
        return TokenLimits(row_tokens=row_tokens, response_tokens=0, sampled_tokens=0)
    if config.rollout.agent:
        turn_tokens = turn_limit(config, spec)
        return TokenLimits(
            row_tokens=turn_tokens,
            response_tokens=turn_tokens,
            sampled_tokens=config.rollout.max_turns * new_tokens,
            episode_tokens=turn_tokens,
        )
    row_tokens = prompt_limit(config, spec)
    return TokenLimits(row_tokens=row_tokens, response_tokens=new_tokens, sampled_tokens=new_tokens)


def read_prompts(
    config: Config, name: str, spec: ModelSpec, tokenizer: Tokenizer, *, held_out: bool = False
) -> PromptSet:
    """The rows of the training source, or of the `held_out` set, that has this name."""
    paths = (config.data.eval_sets if held_out else config.data.sources)[name]
    advice = spec.context_advice
    if held_out and config.eval.of_set(name).max_new_tokens and not config.algorithm.supervised:
        config = with_eval_limit(config, name)
        advice += f" This set has eval.max_new_tokens={config.rollout.max_new_tokens}."
        if not config.rollout.agent:
            prompt_limit(config, spec, "eval.max_new_tokens")
    limit = token_limits(config, spec).row_tokens
    arguments = config.model.template_arguments
    prompts: PromptSet
    if config.algorithm.pairwise:
        prompts = PreferenceSet(paths, config.data, tokenizer, limit, False, arguments, advice)
    elif config.algorithm.supervised:
        prompts = ConversationSet(paths, config.data, tokenizer, limit, arguments, advice)
    elif config.rollout.agent:
        require_template(tokenizer)
        prompts = TaskSet(paths, config.data, tokenizer, limit, needs_answers=False)
    else:
        needs_rewards = held_out or config.algorithm.min_scored > 0
        has_answers = needs_rewards and needs_answers(config.reward.functions_of(name))
        prompts = PromptSet(paths, config.data, tokenizer, limit, has_answers, arguments, advice)
    if spec.wrapper_type:
        prompts.unused.refuse_media()
    return prompts


def read_sources(config: Config, model: Model) -> NamedSets:
    return {
        name: read_prompts(config, name, model.spec, model.tokenizer)
        for name in config.data.sources
    }


def read_eval_sets(config: Config, model: Model) -> NamedSets:
    return {
        name: read_prompts(config, name, model.spec, model.tokenizer, held_out=True)
        for name in config.data.eval_sets
    }


def build_prompt_source(config: Config, sources: NamedSets, hosts: HostGroup) -> PromptSource:
    weights = config.data.weights
    size = config.rollout.samples_per_prompt
    share = config.data.skip_solved_above
    return PromptSource(
        sources,
        seed=config.run.seed,
        shuffle=config.data.shuffle,
        epochs=config.run.epoch_limit,
        weights=load_schedule(weights, sources, hosts) if isinstance(weights, str) else weights,
        solved_count=next(n for n in range(size + 1) if n / size >= share) if share else None,
    )
