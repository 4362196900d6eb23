"""The terms that losses are made of, each for every token. docs/algorithms.md has the formulas."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool

from jaxrl.config.functions import find_function
from jaxrl.config.resolve import ResolvedAlgorithm
from jaxrl.errors import InputError
from jaxrl.trainer.loss import Fields, Metrics, Outputs, PerToken
from jaxrl.trainer.sequence import FieldType

Flags = Bool[Array, "rows tokens"]
UserSurrogate = Callable[[PerToken, PerToken, PerToken], PerToken]

NUMBER = FieldType(np.dtype(np.float32))
FLAG = FieldType(np.dtype(bool))

_MAX_LOG_RATIO = 20.0


def bounded(log_ratio: PerToken) -> PerToken:
    """A bound before `exp`. One after it would leave a finite loss with a NaN gradient."""
    return jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def mean_log_ratio(outputs: Outputs, fields: Fields, log_ratio: PerToken) -> PerToken:
    """The mean over each token's whole sample; see `split_samples.py`."""
    total = outputs.sequence_sum(log_ratio) + fields["other_log_ratio"]
    tokens = outputs.sequence_sum(jnp.ones_like(log_ratio)) + fields["other_tokens"]
    return total / jnp.maximum(tokens, 1)


def find_surrogate(settings: ResolvedAlgorithm) -> UserSurrogate | None:
    """The user's own surrogate if `algorithm.surrogate` names one, checked on a small input."""
    spec = settings.surrogate
    if ":" not in spec:
        return None
    function = find_function("algorithm.surrogate", spec, "logprobs", "old_logprobs", "advantages")
    example = jax.ShapeDtypeStruct((2, 3), jnp.float32)
    try:
        if jax.eval_shape(function, example, example, example).shape != example.shape:
            raise ValueError("it must return a loss for each token")
    except Exception as error:  # the user's own code, which may raise anything
        raise InputError(
            f"algorithm.surrogate: JAX cannot use {spec}: {type(error).__name__}: {error}"
        ) from error
    return function


def correction_weights(
    settings: ResolvedAlgorithm, outputs: Outputs, fields: Fields, log_ratio: PerToken
) -> tuple[PerToken, Flags]:
    """The importance weights for tokens that another policy sampled, and where a bound acted.

    `log_ratio` is the log of the trainer's probability over the sampler's.
    """
    if settings.correction == "none":
        return jnp.ones_like(log_ratio), jnp.zeros(log_ratio.shape, bool)
    if settings.correction == "truncate_carried":
        log_ratio = jnp.where(fields["is_stale"], log_ratio, 0)
    if settings.correction_level == "sequence":
        log_ratio = outputs.sequence_sum(log_ratio) + fields["other_gap"]
    ratio = jnp.exp(bounded(log_ratio))
    is_high = ratio > settings.correction_high
    if settings.correction == "mask":
        is_outside = is_high | (ratio < settings.correction_low)
        return jnp.where(is_outside, 0, ratio), is_outside
    return jnp.minimum(ratio, settings.correction_high), is_high


def regularisers(
    settings: ResolvedAlgorithm, outputs: Outputs, fields: Fields
) -> tuple[PerToken, Metrics]:
    """The KL penalty to the reference model less the entropy bonus, and the KL as a metric."""
    losses = jnp.zeros_like(outputs.logprobs)
    metrics = {}
    if settings.kl_weight:
        log_ratio = bounded(fields["ref_logprobs"] - outputs.logprobs)
        metrics["kl"] = _estimate_kl(settings.kl_estimator, log_ratio)
        losses += settings.kl_weight * metrics["kl"]
    if settings.entropy_weight:
        losses -= settings.entropy_weight * outputs.entropy
    return losses, metrics


def _estimate_kl(estimator: str, log_ratio: PerToken) -> PerToken:
    """`log_ratio` is the log of the reference's probability over the policy's."""
    if estimator == "k3":
        return jnp.expm1(log_ratio) - log_ratio
    k2 = log_ratio**2 / 2
    if estimator == "k2":
        return k2
    # k1's own gradient is 0 on average. As a reward it gives k2's.
    return k2 - stop_gradient(k2) - stop_gradient(log_ratio)
