import contextlib

from jaxrl import Sample
from jaxrl.config.schema import RewardConfig
from jaxrl.rewards.pool import RewardPool
from jaxrl.types import Submission
from tests.fakes import InlineRewards


def pool(functions, **options):
    options.setdefault("workers_per_host", 1)
    return contextlib.closing(RewardPool(RewardConfig(functions, **options)))


def inline(functions, **options):
    return contextlib.closing(InlineRewards(RewardConfig(functions, **options)))


def score(rewards, completions, group_size=99, **fields):
    submissions = [
        Submission.of(Sample(completion=text, sample_index=i, **fields), group=i // group_size)
        for i, text in enumerate(completions)
    ]
    scores = {i: s for future in rewards.submit(submissions) for i, s in future.result().items()}
    return [scores[i] for i in range(len(submissions))]
