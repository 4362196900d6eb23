"""The interface of the kernels for paged attention, with which the sampler reads its KV cache.

A kernel is given *runs*. A run is a list of pages together with the queries that read them, so a
prefix that many sequences share is one run and is read once. A query may be in several runs, and
`merge` joins its partial softmaxes. The reference kernel is in `xla/paged.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.attention import MASKED, soft_cap

Pages = Float[Array, "pages kv_heads page_tokens key_and_value"]
"""One layer's cache. The last axis holds a token's key and then its value."""
Queries = Float[Array, "runs kv_heads rows dim"]
"""The queries of each run. Its rows are its tokens times the query heads of a key-value head."""


class Runs(NamedTuple):
    """The pages of each run, and the keys in them that each of its rows of queries sees.

    Keys are numbered from the start of the run's first page.
    """

    pages: Int[Array, " listed"]
    """The page numbers of all runs, in one list."""
    offset: Int[Array, " runs"]
    """Where each run's pages begin in `pages`."""
    page_count: Int[Array, " runs"]
    """How many pages each run has. A run without pages has undefined results."""
    end: Int[Array, "runs rows"]
    """The key after the last that a row sees. It is at most the number of keys in the run."""
    first: Int[Array, "runs rows"] | None
    """The first key that a row sees, or None for a layer without a sliding window."""


class Attended(NamedTuple):
    """The softmax attention of some queries over a part of their keys."""

    output: Float[Array, "*rows dim"]
    logsumexp: Float[Array, "*rows"]
    """The part's log weight in a merge. It is about `MASKED` for a row that saw no key."""


PagedAttention = Callable[[Queries, Pages, Runs, float | None], Attended]
"""A kernel. Its last argument is the soft cap of the scores."""


def masked_scores(q: Array, keys: Array, visible: Array, cap: float | None) -> Array:
    """The scaled and capped scores in float32, with `MASKED` where a key is not visible."""
    scores = jnp.einsum("...qd,...kd->...qk", q, keys, preferred_element_type=jnp.float32)
    return jnp.where(visible, soft_cap(scores * q.shape[-1] ** -0.5, cap), MASKED)


def merge(parts: list[tuple[Attended, Bool[Array, "queries parts"]]]) -> Array:
    """Join each query's partial results, which lie along the second axis, where they are valid."""
    logsumexps = [
        jnp.where(valid[..., None, None], part.logsumexp, MASKED) for part, valid in parts
    ]
    peak = jnp.concatenate(logsumexps, axis=1).max(axis=1, keepdims=True)
    output = jnp.zeros(())
    total = jnp.zeros(())
    for (part, valid), logsumexp in zip(parts, logsumexps, strict=True):
        weights = jnp.exp(logsumexp - peak)[..., None]
        weighted = jnp.where(valid[..., None, None, None], weights * part.output, 0)
        # Written out, this sum is one elementwise kernel with the gathers that feed it.
        for index in range(weighted.shape[1]):
            output += weighted[:, index]
            total += weights[:, index]
    return output / total
