"""The start-up check of a device's kernels against the XLA reference, which replaces wrong ones."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.kernels.attention import AttentionOptions, PrefixMask
from jaxrl.kernels.backends import Kernels, PagedKernel
from jaxrl.kernels.paged import PagedAttention, Runs
from jaxrl.kernels.xla.attention import packed_attention
from jaxrl.kernels.xla.paged import reference_attention

_TOLERANCES = {"bfloat16": 3e-2, "float32": 1e-3}
"""The largest error allowed: the norm of the difference, divided by the reference's norm."""
_SEGMENT_TOKENS = (140, 250, 122)
_RUN_TOKENS = (700, 0, 1, 64, 131)
_WINDOW = 100


class Heads(NamedTuple):
    """What the kernels need to know about a model's attention heads."""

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
    """The kernels, with the reference in place of each that has a fault. Warns of each fault."""
    names = {"training": kernels.packed_name, "sampling": kernels.paged.name}
    for use, fault in faults.items():
        warn(f"the {names[use]} kernel for {use} {fault}; using plain XLA, which is slower")
    if "training" in faults:
        kernels = Kernels(paged=kernels.paged)
    if "sampling" in faults:
        kernels = dataclasses.replace(kernels, paged=PagedKernel())
    return kernels


def training_error(kernels: Kernels, heads: Heads) -> float:
    """The largest relative error of output and gradients, for a prompt with two responses."""
    kernel = kernels.packed_attention
    if kernel is packed_attention:
        return 0.0
    segment = jnp.asarray([np.repeat([1, 2, 3], _SEGMENT_TOKENS)], jnp.int32)
    mask = PrefixMask(segment=segment, parent=jnp.ones_like(segment))
    query_shape = (*segment.shape, heads.query_group, heads.dim)
    key_shape = (*segment.shape, 1, heads.dim)
    q = _normal(0, query_shape, heads.dtype)
    k = _normal(1, key_shape, heads.dtype)
    v = _normal(2, key_shape, heads.dtype)
    cotangent = _normal(3, query_shape, heads.dtype)
    windows = [None, _WINDOW] if heads.has_window else [None]

    def results(attend: Any, q: Any, k: Any, v: Any, cotangent: Any, mask: PrefixMask) -> list[Any]:
        found = []
        for window in windows:
            options = AttentionOptions(window=window, soft_cap=heads.soft_cap)
            output, pull_back = jax.vjp(lambda *qkv, o=options: attend(*qkv, mask, o), q, k, v)
            found += [output, *pull_back(cotangent)]
        return found

    return _relative_error(results, kernel, packed_attention, heads, q, k, v, cotangent, mask)


def sampling_error(kernels: Kernels, heads: Heads) -> float:
    """The largest relative error of the output and the log-sum-exp, for runs of several lengths."""
    paged = kernels.paged
    if paged.decode is reference_attention:
        return 0.0
    lengths = np.array(_RUN_TOKENS, np.int32)
    page_count = -(-lengths // paged.page_tokens)
    has_pages = page_count > 0
    pages = np.random.default_rng(0).permutation(page_count.sum()).astype(np.int32)
    cache = _normal(0, (len(pages), 2, paged.page_tokens, 2 * heads.dim), heads.dtype)
    cases = []  # One for `decode` and one for `extend`.
    for rows in (heads.query_group, max(paged.max_rows, heads.query_group)):
        # Each row sees one key fewer than the row before, but at least one.
        end = jnp.maximum(lengths[:, None] - np.arange(rows, dtype=np.int32), has_pages[:, None])
        runs = Runs(
            pages=jnp.asarray(pages),
            offset=page_count.cumsum(dtype=np.int32) - page_count,
            page_count=jnp.asarray(page_count),
            end=end,
            first=end - _WINDOW if heads.has_window else None,
        )
        q = _normal(1, (len(lengths), 2, rows, heads.dim), heads.dtype)
        cases.append((q, runs))

    def results(pair: tuple[PagedAttention, PagedAttention], cache: Any, cases: Any) -> list[Any]:
        return [
            array[np.flatnonzero(has_pages)]
            for kernel, (q, runs) in zip(pair, cases, strict=True)
            for array in kernel(q, cache, runs, heads.soft_cap)
        ]

    references = (reference_attention, reference_attention)
    return _relative_error(results, (paged.decode, paged.extend), references, heads, cache, cases)


def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def _relative_error(
    results: Callable[..., list[Any]], kernel: Any, reference: Any, heads: Heads, *inputs: Any
) -> float:
    """Run `results` with the kernel and with the reference, and compare what they give."""
    run = jax.jit(results, static_argnums=0)
    with jax.default_matmul_precision("highest" if heads.dtype == "float32" else "default"):
        found = [np.asarray(array, np.float32) for array in run(kernel, *inputs)]
        expected = [np.asarray(array, np.float32) for array in run(reference, *inputs)]
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)
    ]
    return float(np.max(errors))
