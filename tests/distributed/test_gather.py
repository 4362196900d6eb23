import random

import pytest

from jaxrl.distributed import gather
from jaxrl.metrics.samples import rollout_metrics
from tests.helpers import group, response

SAMPLES = [response(i, tokens=[3] * (100 + i), reward=i % 2) for i in range(8)]


@pytest.fixture
def gathered(monkeypatch):
    def gathered(shards):
        monkeypatch.setattr(gather, "exchange", lambda _: shards)
        return gather.gather_by_index(shards[0], range(8))

    return gathered


def layouts(count):
    yield [SAMPLES] + [[]] * (count - 1)
    yield [SAMPLES[shard::count] for shard in range(count)]  # shards without a correct sample
    for generator in map(random.Random, range(50)):
        shards = [[] for _ in range(count)]
        for sample in generator.sample(SAMPLES, 8):
            generator.choice(shards).append(sample)
        yield shards


@pytest.mark.parametrize("count", [1, 2, 4])
def test_rewards_stay_with_their_lengths_however_the_shards_hold_them(gathered, count):
    for shards in layouts(count):
        table = list(gathered(shards).values())
        assert [len(r.tokens) for r in table if r.score.correct] == [101, 103, 105, 107]
        metrics = rollout_metrics([group(table[:4]), group(table[4:])], ["odd"])
        assert metrics["correct/length_mean"] == 104
        assert metrics["reward/pass@2"] == pytest.approx(5 / 6)


def test_a_lost_or_repeated_sample_is_an_error(gathered):
    with pytest.raises(RuntimeError, match=r"missing \[7\], surplus \[0\]"):
        gathered([SAMPLES[:7], SAMPLES[:1]])
