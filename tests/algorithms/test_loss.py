import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.algorithms.losses import find_surrogate
from jaxrl.algorithms.policy_gradient import PolicyLoss
from jaxrl.algorithms.split_samples import NO_OTHER_SEQUENCES
from jaxrl.errors import InputError
from jaxrl.trainer.loss import LossInputs, trace_loss
from tests.helpers import own, resolved


def evaluate(
    new, old, reference=None, advantage=0.0, weights=None, sampled=None, stale=False, **changes
):
    """The summed metrics of one sample, and the gradient by the log-probabilities."""
    settings = resolved(**{f"algorithm__{k}": v for k, v in changes.items()}).algorithm
    policy_loss = PolicyLoss(settings=settings, user_surrogate=find_surrogate(settings))
    shape = (1, len(new))
    values = {
        "advantage": advantage,
        "loss_weight": weights or 1,
        "old_logprobs": old,
        "has_old_logprobs": True,
        "sampled_logprobs": sampled or old,
        "ref_logprobs": reference or 0,
        "is_stale": stale,
        **NO_OTHER_SEQUENCES,
    }
    types = policy_loss.field_types
    fields = {name: np.full(shape, values[name], kind.dtype) for name, kind in types.items()}
    traced = trace_loss(policy_loss, shape, types)

    def loss(logprobs):
        mask = fields["loss_weight"] > 0
        logprobs = jnp.where(mask, logprobs, 0)  # as the model gives them
        inputs = LossInputs(
            logprobs=logprobs,
            entropy=-logprobs,
            segment=np.ones(shape, np.int32),
            loss_mask=mask,
            fields=jax.tree.map(jnp.asarray, fields),
        )
        totals = traced(inputs)
        return totals["loss"], totals

    gradient, totals = jax.grad(loss, has_aux=True)(jnp.array([new], jnp.float32))
    return totals, gradient[0]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "clipped"),
    [
        (1.25, 1, -1.25, 0),
        (1.5, 1, -1.3, 1),
        (1.5, -1, 1.5, 0),
        (0.5, -1, 0.8, 1),
        (0.5, 1, -0.5, 0),
    ],
)
def test_clipping_stops_only_the_gradient_that_would_go_further(ratio, advantage, loss, clipped):
    totals, gradient = evaluate([math.log(ratio)], [0], advantage=advantage, clip_high=0.3)
    assert (totals["loss"], totals["clip_fraction"]) == (pytest.approx(loss), clipped)
    assert gradient[0] == pytest.approx(0 if clipped else loss)


def test_the_kl_estimate_is_k3_and_cannot_overflow():
    totals, _ = evaluate([-1], [-1], [-1.5], kl_weight=2)
    assert (totals["kl"], totals["loss"]) == pytest.approx((0.106531, 0.213062), abs=1e-5)
    totals, gradient = evaluate([-101], [-101], [-1.0], kl_weight=1)
    assert np.isfinite([totals["loss"], *gradient]).all()


@pytest.mark.parametrize(("estimator", "value"), [("k1", 0.5), ("k2", 0.125)])
def test_k1_and_k2_have_the_gradient_of_the_reverse_kl(estimator, value):
    totals, gradient = evaluate([-1], [-1], [-1.5], kl_weight=1, kl_estimator=estimator)
    assert (totals["kl"], gradient[0]) == pytest.approx((value, 0.5))


@pytest.mark.parametrize(("ratio", "loss", "clipped"), [(2.5, 2.5, 0), (4, 3, 1), (0.5, 0.8, 1)])
def test_the_dual_clip_bounds_a_negative_advantage(ratio, loss, clipped):
    totals, gradient = evaluate([math.log(ratio)], [0], advantage=-1, dual_clip=3)
    assert (totals["loss"], totals["clip_fraction"]) == (pytest.approx(loss), clipped)
    assert gradient[0] == pytest.approx(0 if clipped else loss)


@pytest.mark.parametrize(
    ("settings", "weights", "out_of_bounds"),
    [
        ({}, [2, 0.25, 1], 1),
        ({"correction": "none"}, [1, 1, 1], 0),
        ({"correction": "truncate"}, [2, 0.25, 1.5], 1),
        ({"correction": "truncate", "correction_high": 4}, [3, 0.25, 1.5], 0),
        ({"correction": "mask"}, [0, 0, 1.5], 2),
        ({"correction": "mask", "correction_low": 0.2}, [0, 0.25, 1.5], 1),
        ({"correction_level": "sequence"}, [0.75] * 3, 0),
        ({"correction": "truncate", "correction_level": "sequence"}, [1.125] * 3, 0),
        ({"correction": "mask", "correction_level": "sequence", "correction_high": 1}, [0] * 3, 3),
    ],
)
def test_the_correction_weighs_by_the_trainer_over_the_sampler(settings, weights, out_of_bounds):
    sampled = [-3 - math.log(ratio) for ratio in (3, 0.25, 1.5)]
    options = {"advantage": -1, "sampled": sampled, "stale": [1, 1, 0]}
    totals, gradient = evaluate([-3] * 3, [-3] * 3, **options, **settings)
    assert gradient.tolist() == pytest.approx(weights, rel=1e-5)
    assert totals["correction_clip_fraction"] == out_of_bounds
    assert totals["logprob_gap_max"] == pytest.approx(math.log(1.5), rel=1e-5)


def test_a_users_surrogate_is_used_or_refused_at_once():
    totals, gradient = evaluate([-1], [-3], advantage=2, surrogate=own("squared_surrogate"))
    assert (totals["loss"], gradient[0]) == (8, 8)
    for name, message in [("summed_surrogate", "for each token"), ("keep_odd_draws", "must take")]:
        with pytest.raises(InputError, match=f"algorithm.surrogate: .*{message}"):
            evaluate([-1], [-1], surrogate=own(name))


@pytest.mark.parametrize("surrogate", ["clipped", "sequence_clipped", "cispo", "reinforce"])
@pytest.mark.parametrize("junk", [-1e10, math.inf, math.nan])
def test_junk_at_padding_changes_nothing(junk, surrogate):
    options = {"advantage": 1.0, "kl_weight": 0.1, "entropy_weight": 0.1, "surrogate": surrogate}
    options |= {"correction": "truncate", "correction_level": "sequence"}
    totals, gradient = evaluate([-1], [-1.1], [-2.0], **options)
    padded = evaluate([-1, junk], [-1.1, junk], [-2.0, junk], weights=(1, 0), **options)
    assert padded[0] == totals
    assert padded[1].tolist() == [gradient[0], 0]
