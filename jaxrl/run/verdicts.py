"""Whether a run may go on from a collection, and what to say if not."""

from collections import Counter
from collections.abc import Sequence

from jaxrl.config.schema import Config
from jaxrl.errors import SharedRunError
from jaxrl.rollout.collector import Collection
from jaxrl.types import Group, failures

_LISTED_REWARDS = 4


class NothingPassed(SharedRunError):
    """The filters dropped every group that a step was allowed to draw."""


def check_collection(config: Config, collection: Collection, step: int, exhausted: bool) -> None:
    """A few dropped or failed groups at the very end of the data are on record, and no error."""
    rollout, limit = config.rollout, config.reward.max_unscored_share
    groups = collection.rejected + collection.accepted
    causes = failures(groups)
    if not config.algorithm.min_scored:  # no reward is needed, but an episode must have a reply
        causes = [
            r.score.failure or "" for g in groups for r in g.trajectories if not len(r.tokens)
        ]
    samples = max(len(groups), rollout.prompts_per_step) * rollout.samples_per_prompt
    is_stuck = not collection.accepted and (step == 1 or not exhausted)
    if is_stuck and not collection.filtered:
        problem = (
            f"nothing to train on: none of its {len(groups)} groups had "
            f"{config.algorithm.min_scored} scored sample(s)"
        )
    elif len(causes) > limit * samples:
        problem = (
            f"{len(causes)} unscored samples of {samples}, over reward.max_unscored_share={limit}"
        )
    elif is_stuck:
        raise NothingPassed(_nothing_passed(config, collection, step, exhausted))
    else:
        return
    raise SharedRunError(f"Step {step} has {problem}. The first cause: {causes[0]}")


def _nothing_passed(config: Config, collection: Collection, step: int, exhausted: bool) -> str:
    rollout = config.rollout
    names = [f"rollout.{n}" for n in ("drop_uniform_groups", "group_filter") if getattr(rollout, n)]
    until = "the data ended" if exhausted else f"rollout.max_refills={rollout.max_refills} ran out"
    failed = f", and {len(collection.failed)} more failed" if collection.failed else ""
    return (
        f"Step {step} has nothing to train on: {' and '.join(names)} dropped all "
        f"{len(collection.filtered)} groups until {until}{failed}. "
        f"{_describe_rewards(collection.filtered)} Look at samples/final.jsonl, and change the "
        "reward, the filter or rollout.max_refills."
    )


def _describe_rewards(groups: Sequence[Group]) -> str:
    counts = Counter(reward for group in groups for reward in group.rewards)
    if len(counts) <= 1:
        return f"All groups scored {next(iter(counts)):g}." if counts else "None was scored."
    common = ", ".join(f"{x:g} ({n} samples)" for x, n in counts.most_common(_LISTED_REWARDS))
    return f"Rewards were from {min(counts):g} to {max(counts):g}, most often {common}."
