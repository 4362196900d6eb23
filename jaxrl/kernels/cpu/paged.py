"""Paged attention for CPUs."""

from jaxrl.kernels.paged import Attended, Pages, Queries, Runs
from jaxrl.kernels.xla.paged import looped_attention

_FEW_ROWS = 8


def cpu_attention(q: Queries, cache: Pages, runs: Runs, cap: float | None) -> Attended:
    """The looped kernel, with blocks whose copy stays in a core's cache while it is multiplied."""
    rows = q.shape[2]
    if rows <= _FEW_ROWS:
        return looped_attention(q, cache, runs, cap, batch_runs=16, block_tokens=48)
    return looped_attention(q, cache, runs, cap, batch_runs=2, block_tokens=96)
