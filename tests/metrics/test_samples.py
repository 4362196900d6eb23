import pytest

from jaxrl.metrics.samples import eval_metrics, sample_metrics
from tests.helpers import group, trajectory


def groups_of(*rewards):
    return [group(trajectory(reward=r) for r in row) for row in rewards]


def test_pass_at_k_comes_from_whole_groups_and_unscored_is_not_correct():
    metrics = sample_metrics(groups_of([1, 0, None], [0, 0, 0]), lambda _: ["r"])
    assert [metrics[f"reward/pass@{k}"] for k in (1, 2, 3)] == pytest.approx([1 / 6, 1 / 3, 1 / 2])
    assert (metrics["reward/mean"], metrics["reward/r/mean"]) == (0.2, 0.2)
    assert (metrics["reward/unscored"], metrics["reward/uniform_groups"]) == (1, 0.5)
    assert eval_metrics(groups_of([1, None]), "eval", lambda _: ["r"])["eval/accuracy"] == 0.5


def test_means_are_over_all_samples_or_tokens_not_over_groups():
    groups = [
        group(
            [trajectory(tokens=[3] * 1, reward=1, entropy=8), trajectory(tokens=[3] * 9, reward=0)]
        ),
        group([trajectory(tokens=[3] * 2, reward=0), trajectory(tokens=[3] * 3, reward=1)]),
    ]
    metrics = sample_metrics(groups, lambda _: ["r"])
    assert (metrics["length/max"], metrics["length/mean"]) == (9, 3.75)
    assert (metrics["correct/entropy"], metrics["train/entropy"]) == (2, 8 / 15)


def test_without_a_correct_sample_only_the_count_is_there():
    metrics = sample_metrics(groups_of([0, 0.5]), lambda _: ["r"])
    assert {k: v for k, v in metrics.items() if k.startswith("correct/")} == {"correct/count": 0}
