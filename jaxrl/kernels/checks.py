"""The start-up check of a device's kernels against the XLA reference, which replaces wrong ones."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.kernels.attention import AttentionOptions, PackedAttention, TreeMask
from jaxrl.kernels.backends import Kernels, PagedKernel
from jaxrl.kernels.experts import ExpertInputs, ExpertKernel, dense_experts
from jaxrl.kernels.paged import PagedAttention, Runs
from jaxrl.kernels.shapes import ExpertShape, Heads, KernelShapes
from jaxrl.kernels.xla.attention import packed_attention
from jaxrl.kernels.xla.experts import xla_experts
from jaxrl.kernels.xla.paged import reference_attention

_TOLERANCES = {"bfloat16": 3e-2, "float32": 1e-3}
"""The largest error allowed: the norm of the difference, divided by the reference's norm."""
_Tree = tuple[int, Sequence["_Tree"]]
_FOREST: Sequence[_Tree] = (
    (13, [(11, []), (1, []), (17, [(7, []), (23, [])])]),
    (5, [(9, []), (3, [])]),
)
"""Each node has its length, in hundredths of a row, and its children. The rest is padding."""
_RUN_TOKENS = (700, 0, 1, 64, 131)
_WINDOW = 100
_EXPERTS = 4
_EXPERT_TOKENS = (7, 1024)
"""As in decoding and as in training, for which a kernel has different tiles."""


def find_faults(kernels: Kernels, shapes: KernelShapes) -> dict[str, str]:
    """What is wrong with the kernels on this host's device, by the use that each is for."""
    checks: list[tuple[str, Callable[..., float], Any]] = []
    for heads in shapes.heads:
        checks.append((_training_use(heads.dim, shapes), training_error, heads))
    for heads in shapes.paged_heads:
        checks.append(("sampling", sampling_error, heads))
    if shapes.experts:
        checks.append(("experts", experts_error, shapes.experts))
    faults = {}
    for use, measure, shape in checks:
        try:
            error = measure(kernels, shape, shapes.dtype)
        except Exception as failure:  # A compiler or a driver may raise anything.
            cause = str(failure).strip().partition("\n")[0][:200]
            faults[use] = f"fails with {type(failure).__name__}: {cause}"
            continue
        if not error <= _TOLERANCES[shapes.dtype]:
            faults[use] = f"differs from the reference by {error:.2g} of its size"
    return faults


def without_faulty(
    kernels: Kernels, shapes: KernelShapes, faults: dict[str, str], warn: Callable[[str], None]
) -> Kernels:
    """The kernels, with the next best in place of each that has a fault. Warns of each fault.

    Only the trainer's attention may have another kernel to try before plain XLA.
    """
    dims = {_training_use(dim, shapes): dim for dim in shapes.head_dims}
    mended = kernels.with_next_training([dims[use] for use in faults if use in dims], shapes)
    if "sampling" in faults:
        mended = dataclasses.replace(mended, paged=PagedKernel())
    if "experts" in faults:
        mended = dataclasses.replace(mended, experts_name="XLA", experts=xla_experts)

    def name(kernels: Kernels, use: str) -> str | None:
        if use in dims:
            return kernels.training_name(dims[use], shapes)
        return kernels.paged.name if use == "sampling" else kernels.experts_name

    for use, fault in faults.items():
        spare = "plain XLA" if name(mended, use) == "XLA" else name(mended, use)
        warn(f"the {name(kernels, use)} kernel for {use} {fault}; using {spare}, which is slower")
    return mended


def _training_use(dim: int, shapes: KernelShapes) -> str:
    return f"training with heads of {dim}" if len(shapes.head_dims) > 1 else "training"


def training_error(kernels: Kernels, heads: Heads, dtype: str) -> float:
    """The largest relative error of output and gradients, on rows that hold forests."""
    if kernels.packed_attention is packed_attention:
        return 0.0
    # Only the first length has several rows and key heads, so that the longer ones stay cheap.
    errors = [
        _forest_error(kernels.packed_attention, _forest_mask(1 if i else 2, tokens), heads, dtype)
        for i, tokens in enumerate(kernels.checked_row_tokens)
    ]
    return float(np.max(errors))


def _forest_mask(rows: int, tokens: int) -> TreeMask:
    """Rows that have the trees of `_FOREST`, each in another order than the row before."""
    mask = TreeMask(*np.zeros((2, rows, tokens), np.int32))

    def place(row: int, trees: Sequence[_Tree], start: int, depth: int) -> int:
        for share, children in trees:
            length = tokens * share // 100
            span = slice(start, start + length)
            start = place(row, children, span.stop, depth + length)
            mask.positions[row, span] = np.arange(depth, depth + length)
            mask.subtree_end[row, span] = start
        return start

    for row in range(rows):
        place(row, _FOREST[::-1] if row % 2 else _FOREST, start=0, depth=0)
    return mask


def _forest_error(kernel: PackedAttention, mask: TreeMask, heads: Heads, dtype: str) -> float:
    rows, tokens = mask.positions.shape
    kv_heads = rows
    query_shape = (rows, tokens, kv_heads * heads.query_group, heads.dim)
    key_shape = (rows, tokens, kv_heads, heads.dim)
    q = _normal(0, query_shape, dtype)
    k = _normal(1, key_shape, dtype)
    v = _normal(2, key_shape, dtype)
    cotangent = _normal(3, query_shape, dtype)
    windows = [None, _WINDOW] if heads.has_window else [None]

    def results(attend: Any, q: Any, k: Any, v: Any, cotangent: Any, mask: TreeMask) -> list[Any]:
        # The output of padding means nothing, but a product with 0 still shows if it is not finite.
        is_token = (mask.subtree_end > 0)[:, :, None, None]
        found = []
        for window in windows:
            options = AttentionOptions(window=window, soft_cap=heads.soft_cap)
            output, pull_back = jax.vjp(lambda *qkv, o=options: attend(*qkv, mask, o), q, k, v)
            found += [output * is_token, *pull_back(cotangent * is_token)]
        return found

    return _relative_error(results, kernel, packed_attention, dtype, q, k, v, cotangent, mask)


def sampling_error(kernels: Kernels, heads: Heads, dtype: str) -> float:
    """The largest relative error of the output and the log-sum-exp, for runs of several lengths."""
    paged = kernels.paged
    if paged.decode is reference_attention:
        return 0.0
    lengths = np.array(_RUN_TOKENS, np.int32)
    page_count = -(-lengths // paged.page_tokens)
    has_pages = page_count > 0
    pages = np.random.default_rng(0).permutation(page_count.sum()).astype(np.int32)
    cache = _normal(0, (len(pages), 2, paged.page_tokens, 2 * heads.dim), dtype)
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
        q = _normal(1, (len(lengths), 2, rows, heads.dim), dtype)
        cases.append((q, runs))

    def results(pair: tuple[PagedAttention, PagedAttention], cache: Any, cases: Any) -> list[Any]:
        return [
            array[np.flatnonzero(has_pages)]
            for kernel, (q, runs) in zip(pair, cases, strict=True)
            for array in kernel(q, cache, runs, heads.soft_cap)
        ]

    references = (reference_attention, reference_attention)
    return _relative_error(results, (paged.decode, paged.extend), references, dtype, cache, cases)


def experts_error(kernels: Kernels, shape: ExpertShape, dtype: str) -> float:
    """The largest relative error of output and gradients. Some routes lead to no expert."""
    if kernels.experts is xla_experts:
        return 0.0
    gate_up = _normal(0, (_EXPERTS, 2 * shape.size, shape.embed), dtype, shape.embed**-0.5)
    down = _normal(1, (_EXPERTS, shape.embed, shape.size), dtype, shape.size**-0.5)
    cases = []
    for tokens in _EXPERT_TOKENS:
        routes = np.random.default_rng(0).integers(-1, _EXPERTS + 1, (tokens, 2), np.int32)
        x = _normal(2, (tokens, shape.embed), dtype)
        weights = _normal(3, routes.shape, "float32")
        cases.append((routes, x, weights, _normal(4, x.shape, dtype)))

    def run(
        kernel: ExpertKernel, routes: Any, x: Any, weights: Any, gate_up: Any, down: Any
    ) -> Any:
        inputs = ExpertInputs(
            x=x, routes=routes, weights=weights, gate_up=gate_up, down=down, activation=jax.nn.silu
        )
        return kernel(inputs)

    def results(kernel: ExpertKernel, gate_up: Any, down: Any, cases: Any) -> list[Any]:
        found = []
        for routes, x, weights, cotangent in cases:
            routed = functools.partial(run, kernel, routes)
            output, pull_back = jax.vjp(routed, x, weights, gate_up, down)
            found += [output, *pull_back(cotangent)]
        return found

    return _relative_error(results, kernels.experts, dense_experts, dtype, gate_up, down, cases)


def _normal(seed: int, shape: tuple[int, ...], dtype: str, std: float = 1.0) -> np.ndarray:
    return np.random.default_rng(seed).normal(scale=std, size=shape).astype(jnp.dtype(dtype))


def _relative_error(
    results: Callable[..., list[Any]], kernel: Any, reference: Any, dtype: str, *inputs: Any
) -> float:
    """Run `results` with the kernel and with the reference, and compare what they give."""
    run = jax.jit(results, static_argnums=0)
    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        found = [np.asarray(array, np.float32) for array in run(kernel, *inputs)]
        expected = [np.asarray(array, np.float32) for array in run(reference, *inputs)]
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)
    ]
    return float(np.max(errors))
