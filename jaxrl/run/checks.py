"""Checks of whether a run may go on from a collection, and the messages if it may not."""

from collections import Counter
from collections.abc import Sequence

from jaxrl.config.schema import Config
from jaxrl.errors import SharedRunError
from jaxrl.rollout.collector import Collection
from jaxrl.types import Group, all_trajectories, failures

_LISTED_REWARDS = 4


class NothingPassed(SharedRunError):
    """The filters dropped every group that a step was allowed to draw."""


def check_collection(config: Config, batch: Collection, step: int, is_exhausted: bool) -> None:
    """Raise if too many samples are unscored, or if there is nothing to train on.

    A few dropped or failed groups at the very end of the data are on record, and are no error.
    """
    rollout = config.rollout
    limit = config.reward.max_unscored_share
    groups = batch.rejected + batch.accepted
    causes = failures(groups)
    if not config.algorithm.min_scored:  # No reward is needed, but an episode must have a turn.
        empty = (sample for sample in all_trajectories(groups) if not len(sample.tokens))
        causes = [sample.score.failure or "" for sample in empty]
    samples = max(len(groups), rollout.prompts_per_step) * rollout.samples_per_prompt
    is_stuck = not batch.accepted and (step == 1 or not is_exhausted)
    if is_stuck and not batch.filtered:
        problem = (
            f"nothing to train on: none of its {len(groups)} groups had "
            f"{config.algorithm.min_scored} scored sample(s)"
        )
    elif len(causes) > limit * samples:
        problem = (
            f"{len(causes)} unscored samples of {samples}, over reward.max_unscored_share={limit}"
        )
    elif is_stuck:
        raise NothingPassed(_nothing_passed(config, batch, step, is_exhausted))
    else:
        return
    raise SharedRunError(f"Step {step} has {problem}. The first cause: {causes[0]}")


def _nothing_passed(config: Config, batch: Collection, step: int, is_exhausted: bool) -> str:
    rollout = config.rollout
    filters = [name for name in ("drop_uniform_groups", "group_filter") if getattr(rollout, name)]
    names = " and ".join(f"rollout.{name}" for name in filters)
    ran_out = f"rollout.max_refills={rollout.max_refills} ran out"
    until = "the data ended" if is_exhausted else ran_out
    failed = f", and {len(batch.failed)} more failed" if batch.failed else ""
    return (
        f"Step {step} has nothing to train on: {names} dropped all "
        f"{len(batch.filtered)} groups until {until}{failed}. "
        f"{_describe_rewards(batch.filtered)} Look at samples/final.jsonl, and change the "
        "reward, the filter or rollout.max_refills."
    )


def _describe_rewards(groups: Sequence[Group]) -> str:
    counts = Counter(reward for group in groups for reward in group.rewards)
    if len(counts) <= 1:
        return f"All groups scored {next(iter(counts)):g}." if counts else "None was scored."
    common = counts.most_common(_LISTED_REWARDS)
    listed = ", ".join(f"{reward:g} ({count} samples)" for reward, count in common)
    return f"Rewards were from {min(counts):g} to {max(counts):g}, most often {listed}."
