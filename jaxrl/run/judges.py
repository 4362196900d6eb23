"""What gives samples their rewards: reward functions, or an agent."""

from collections.abc import Callable

from jaxrl.agents.history import ChatFormat
from jaxrl.agents.runner import AgentRunner
from jaxrl.config.schema import Config
from jaxrl.rewards.pool import RewardPool
from jaxrl.rollout.episodes import EpisodeRoller
from jaxrl.rollout.roller import Roller
from jaxrl.run.setup import Setup
from jaxrl.sampler.sampler import Sampler
from jaxrl.sampler.sequence import SamplingParams

Judge = RewardPool | AgentRunner


def open_judge(config: Config) -> Judge | None:
    """The caller closes it."""
    if config.algorithm.supervised:
        return None
    return AgentRunner(config.rollout) if config.rollout.agent else RewardPool(config.reward)


def make_roller(
    setup: Setup,
    sampler: Sampler,
    params: SamplingParams,
    group_size: int,
    judge: Judge | None,
    pause: Callable[[], None],
    warn: Callable[[str], None],
) -> Roller | EpisodeRoller:
    if isinstance(judge, AgentRunner):
        chat = chat_format(setup, warn)
        return EpisodeRoller(sampler, params, group_size, chat, judge, setup.config.rollout, pause)
    return Roller(sampler, params, group_size, setup.tokenizer, judge, pause)


def chat_format(setup: Setup, warn: Callable[[str], None]) -> ChatFormat:
    arguments = setup.config.model.template_arguments or {}
    return ChatFormat(setup.tokenizer, arguments, setup.context_tokens, warn)
