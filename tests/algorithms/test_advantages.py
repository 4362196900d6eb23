import math

import pytest

from jaxrl.algorithms.policy_gradient import PolicyGradient
from jaxrl.distributed.hosts import HostGroup
from jaxrl.errors import RunError
from tests.helpers import group, own, resolved, trajectory


def of_groups(groups, kind, **settings):
    config = resolved(algorithm__advantage=kind, **settings)
    result = PolicyGradient(config, HostGroup(), reference=None).assign_advantages(groups)
    return [[r.advantage for r in g.trajectories] for g in result]


def advantages(rewards, kind):
    return of_groups([group(trajectory(reward=r) for r in rewards)], kind)[0]


def test_an_unscored_sample_stays_out_of_the_baseline():
    assert advantages([1, None, 0], "group_mean") == [0.5, None, -0.5]


@pytest.mark.parametrize("kind", ["group_mean", "group_std", "batch_std"])
@pytest.mark.parametrize("rewards", [[2, 2, 2], [0.1] * 3, [0.3] * 7, [7]])
def test_equal_rewards_give_exactly_zero(rewards, kind):
    assert advantages(rewards, kind) == [0] * len(rewards)


def test_rounding_cannot_inflate_an_advantage():
    result = advantages([0] + [0.3] * 7, "group_std")
    assert result == pytest.approx([-2.6458] + [0.3780] * 7, abs=1e-3)
    assert max(map(abs, result)) <= math.sqrt(7)
    assert advantages([0.1 + 0.2, 0.3], "group_std") == pytest.approx([0, 0], abs=1e-9)


def test_groups_of_uneven_sizes_keep_their_own_baselines():
    groups = [group(trajectory(reward=r) for r in row) for row in ([0, 1], [2, 2, 2], [7])]
    assert of_groups(groups, "group_mean") == [[-0.5, 0.5], [0, 0, 0], [0]]


def test_leave_one_out_compares_with_the_other_scored_samples():
    assert advantages([1, 0, 0, 0], "leave_one_out") == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])
    assert advantages([3, None, 1], "leave_one_out") == [2, None, -2]


def test_batch_normalisation_is_over_the_steps_tokens():
    groups = [group([trajectory(tokens=[3] * n, reward=r)]) for n, r in ((1, 5), (4, 0))]
    assert of_groups(groups, "batch_std") == [[pytest.approx(2)], [pytest.approx(-0.5)]]


@pytest.mark.parametrize("penalty", [1, 3])
def test_the_overlong_penalty_grows_over_the_last_tokens(penalty):
    lengths = group(trajectory(tokens=[3] * n, reward=1) for n in (1, 6, 7, 10))
    settings = {"algorithm__overlong_tokens": 4, "algorithm__overlong_penalty": penalty}
    (result,) = of_groups([lengths], own("unchanged"), rollout__max_new_tokens=10, **settings)
    assert result == [1, 1, 1 - penalty / 4, 1 - penalty]


def test_a_users_function_sees_the_scored_samples_and_its_mistakes_are_named():
    groups = [group(trajectory(tokens=[3] * n, reward=r) for n, r in ((2, 1), (9, None), (4, 2)))]
    assert of_groups(groups, own("per_token")) == [[0.5, None, 0.5]]
    for name, message in [("one_too_few", "shaped as its rewards"), ("infinite", "not finite")]:
        with pytest.raises(RunError, match=f"(?s)algorithm.advantage failed.*{message}"):
            of_groups(groups, own(name))
