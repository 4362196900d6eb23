"""Where a run's rewards come from."""

import contextlib
from dataclasses import dataclass

from jaxrl.agents.runner import AgentRunner
from jaxrl.config.functions import function_name
from jaxrl.config.schema import Config
from jaxrl.data.named_sets import NamedSets, label
from jaxrl.metrics.samples import RewardNames
from jaxrl.rewards.functions import needs_answers
from jaxrl.rewards.on_demand import OnDemandRewards
from jaxrl.rewards.pool import RewardPool
from jaxrl.rewards.table import RewardTable
from jaxrl.rollout.base import Scorer


@dataclass(frozen=True, kw_only=True)
class Rewards:
    """Where a run's rewards come from: a scorer, an agent, or for supervised training neither."""

    scorer: Scorer | None = None
    agent: AgentRunner | None = None
    on_demand: OnDemandRewards | None = None
    """With an agent, the functions of `episode.score`."""


def open_rewards(config: Config, stack: contextlib.ExitStack) -> Rewards:
    """Import the user's functions, so a wrong name is reported at once. `stack` closes them."""
    if config.algorithm.supervised:
        return Rewards()
    if config.rollout.agent:
        on_demand = OnDemandRewards(config.reward, RewardPool)
        stack.callback(on_demand.close)
        agent = AgentRunner(config.rollout.agent, config.rollout)
        return Rewards(agent=stack.enter_context(contextlib.closing(agent)), on_demand=on_demand)
    return Rewards(scorer=stack.enter_context(contextlib.closing(RewardPool(config.reward))))


def training_rewards(config: Config, rewards: Rewards, sources: NamedSets) -> Rewards:
    """Distillation only logs rewards, and does without them if the rows have no answers."""
    has_no_use = all(
        needs_answers(config.reward.functions_of(name)) and prompts[0].answer is None
        for name, prompts in sources.items()
    )
    return Rewards() if rewards.scorer and has_no_use else rewards


def reward_names(config: Config) -> RewardNames:
    agent = config.rollout.agent
    if agent:
        return lambda source: [function_name(agent)]
    return RewardTable(config.reward).names_of


def check_columns(rewards: Rewards, setting: str, sets: NamedSets) -> None:
    if rewards.scorer:
        for name, prompts in sets.items():
            rewards.scorer.check_columns(label(setting, name), prompts.columns, name)
