"""Compare a device's kernels with the XLA reference, and replace those that are wrong."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.kernels.attention import AttentionOptions, PrefixMask, tree_attention
from jaxrl.kernels.backends import Kernels, PagedKernel
from jaxrl.kernels.paged import PagedAttention, Runs, reference_attention

_TOLERANCES = {"bfloat16": 3e-2, "float32": 1e-3}
"""For the norm of the difference over that of the reference."""
_SEGMENT_TOKENS = (140, 250, 122)
_RUN_TOKENS = (700, 0, 1, 64, 131)
_WINDOW = 100


class Heads(NamedTuple):
    """The attention of a model, as one device sees it."""

    query_group: int
    """The query heads for each key-value head."""
    dim: int
    dtype: str
    has_window: bool
    soft_cap: float | None


def find_faults(kernels: Kernels, heads: Heads) -> dict[str, str]:
    """What is wrong with the kernels for `training` and for `sampling`, on this host's device."""
    faults = {}
    for use, measure in (("training", training_error), ("sampling", sampling_error)):
        try:
            error = measure(kernels, heads)
        except Exception as failure:  # A compiler or a driver may raise anything.
            cause = str(failure).strip().partition("\n")[0][:200]
            faults[use] = f"fails with {type(failure).__name__}: {cause}"
            continue
        if not error <= _TOLERANCES[heads.dtype]:
            faults[use] = f"differs from the reference by {error:.2g} of its size"
    return faults


def without_faulty(
    kernels: Kernels, faults: dict[str, str], warn: Callable[[str], None]
) -> Kernels:
    names = {"training": kernels.rows_name, "sampling": kernels.paged.name}
    for use, fault in faults.items():
        warn(f"the {names[use]} kernel for {use} {fault}; using plain XLA, which is slower")
    if "training" in faults:
        kernels = Kernels(paged=kernels.paged)
    if "sampling" in faults:
        kernels = dataclasses.replace(kernels, paged=PagedKernel())
    return kernels


def training_error(kernels: Kernels, heads: Heads) -> float:
    """The largest relative error of the output and the gradients, for a prompt with two replies."""
    if kernels.rows is tree_attention:
        return 0.0
    segment = jnp.asarray([np.repeat([1, 2, 3], _SEGMENT_TOKENS)], jnp.int32)
    tree = PrefixMask(segment=segment, parent=jnp.ones_like(segment))
    q, k, v, cotangent = (
        _normal(seed, (*segment.shape, count, heads.dim), heads.dtype)
        for seed, count in enumerate((heads.query_group, 1, 1, heads.query_group))
    )

    def results(kernel: Any, q: Any, k: Any, v: Any, cotangent: Any, tree: PrefixMask) -> list[Any]:
        found = []
        for window in {None, _WINDOW if heads.has_window else None}:
            sight = AttentionOptions(window, heads.soft_cap)
            output, pull_back = jax.vjp(lambda *qkv, s=sight: kernel(*qkv, tree, s), q, k, v)
            found += [output, *pull_back(cotangent)]
        return found

    return _relative_error(results, kernels.rows, tree_attention, heads, q, k, v, cotangent, tree)


def sampling_error(kernels: Kernels, heads: Heads) -> float:
    """The largest relative error of the output and the log-sum-exp, for runs of several lengths."""
    paged = kernels.paged
    if paged.decode is reference_attention:
        return 0.0
    lengths = np.array(_RUN_TOKENS, np.int32)
    count = -(-lengths // paged.page_tokens)
    pages = np.random.default_rng(0).permutation(count.sum()).astype(np.int32)
    cache = _normal(0, (len(pages), 2, paged.page_tokens, 2 * heads.dim), heads.dtype)
    cases = []
    for rows in (heads.query_group, max(paged.max_rows, heads.query_group)):
        end = jnp.maximum(lengths[:, None] - np.arange(rows, dtype=np.int32), count[:, None] > 0)
        runs = Runs(
            pages=jnp.asarray(pages),
            offset=count.cumsum(dtype=np.int32) - count,
            page_count=jnp.asarray(count),
            end=end,
            first=end - _WINDOW if heads.has_window else None,
        )
        cases.append((_normal(1, (len(lengths), 2, rows, heads.dim), heads.dtype), runs))

    def results(pair: tuple[PagedAttention, PagedAttention], cache: Any, cases: Any) -> list[Any]:
        return [
            array[np.flatnonzero(count)]
            for kernel, (q, runs) in zip(pair, cases, strict=True)
            for array in kernel(q, cache, runs, heads.soft_cap)
        ]

    references = reference_attention, reference_attention
    return _relative_error(results, (paged.decode, paged.extend), references, heads, cache, cases)


def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def _relative_error(
    results: Callable[..., list[Any]], kernel: Any, reference: Any, heads: Heads, *inputs: Any
) -> float:
    """Run `results` with the kernel and with the reference, and compare what they give."""
    run = jax.jit(results, static_argnums=0)
    with jax.default_matmul_precision("highest" if heads.dtype == "float32" else "default"):
        found, expected = (
            [np.asarray(x, np.float32) for x in run(f, *inputs)] for f in (kernel, reference)
        )
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)
    ]
    return float(np.max(errors))
