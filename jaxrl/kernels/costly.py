"""Keep only a layer's costly results for its backward pass, and compute the cheap ones again.

Matrix products count as costly. A kernel marks its own results, since JAX keeps nothing that a loop
of unknown length has made, and would run the loop again.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

T = TypeVar("T")
_NAME = "costly"


def costly(arrays: T) -> T:
    """The same arrays, marked to be kept."""
    return jax.tree.map(lambda array: checkpoint_name(array, _NAME), arrays)


def keep_only_costly(layer: Callable[..., Any]) -> Callable[..., Any]:
    policies = jax.checkpoint_policies
    is_kept = policies.save_from_both_policies(
        policies.dots_saveable, policies.save_only_these_names(_NAME)
    )
    return jax.checkpoint(layer, policy=is_kept)
